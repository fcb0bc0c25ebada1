"""Send an ordinary object with all its state, and update one that is here without damaging it.

Pickling hooks are written for storage, so they drop caches, reset counters and run setters again.
An object therefore travels in one of two ways:

- As a copy of its real state, for which no code of its class runs. This is how the user's go.
- Through its hooks, with the attributes that those leave out. This is for a library's object, for
  state in C, and for an object with a part that cannot move, such as a lock. That part *stays*:
  each side keeps its own, and the user is told.
"""

import contextlib
import copyreg
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from kcoral_jupyter.values import hooks, instances, kept_hashes, movable, native_settings, raw_state
from kcoral_jupyter.values.codec import ATOMS, Codec, Immovable, Reduction
from kcoral_jupyter.values.context import Context, LeftBehind
from kcoral_jupyter.values.hooks import Author, ClassFacts, OwnPickle
from kcoral_jupyter.values.registry import Codecs

_HANDLE = "may be a number that only its own process can use"
_FLAG = "is left out by its class, with a part that cannot move"
_RESET = "is reset by its class when it is copied"
_DIGEST = re.compile(r"[0-9a-f-]{16,}")
_UNTOLD = ""
"""The reason for a part that is not worth a notice, such as a library's cache."""


class State(NamedTuple):
    """What `fill` needs. Its fields are part of the format."""

    context: Context
    attributes: dict[str, Any]
    staying: dict[str, str]
    """The attributes that do not travel, with the reason for each."""
    items: Any = None
    shared_dict: dict[str, Any] | None = None
    """A `__dict__` that has other referrers, and is installed instead of copied."""
    content: instances.Content | None = None
    """What the object's hooks gave, if it travels through them."""
    extra_state: Any = None
    """For an object of the user's, `OwnPickle.extra_state`."""
    class_attribute: str = ""
    """The attribute of a library's class that is `shared_dict`, for all instances to share."""


class _Split(NamedTuple):
    own: OwnPickle | None
    """None if the object travels as a copy of its real state."""
    carried: set[str]
    """The attributes that travel beside `own`."""
    staying: dict[str, str]
    caches: Collection[str] = ()
    """The staying attributes that a mere read may create, which a pickle must not mention."""


def reduce(
    obj: Any, codec: Codec, context: Context, shares_dict: Callable[[Any], bool]
) -> Reduction | None:
    """How to rebuild an ordinary object, or None if plain pickle is right for it."""
    facts = hooks.facts(type(obj), context)
    shared_as = dict_of_class(obj, facts)
    settings = native_settings.read(obj, facts.settings) if facts.settings else {}
    is_plain = facts.pickle_suffices and not (codec.optional_attributes or shared_as or settings)
    if is_plain or _is_singleton(obj, context):
        return None
    attributes = raw_state.read(obj, facts.fields)
    if shared_as or shares_dict(obj):
        slots = {name: attributes[name] for name in attributes.keys() & facts.fields.keys()}
        shared = instances.attributes(obj)
        state = State(context, slots, {}, shared_dict=shared, class_attribute=shared_as)
        return _copy(obj, state) if facts.is_readable else None
    own, carried, staying, caches = _split(obj, attributes, codec, context)
    if own is None:
        if facts.hashes:
            attributes = kept_hashes.replace(obj, attributes, facts.hashes)
        return _copy(obj, State(context, attributes | dict.fromkeys(staying), staying))
    extra_state = own.extra_state(attributes) if facts.is_users and not codec.opaque else None
    moving = {name: value for name, value in attributes.items() if name in carried}
    staying = {name: reason for name, reason in staying.items() if name not in caches}
    state = State(context, moving | settings, staying, content=own.content, extra_state=extra_state)
    return Reduction(make, (context, type(obj), own.make, own.args), fill, state)


def dict_of_class(obj: Any, facts: ClassFacts) -> str:
    """The name of the class's attribute that is an object's `__dict__` too, or else ""."""
    named = instances.attributes(obj) if facts.class_dicts else None
    return next((name for name in facts.class_dicts if getattr(type(obj), name) is named), "")


def needs_identity(reduction: Reduction) -> bool:
    """Whether an object must be updated in place, since a new one would lack what stayed."""
    return any(reduction.state.staying.values())


def is_just_own_pickle(reduction: Reduction) -> bool:
    """Whether plain pickle, which is faster, would make the same new object."""
    state = reduction.state
    if state.content is None or state.extra_state is not None:
        return False
    _, cls, constructor, _ = reduction.args  # What any other function makes, `make` must check.
    makes_own_type = constructor is cls or getattr(constructor, "__module__", "") == "copyreg"
    return makes_own_type and not (state.attributes or needs_identity(reduction))


