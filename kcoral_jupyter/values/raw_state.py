"""Read and write what an object really holds, without running any code of its class.

That is its `__dict__`, its slots, and the content of the built-in type that it extends.
"""

import builtins
import contextlib
import ctypes
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from kcoral_jupyter.values import instances
from kcoral_jupyter.values.instances import native_base

_VALUES = (int, float, complex, str, bytes, tuple)
_SEQUENCES = (list, deque, bytearray)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_INIT_ARGUMENTS: dict[type, Any] = {
    deque: lambda obj: ((), deque.maxlen.__get__(obj)),
    property: lambda obj: (obj.fget, obj.fset, obj.fdel, obj.__doc__),
    classmethod: lambda obj: (obj.__func__,),
    staticmethod: lambda obj: (obj.__func__,),
}
_BASES = {
    object, set, frozenset, types.SimpleNamespace,
    *_VALUES, *_SEQUENCES, *_MAPPINGS, *_INIT_ARGUMENTS,
    *(c for c in vars(builtins).values() if isinstance(c, type) and issubclass(c, BaseException)),
}  # fmt: skip
_GROUP = getattr(builtins, "BaseExceptionGroup", ())
_CACHED_HASH = "__msgspec_cached_hash__"
_ERROR_FIELDS = ("args", "__cause__", "__context__")
_NOT_FIELDS = {"obj", "message", "exceptions", "__dict__", "__weakref__"}
"""Of built-in types. An `AttributeError`'s `obj` may be a whole model, and the rest are fixed."""

Fields = dict[str, Any]
"""The descriptors of the attributes that are kept outside `__dict__`, by name."""


def is_readable(cls: type) -> bool:
    """Whether this module can see all that an instance holds."""
    return native_base(cls) in _BASES


def is_only_slots(cls: type) -> bool:
    """Whether a class's base is written in C and yet holds nothing, as a msgspec struct's is."""
    base = native_base(cls)
    return bool(base.__basicsize__ == object.__basicsize__ and not base.__itemsize__)


def fields(cls: type) -> Fields:
    """A class's slots, and fields such as an exception's `errno`."""
    found = {}
    if issubclass(cls, BaseException):
        found = {name: vars(BaseException)[name] for name in _ERROR_FIELDS}
    for base in reversed(cls.__mro__):
        is_builtin = base in _BASES and base not in _INIT_ARGUMENTS
        if not (is_builtin or "__slots__" in vars(base)):
            continue
        for name, member in vars(base).items():
            is_member = isinstance(member, types.MemberDescriptorType)
            if is_member and name != _CACHED_HASH and not (is_builtin and name in _NOT_FIELDS):
                found[name] = member
    return found


def read(obj: Any, descriptors: Fields) -> dict[str, Any]:
    """All of an object's attributes, wherever they are kept."""
    found = dict(dict.items(instances.attributes(obj) or {}))
    for name, descriptor in descriptors.items():
        with contextlib.suppress(AttributeError):
            value = descriptor.__get__(obj)
            is_unset = value is None and descriptor.__objclass__ in _BASES
            if not is_unset or name in _ERROR_FIELDS:
                found[name] = value
    return found


def update(obj: Any, descriptors: Fields, values: dict[str, Any]) -> None:
    """Set some attributes."""
    named = instances.attributes(obj)
    for name, value in values.items():
        if name in descriptors:
            descriptors[name].__set__(obj, value)
        elif named is not None:
            dict.__setitem__(named, name, value)


def write(obj: Any, descriptors: Fields, values: dict[str, Any]) -> None:
    """Make these the object's only attributes, in this order."""
    for name in descriptors.keys() - values.keys():
        with contextlib.suppress(AttributeError):
            descriptors[name].__delete__(obj)
    named = instances.attributes(obj)
    if named and list(named) != [name for name in values if name not in descriptors]:
        dict.clear(named)
    update(obj, descriptors, values)


def arguments(obj: Any) -> tuple[Any, ...]:
    """The part of an object that is fixed when it is made, for `make`."""
    base = native_base(type(obj))
    if base in _VALUES:
        return tuple(base.__getnewargs__(obj))
    if base is frozenset:
        return (list(frozenset.__iter__(obj)),)
    if issubclass(base, _GROUP):
        return obj.message, obj.exceptions
    return _INIT_ARGUMENTS[base](obj) if base in _INIT_ARGUMENTS else ()


def make(cls: Any, *args: Any) -> Any:
    """An instance with no attributes and no items."""
    base = native_base(cls)
    if base not in _BASES:  # No `__new__` accepts it, and its own would run the user's code.
        assert is_only_slots(cls)
        allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
        return allocate(("PyType_GenericAlloc", ctypes.pythonapi))(cls, 0)
    obj = base.__new__(cls, *args)
    if base in _INIT_ARGUMENTS:
        base.__init__(obj, *args)
    return obj


def items(obj: Any) -> Any:
    """The content of a mutable container, or None for any other object."""
    base = native_base(type(obj))
    if base in _MAPPINGS:
        pairs = OrderedDict.items(obj) if base is OrderedDict else dict.items(obj)
        return list(pairs)
    return list(base.__iter__(obj)) if base is set or base in _SEQUENCES else None


def set_items(obj: Any, content: Any) -> None:
    """Replace a container's content with what `items` gave."""
    base = native_base(type(obj))
    base.clear(obj)
    if base in _MAPPINGS:
        for key, value in content:
            base.__setitem__(obj, key, value)
    else:
        (set.update if base is set else base.extend)(obj, content)
