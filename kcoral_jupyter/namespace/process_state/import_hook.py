"""Hear of imports as they happen, and make sure that `package.module` works on either side."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.patches import Patch, Patches


@dataclass(eq=False)
class ImportHook:
    """An import hook that changes nothing about what is imported. Making one installs it."""

    before_import: Callable[[str], None]
    """Called before any search for a module. It may put files in place."""
    is_watched: Callable[[ModuleSpec], bool]
    around_import: Callable[[ModuleType], AbstractContextManager[None]]
    """Entered while a watched module's code runs, on a reload too."""
    undone_with: Patches = patches.of_process

    def __post_init__(self) -> None:
        self.undone_with.insert(Patch.IMPORTS, sys, "meta_path", self, first=True)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.before_import(name)
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                # A package that is yet to be installed gets its loader only on demand.
                if vars(spec).get("loader") and self.is_watched(spec):
                    spec.loader = _NotifyingLoader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, which then sees only the real one."""

    def __init__(self, spec: ModuleSpec, hook: ImportHook) -> None:
        self._spec = spec
        self._hook = hook
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        with self._hook.around_import(module):
            self._real.exec_module(module)


def import_submodules(chains: Iterable[tuple[str, ...]], namespace: dict[str, Any]) -> None:
    """Import the submodules that a cell reaches as attributes of a package.

    After `import xml.dom.minidom` on the other side, the name `xml` alone does not suffice.
    """
    for name, *attributes in chains:
        module = namespace.get(name)
        for attribute in attributes:
            if not isinstance(module, ModuleType) or "__path__" not in vars(module):
                break
            if attribute not in vars(module):
                _try_import(f"{module.__name__}.{attribute}")
            module = vars(module).get(attribute)


def _try_import(name: str) -> None:
    with contextlib.suppress(Exception):  # If the cell does need it, it will fail with the reason.
        if not name.endswith("__") and importlib.util.find_spec(name):
            importlib.import_module(name)
