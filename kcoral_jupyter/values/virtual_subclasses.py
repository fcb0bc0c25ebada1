"""Find the abstract classes that a class is registered with, as by `Sequence.register(Rows)`.

Only the abstract class has a record of that, so all of them are searched. Python counts
registrations, and a search holds until that count changes.
"""

import abc
import functools
import weakref
from typing import Any

_kept: weakref.WeakKeyDictionary[type, set[type]] = weakref.WeakKeyDictionary()
"""The abstract classes that came with each class. Nothing else on this side may refer to them."""


def bases(cls: type) -> list[Any]:
    """The abstract classes that `cls` itself is registered with."""
    alive = (base() for base in _search(abc.get_cache_token()).get(id(cls), ()))
    return [base for base in alive if any(each is cls for each in registered(base))]


def register(cls: type, base: abc.ABCMeta) -> None:
    abc.ABCMeta.register(base, cls)  # A metaclass of the user's must not run again.
    _kept.setdefault(cls, set()).add(base)


def registered(cls: object) -> list[type]:
    """The virtual subclasses of an abstract class."""
    if not isinstance(cls, abc.ABCMeta):
        return []
    found = (ref() for ref in abc._get_dump(cls)[0])  # type: ignore[attr-defined]
    return sorted(filter(None, found), key=lambda each: each.__qualname__)


def all_classes() -> list[type]:
    """Return every class in the process. Each has one `__base__`, and so is found once."""
    classes: list[type] = [object]
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        classes += (each for each in subclasses if each.__base__ is cls)
    return classes


@functools.lru_cache(maxsize=1)
def _search(token: object) -> dict[int, list[weakref.ref[type]]]:
    """By the id of each registered class, its abstract classes. It keeps no class alive."""
    found: dict[int, list[weakref.ref[type]]] = {}
    for cls in all_classes():
        for subclass in registered(cls):
            found.setdefault(id(subclass), []).append(weakref.ref(cls))
    return found
