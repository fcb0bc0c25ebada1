"""When a session's code may be writing in the copy, and where there are signs that it does.

Workers that share a copy must not take each other's results for damage, and may be in sandboxes
that hide their processes. So each worker holds a lock on a file in the record, its *mark*, and
writes the signs of its run there. A mark that has signs is of a run. If anyone can lock it, its
worker has died, and the mark's time says when. `run_marks` has the format.
"""

import contextlib
import enum
import fcntl
import math
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from kcoral_jupyter.files import open_files, path_literals, patterns, private_names
from kcoral_jupyter.files.folder import Folder, root_of
from kcoral_jupyter.files.messages import ELSEWHERE
from kcoral_jupyter.files.paths import is_transient, parents
from kcoral_jupyter.files.worker.leftovers import Leftovers
from kcoral_jupyter.worker.ipc import run_marks

_GRACE = 2.0
_LONGEST_CHAIN = 20


class Sign(enum.Enum):
    """What the code has done with a path."""

    WROTE = "wrote"
    """Python code has opened the path for writing."""
    REMOVED = "removed"
    """Python code has deleted the path, or moved it away."""
    NAMED = "named"
    """A string has the path or a pattern for it, which C code or a program may have been given."""
    RAN_COMMAND = "ran a command"
    """This sign has no path, since a command may write anywhere."""


_LINE = msgspec.json.Decoder(tuple[Sign, str])


