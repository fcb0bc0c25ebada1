"""Work out what has become of the paths that changed in the copy, and who did it.

A file system does not say who made a change. Trusting every change lets a purge of the server's
disk delete the user's project. Trusting only the writes that Python reports loses what C code and
other programs make. So the rule is about opportunity, and then about signs:

- While no session's code could run, a change is damage.
- While some could, it is a result. But a file of the user's is harder to lose than that: its change
  needs a sign that the code went near it, or another program, which may have done anything.
- A deletion is what a purge makes, so it needs more. It is a result if Python code made it, or a
  program that had the name. C code deletes only in order to replace, so any other is in doubt until
  the cell ends, and stands only if the cell has written nearby.
- What a dead worker wrote last is a result that may be cut short. What is missing after its death
  is damage, unless Python code removed it, as nothing tells when a file was deleted.
"""

import functools
import os
from dataclasses import dataclass

from msgspec.structs import replace

from kcoral_jupyter.files import selection
from kcoral_jupyter.files.decide import is_same
from kcoral_jupyter.files.folder import FOLDER, Stamp, root_of
from kcoral_jupyter.files.messages import FileEntry, Origin, Writing, nothing
from kcoral_jupyter.files.open_files import Writers
from kcoral_jupyter.files.paths import parents
from kcoral_jupyter.files.worker.activity import Activity, OtherRuns, Sign, Signs
from kcoral_jupyter.files.worker.record import UNKNOWN, FileRecord, Row
from kcoral_jupyter.link.chunks import CHUNK

_CLOCK_SLACK = 0.02


