"""The state of the user's own modules, which each side runs for itself.

What a module assigned as it ran stays as each side computed it, so `DEVICE = "cuda" if … else
"cpu"` is right on both, apart from its `one_offs`. What has happened to it since travels:

- What cells assign on it or on its classes, as in `config.lr = 0.1`, goes in one of the `mirrors`.
  So does a registry, once it holds something that the notebook has defined.
- How often it has run, and changes in place to its data, go as its settings. Only small data is
  watched, since it is pickled at every turn.
"""

import contextlib
import functools
import gc
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from kcoral_jupyter import environ
from kcoral_jupyter.files import path_literals
from kcoral_jupyter.namespace.mirrors import ATTRIBUTE, Deleted, Place
from kcoral_jupyter.namespace.process_state import one_offs
from kcoral_jupyter.values import instances, pickling
from kcoral_jupyter.values.context import Context

RUNS = "__runs__"
_ONE_OFFS = "__one_offs__"
_LIMIT = 64 << 10
_ABSENT = object()
_MOST_SEARCHED = 2000
_NOT_DATA = (ModuleType, Enum, classmethod, functools.cached_property)


class UserModules:
    """Reads and writes the modules' settings, and copies assignments to and from the namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.runs: Counter[str] = Counter()
        """How often each module has run in this process."""
        self.texts: dict[str, set[str]] = {}
        """The strings in each module, which may name files."""
        self.modified: dict[str, float] = {}
        """When each module's file had last been changed, as the module ran."""
        self._namespace = namespace
        self._as_imported: dict[str, dict[str, Any]] = {}
        self._one_offs: dict[str, dict[str, bytes]] = {}
        self._seen: dict[ModuleType, dict[str, Any]] = {}
        self._registries: set[str] = set()

    def note_run(self, module: ModuleType, context: Context) -> None:
        """Take a module that has run as the baseline. A reload discards earlier assignments."""
        name = module.__name__
        self.runs[name] += 1
        self._seen[module] = _by_mirror(module)
        if self.runs[name] > 1:
            for mirror in list(self._namespace):
                if isinstance(mirror, str) and mirror.startswith(f"{ATTRIBUTE}{name}:"):
                    del self._namespace[mirror]
                    self._registries.discard(mirror)
        file = Path(module.__file__ or "")
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):  # It has changed since.
            self.modified[name] = file.stat().st_mtime
            source = importlib.util.decode_source(file.read_bytes()) if file.suffix == ".py" else ""
            self.texts[name] = path_literals.literals(source)
            self._one_offs[name] = _read_one_offs(module, source, context)
        self._as_imported[name] = _read_data(module, context)

    # Settings

    def baseline(self, name: str) -> dict[str, Any]:
        """The settings that importing a module gives any process."""
        return self._as_imported[name] | {RUNS: self.runs[name]}

    def read(self, name: str, module: ModuleType, context: Context) -> dict[str, Any]:
        values = _read_data(module, context)
        if pickles := self._one_offs.get(name):
            values[_ONE_OFFS] = pickles
        return values | {RUNS: self.runs[name]}

    def write(self, module: ModuleType, values: dict[str, Any], context: Context) -> None:
        """Reload a module if the other side has, and update its data in place."""
        if RUNS in values:
            importlib.reload(module)
        pickles = values.get(_ONE_OFFS)
        if pickles and pickles != self._one_offs.get(module.__name__):
            self._one_offs[module.__name__] = pickles
            _write_one_offs(module, pickles, context)
            self._seen[module] = _by_mirror(module)  # No cell has assigned these.
        current = dict(attributes(module))
        for path in filter(current.__contains__, values):
            old = current[path]
            new = pickling.Unpickler(values[path], (), context).load()
            if type(old) is type(new) and old is not new:
                instances.update_in_place(old, new)

    # Mirrors

    def rebase(self) -> None:
        """Take a new baseline after `%autoreload`, which patches the other side's modules too."""
        self._seen = {module: _by_mirror(module) for module in self._seen}

    def publish(self) -> None:
        """After a cell, mirror in the namespace each attribute that it assigned or deleted."""
        for module, seen in list(self._seen.items()):
            now = self._seen[module] = _by_mirror(module)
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
    if callable(value) or isinstance(value, _NOT_DATA):
        return False
    return isinstance(value, dict | list | set) or instances.attributes(value) is not None


def _by_mirror(module: ModuleType) -> dict[str, Any]:
    return {f"{ATTRIBUTE}{module.__name__}:{path}": value for path, value in attributes(module)}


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


class _DataOnly:
    """A numbering that refuses the notebook's functions and classes, which must not be copied."""

    has_containers = False

    def number(self, obj: object, *, insist: bool = False) -> None:
        if insist and callable(obj):
            raise pickling.TooLarge


def _read_data(module: ModuleType, context: Context) -> dict[str, Any]:
    """Each attribute that is small, mutable data, pickled."""
    pickler = pickling.ObjectPickler(context, _DataOnly())
    found = {}
    for path, value in attributes(module):
        if is_mutable_data(value):
            with contextlib.suppress(Exception, pickling.TooLarge):
                codec = pickler.codecs[type(value)]
                if not (codec.bulky or codec.reference(value, context)):
                    found[path] = pickler.dumps(value, limit=_LIMIT)
    return found


def _read_one_offs(module: ModuleType, source: str, context: Context) -> dict[str, bytes]:
    """The pickles of a module's small one-off values, by path, less those that hold a secret."""
    pickler = pickling.ObjectPickler(context, _DataOnly())
    found = {}
    for path in one_offs.find(module, source):
        with contextlib.suppress(Exception, pickling.TooLarge):
            value = functools.reduce(getattr, path.split("."), module)
            if not callable(value):
                found[path] = pickler.dumps(value, limit=_LIMIT)
    secrets = list(map(os.fsencode, environ.recognisable_secrets().values())) if found else []
    return {path: data for path, data in found.items() if not any(s in data for s in secrets)}


def _write_one_offs(module: ModuleType, pickles: dict[str, bytes], context: Context) -> None:
    for path, data in pickles.items():
        *classes, name = path.split(".")
        owner = functools.reduce(getattr, classes, module)
        old = getattr(owner, name, None)
        new = pickling.Unpickler(data, (), context).load()
        is_container = isinstance(old, dict | list | set) and type(old) is type(new)
        if not (is_container and instances.update_in_place(old, new)):
            setattr(owner, name, new)