class Signs:
    """Where one run may have written: the paths for which there is each kind of sign."""

    def __init__(self) -> None:
        self.paths: dict[Sign, set[str]] = {sign: set() for sign in Sign}
        self._patterns: list[str] = []

    def add(self, sign: Sign, path: str) -> bytes:
        """Note a sign. Returns the line by which `read` learns of it, unless it is known."""
        if path in self.paths[sign]:
            return b""
        self.paths[sign].add(path)
        if sign is Sign.NAMED and patterns.is_pattern(path):
            self._patterns.append(path)
        return msgspec.json.encode((sign, path)) + b"\n"

    def read(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # The last may be half written.
                self.add(*_LINE.decode(line))

    def has(self, sign: Sign, path: str) -> bool:
        """Whether there is such a sign for a path, or for a folder above it."""
        return not self.paths[sign].isdisjoint([root_of(path), *parents(path), path])

    def point_to(self, path: str) -> bool:
        """Whether the code is known to have written at a path, or to have its name."""
        database = path.rpartition("-")[0]  # SQLite adds `-wal` and the like to its name.
        if any(self.has(sign, path) for sign in (Sign.WROTE, Sign.REMOVED, Sign.NAMED)):
            return True
        is_matched = any(patterns.overlap(path, each) for each in self._patterns)
        return is_matched or (bool(database) and database in self.paths[Sign.WROTE])


class OtherRuns(NamedTuple):
    """The runs of the copy's other workers, by the prefix of the folder that they can write in."""

    live: set[str]
    died_at: dict[str, float]
    """When a worker last died in the midst of a run, in seconds."""
    dead_marks: list[Path]
    lines: list[bytes]
    """The signs of the other workers' runs, live or dead."""


class Activity:
    """This worker's runs. A run lasts from a cell's start until nothing that it started is left.

    Signs are gathered for one run: what its code names, moves, and opens for writing.
    """

    def __init__(self, folder: Folder, record: Path) -> None:
        self.is_running = False
        self.had_programs = False
        """Whether a program was left when `goes_on` was last asked."""
        self.signs = Signs()
        self._leftovers = Leftovers()
        self._folder = folder
        self._record = record
        self._marks: dict[str, BinaryIO] = {}
        """This worker's, by name."""
        self._runs_until = -math.inf
        self._written: set[str] = set()
        """This outlasts a run, as a handle may be used in a later one."""
        self._moves: dict[str, str] = {}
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
        self.had_programs = self._leftovers.has_programs()
        is_extended = time.monotonic() < self._runs_until
        return self.had_programs or is_extended or self._leftovers.has_threads_or_tasks()

    def stop(self) -> None:
        self.is_running = False
        self.signs = Signs()
        self._moves = {}
        self._named_beside_mv = set()
        self._mv_leads_elsewhere = self._has_forked = False
        self._set_marks()

    def forget_commands(self) -> None:
        """Have the commands of a prolonged run count no longer, once their programs have ended."""
        if self.signs.paths[Sign.RAN_COMMAND]:
            self.signs.paths[Sign.RAN_COMMAND].clear()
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
                mark = self._marks[name] = open(self._record / name, "ab")  # noqa: SIM115
                fcntl.lockf(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._set_marks()

    def others(self) -> OtherRuns:
        found = OtherRuns(set(), {}, [], [])
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = os.listdir(self._record)
        # A purge may have deleted a mark, or the folder just as one was to be made.
        if len(self._marks.keys() & names) < len(self._folder.roots):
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
                os.ftruncate(mark.fileno(), 0)
        if self.is_running:
            again = Signs()
            lines = [again.add(s, p) for s in Sign for p in list(self.signs.paths[s])]
            self._publish(run_marks.HEADER + b"".join(lines))

    def _publish(self, lines: bytes) -> None:
        if lines and self.is_running:
            for mark in list(self._marks.values()):
                with contextlib.suppress(OSError, ValueError):
                    run_marks.append(mark.fileno(), lines)

    # Signs

    def note(self, sign: Sign, path: str = "", moved_to: str = "") -> None:
        """Note what the code is about to do. `moved_to` is the place that a removal leads to."""
        if sign is Sign.WROTE:
            self._written.add(path)
        elif sign is Sign.REMOVED:
            self._moves[path] = moved_to and self._syncing_path(moved_to)
        self._publish(self.signs.add(sign, path))

    def note_named(self, paths: Iterable[str]) -> None:
        named = (path for path in paths if path and not path_literals.is_listing(path))
        self._publish(b"".join(self.signs.add(Sign.NAMED, path) for path in named))

    def note_command(self, texts: Iterable[str], cwd: str) -> None:
        """Note what `mv` is given. A move to another disk shows only as a deletion."""
        words = {word for text in texts for word in (text, *text.split())}
        if "mv" in words:
            self._named_beside_mv |= path_literals.inside(self._folder, words, cwd)
            places = (os.path.join(cwd, os.path.expanduser(word)) for word in words)
            self._mv_leads_elsewhere |= ELSEWHERE in map(self._syncing_path, places)

    def may_hold(self, path: str) -> bool:
        """Whether this process may have a handle on a file, from any run and by any name."""
        if path in self._written or path.rpartition("-")[0] in self._written:
            return True
        place = self._folder.place(path)
        with contextlib.suppress(OSError):
            found = os.lstat(place)
            has_other_names = stat.S_ISREG(found.st_mode) and found.st_nlink > 1
            return has_other_names or place in open_files.open_here()
        return False

    def has_started_unseen_program(self) -> bool:
        """Whether C code has run a program. A fork, as of a `DataLoader`, gives signs itself."""
        return not self._has_forked and self._leftovers.has_run_a_program()

    def may_have_moved(self, path: str) -> bool:
        return any(patterns.overlap(path, each) for each in list(self._named_beside_mv))

    def destination(self, path: str) -> str:
        """Where a path that has gone is known to have been moved, or "" if it is not."""
        if self._mv_leads_elsewhere and self.may_have_moved(path):
            return ELSEWHERE
        found = path
        for _ in range(_LONGEST_CHAIN):
            moved = next((p for p in [found, *parents(found)] if self._moves.get(p)), None)
            if moved is None:
                break
            if self._moves[moved] == ELSEWHERE:
                return ELSEWHERE
            found = self._moves[moved] + found.removeprefix(moved)
            if self._folder.exists(found):
                return found
        return ""

    def _syncing_path(self, place: str) -> str:
        """The path for a place, or `ELSEWHERE` if the copy's index would never see it."""
        path = self._folder.path_of_name(place)
        if path is None or private_names.is_tooling(path) or is_transient(path):
            return ELSEWHERE
        return path


def _read_mark(mark: Path, runs: OtherRuns) -> None:
    root = run_marks.root_of(mark.name)
    with open(mark, "rb") as file:
        is_running = file.read(len(run_marks.HEADER)) == run_marks.HEADER
        if is_running:
            runs.lines.append(file.read())
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # Its worker holds the lock, and so is alive.
            if is_running:
                runs.live.add(root)
            return
        runs.dead_marks.append(mark)
        if is_running:
            runs.died_at[root] = max(os.fstat(file.fileno()).st_mtime, runs.died_at.get(root, 0))
