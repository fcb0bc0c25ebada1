"""Notice when a remote cell uses a path that does not sync, so that the user can be told."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable

from kcoral_jupyter import formatting
from kcoral_jupyter.files import path_literals
from kcoral_jupyter.files.folder import Folder, escaped
from kcoral_jupyter.files.paths import is_hidden
from kcoral_jupyter.files.patterns import is_pattern, on_disk

_MOST = 300
# Libraries probe these by themselves.
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/bin/", "/sbin/", "/run/")
_ROUTINE = ("site-packages", "__pycache__", "ipykernel_", ".git", ".ipynb_checkpoints", ".kcoral-")


class UnsyncedPaths:
    """The places outside the project that one cell has named or used."""

    def __init__(self, folder: Folder) -> None:
        self.missed: set[str] = set()
        """Absent paths that a thread used when the notebook could not be asked."""
        self._folder = folder
        self._used: dict[str, str] = {}
        """By where each is here, how the notebook should look for it."""
        self._named: set[str] = set()
        self._misspelled: dict[tuple[str, str], str] = {}
        """By working directory and word of a command, the spelling that the copy has."""
        self._told: set[str] = set()
        self._began = 0.0

    def begin_cell(self) -> None:
        self._used.clear()
        self._named.clear()
        self._began = time.time() - 0.01  # A file's time is coarser than the clock's.

    def note_named(self, texts: Iterable[str], cwd: str) -> None:
        for place in path_literals.places(t for t in texts if "/" in t or t.startswith(".")):
            if place.startswith(("/", "~/", ".")) and len(self._named) < _MOST:
                self._named.add(self._note(os.path.join(cwd, os.path.expanduser(place))))

    def note_used(self, place: str) -> None:
        """Note a path that Python code uses. Libraries' own hidden folders are of no interest."""
        if len(self._used) >= _MOST or place.startswith(_SYSTEM):
            return
        if not is_hidden(self._as_on_laptop(place).replace("../", "")):
            self._note(place)

    def note_misspelled(self, word: str, spelling: str, cwd: str) -> None:
        """Note a word of a command that is a path only where letter case is ignored."""
        self._misspelled[os.path.abspath(cwd), word] = spelling

    def not_found(self) -> list[str]:
        """The used places that the worker lacks, for the notebook to check on its own disk."""
        return [escaped(theirs) for place, theirs in self._used.items() if self._lacks(place)]

    def warnings(self) -> list[str]:
        """Warn, once for each, of what was written there or was read too late."""
        found = []
        named = filter(None, self._named)
        places = (place for pattern in named for place in itertools.islice(on_disk(pattern), 50))
        if written := set(filter(self._was_written, places)) - self._told:
            self._told |= written
            found.append(
                f"Written on the worker only: {formatting.listed(sorted(written))}. What is "
                "outside the project does not come home, and in a sandbox it ends with the worker."
            )
        if missed := self.missed - self._told:
            self._told |= missed
            found.append(
                f"Between cells, a thread on the worker looked for {formatting.listed(missed)}, "
                "which it lacked. Send such files ahead with `%kcoral_send`."
            )
        if hints := self._take_spelling_hints():
            found.append(
                "Unlike your disk, a command on the worker tells letter case apart. If a path was "
                f"meant, write {formatting.listed(hints)}."
            )
        return found

    def _take_spelling_hints(self) -> list[str]:
        hints = set()
        while self._misspelled:
            (cwd, word), spelling = self._misspelled.popitem()
            has_new, has_old = (os.path.lexists(os.path.join(cwd, p)) for p in (word, spelling))
            if has_old or not has_new:  # Otherwise it was a rename, as by `mv a.JPG a.jpg`.
                hints.add(f"`{escaped(spelling)}` for `{escaped(word)}`")
        return sorted(hints)

    def _note(self, place: str) -> str:
        """Returns where the place is, or "" if it syncs or is the system's."""
        here = os.path.abspath(place)
        if self._folder.path_of(here) is not None or any(word in here for word in _ROUTINE):
            return ""
        if f"{here}/".startswith(_SYSTEM) or here in ("/", "/tmp"):
            return ""
        self._used[here] = self._as_on_laptop(place)
        return here

    def _as_on_laptop(self, place: str) -> str:
        """A place as the notebook would have it: from the root, from the home, or absolute."""
        here = os.path.abspath(place)
        if not os.path.isabs(place):
            return os.path.relpath(here, self._folder.root)
        home = os.path.expanduser("~")
        return f"~{here.removeprefix(home)}" if here.startswith(f"{home}/") else here

    def _lacks(self, place: str) -> bool:
        """A folder above the project is here, but without what the notebook has in it."""
        is_above = is_pattern(place) and self._folder.root.is_relative_to(os.path.dirname(place))
        return is_above or not any(on_disk(place))

    def _was_written(self, place: str) -> bool:
        with contextlib.suppress(OSError):
            is_above = self._folder.root.is_relative_to(place)
            return os.stat(place).st_mtime > self._began and not is_above
        return False
