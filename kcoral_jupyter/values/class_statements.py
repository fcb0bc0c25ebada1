"""Record the user's class statements, so that the other side can make a class the same way.

A library's metaclass, `__init_subclass__` or decorator reads the class's body, and may register
the class. It has to see the same body on the other side. `ClassRecorder` takes the place of
`__build_class__` for the body, and is an AST transformer for the decorators. Only the classes that
a library has a hand in are recorded.
"""

import ast
import builtins
import functools
import itertools
import sys
import types
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from kcoral_jupyter import ipython_internals, patches
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values import bytecode, pytrees
from kcoral_jupyter.values.context import Context

_COPIED_WELL = {
    "builtins", "abc", "_collections_abc", "typing", "typing_extensions", "dataclasses", "functools"
}  # fmt: skip
"""Modules whose effects on a class `classes` carries without the statement."""
_METACLASS_HOOKS = ("__prepare__", "__new__", "__init__")
_CALL = compile("[...][0]()", "<class>", "eval")
_ABSENT = object()


@dataclass
class Statement:
    """A class statement's evaluated parts, less those that only the user's code has seen."""

    name: str
    bases: tuple[Any, ...]
    keywords: dict[str, Any]
    body: dict[str, Any]
    decorators: list[Any] = field(default_factory=list)
    baseline: dict[str, Any] = field(default_factory=dict)
    """The attributes that come from running the statement."""
    registered: frozenset[str] = frozenset()
    """The packages in whose pytree registries running the statement enters the class."""

    def changed(self, cls: type) -> dict[str, Any]:
        """The attributes that have been set since."""
        return {k: v for k, v in vars(cls).items() if self.baseline.get(k, _ABSENT) is not v}


statements: weakref.WeakKeyDictionary[type, Statement] = weakref.WeakKeyDictionary()
ranks: weakref.WeakKeyDictionary[type, tuple[int, int]] = weakref.WeakKeyDictionary()
"""When each class was defined: its cell's number, and a count."""
unrecorded: weakref.WeakSet[type] = weakref.WeakSet()
"""Classes that would have been recorded, but were defined before the recorder was installed."""


