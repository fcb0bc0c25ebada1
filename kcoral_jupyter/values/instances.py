"""Take an ordinary object apart as pickle would, and put the pieces into one that exists."""

import array
import contextlib
import gc
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from kcoral_jupyter.values import library

PICKLING_HOOKS = {
    "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__",
}  # fmt: skip
_INLINE_VALUES = 1 << 2
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


class Content(NamedTuple):
    """What `__reduce__` returns after the constructor and its arguments.

    `adopt` is a `__dict__` that has other referrers, and is installed instead of copied.
    """

    state: Any = None
    items: list[Any] | None = None
    pairs: list[Any] | None = None
    setter: Callable[[Any, Any], None] | None = None
    adopt: dict[str, Any] | None = None


def take_apart(obj: Any) -> tuple[Callable[..., Any], tuple[Any, ...], Content]:
    """An object's constructor, its arguments and its content, as pickle would find them."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(obj))
    cls: Any = type(obj)
    if not reducer and _getattr_confuses_pickle(cls):
        items = list(obj) if isinstance(obj, list) else None
        pairs = list(dict.items(obj)) if isinstance(obj, dict) else None
        return _make_bare, (cls,), Content((attributes(obj), _slots(obj)), items, pairs)
    reduced = reducer(obj) if reducer else cls.__reduce_ex__(obj, 5)
    if isinstance(reduced, str):
        module = pickle.whichmodule(obj, reduced)  # type: ignore[attr-defined]
        if module == "__main__":
            raise pickle.PicklingError(f"it pickles only as the name {reduced!r}")
        return library.resolve, (module, reduced), Content()
    make, args, *rest = reduced
    state, items, pairs, setter = (*rest, None, None, None, None)[:4]
    items, pairs = (None if each is None else list(each) for each in (items, pairs))
    return make, args, Content(state, items, pairs, setter)


def _getattr_confuses_pickle(cls: type) -> bool:
    """Before Python 3.11, pickle asks `__getattr__` for a `__getstate__`, and believes it."""
    if sys.version_info >= (3, 11) or not hasattr(cls, "__getattr__"):
        return False
    written = [each for each in cls.__mro__ if each not in (dict, list, object)]
    return all(is_pure_python(each) and PICKLING_HOOKS.isdisjoint(vars(each)) for each in written)


def _make_bare(cls: Any) -> Any:
    return cls.__new__(cls)


def hides_dict(obj: object) -> bool:
    """Whether the collector sees an object's attributes but not its `__dict__`, as from 3.13."""
    return sys.version_info >= (3, 13) and bool(type(obj).__flags__ & _INLINE_VALUES)


def referents(obj: object) -> list[Any]:
    """Return what an object refers to. A shared `__dict__` is given in place of its values."""
    if not hides_dict(obj) or (named := attributes(obj)) is None:
        return gc.get_referents(obj)
    holder = [named]
    del named
    is_shared = refcounts(holder)[0] > ALONE + 1
    return [type(obj), *_slots(obj).values(), *(holder if is_shared else holder[0].values())]


def refcounts(objects: Iterable[Any]) -> list[int]:
    """The reference count of each object in a container."""
    return list(map(sys.getrefcount, objects))


ALONE = refcounts([[]])[0]
"""What `refcounts` gives for an object that only the container refers to."""


def attributes(obj: object) -> dict[str, Any] | None:
    """`vars(obj)`, without waking a `__getattr__`."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def refill(obj: Any, content: Content) -> None:
    """Replace an object's content with what `take_apart` gave on the other side."""
    if content.items is not None:
        _clear(obj)
        for item in content.items:
            obj.append(item)
    if content.pairs is not None:
        _clear(obj)
        for key, value in content.pairs:
            obj[key] = value
    if content.adopt is not None:
        object.__setattr__(obj, "__dict__", content.adopt)
    elif content.setter:
        content.setter(obj, content.state)
    elif hasattr(type(obj), "__setstate__"):
        _delete_missing(obj, content.state)
        if content.state is not None:
            obj.__setstate__(content.state)
    else:
        _delete_missing(obj, content.state)
        _set_state(obj, content.state)


def update_in_place(old: Any, new: Any) -> bool:
    """Give `old` the class, items and attributes of `new`. False if its type does not allow it."""
    if type(old) is not type(new):
        try:
            object.__setattr__(old, "__class__", type(new))
        except TypeError:
            return False
    base = native_base(type(old))
    if isinstance(old, dict):
        base.clear(old)
        for key, value in base.items(new):
            base.__setitem__(old, key, value)
    elif isinstance(old, set):
        base.clear(old)
        base.update(old, new)
    elif isinstance(old, list | deque | bytearray | array.array):
        _clear(old)
        base.extend(old, new)
    elif isinstance(old, BaseException):
        old.args = new.args
    elif base.__module__ == "_ctypes":
        memoryview(old).cast("B")[:] = memoryview(new).cast("B")
    elif base.__basicsize__ != object.__basicsize__:
        return False
    _set_state(old, (attributes(new), _slots(new)))
    return True


def is_pure_python(cls: type) -> bool:
    """Whether a class itself adds nothing in C to its bases."""
    written = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return written and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def native_base(cls: Any) -> Any:
    """The nearest base that is written in C."""
    while is_pure_python(cls):
        cls = cls.__base__
    return cls


def _clear(container: Any) -> None:
    if isinstance(container, array.array):
        del container[:]
    elif isinstance(container, list | deque | bytearray | dict) and container:
        container.clear()


def _split(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Pickle's default state is a dict, or a pair of them: attributes and slots."""
    named, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    return named or {}, slots or {}


def _set_state(obj: Any, state: Any) -> None:
    named, slots = _split(state)
    if named:
        object.__getattribute__(obj, "__dict__").update(named)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def _slots(obj: object) -> dict[str, Any]:
    found = {}
    for cls in type(obj).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(obj)
    return found


def _delete_missing(obj: Any, state: Any) -> None:
    """Delete what the other side deleted, and keep what a `__getstate__` merely leaves out."""
    named = attributes(obj)
    if hasattr(type(obj), "__setstate__"):
        if not isinstance(state, dict):
            return
    elif state is None and vars(object)["__reduce__"] is not type(obj).__reduce__:
        return  # Its constructor has set them all.
    else:
        for name in _slots(obj):
            object.__delattr__(obj, name)
    incoming = _split(state)[0]
    if not named:
        return
    if not named.keys() <= incoming.keys():
        own = take_apart(obj)[2].state
        if isinstance(own, dict | tuple):
            for name in set(_split(own)[0]).difference(incoming):
                named.pop(name, None)
    if list(named) != list(incoming) and named.keys() == incoming.keys():
        named.update([(name, named.pop(name)) for name in incoming])
