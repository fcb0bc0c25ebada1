"""Call the functions that rows of `libraries` have for moments in a process's life."""

import sys
from collections.abc import Callable
from typing import Any

from kcoral_jupyter.errors import describe
from kcoral_jupyter.namespace.process_state.libraries import ACCESSORS
from kcoral_jupyter.values.context import Context


class LibraryHooks:
    """The hooks of the libraries that are loaded. One that fails is a warning."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._prepared: set[str] = set()

    def prepare(self, name: str) -> None:
        if name not in self._prepared:
            self._prepared.add(name)
            self._call(name, ACCESSORS[name].prepare, self._context)

    def after_cell(self) -> None:
        for name in ACCESSORS.keys() & sys.modules.keys():
            self.prepare(name)  # It may have been imported before we were.
            self._call(name, ACCESSORS[name].after_cell, self._context)

    def unfinished(self) -> list[str]:
        """The libraries that would lose something if this process were killed."""
        loaded = ACCESSORS.keys() & sys.modules.keys()
        return [name for name in loaded if ACCESSORS[name].is_unfinished(sys.modules[name])]

    def finish(self) -> None:
        """Do for those what their own handlers would at a kernel's exit."""
        for name in self.unfinished():
            self._call(name, ACCESSORS[name].finish)

    def _call(self, name: str, hook: Callable[..., None] | None, *args: Any) -> None:
        try:
            if hook:
                hook(sys.modules[name], *args)
        except Exception as error:
            self._context.warnings.append(f"{name} could not be kept in step: {describe(error)}")