class ClassRecorder(ast.NodeTransformer):
    """Fills `statements` and `ranks`. Making one installs it in Python and in the shell."""

    __name__ = "__build_class__"

    def __init__(self, context: Context, shell: Any) -> None:
        self._context = context
        self._shell = shell
        self._count = itertools.count()
        self._is_decorated = False
        self._build_class = builtins.__build_class__
        made = patches.of(shell)
        made.replace(Patch.BUILD_CLASS, builtins, "__build_class__", self)
        made.insert(Patch.CLASS_DECORATORS, shell, "ast_transformers", self, first=False)
        for cls in list(context.namespace.values()):
            if issubclass(type(cls), type) and cls not in statements and context.is_users(cls):
                libraries = _hook_modules(cls.__bases__, type(cls), context)
                if libraries - {"enum", "typing"} or "__new_member__" in vars(cls):
                    unrecorded.add(cls)

    @property
    def __call__(self) -> Callable[..., Any]:
        """A property, so that a library's statement calls the real builder with no extra frame."""
        caller = sys._getframe(1)
        scope = caller.f_globals
        is_in_function = caller.f_code.co_flags & 1  # CO_OPTIMIZED
        is_users = scope is self._context.namespace or (
            is_in_function and self._context.is_own(sys.modules.get(scope.get("__name__", "")))
        )
        return self._build if is_users else self._build_class

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """Turn `@decorator` into `@__build_class__.watch(decorator)`."""
        for index, decorator in enumerate(node.decorator_list):
            watch = ast.Attribute(ast.Name(self.__name__, ast.Load()), "watch", ast.Load())
            call = ast.copy_location(ast.Call(watch, [decorator], []), decorator)
            node.decorator_list[index] = ast.fix_missing_locations(call)
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Leave functions as they are, since their code may go where there is no recorder."""
        is_skipped = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr)
        return node if is_skipped else super().generic_visit(node)

    def watch(self, decorator: Any) -> Any:
        """A decorator that does the same, and adds a library's to the class's statement."""
        module = _library_of(decorator, self._context)
        self._is_decorated |= bool(module) and module not in _COPIED_WELL
        return functools.partial(self._decorate, decorator, bool(module))

    def _decorate(self, decorator: Any, is_librarys: bool, cls: Any) -> Any:
        statement = statements.get(cls) if isinstance(cls, type) else None
        changed = statement.changed(cls) if statement else {}
        was_registered = pytrees.packages(cls) if statement else frozenset()
        result = _call_from(sys._getframe(1), functools.partial(decorator, cls))
        if isinstance(result, type) and self._context.is_users(result):
            self._rank(result)
            if statement and is_librarys:
                own = vars(result).items()
                baseline = {k: v for k, v in own if changed.get(k, _ABSENT) is not v}
                statements[result] = replace(
                    statement,
                    decorators=[*statement.decorators, decorator],
                    baseline=baseline,
                    registered=statement.registered | pytrees.packages(result) - was_registered,
                )
        return result

    def _build(self, body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
        is_decorated = self._is_decorated
        self._is_decorated = False
        resolved = types.resolve_bases(bases)
        meta = keywords.get("metaclass", type)
        is_class = isinstance(meta, type)  # Any callable may be given as the metaclass.
        if is_class and (is_decorated or _hook_modules(resolved, meta, self._context)):
            maker = _RecordingMetaclass(sys._getframe(1), keywords)
            cls = self._build_class(body, name, *bases, metaclass=maker)
            if isinstance(cls, type):
                self._record(cls, Statement(name, bases, keywords, maker.body))
        else:
            cls = self._build_class(body, name, *bases, **keywords)
        if isinstance(cls, type):
            self._rank(cls)
        return cls

    def _rank(self, cls: type) -> None:
        if type(cls).__hash__ is not None:
            ranks.setdefault(cls, (ipython_internals.prompt(self._shell), next(self._count)))

    def _record(self, cls: type, statement: Statement) -> None:
        """Keep a statement. The user's hooks will not run again, so leave out what is theirs."""
        hooks = [(base, "__init_subclass__") for base in cls.__mro__[1:]]
        hooks += itertools.product(type.mro(type(cls)), _METACLASS_HOOKS)
        users = (vars(owner).get(name) for owner, name in hooks if self._context.is_users(owner))
        functions = (getattr(hook, "__func__", hook) for hook in users)
        codes = [each.__code__ for each in functions if isinstance(each, types.FunctionType)]
        theirs = _words(codes)
        taken = set().union(*map(_keywords_taken, codes)) - {"metaclass"}
        statement.keywords = {k: v for k, v in statement.keywords.items() if k not in taken}
        statement.baseline = {k: v for k, v in vars(cls).items() if k not in theirs or is_dunder(k)}
        statement.registered = frozenset() if theirs else pytrees.packages(cls)
        statements[cls] = statement


class _RecordingMetaclass:
    """Stands in for a statement's metaclass, and notes what the body assigns."""

    def __init__(self, caller: types.FrameType, keywords: dict[str, Any]) -> None:
        self.body: dict[str, Any] = {}
        self._caller = caller
        self._keywords = keywords

    def __prepare__(self, name: str, bases: tuple[type, ...]) -> "_RecordingNamespace":
        self._meta, namespace, self._keywords = types.prepare_class(name, bases, self._keywords)
        return _RecordingNamespace(namespace, self.body)

    def __call__(self, name: str, bases: tuple[type, ...], scope: "_RecordingNamespace") -> Any:
        self.body = with_own_annotations(self.body)
        make = functools.partial(self._meta, name, bases, scope.data, **self._keywords)
        return _call_from(self._caller, make)