@dataclass(eq=False)
class Inquiry:
    """One look at some changed paths, which have the `_stamps` now."""

    _record: FileRecord
    _activity: Activity
    _others: OtherRuns
    _writers: Writers
    _is_cell_running: bool
    _stamps: dict[str, Stamp | None]

    def __post_init__(self) -> None:
        self.suspects_purge = False
        """Whether a file of the user's has gone during a run, with no sign that the run did it."""
        self.doubted: set[str] = set()
        """The deletions that stand only if the run writes nearby."""
        self._folder = self._record.folder
        self._signs = [self._activity.signs, Signs()]
        self._signs[1].read(b"\n".join(self._others.lines))
        self._new_names = self._match_inodes()

    def rows(self) -> dict[str, Row]:
        """What the copy holds at each of the paths."""
        stamps = self._stamps.items()
        return {path: Row(self._version(path, stamp), stamp) for path, stamp in stamps}

    def _match_inodes(self) -> dict[str, str]:
        """The new name of each file that was renamed. An unchanged one need not be hashed again."""
        gone = (self._record.row(path) for path, stamp in self._stamps.items() if not stamp)
        by_inode = {row.stamp.inode: row for row in gone if row.stamp and row.entry.is_file}
        found = {}
        for path, stamp in self._stamps.items():
            if stamp and stamp.inode and (old := by_inode.get(stamp.inode)):
                # A deleted file's inode is soon used again, so that alone shows nothing.
                is_unchanged = stamp[:2] == (old.entry.size, old.entry.modified_ns)
                if is_unchanged and old.entry.digest and stamp.size > CHUNK:
                    self._folder.digests[path] = stamp, old.entry.digest
                if is_unchanged or self._activity.may_have_moved(old.entry.path):
                    found[old.entry.path] = path
        return found

    def _version(self, path: str, stamp: Stamp | None) -> FileEntry:
        before, old_stamp = self._record.row(path)
        if not stamp:
            return self._deletion(before, old_stamp)
        is_open = stamp.size >= 0 and self._writers.has(self._folder.place(path))
        entry = self._folder.entry(path, with_digest=_is_worth_hashing(before, stamp, is_open))
        is_dead_ones = self._is_dead_ones(path, stamp)
        if old_stamp == UNKNOWN:  # `begin_upload` entered the row, and `end_upload` never came.
            origin = Origin.CUT_UPLOAD
        elif is_same(entry, before):
            origin = before.origin
            entry = replace(entry, digest=entry.digest or before.digest)
            is_dead_ones = False
        elif is_dead_ones:
            origin = Origin.OUTSIDE if entry.leads_elsewhere else Origin.CELL
        else:
            origin = self._origin_of_write(before)

        if is_open:
            writing = Writing.OPEN
        elif entry.is_file and (is_dead_ones or self._was_cut_short(before, entry)):
            writing = Writing.CUT_SHORT
        else:
            writing = Writing.FINISHED
        return replace(entry, origin=origin, writing=writing)

    def _origin_of_write(self, before: FileEntry) -> Origin:
        path = before.path
        if before.origin is Origin.CELL and before.writing is Writing.OPEN:
            return Origin.CELL  # A handle that a cell has left may be flushed at any time.
        if not self._is_in_a_run(path):
            return Origin.OUTSIDE
        if not self._is_users(before) or self._has_signs(path) or self._has_run_a_program:
            return Origin.CELL
        is_foreign = before.exists and before.origin is Origin.OUTSIDE
        return Origin.OUTSIDE if is_foreign else Origin.UNEXPLAINED

    def _deletion(self, before: FileEntry, old_stamp: Stamp | None) -> FileEntry:
        """The version of a path that has gone. Origin `CELL` lets it delete the laptop's file."""
        path = before.path
        if old_stamp == UNKNOWN:
            return replace(nothing(path), origin=Origin.CUT_UPLOAD)
        new_name = self._new_names.get(path, "")
        is_seen = bool(new_name) or any(each.has(Sign.REMOVED, path) for each in self._signs)
        # A dead worker's deletion needs proof. A live run's needs only a sign, unless the file was
        # a cell's own, when nothing of the user's is at stake.
        is_cells = bool(self._died_at(path) and (is_seen or self._was_written_over(path)))
        if self._is_in_a_run(path) and not (is_cells or self._is_unreadable(path)):
            is_cells = is_seen or not self._is_users(before) or self._has_signs(path)
            if is_cells and not (is_seen or self._has_run_a_program):
                self.doubted.add(path)
            self.suspects_purge |= not is_cells
        if not is_cells:
            return replace(nothing(path), origin=Origin.OUTSIDE)
        moved_to = new_name or self._activity.destination(path)
        return replace(nothing(path), origin=Origin.CELL, moved_to=moved_to)

    def _was_written_over(self, path: str) -> bool:
        """Whether a dead worker has put a file or a link in place of a folder above a path."""
        above = filter(None, map(self._stamps.get, parents(path)))
        return any(stamp != FOLDER and self._is_dead_ones(path, stamp) for stamp in above)

    def _is_dead_ones(self, path: str, stamp: Stamp) -> bool:
        died_at = self._died_at(path)
        return bool(died_at) and stamp.changed / 1e9 <= died_at + _CLOCK_SLACK

    def _was_cut_short(self, before: FileEntry, entry: FileEntry) -> bool:
        """Whether a file that is not open now was left unfinished by a worker that has died."""
        if before.writing is Writing.OPEN:
            return bool(self._died_at(before.path)) or not self._is_in_a_run(before.path)
        return before.writing is Writing.CUT_SHORT and before.modified_ns == entry.modified_ns

    def _is_in_a_run(self, path: str) -> bool:
        return self._activity.is_running or root_of(path) in self._others.live

    def _died_at(self, path: str) -> float:
        return self._others.died_at.get(root_of(path), 0)

    def _is_users(self, before: FileEntry) -> bool:
        """Whether the last version at a path was the user's, and not a cell's."""
        was_there = before.exists or self._record.agreed(before.path).exists
        return was_there and before.origin is not Origin.CELL

    def _has_signs(self, path: str) -> bool:
        return any(each.point_to(path) for each in self._signs) or self._activity.may_hold(path)

    def _is_unreadable(self, path: str) -> bool:
        """Whether a path may only seem gone, as a folder above it cannot be listed."""
        above = (self._folder.place(each) for each in (root_of(path), *parents(path)))
        return any(os.path.isdir(p) and not os.access(p, os.R_OK | os.X_OK) for p in above)

    @functools.cached_property
    def _has_run_a_program(self) -> bool:
        """Whether a program, whose work cannot be seen, has run. An idle pool does not count."""
        if any(each.paths[Sign.RAN_COMMAND] for each in self._signs):
            return True
        return self._is_cell_running and self._activity.has_started_unseen_program()


def _is_worth_hashing(before: FileEntry, stamp: Stamp, is_open: bool) -> bool:
    """A large file that is not downloaded unasked is known by its size and time instead."""
    if stamp.size <= CHUNK or stamp[:2] == (before.size, before.modified_ns):
        return stamp.size <= CHUNK or bool(before.digest)
    return stamp.size <= selection.BUDGET and not (is_open or before.path.startswith("."))
