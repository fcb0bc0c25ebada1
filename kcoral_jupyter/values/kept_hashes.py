"""Work out again a hash that an object keeps, as after `self._hash = hash(name)`.

A string's hash differs from process to process, so an object that arrived with the sender's number
would not find its equal in a dict. Its constructor must not run again. The sender therefore finds
out what was hashed: it tries the object's attributes, alone and in tuples, until one gives the
number. The receiver then hashes the same.
"""

import dis
import itertools
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType
from typing import Any

from kcoral_jupyter.values.codec import Immovable

_SMALLEST = 1 << 32
"""A hash that depends on a string is all but certain to be larger."""
_MOST_TRIED = 20_000


class _Hash:
    """Arrives as the receiver's hash of a value."""

    def __init__(self, value: Any, number: int) -> None:
        self._args = value, number

    def __reduce__(self) -> tuple[Any, ...]:
        return rehash, self._args


def rehash(value: Any, number: int) -> int:
    """A value's hash, or the sender's `number` if a cycle has left a part of it unfilled."""
    try:
        return hash(value)
    except AttributeError:
        return number


def names(cls: type, users: list[type]) -> frozenset[str]:
    """The attributes that may keep a hash, in a class whose bases `users` the user has written.

    They are those that `__hash__` or `__eq__` reads, if the class stores a result of `hash`.
    """
    readers = [each for each in (cls.__hash__, cls.__eq__) if type(each) is FunctionType]
    members = (member for base in users for member in vars(base).values())
    if readers and any(map(_may_store_hash, members)):
        return frozenset(name for each in readers for name in each.__code__.co_names)
    return frozenset()


def _may_store_hash(member: Any) -> bool:
    function = member.func if type(member) is cached_property else member
    if type(function) is not FunctionType or "hash" not in (code := function.__code__).co_names:
        return False
    stores = dis.opmap["STORE_ATTR"] in code.co_code[::2] or "__setattr__" in code.co_names
    return stores or code.co_name != "__hash__"


def replace(obj: Any, attributes: dict[str, Any], which: frozenset[str]) -> dict[str, Any]:
    """An object's attributes as they are sent. Raises `Immovable` for a hash of unknown origin."""
    sent = dict(attributes)
    for name in which & attributes.keys():
        number = attributes[name]
        if type(number) is not int or abs(number) < _SMALLEST:
            continue
        others = [value for key, value in attributes.items() if key != name]
        tried = itertools.islice(_candidates(others, type(obj)), _MOST_TRIED)
        sent[name] = next((_Hash(each, number) for each in tried if hash(each) == number), number)
        has_equals = type(type(obj).__eq__) is FunctionType
        if sent[name] is number and "hash" in name and has_equals and str in map(type, others):
            raise Immovable(f"an object whose `{name}` is a hash that holds only in its process")
    return sent


def _candidates(values: list[Any], cls: type) -> Iterator[Any]:
    """What an object with these attributes may have hashed, likeliest first."""
    parts = [form for value in values for form in _hashable_forms(value)] + [cls.__name__, cls]
    yield from parts
    for choose in (itertools.combinations, itertools.permutations):
        for size in range(1, len(values) + 2):
            yield from choose(parts, size)


def _hashable_forms(value: Any) -> list[Any]:
    """A value as it is usually hashed."""
    forms: list[Any]
    try:
        if isinstance(value, dict):
            forms = [frozenset(value.items()), tuple(sorted(value.items()))]
        elif isinstance(value, list | set):
            forms = [tuple(value), frozenset(value)]
        elif isinstance(value, str):
            forms = [*dict.fromkeys([value, value.lower()])]
        else:
            forms = [value.tobytes() if type(value).__name__ == "ndarray" else value]
        if isinstance(value, list | tuple | dict):
            forms.append(str(value))
        hash(tuple(forms))
    except TypeError:
        return []
    return forms
