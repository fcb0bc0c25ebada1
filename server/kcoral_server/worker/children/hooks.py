"""In a Python that a cell has started: tell the worker of each file and module that is needed."""

import contextlib
import marshal
import os
import sys
from typing import Any

from kcoral_jupyter.files import access_hook
from kcoral_server.worker.children import VARIABLE, link
from kcoral_server.worker.packages.finder import Offer, OfferFinder

_MOST_FOLLOWED = 50


def install() -> None:
    with contextlib.suppress(OSError):  # The worker has gone.
        child = Child(os.environ[VARIABLE])
        view = child.view()
        sys.path += [each for each in view["import_path"] if each not in sys.path]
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

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None and name not in sys.stdlib_module_names:
            with contextlib.suppress(FileNotFoundError):  # The working directory may be gone.
                folders = [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
                link.ask(self._folder, "module", name, folders)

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
        roots = self._view["roots"]
        is_inside = f"{place}/".startswith(roots) or f"{os.path.realpath(place)}/".startswith(roots)
        if is_inside:
            link.ask(self._folder, "access", method, place, *rest)
        return is_inside
