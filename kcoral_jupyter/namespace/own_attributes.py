"""Attributes that cells assign on the user's own modules and their classes: `config.lr = 0.1`.

Each is mirrored in the namespace under a name that no code can spell, and then travels as any
name does. What a module assigned as it ran stays as each side computed it, so
`DEVICE = "cuda" if … else "cpu"` is right on both.
"""

import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

PREFIX = "_attribute "
_ABSENT = object()


class Deleted:
    pass


def is_mirror(name: str) -> bool:
    return name.startswith(PREFIX)


def module_of(name: str) -> str:
    return name.removeprefix(PREFIX).partition(":")[0]


class OwnAttributes:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._seen: dict[ModuleType, dict[str, Any]] = {}

    def ran(self, module: ModuleType, again: bool) -> None:
        self._seen[module] = dict(_attributes(module))
        mirrors = [
            name for name in self._namespace if again and isinstance(name, str) and is_mirror(name)
        ]
        for name in mirrors:
            if module_of(name) == module.__name__:
                del self._namespace[name]

    def rebase(self) -> None:
        """`%autoreload` has patched modules, as it does on the other side too."""
        self._seen = {module: dict(_attributes(module)) for module in self._seen}

    def publish(self) -> None:
        for module, seen in list(self._seen.items()):
            now = self._seen[module] = dict(_attributes(module))
            for name in now.keys() | seen.keys():
                if now.get(name, _ABSENT) is not seen.get(name, _ABSENT):
                    self._namespace[name] = now.get(name, Deleted)

    def apply(self, names: Iterable[str]) -> None:
        for name in filter(self._namespace.__contains__, names):
            owner = module = importlib.import_module(module_of(name))
            value, seen = self._namespace[name], self._seen.setdefault(module, {})
            if seen.get(name, Deleted) is value:
                continue
            cls, _, attribute = name.partition(":")[2].rpartition(".")
            owner = getattr(module, cls) if cls else module
            if value is Deleted:
                delattr(owner, attribute)
                del seen[name]
            else:
                setattr(owner, attribute, value)
                seen[name] = value


def _attributes(module: ModuleType) -> Iterator[tuple[str, Any]]:
    start = f"{PREFIX}{module.__name__}:"
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield start + name, value
        if isinstance(value, type) and (value.__module__, value.__name__) == (
            module.__name__,
            name,
        ):
            own = ((key, each) for key, each in vars(value).items() if not key.endswith("_"))
            yield from ((f"{start}{name}.{key}", each) for key, each in own)
