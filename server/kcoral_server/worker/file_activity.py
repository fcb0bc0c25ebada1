"""When a session's code may be writing in the copy, and where there are signs that it does."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kcoral_jupyter.files import open_files, path_literals, patterns, private_names
from kcoral_jupyter.files.folder import Folder, root_of
from kcoral_jupyter.files.paths import is_transient, parents
from kcoral_jupyter.wire.files import ELSEWHERE
from kcoral_server.ipc import run_marks
from kcoral_server.worker.leftovers import Leftovers

_GRACE = 2.0
_LONGEST_CHAIN = 20


class OtherRuns(NamedTuple):
    """The runs of the copy's other workers, by the prefix of the folder that they can write in."""

    live: set[str]
    died_at: dict[str, float]
    """When the last of those that died while running did so, in seconds."""
    dead_marks: list[Path]


class Activity:
    """This worker's runs. A run lasts from a cell's start until nothing that it started is left.

    Signs are gathered for one run: what its code names, moves, and opens for writing.
    """

    def __init__(self, folder: Folder, record: Path) -> None:
        self.is_running = False
        self.has_run_a_command = False
        self._leftovers = Leftovers()
        self._folder = folder
        self._record = record
        self._marks: dict[str, BinaryIO] = {}
        """This worker's, by name."""
        self._runs_until = -math.inf
        self._written: set[str] = set()
        """These are never forgotten, as a handle may be used in a later run."""
        self._named: set[str] = set()
        self._named_patterns: set[str] = set()
        self._removed: dict[str, str] = {}
        """What Python code has deleted or moved, each with any new path."""
        self._has_forked = False
        self._named_beside_mv: set[str] = set()
        self._mv_leads_elsewhere = False
        self.place_marks()
        os.register_at_fork(before=lambda: setattr(self, "_has_forked", True))

    # Runs

    def start(self) -> None:
        if not self.is_running:
            self.is_running = True
            self._leftovers.begin()
            self._set_marks()

    def extend(self) -> None:
        """Have the run last a moment longer, for code that runs outside any cell or thread."""
        self._runs_until = time.monotonic() + _GRACE

    def goes_on(self) -> bool:
        """Whether something may still write, though no cell is running."""
        return self._leftovers.exist() or time.monotonic() < self._runs_until

    def stop(self) -> None:
        self.is_running = False
        for signs in (self._named, self._named_patterns, self._removed, self._named_beside_mv):
            signs.clear()
        self._mv_leads_elsewhere = self._has_forked = self.has_run_a_command = False
        self._set_marks()

    def place_marks(self) -> None:
        """Make this worker's marks, at its start and after the record has been lost."""
        for name, mark in self._marks.items():
            mark.close()
            with contextlib.suppress(OSError):
                (self._record / name).unlink()
        self._marks = {}
        for root in self._folder.roots:
            name = run_marks.new_name(root, os.getpid())
            with contextlib.suppress(OSError):
                mark = self._marks[name] = open(self._record / name, "xb")  # noqa: SIM115
                fcntl.lockf(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._set_marks()

    def others(self) -> OtherRuns:
        found = OtherRuns(set(), {}, [])
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = os.listdir(self._record)
        if not self._marks.keys() <= set(names):
            self.place_marks()
        for name in names:
            is_anothers = name.startswith(run_marks.PREFIX) and name not in self._marks
            if is_anothers and run_marks.root_of(name) in self._folder.roots:
                with contextlib.suppress(OSError):
                    _read_mark(self._record / name, found)
        return found

    def _set_marks(self) -> None:
        for mark in self._marks.values():
            with contextlib.suppress(OSError):
                run_marks.set_running(mark.fileno(), self.is_running)

    # Signs

    def note_write(self, path: str) -> None:
        self._written.add(path)

    def note_removal(self, path: str, moved_to: str) -> None:
        """Note that Python code deletes a path, or moves it to a place."""
        self._removed[path] = moved_to and self._syncing_path(moved_to)

    def note_named(self, paths: Iterable[str]) -> None:
        """Note paths and patterns in the cell's strings, which C code may have been given."""
        for path in paths:
            if not path_literals.is_listing(path):
                self._named.add(path)
                self._named_patterns.update([path] if patterns.is_pattern(path) else ())

    def note_command(self, texts: Iterable[str], cwd: str) -> None:
        """Note what `mv` is given. A move to another disk shows only as a deletion."""
        words = {word for text in texts for word in (text, *text.split())}
        if "mv" in words:
            self._named_beside_mv |= path_literals.inside(self._folder, words, cwd)
            places = (os.path.join(cwd, os.path.expanduser(word)) for word in words)
            self._mv_leads_elsewhere |= ELSEWHERE in map(self._syncing_path, places)

    def has_signs_of(self, path: str) -> bool:
        """Whether this process's code is known to have written at a path, or to have its name."""
        # SQLite adds `-wal` and the like to a database's name.
        written = self._written.intersection([*parents(path), path, path.rpartition("-")[0]])
        if written or any(map(self.is_named, [*parents(path), path])):
            return True
        if any(patterns.overlap(path, each) for each in list(self._named_patterns)):
            return True
        place = self._folder.place(path)
        with contextlib.suppress(OSError):  # It may have been written by another of its names.
            return os.lstat(place).st_nlink > 1 or place in open_files.open_here()
        return False

    def is_named(self, path: str) -> bool:
        return path in self._named

    def has_removed(self, path: str) -> bool:
        """Whether Python code has deleted or moved a path, or a folder above it."""
        return any(each in self._removed for each in (root_of(path), *parents(path), path))

    def may_write_unseen(self) -> bool:
        return self.has_run_a_command or self._leftovers.has_run_a_program()

    def may_delete_unseen(self) -> bool:
        """A forked process, such as a `DataLoader`'s, tells of what it deletes."""
        return self.has_run_a_command or (self.may_write_unseen() and not self._has_forked)

    def may_have_moved(self, path: str) -> bool:
        return any(patterns.overlap(path, each) for each in list(self._named_beside_mv))

    def destination(self, path: str) -> str:
        """Where a path that has gone is known to have been moved, or "" if it is not."""
        if self._mv_leads_elsewhere and self.may_have_moved(path):
            return ELSEWHERE
        found = path
        for _ in range(_LONGEST_CHAIN):
            moved = next((p for p in [found, *parents(found)] if self._removed.get(p)), None)
            if moved is None:
                break
            if self._removed[moved] == ELSEWHERE:
                return ELSEWHERE
            found = self._removed[moved] + found.removeprefix(moved)
            if self._folder.exists(found):
                return found
        return ""

    def _syncing_path(self, place: str) -> str:
        """The path for a place, or `ELSEWHERE` if the copy's index would never see it."""
        above, name = os.path.split(os.path.abspath(place))
        path = self._folder.path_of(os.path.join(os.path.realpath(above), name))
        if path is None or private_names.is_tooling(path) or is_transient(path):
            return ELSEWHERE
        return path


def _read_mark(mark: Path, runs: OtherRuns) -> None:
    root = run_marks.root_of(mark.name)
    with open(mark, "rb") as file:
        found = os.fstat(file.fileno())
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # Its worker holds the lock, and so is alive.
            if run_marks.is_running(found):
                runs.live.add(root)
            return
    runs.dead_marks.append(mark)
    if run_marks.is_running(found):
        runs.died_at[root] = max(found.st_mtime, runs.died_at.get(root, 0))