def _copy(obj: Any, state: State) -> Reduction:
    args = type(obj), *raw_state.arguments(obj)
    return Reduction(raw_state.make, args, fill, state._replace(items=raw_state.items(obj)))


def _is_singleton(obj: Any, context: Context) -> bool:
    """Whether a module of the user's holds this object, and has code to find it again."""
    cls = type(obj)
    module = sys.modules.get(cls.__module__)
    if {"__new__", "__reduce__", "__reduce_ex__"}.isdisjoint(vars(cls)):
        return False
    held = (*vars(module).values(), *vars(cls).values()) if context.is_own(module) else ()
    return any(each is obj for each in held)


def _split(obj: Any, attributes: dict[str, Any], codec: Codec, context: Context) -> _Split:
    """Choose how an object travels, and which of its attributes do."""
    facts = hooks.facts(type(obj), context)
    may_copy = facts.is_readable and facts.is_users and not codec.opaque
    if facts.author is Author.NOBODY:
        optional = {name: attributes.get(name) for name in codec.optional_attributes}
        return _Split(None, set(), _obstacles(optional, facts, context))
    if codec.skips_library_hooks and facts.is_readable and facts.author is Author.LIBRARY:
        return _Split(None, set(), {})
    if may_copy and facts.author is Author.USER and not _obstacles(attributes, facts, context):
        return _Split(None, set(), {})  # Even running such a hook could damage the object.
    own = OwnPickle.of(obj, facts.author)
    attributes |= raw_state.read(obj, facts.fields)  # The hooks may have loaded some.
    left_out, altered = own.differences(attributes)
    if facts.author is Author.USER:
        left_out |= altered
    caches = {name for name in left_out if _is_library_cache(name, attributes, facts, codec)}
    candidates = {name: attributes[name] for name in attributes if name in left_out - caches}
    staying = _obstacles(candidates, facts, context)
    if may_copy and not (staying or caches):
        is_lossy = bool(left_out) or own.make is type(obj)
        if facts.author is Author.USER or (is_lossy and own.makes_new(type(obj))):
            return _Split(None, set(), {})
    if staying:  # A flag such as `is_connected` describes what stays.
        reason = _FLAG if facts.author is Author.USER else _UNTOLD
        staying |= {name: reason for name, value in candidates.items() if type(value) is bool}
    staying |= dict.fromkeys(sorted(caches), _UNTOLD)
    is_whole = facts.is_users and not codec.opaque
    carried = attributes.keys() - altered | left_out if is_whole else left_out
    return _Split(own, carried - staying.keys(), staying, caches)


def _obstacles(attributes: dict[str, Any], facts: ClassFacts, context: Context) -> dict[str, str]:
    """The attributes that cannot move, each with the reason."""
    found = {}
    for name, value in attributes.items():
        is_handle = hooks.may_be_handle(name, value, facts.is_users)
        if reason := _HANDLE if is_handle else movable.obstacle(value, context):
            found[name] = reason
    return found


def _is_library_cache(
    name: str, attributes: dict[str, Any], facts: ClassFacts, codec: Codec
) -> bool:
    """Whether an attribute that hooks left out is one that the library will work out again."""
    if facts.author is Author.USER or not str(name).startswith("_"):
        return False
    is_librarys = codec.opaque or ("cache" in name and not facts.is_users)
    return is_librarys and type(attributes[name]) not in ATOMS


def make(context: Context, cls: Any, constructor: Callable[..., Any], args: Any) -> Any:
    """Make an object as its hooks say, less any constructor of the user's that they would call."""
    base = instances.native_base(cls)
    facts = hooks.facts(cls, context)
    nearest = next(each for each in cls.__mro__ if not context.is_users(each))
    is_inherited = facts.is_users and facts.author is Author.LIBRARY and not facts.is_readable
    if is_inherited and constructor is vars(copyreg)["__newobj__"] and "__new__" in vars(base):
        obj = base.__new__(*args)
    elif is_inherited and constructor is cls and "__new__" in vars(base):
        obj = base.__new__(cls, *args)
        if nearest.__init__ is not object.__init__:
            nearest.__init__(obj, *args)
    else:
        obj = constructor(*args)
    is_unrelated = {*cls.__mro__} & {*type(obj).__mro__} == {object}
    if is_unrelated and not cls.__module__.startswith("kcoral_"):  # Ours do that on purpose.
        problem = f"the pickle of a {cls.__name__} gives a {type(obj).__name__} in its place"
        if not context.is_restoring:
            raise Immovable(problem)
        context.warnings.append(f"Restored as something else: {problem}.")  # Or it would be lost.
    context.scratch.setdefault(make, {})[id(obj)] = obj, cls
    return obj


