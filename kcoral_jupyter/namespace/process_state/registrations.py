"""Registrations of an importable class with an importable ABC, as `Number.register(Tensor)`.

Neither class travels, so the pair is a setting. Libraries make many such pairs as they are
imported, so only those that a cell spells out are sent. The notebook's classes carry their own.
"""

import functools
import inspect
from typing import Any

from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.values import library, virtual_subclasses

pairs: dict[str, Any] = {}
"""The places of the ABC and of the class, by their text."""


def note(usage: CodeUsage, namespace: dict[str, Any]) -> None:
    """After some code has run, record the registrations that it names."""
    for name, *path, last in usage.chains:
        if last != "register":
            continue
        follow = functools.partial(inspect.getattr_static, default=None)
        base: Any = functools.reduce(follow, path, namespace.get(name))
        named = {id(namespace.get(each)) for each in usage.names | usage.writes}
        for cls in virtual_subclasses.registered(base):
            pair = library.locate_definition(base), library.locate_definition(cls)
            if all(pair) and (id(cls) in named or cls.__name__ in usage.words | usage.names):
                pairs[str(pair)] = pair


def write(_: Any, values: dict[str, Any]) -> None:
    pairs.update(values)
    for base, cls in values.values():
        library.resolve(*base).register(library.resolve(*cls))
