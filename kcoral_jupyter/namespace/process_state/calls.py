"""Calls that a cell spells out, and that the other side must make too. They travel as settings.

- `cache_clear`. Each side has its own entries, as `lru_cache` gives no way to read them. Users
  clear a cache when its entries have become wrong, and then the other side's are wrong too.
- The registration of an importable class with an importable ABC, as `Number.register(Tensor)`.
  Neither class travels. Libraries make many such pairs as they are imported, so only those that a
  cell names are sent. The notebook's classes carry their own.
"""

import contextlib
import functools
import inspect
import sys
import uuid
from typing import Any

from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.values import library, virtual_subclasses

clearings: dict[str, str] = {}
"""For each call, as `load.cache_clear`, a mark that is new whenever a cell may have made it."""
registrations: dict[str, Any] = {}
"""The places of the ABC and of the class, by their text."""


def note(usage: CodeUsage, namespace: dict[str, Any]) -> None:
    """After some code has run, record the calls that it spells out."""
    for name, *path, last in usage.chains:
        if last == "cache_clear":
            clearings[".".join([name, *path, last])] = uuid.uuid4().hex
        elif last == "register":
            follow = functools.partial(inspect.getattr_static, default=None)
            base: Any = functools.reduce(follow, path, namespace.get(name))
            named = {id(namespace.get(each)) for each in usage.names | usage.writes}
            for cls in virtual_subclasses.registered(base):
                pair = library.locate_definition(base), library.locate_definition(cls)
                if all(pair) and (id(cls) in named or cls.__name__ in usage.words | usage.names):
                    registrations[str(pair)] = pair


def clear_caches(_: Any, values: dict[str, Any]) -> None:
    clearings.update(values)
    for call in values:
        with contextlib.suppress(AttributeError):  # Then this side has no such cache.
            clear: Any = functools.reduce(getattr, call.split("."), sys.modules["__main__"])
            clear()


def register(_: Any, values: dict[str, Any]) -> None:
    registrations.update(values)
    for base, cls in values.values():
        library.resolve(*base).register(library.resolve(*cls))