def fill(obj: Any, state: State) -> None:
    """Give an object the other side's state. One that was here already keeps what had stayed."""
    context = state.context
    facts = hooks.facts(type(obj), context)
    made, cls = context.scratch.get(make, {}).pop(id(obj), (None, type(obj)))
    if cls is not type(obj):  # Its hooks send another kind of object in its place.
        if state.content and any(each is not None for each in state.content):
            instances.refill(obj, state.content)
        return
    settings = {key: state.attributes.pop(key) for key in facts.settings if key in state.attributes}
    before = {} if made is obj else raw_state.read(obj, facts.fields)
    own, carried, staying, _ = _split_existing(obj, before, context)
    if state.content is None:
        _write(obj, facts, state)
    elif own and state.extra_state is not None and not _must_rebuild(own, before, staying, state):
        kept = {name: before[name] for name in before if name in staying or name in state.staying}
        altered = {name: before[name] for name in own.differences(before)[1]}
        raw_state.write(obj, facts.fields, kept | altered | state.attributes)
    else:
        for name in carried - state.attributes.keys() - state.staying.keys():
            if not name.startswith("_"):
                (instances.attributes(obj) or {}).pop(name, None)
        _rebuild(obj, facts, state)
    now = raw_state.read(obj, facts.fields) if staying or state.staying else {}
    blanked = (name for name in staying if staying[name] or type(before[name]) is bool)
    restored = {name: before[name] for name in blanked if _is_unchanged(name, now, own)}
    raw_state.update(obj, facts.fields, restored)
    native_settings.write(obj, settings)
    _report_left_behind(obj, now, state, staying)


def _report_left_behind(obj: Any, now: dict[str, Any], state: State, own: dict[str, str]) -> None:
    """Note the parts that did not come, unless this side has its `own`, or a library makes one."""
    facts = hooks.facts(type(obj), state.context)
    for name, reason in state.staying.items():
        is_internal = name.startswith("_") and not facts.is_users
        is_remade = is_internal or not hooks.is_blank(now.get(name))
        is_librarys = facts.author is Author.LIBRARY and is_remade
        if reason and name not in own and not (is_librarys or "cached_hash" in name):
            state.context.left_behind.append(LeftBehind(obj, name, reason))


def _split_existing(obj: Any, attributes: dict[str, Any], context: Context) -> _Split:
    """Split this side's copy, on which hooks may fail, as it is out of date or not filled yet."""
    with contextlib.suppress(Exception):
        if attributes:
            return _split(obj, attributes, Codecs()[type(obj)], context)
    return _Split(None, set(), {})


def _write(obj: Any, facts: ClassFacts, state: State) -> None:
    if state.shared_dict is None:
        raw_state.write(obj, facts.fields, state.attributes)
    else:
        object.__setattr__(obj, "__dict__", state.shared_dict)
        raw_state.update(obj, facts.fields, state.attributes)
    if name := state.class_attribute:
        owner = next(each for each in type(obj).__mro__ if name in vars(each))
        setattr(owner, name, state.shared_dict)
    if state.items is not None:
        raw_state.set_items(obj, state.items)


def _must_rebuild(
    own: OwnPickle, attributes: dict[str, Any], staying: dict[str, str], state: State
) -> bool:
    """Whether the hooks must run again, as the other side may have changed what only they carry.

    A hook may also work out from other attributes how far a file or an iterator has been read.
    """
    parts = (attributes[name] for name in staying)
    if any(isinstance(each, Iterator) and not getattr(each, "writable", bool)() for each in parts):
        return True
    return not hooks.is_same(own.extra_state(attributes), state.extra_state)


def _rebuild(obj: Any, facts: ClassFacts, state: State) -> None:
    """Run the hooks, and then set the attributes that they left out."""
    assert state.content
    instances.refill(obj, state.content)
    if not state.attributes:
        return
    now = raw_state.read(obj, facts.fields)
    for name, value in state.attributes.items():
        is_private = facts.author is Author.LIBRARY and str(name).startswith("_")
        if not is_private or hooks.is_blank(now.get(name)):
            raw_state.update(obj, facts.fields, {name: value})
        elif _is_worth_telling(value) and not hooks.is_same(value, now[name]):
            state.context.left_behind.append(LeftBehind(obj, name, _RESET))


def _is_worth_telling(value: Any) -> bool:
    return type(value) in ATOMS and not _DIGEST.fullmatch(str(value))


def _is_unchanged(name: str, now: dict[str, Any], own: OwnPickle | None) -> bool:
    """Whether an attribute that stayed here has come back as what the hooks put in its place."""
    given = own.content.state if own else None
    is_as_given = isinstance(given, dict) and hooks.is_same(given.get(name), now.get(name))
    return is_as_given or hooks.is_blank(now.get(name))
