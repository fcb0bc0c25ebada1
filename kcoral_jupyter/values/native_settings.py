"""The options of an object that is written in C, which its pickle may leave out.

A tokenizer's pickle, for one, has its padding but not its `encode_special_tokens`. There is no
`__dict__` to compare the pickle with. So every public attribute that can be assigned and holds a
plain value goes along, and the receiver assigns those that the pickle has not set.
"""

import contextlib
import ctypes
import sys
from types import GetSetDescriptorType
from typing import Any

from kcoral_jupyter.values import library
from kcoral_jupyter.values.codec import ATOMS

_POINTER = ctypes.sizeof(ctypes.c_void_p)


def names(cls: type) -> tuple[str, ...]:
    """The public attributes that a library's public class has setters for in C."""
    if str(cls.__module__).startswith("_") or not library.locate_definition(cls):
        return ()  # As for Cython's functions, whose class the other side could not import.
    return tuple(
        name
        for base in cls.__mro__
        if str(base.__module__).partition(".")[0] not in sys.stdlib_module_names
        for name, member in vars(base).items()
        if type(member) is GetSetDescriptorType and name[0] != "_" and _has_setter(member)
    )


def read(obj: Any, which: tuple[str, ...]) -> dict[str, Any]:
    """Return each of the named attributes that holds a plain value."""
    found = {}
    for name in which:
        with contextlib.suppress(Exception):
            if type(value := getattr(obj, name)) in ATOMS:
                found[name] = value
    return found


def write(obj: Any, settings: dict[str, Any]) -> None:
    """Assign the settings that differ."""
    for name, own in read(obj, tuple(settings)).items():
        if own != settings[name]:
            setattr(obj, name, settings[name])


def _has_setter(member: GetSetDescriptorType) -> bool:
    """Python tells this only by an assignment, which would change the original.

    A descriptor ends in a pointer to a `PyGetSetDef`, whose third field is the setter.
    """
    last_field = id(member) + GetSetDescriptorType.__basicsize__ - _POINTER
    definition = ctypes.c_size_t.from_address(last_field).value
    return bool(ctypes.c_size_t.from_address(definition + 2 * _POINTER).value)