class _RecordingNamespace(UserDict[str, Any]):
    """A class body's namespace that also keeps values as assigned, which an enum's does not."""

    def __init__(self, namespace: Any, assigned: dict[str, Any]) -> None:
        self.data = namespace
        self._assigned = assigned

    def __getitem__(self, name: str) -> Any:
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = self._assigned[name] = value

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        self._assigned.pop(name, None)


def is_recorded(obj: Any) -> bool:
    """Whether `obj` is a class that will be replayed: only once, and from filled arguments."""
    return issubclass(type(obj), type) and obj in statements


def with_own_annotations(body: dict[str, Any]) -> dict[str, Any]:
    """A class body with a copy of its annotations, which libraries edit in place."""
    return {k: dict(v) if k == "__annotations__" else v for k, v in body.items()}


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _call_from(caller: types.FrameType, function: Callable[[], Any]) -> Any:
    """Call from a frame like `caller`, in which a library such as pydantic looks up annotations."""
    code = _CALL.replace(
        co_consts=tuple(function if each is ... else each for each in _CALL.co_consts),
        co_name=caller.f_code.co_name,
        co_filename=caller.f_code.co_filename,
        co_firstlineno=caller.f_lineno,
    )
    return eval(code, caller.f_globals, caller.f_locals)


def _hook_modules(bases: Iterable[Any], meta: type, context: Context) -> set[str]:
    """The libraries with a metaclass or an `__init_subclass__` that would see such a class."""
    classes = [base for base in bases if isinstance(base, type)]
    owners = [c for base in classes for c in base.__mro__ if "__init_subclass__" in vars(c)]
    owners += (c for each in (meta, *map(type, classes)) for c in each.__mro__)
    modules = {owner.__module__ for owner in owners if not context.is_users(owner)} - _COPIED_WELL
    is_protocol = any(getattr(base, "_is_protocol", False) for base in classes)
    return modules | {"typing"} if is_protocol else modules  # Each Python has its own machinery.


def _library_of(decorator: Any, context: Context) -> str:
    """The module of a library's decorator. "" for the user's, or one that serves a variable."""
    while isinstance(decorator, functools.partial):
        decorator = decorator.func
    function = getattr(decorator, "__func__", decorator)
    is_definition = isinstance(function, type | types.FunctionType | types.BuiltinFunctionType)
    definition = function if is_definition else type(function)
    held = [decorator, getattr(decorator, "__self__", None)]
    held += (cell.cell_contents for cell in _filled_cells(function))
    variables = set(map(id, context.namespace.values()))
    for each in held:
        if id(each) in variables and _is_own_object(each, context):
            return ""
    return "" if context.is_users(definition) else str(definition.__module__)


def _filled_cells(function: Any) -> list[types.CellType]:
    cells = function.__closure__ if isinstance(function, types.FunctionType) else None
    return [cell for cell in cells or () if cell != types.CellType()]


def _is_own_object(obj: Any, context: Context) -> bool:
    """Whether an object travels with its state, as a registry that a cell has made does."""
    if isinstance(obj, type | types.FunctionType):
        return context.is_users(obj) and isinstance(obj, type)
    package = sys.modules.get(type(obj).__module__.partition(".")[0])
    is_librarys = any(each is obj for each in getattr(package, "__dict__", {}).values())
    return hasattr(obj, "__dict__") and not (is_librarys or isinstance(obj, types.ModuleType))


def _keywords_taken(code: types.CodeType) -> set[Any]:
    """The class keywords that a hook keeps for itself: its parameters, and what it pops."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {*parameters, *(code.co_consts if "pop" in code.co_names else ())}


def _words(codes: Iterable[types.CodeType]) -> set[str]:
    """The attributes, parameters and strings that some functions mention."""
    inner = itertools.chain.from_iterable(map(bytecode.nested, codes))
    words = (word for each in inner for word in each.co_names + each.co_varnames + each.co_consts)
    return {word for word in words if isinstance(word, str)}
