"""In a Python that a cell has started: tell the worker of each file and module that is needed."""

import contextlib
import marshal
import os
import sys
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from typing import Any

from kcoral_jupyter.files import access_hook
from kcoral_jupyter.worker.children import VARIABLE, link
from kcoral_jupyter.worker.children.finder import Offer, OfferFinder

_MOST_FOLLOWED = 50


def install() -> None:
    with contextlib.suppress(OSError):  # The worker has gone.
        child = Child(os.environ[VARIABLE])
        view = child.view()
        # As in the worker, the project comes before any installed copy of its packages.
        sites = (at for at, each in enumerate(sys.path) if each.endswith("-packages"))
        first_site = next(sites, len(sys.path))
        sys.path[first_site:first_site] = [p for p in view["import_path"] if p not in sys.path]
        if view["prefix"] == sys.prefix and view["offer"][0]:
            finder = OfferFinder(lambda: Offer(*child.view()["offer"]), child.install_package)
            sys.meta_path.insert(0, finder)
        sys.meta_path.insert(0, child)
        access_hook.add(child)


class Child(access_hook.AccessListener):
    """Passes this process's use of the project on to the worker's own listeners."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._view: dict[str, Any] = {}
        self._view_stamp = (0, 0)
        self._followed = 0
        self._checks_gpu = False

    def view(self) -> dict[str, Any]:
        """What the worker has last published."""
        try:
            with access_hook.suspended(), open(f"{self._folder}/view", "rb") as file:
                found = os.fstat(file.fileno())
                if (found.st_ino, found.st_mtime_ns) != self._view_stamp:
                    self._view = marshal.loads(file.read())
                    self._view_stamp = found.st_ino, found.st_mtime_ns
        except OSError:
            if not self._view:
                raise
        return self._view

    def install_package(self, module: str) -> None:
        link.ask(self._folder, "package", module)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in ("torch", "jax") and self._view["has_gpu"] and not self._checks_gpu:
            self._checks_gpu = True
            from kcoral_jupyter.worker.gpu_check import GpuCheck  # Too slow for every start.

            return GpuCheck().start().find_spec(name, path, target)
        if path is None and name not in sys.stdlib_module_names:
            # The working directory may be gone.
            with access_hook.suspended(), contextlib.suppress(FileNotFoundError):
                self._fetch_module(name)
        return None

    def _fetch_module(self, name: str) -> None:
        places = (os.path.abspath(each) for each in sys.path if isinstance(each, str))
        if folders := list(filter(self._is_inside, places)):
            link.ask(self._folder, "module", name, folders)
        # A folder keeps the notebook's date, so Python cannot tell that its listing is outdated.
        if any(os.path.exists(f"{each}/{name}{end}") for each in folders for end in ("", ".py")):
            invalidate_caches()

    def before_access(self, place: str, is_open: bool) -> None:
        """A file that is all there is current. Data loaders use too many to ask about each."""
        is_whole = os.path.isfile(place) and not os.path.exists(f"{self._folder}/fetching")
        # The first few may be settings, which name files that a C library will open.
        if not is_whole or (is_open and self._followed < _MOST_FOLLOWED):
            self._followed += self._tell("before_access", place, is_open) and is_whole

    def before_removal(self, place: str, moved_to: str) -> None:
        self._tell("before_removal", place, moved_to and os.path.abspath(moved_to))

    def before_command(self, words: list[str], cwd: str) -> None:
        link.ask(self._folder, "access", "before_command", words, os.path.abspath(cwd))

    def before_mapping(self, place: str) -> None:
        self._tell("before_mapping", place)

    def _tell(self, method: str, place: str, *rest: object) -> bool:
        """Call a method of the worker's listeners, if the place is in the project."""
        place = os.path.abspath(place)
        if is_inside := self._is_inside(place):
            link.ask(self._folder, "access", method, place, *rest)
        return is_inside

    def _is_inside(self, place: str) -> bool:
        roots = self._view["roots"]
        return f"{place}/".startswith(roots) or f"{os.path.realpath(place)}/".startswith(roots)
