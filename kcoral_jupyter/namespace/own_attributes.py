"""Find what cells assign on the user's own modules and their classes, as in `config.lr = 0.1`.

Each assigned value travels in one of the `mirrors`. What a module assigned as it ran stays as each
side computed it, so `DEVICE = "cuda" if … else "cpu"` is right on both. A registry is mirrored too,
once the registry holds something that the notebook has defined.
"""

import gc
import importlib
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from kcoral_jupyter.namespace.mirrors import ATTRIBUTE, Deleted, Place
from kcoral_jupyter.values import instances

_ABSENT = object()
_MOST_SEARCHED = 2000


class OwnAttributes:
    """Copies assigned attributes between the user's modules and the namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._seen: dict[ModuleType, dict[str, Any]] = {}
        self._registries: set[str] = set()

    def module_ran(self, module: ModuleType, again: bool) -> None:
        """Take a module's attributes as the baseline. A reload discards earlier assignments."""
        self._seen[module] = dict(_attributes(module))
        if again:
            for name in list(self._namespace):
                if isinstance(name, str) and name.startswith(f"{ATTRIBUTE}{module.__name__}:"):
                    del self._namespace[name]
                    self._registries.discard(name)

    def rebase(self) -> None:
        """Take a new baseline after `%autoreload`, which patches the other side's modules too."""
        self._seen = {module: dict(_attributes(module)) for module in self._seen}

    def publish(self) -> None:
        """After a cell, mirror in the namespace each attribute that it assigned or deleted."""
        for module, seen in list(self._seen.items()):
            now = self._seen[module] = dict(_attributes(module))
            for name in now.keys() | seen.keys():
                if now.get(name, _ABSENT) is not seen.get(name, _ABSENT):
                    self._namespace[name] = now.get(name, Deleted)
                elif name not in self._registries and _holds_notebook_code(now[name]):
                    self._registries.add(name)
                    self._namespace.setdefault(name, now[name])

    def apply(self, names: Iterable[str]) -> None:
        """Before a cell, set on the modules the attributes that these names mirror."""
        for name in filter(self._namespace.__contains__, names):
            place = Place.of(name)
            module = importlib.import_module(place.module)
            value = self._namespace[name]
            seen = self._seen.setdefault(module, {})
            if seen.get(name, Deleted) is value:
                continue
            place.write(value)
            if value is Deleted:
                del seen[name]
                continue
            if _holds_notebook_code(value):
                self._registries.add(name)
                if is_mutable_data(seen.get(name)):
                    self._replace_aliases(seen[name], value)
            seen[name] = value

    def _replace_aliases(self, old: Any, new: Any) -> None:
        """Give a registry that has arrived to the modules that had imported the old one."""
        for module, seen in self._seen.items():
            for name in [name for name, value in vars(module).items() if value is old]:
                vars(module)[name] = seen[f"{ATTRIBUTE}{module.__name__}:{name}"] = new


def attributes(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A module's attributes and those of its classes, by paths such as `Config.lr`."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield name, value
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        if is_own_class and value.__name__ == name:
            own = ((key, each) for key, each in vars(value).items() if not key.endswith("_"))
            yield from ((f"{name}.{key}", each) for key, each in own if key != "_abc_impl")


def is_mutable_data(value: object) -> bool:
    if callable(value) or isinstance(value, ModuleType | Enum | classmethod | cached_property):
        return False
    return isinstance(value, dict | list | set) or instances.attributes(value) is not None


def _attributes(module: ModuleType) -> Iterator[tuple[str, Any]]:
    return ((f"{ATTRIBUTE}{module.__name__}:{path}", value) for path, value in attributes(module))


def _holds_notebook_code(value: Any) -> bool:
    """Whether data has a class or function of the notebook's near its top, or such an instance."""
    level = [value] if is_mutable_data(value) and type(value).__module__ != "logging" else []
    for _ in range(4):
        level = gc.get_referents(*level)[:_MOST_SEARCHED]
        kinds = type | FunctionType
        if any(each.__module__ == "__main__" for each in level if issubclass(type(each), kinds)):
            return True
        level = [each for each in level if not issubclass(type(each), kinds | ModuleType)]
    return False
