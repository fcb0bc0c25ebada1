"""Class replay: make a class as its statement did, for the libraries' hooks and not for the user's.

The notebook's classes cannot be imported, so the other side has to make them again:

    class User(pydantic.BaseModel, Registered):     # Registered.__init_subclass__ is the user's,
        age: int = Field(gt=0)                      # and appends the class to a list

Copying the finished class's attributes onto an empty class is enough for a plain class, and is
what `classes` does. Here it fails. pydantic's metaclass has taken `age` out of the body, built a
validator in Rust, and would find nothing to work on in an empty class. Running the cell's source
again fails too: the body's expressions may now give other values, and the user's hook would append
the class a second time, to a list that already travels with the first entry.

So `class_statements` records a statement's *evaluated* parts as it runs: the bases, the keywords,
what the body assigned, and the libraries' decorators. Those travel as values. `replay` hands them
to the nearest metaclass that is a library's, with the user's `__init_subclass__` hooks taken away,
and applies the decorators. `classes` then sets whatever differs from the statement's `baseline`:
later assignments, and the work of the user's hooks.

Invariants:

- The user's class body, metaclass and hooks run once, where the statement ran. Their effects
  travel as values. A library's hooks run once on each side, since their effects cannot travel.
- The parts are whole before the metaclass sees them (`needs_whole_arguments`), and a class is
  replayed only once on a side. From then on it is filled in place, so `isinstance` stays true.
- A replayed class has a recorded statement too, so it can go on to a later worker or a save.

Replay runs on the thread that applies a delta. For that moment, the user's base classes lack their
`__init_subclass__` on all threads.
"""

import contextlib
import dataclasses
import functools
import keyword
import re
import types
from collections.abc import Iterator
from typing import Any

from kcoral_jupyter.values import annotations, class_statements, enum_members, pytrees
from kcoral_jupyter.values.class_statements import Statement, with_own_annotations
from kcoral_jupyter.values.codec import Reduction
from kcoral_jupyter.values.context import Context

FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
OF_THIS_PYTHON = ("__classdictcell__", "__static_attributes__", "__firstlineno__")


class _Field:
    """A dataclass's field in a class body. It arrives as a new one, from the receiver's Python."""

    def __init__(self, field: Any) -> None:
        options = {name: getattr(field, name) for name in FIELD_OPTIONS}
        self._make = functools.partial(dataclasses.field, **options, metadata={**field.metadata})

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, ()


def parts(statement: Statement, cls: type, context: Context) -> list[Any]:
    """The objects that travel with a statement."""
    values = _portable_body(statement, cls, context).values()
    return [*statement.bases, *statement.keywords.values(), *values, *statement.decorators]


def _portable_body(statement: Statement, cls: type, context: Context) -> dict[str, Any]:
    body = annotations.adapt_class(cls, statement.body, context)
    return {name: value for name, value in body.items() if name not in OF_THIS_PYTHON}


def annotations_as_code(statement: Statement) -> types.CodeType | None:
    """Code that reads the names in a class's quoted annotations, which a library may look up."""
    hints = statement.body.get("__annotations__", {}).values()
    texts = (hint if isinstance(hint, str) else _quoted_in(hint) for hint in hints)
    names = {name for text in texts for name in re.findall(r"(?<![\w.])[^\W\d]\w*", text)}
    names = {name for name in names if not keyword.iskeyword(name)}
    return compile(",".join(sorted(names)), "", "eval") if names else None


def _quoted_in(hint: Any) -> str:
    """The quoted parts of an annotation such as `list["Node"]`."""
    if isinstance(text := getattr(hint, "__forward_arg__", hint), str):
        return text
    inner = getattr(hint, "__args__", ())
    return " ".join(map(_quoted_in, inner)) if isinstance(inner, tuple) else ""


def reduce(statement: Statement, cls: type, context: Context) -> Reduction:
    """How to make the class that a statement made."""
    body = {
        name: _Field(value) if type(value) is dataclasses.Field else value
        for name, value in _portable_body(statement, cls, context).items()
    }
    args = statement.name, statement.bases, dict(statement.keywords), body
    members = enum_members.describe(cls, context)
    return Reduction(replay, (context, *args, list(statement.decorators), members))


def replay(
    context: Context,
    name: str,
    bases: tuple[Any, ...],
    keywords: dict[str, Any],
    body: dict[str, Any],
    decorators: list[Any],
    members: enum_members.Members | None,
) -> Any:
    """Run a statement, and record it here too, for the way back."""
    resolved = types.resolve_bases(bases)
    options = dict(keywords)
    meta = options.pop("metaclass", type)
    for base in resolved:  # As Python does, take the most derived of all the metaclasses.
        meta = meta if issubclass(meta, type(base)) else type(base)
    make = functools.partial(create, meta, name, resolved, keywords=options, context=context)
    own_body = with_own_annotations(body)
    cls = enum_members.create(members, own_body, make) if members else make(own_body)
    for decorator in decorators:
        cls = decorator(cls)
    made = dict(vars(cls)), pytrees.packages(cls)
    class_statements.statements[cls] = Statement(name, bases, keywords, body, decorators, *made)
    return cls


def create(
    meta: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    keywords: dict[str, Any],
    context: Context | None,
) -> Any:
    """Make a class without the user's hooks, whose work arrives in attributes and variables."""
    maker = library_metaclass(meta, context)
    namespace = maker.__prepare__(name, bases, **keywords)
    for key, value in body.items():
        namespace[key] = value
    with _without_subclass_hooks(bases, context):
        # Calling `meta` would run the user's `__new__`. This runs the library's, and yet gives an
        # instance of the user's metaclass.
        cls = maker.__new__(meta, name, bases, namespace, **keywords)
        if isinstance(cls, meta):
            maker.__init__(cls, name, bases, namespace, **keywords)
    return cls


def library_metaclass(meta: type, context: Context | None) -> Any:
    """The nearest metaclass that is not the user's."""
    return next(each for each in meta.__mro__ if not _is_users(each, context))


def take_rank(cls: type, rank: tuple[int, int]) -> None:
    """Order an arrived class among its bases' `__subclasses__()` by the time of definition."""
    ranks = class_statements.ranks
    ranks[cls] = rank
    bases = (base for base in cls.__bases__ if base is not object)
    siblings: set[type] = set().union(*map(type.__subclasses__, bases))
    later = [each for each in siblings if ranks.get(each, rank) > rank]
    for each in sorted(later, key=ranks.__getitem__):
        with contextlib.suppress(TypeError):
            type.__setattr__(each, "__bases__", each.__bases__)  # This moves it to the end.


def _is_users(cls: type, context: Context | None) -> bool:
    return context.is_users(cls) if context else cls.__module__ == "__main__"


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...], context: Context | None) -> Iterator[None]:
    hooks = {
        cls: vars(cls)["__init_subclass__"]
        for base in bases
        for cls in base.__mro__
        if "__init_subclass__" in vars(cls) and _is_users(cls, context)
    }
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)
