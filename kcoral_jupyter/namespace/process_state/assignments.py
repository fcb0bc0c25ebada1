"""Find assignments into installed modules, such as `torch.backends.cudnn.benchmark = True`.

A library is too large to scan. So the cell's code says where to look, and the values before and
after the cell say whether anything happened. An assigned value travels in one of the `mirrors`.
"""

import contextlib
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import MethodType, ModuleType
from typing import Any

from kcoral_jupyter.errors import describe
from kcoral_jupyter.namespace.analysis.bytecode import Target
from kcoral_jupyter.namespace.mirrors import SETTING, Deleted, Place, follow
from kcoral_jupyter.values import hooks, library
from kcoral_jupyter.values.context import Context

_NOT_SENT = re.compile(
    r"__main__:|os:\.environ|matplotlib(\.\w+)?:\.rcParams|sys:\.(std|path|meta_path|\w+hook)"
    r"|wandb:\.(config|summary|run)\b"
)
"""What is each process's own, or is carried in another way."""
_HAVE_HOOK_TABLES = "torch.nn.modules.module", "torch.optim.optimizer"
_UNKNOWN = object()
_PATCHES = Place("unittest.mock", ("._patch", "._active_patches"))
"""Mock's list of started patches. It travels too, since `stop` undoes only what is on it."""


class Assignments:
    """Copies assigned values between installed modules and the namespace."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._targets: set[Target] = set()
        self._before: dict[Place, Any] = {}
        self._mirrored: dict[Place, Any] = {}
        """Each place that has a mirror, with what it held when it was last read or written."""
        self._earlier_patches: list[Any] | None = None
        """While a cell runs, the mock patches that it did not start."""
        self.awaited: dict[str, set[str]] = {}
        """By module, the mirrors that have arrived before it was imported."""

    def watch(self, targets: Iterable[Target], has_run: bool = False) -> None:
        """Look at what some code may assign, which is about to run unless it `has_run`."""
        self._earlier_patches = [] if has_run else _started_patches()
        new = set(targets) - self._targets
        self._targets |= new
        if not has_run:
            for place in filter(None, map(self._locate, new)):
                self._before.setdefault(place, place.read())

    def publish(self) -> None:
        """After a cell, mirror what it assigned, and whatever has changed that has a mirror."""
        known = self._before | self._mirrored
        assigned = filter(None, map(self._locate, self._targets))
        for place in {*assigned, *_filled_hook_tables(), *self._patched(), *self._mirrored}:
            value = place.read()
            old = known.get(place, Deleted if value is Deleted else _UNKNOWN)
            if not _is_same(value, old):
                self._note(place, value)
                self._context.namespace[place.setting] = value
        self._targets.clear()
        self._before.clear()
        self._earlier_patches = None

    def publish_all(self) -> None:
        """For a new peer, bind again the mirrors that `%reset` or a lost worker took away."""
        for place, value in self._mirrored.items():
            self._context.namespace.setdefault(place.setting, value)

    def apply(self, mirrors: Iterable[str]) -> None:
        """Assign what these names mirror, now or when its module is imported."""
        namespace = self._context.namespace
        for name in filter(namespace.__contains__, mirrors):
            place = Place.of(name)
            if place.module not in sys.modules:
                self.awaited.setdefault(place.module, set()).add(name)
                continue
            try:
                if not _is_same(place.read(), namespace[name]):
                    place.write(namespace[name])
            except Exception as error:
                self._context.warnings.append(f"`{place}` could not be set: {describe(error)}")
            self._note(place, place.read())

    def _note(self, place: Place, value: Any) -> None:
        self._mirrored[place] = value
        self._context.reassigned.add((place.module, "".join(place.steps)[1:]))

    def _patched(self) -> Iterator[Place]:
        """The places that the cell has assigned through `mock.patch(…).start()`."""
        if self._earlier_patches is None:
            return
        for started in set(_started_patches()).difference(self._earlier_patches):
            yield _PATCHES
            for patch in started, *getattr(started, "additional_patchers", ()):
                owner = _place_of(getattr(patch, "target", None), self._context, is_first=True)
                if owner and not self._context.is_own(sys.modules[owner.module]):
                    yield Place(owner.module, (*owner.steps, f".{patch.attribute}"))

    def _locate(self, target: Target) -> Place | None:
        """Where a target is, from the last module or class on the way. None if it is the user's."""
        context = self._context
        name, *steps = target
        place = None
        with contextlib.suppress(Exception):  # The statement has not run, or has failed.
            obj = context.namespace[name]
            for index, step in enumerate(steps):
                if start := _place_of(obj, context, is_first=not index):
                    place = Place(start.module, (*start.steps, *steps[index:]))
                if not place or index == len(steps) - 1:
                    break
                obj = follow(obj, step)
        if place is None or context.is_own(sys.modules[place.module]):
            return None
        return None if _NOT_SENT.match(place.setting.removeprefix(SETTING)) else place


def _filled_hook_tables() -> list[Place]:
    """torch's tables of the hooks for all modules or optimisers, which a call fills."""
    modules = filter(None, map(sys.modules.get, _HAVE_HOOK_TABLES))
    return [
        Place(module.__name__, (f".{name}",))
        for module in modules
        for name, table in vars(module).items()
        if name.startswith("_global_") and type(table) is OrderedDict and table
    ]


def _started_patches() -> list[Any]:
    """The patches of `unittest.mock` that have been started and not stopped."""
    patches = _PATCHES.read() if _PATCHES.module in sys.modules else None
    return list(patches) if isinstance(patches, list) else []


def _place_of(obj: Any, context: Context, is_first: bool) -> Place | None:
    """Where a module or a library's class is found. A variable may also hold its singleton."""
    if isinstance(obj, ModuleType):
        return Place(obj.__name__, ()) if obj.__name__ in sys.modules else None
    if isinstance(obj, type):
        found = library.locate_definition(obj)
    else:
        found = library.locate_instance(obj, context) if is_first else None
    return Place(found[0], tuple(f".{each}" for each in found[1].split("."))) if found else None


def _is_same(one: Any, other: Any) -> bool:
    """Whether two reads gave the same. An equal list is another list, with other aliases."""
    if type(one) is type(other) is MethodType:
        return bool(one == other)
    return one is other or (not isinstance(one, list | dict) and hooks.is_same(one, other))
