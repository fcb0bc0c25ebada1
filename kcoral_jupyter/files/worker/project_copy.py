"""The server's copy of a project, as one worker keeps account of it.

Every change in the copy gets a row in the record, with its origin, before any notebook hears of it.
That is done by `scan`, under a lock that all of the copy's workers share, at the start and end of
each run of the session's code, and every second in between. So whatever a scan finds has happened
either wholly in a run or wholly outside one. Our own uploads are entered before they are made.

The main thread, the thread for files and any thread of a cell's may call this. None of them waits
for the notebook while it holds the lock.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from kcoral_jupyter import home
from kcoral_jupyter.files import access_hook, inotify, private_names
from kcoral_jupyter.files.decide import DAMAGE, is_same
from kcoral_jupyter.files.folder import FOLDER, Folder, Stamp
from kcoral_jupyter.files.index import Index
from kcoral_jupyter.files.messages import FileEntry, Origin, Writing, nothing
from kcoral_jupyter.files.open_files import Writers
from kcoral_jupyter.files.paths import parent, parents
from kcoral_jupyter.files.worker.activity import Activity, Sign
from kcoral_jupyter.files.worker.origins import Inquiry
from kcoral_jupyter.files.worker.record import COPY, UNKNOWN, FileRecord, Row
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.worker.ipc import run_marks


class ProjectCopy:
    """A copy and its record. With `has_own_files`, a session's folder stands in for a copy."""

    def __init__(self, folder: Folder, record: Path, has_own_files: bool) -> None:
        self.folder = folder
        self.record = FileRecord(record, folder)
        self.unreported: set[str] = set()
        """The paths that have changed since the notebook's last report."""
        self.agreed_elsewhere: set[str] = set()
        """The unreported paths that another notebook on the same folder has synced."""
        self.was_wiped = False
        """Whether the copy has been deleted or replaced since that report."""
        self.is_busy = False
        """Whether, at the last scan, code was running other than this worker's cell."""
        self._runs = 0
        """How many `running` blocks are open."""
        self._is_alone = True
        self._trusts_deletions = True
        """False from the first sign of a purge until the end of the run."""
        self._is_local_disk = not any(map(inotify.is_networked, folder.roots.values()))
        self._to_check: set[str] = set()
        self._open: set[str] = set()
        """Files that were open for writing. Each scan asks again, as closing changes no stamp."""
        self._doubted: set[str] = set()
        """Deletions that only C code can have made. They are judged when the cell has ended."""
        self._folders_written: set[str] = set()
        """The folders in which this run has written a file."""
        self._moved_from: dict[str, str] = {}
        self._cwd = ""
        self._roots: dict[str, int] = {}
        """A descriptor of each folder, which keeps its inode from being used again."""
        self._make_roots()
        with self.locked():
            if has_own_files and self.record.is_new:
                run_marks.vouch(record, folder.roots)
            self.activity = Activity(folder, record)
            self.index = Index(folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with access_hook.suspended(), self.record.locked():
            yield

    def is_intact(self, path: str) -> bool:
        """Whether the copy has a path, and no damaged file at it or below it."""
        with self.locked():
            if path not in self.index.stamps:
                return False
            rows = (each for each in self.record.paths() if f"{each}/".startswith(f"{path}/"))
            return not any(e.origin in DAMAGE and not e.folder for e in map(self.record.held, rows))

    # Runs

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around code of the user's. What it leaves running prolongs the run."""
        with self.locked():
            self.scan()
            self._runs += 1
            self.activity.start()
        try:
            yield
        finally:
            with self.locked():
                self._runs -= 1
                self.scan(has_just_run=True)

    def before_stray_write(self) -> None:
        """Have a run cover a write that Python is about to make outside any."""
        if not self._runs:
            self.activity.extend()
            if not self.activity.is_running:
                with self.locked():
                    self.scan()
                    self.activity.start()

    # Looking

    def scan(self, only: Iterable[str] | None = None, *, has_just_run: bool = False) -> None:
        """Bring the record up to date with the disk, for all paths or at least for `only`."""
        with self.locked():
            activity = self.activity
            # Asked first, so that all that has ended by now has its last writes in this scan.
            goes_on = activity.is_running and not self._runs and activity.goes_on()
            self._read_record()
            others = activity.others()
            # A run's end, and a dead worker's, must be followed by a look at everything.
            is_due = others.dead_marks or (activity.is_running and not (self._runs or goes_on))
            if only is None or is_due or self.was_wiped:
                self.index.refresh()
            else:
                self.index.refresh_paths([*only, *self._to_check, *self._open])
            if stamps := self._changed_stamps():
                writers = Writers(self._is_local_disk)
                is_cell_running = bool(self._runs or has_just_run)
                inquiry = Inquiry(self.record, activity, others, writers, is_cell_running, stamps)
                rows = inquiry.rows()
                if inquiry.suspects_purge:
                    self._distrust_deletions(is_wiped=False)
                self._doubted |= inquiry.doubted
                self._enter(rows)
            if self._doubted and not self._runs:
                self._judge_doubted()
            for mark in others.dead_marks:
                with contextlib.suppress(OSError):
                    mark.unlink()
            self._is_alone = not others.live
            self.is_busy = goes_on or not self._is_alone
            if not (self._runs or goes_on):
                self._settle()
            elif only is None and not (self._runs or activity.had_programs):
                activity.forget_commands()
            self._keep_working_directory()

    def track(self, paths: Iterable[str]) -> None:
        """Begin to watch tools' folders that the user asks for. They count as results."""
        with self.running():
            for path in paths:
                self.index.open(path)

    def _read_record(self) -> None:
        changed, was_lost = self.record.read()
        is_wiped = not all(map(self._is_in_place, self._roots))
        if is_wiped:
            self.was_wiped = True
            self._make_roots()
            self._return_to_working_directory()
        if is_wiped or was_lost:
            self._distrust_deletions(is_wiped=True)
        for scope, path in changed:
            if self.folder.has(path) and scope in (COPY, self.record.notebook):
                self._to_check.add(path)
                self.unreported.add(path)
                if scope != COPY:
                    self.agreed_elsewhere.add(path)

    def _changed_stamps(self) -> dict[str, Stamp | None]:
        """The stamp of each path that may no longer be as its row says."""
        for path in self._to_check:
            self.index.open(parent(path))
        paths = self._to_check | self._open | self._index_changes()
        self._to_check = set()
        found = {}
        for path in paths:
            stamp = self.index.stamps.get(path)
            entry, recorded = self.record.row(path)
            # Two writes within one tick of the clock can leave the same stamp.
            is_racy = stamp and 0 <= stamp.size <= CHUNK and not stamp.is_settled()
            if stamp != recorded or is_racy or entry.writing is Writing.OPEN:
                found[path] = stamp
        return found

    def _index_changes(self) -> set[str]:
        """The paths that the index has seen change. It watches every folder but the tools'."""
        found: set[str] = set()
        while changed := self.index.take_changes():
            found |= changed
            for path in changed:
                is_tools = private_names.is_tooling(path.rpartition("/")[2])
                if self.index.stamps.get(path) == FOLDER and not is_tools:
                    self.index.open(path)
        return found

    def _enter(self, rows: dict[str, Row]) -> None:
        """Record what a scan has found."""
        for path, (entry, _) in list(rows.items()):
            if not entry.exists and entry.origin is Origin.CELL:
                if not (self._trusts_deletions or self._is_removed(path)):
                    rows[path] = _damaged(path)
                source = self.record.held(self._moved_from.pop(path, ""))
                if source.moved_to == path and source.path not in rows:
                    # The file that was moved here has moved on, or has been deleted.
                    rows[source.path] = Row(replace(source, moved_to=entry.moved_to))
        for path, (entry, _) in rows.items():
            before = self.record.held(path)
            if not is_same(entry, before) or _details(entry) != _details(before):
                self.unreported.add(path)
                if entry.is_file and entry.origin is Origin.CELL:
                    self._folders_written.add(parent(path))
            if entry.moved_to:
                self._moved_from[entry.moved_to] = path
            if entry.writing is Writing.OPEN:
                self._open.add(path)
            else:
                self._open.discard(path)
        self.record.update(COPY, {p: row for p, row in rows.items() if row != self.record.row(p)})

    def _settle(self) -> None:
        """End any run of this worker's, now that nothing of it is left."""
        if self.activity.is_running:
            self.activity.stop()
        self._trusts_deletions = True
        self._folders_written.clear()
        self.remove_placeholders()

    def remove_placeholders(self) -> None:
        """Take away the names that listings have needed, unless another worker's cell may."""
        if self._is_alone and (paths := list(self.folder.placeholders)):
            with self.folder.keeping_times(self.folder.times(set(map(parent, paths)))):
                for path in paths:
                    with contextlib.suppress(OSError):
                        if not self.folder.exists(path):
                            os.unlink(self.folder.place(path))
            self.folder.placeholders.clear()

    # A purge

    def _is_in_place(self, root: str) -> bool:
        try:
            found = os.stat(self.folder.roots[root])
            return bool(found.st_nlink) and os.path.samestat(found, os.fstat(self._roots[root]))
        except OSError:
            return False

    def _make_roots(self) -> None:
        for root, place in self.folder.roots.items():
            with contextlib.suppress(OSError):
                opened = os.open(home.make_private(place), os.O_RDONLY)
                if root in self._roots:
                    os.close(self._roots[root])
                self._roots[root] = opened

    def _distrust_deletions(self, is_wiped: bool) -> None:
        """Take this run's deletions for damage, as a purge takes time to be recognised.

        Deletions by Python code stand, unless the whole copy `is_wiped`.
        """
        self._trusts_deletions = False
        held = map(self.record.held, filter(self.folder.has, self.record.paths()))
        gone = [each.path for each in held if not each.exists and each.origin is Origin.CELL]
        self._enter({p: _damaged(p) for p in gone if is_wiped or not self._is_removed(p)})

    def _is_removed(self, path: str) -> bool:
        return self.activity.signs.has(Sign.REMOVED, path)

    def _judge_doubted(self) -> None:
        """Let a doubted deletion stand if the run wrote in its folder, or in a named one above."""
        written = self._folders_written
        above_written = {each for folder in written for each in (*parents(folder), folder)}
        named = above_written & self.activity.signs.paths[Sign.NAMED]
        unexplained = (p for p in self._doubted if parent(p) not in written)
        unnamed = [path for path in unexplained if named.isdisjoint(parents(path))]
        self._doubted = set()
        self._enter({path: _damaged(path) for path in unnamed if not self.record.held(path).exists})

    def _keep_working_directory(self) -> None:
        """Make the working directory again, if something other than a cell has deleted it."""
        try:
            self._cwd = os.getcwd()
        except OSError:
            held = self.record.held(self.folder.path_of(self._cwd or "/") or "")
            if held.exists or held.origin is not Origin.CELL:
                self._return_to_working_directory()

    def _return_to_working_directory(self) -> None:
        if self._cwd and self.folder.path_of(self._cwd) is not None:
            with contextlib.suppress(OSError):
                os.makedirs(self._cwd, exist_ok=True)
                os.chdir(self._cwd)

    # Changes that a notebook makes

    def begin_upload(self, paths: Iterable[str]) -> None:
        """Enter uploads before they are made, so that a crash cannot pass them off as results."""
        held = map(self.record.held, paths)
        rows = {each.path: Row(replace(each, origin=Origin.CUT_UPLOAD), UNKNOWN) for each in held}
        self.record.update(COPY, rows)
        self._to_check.update(rows)

    def end_upload(self, placed: list[FileEntry], as_before: dict[str, Row]) -> None:
        """Enter the uploads that were made, and restore the rows of the rest."""
        self.index.refresh_paths(entry.path for entry in placed)
        for entry in placed:
            self.index.open(parent(entry.path))
        self._to_check |= self._index_changes()
        rows = dict(as_before)
        for entry in placed:
            stamp = self.index.stamps.get(entry.path)
            modified = stamp.modified if stamp and entry.is_file else 0
            own = replace(entry, modified_ns=modified, writing=Writing.FINISHED)
            rows[entry.path] = Row(own, stamp)
            self._to_check.discard(entry.path)
            self._open.discard(entry.path)
        self.record.update(COPY, rows)
        self.record.agree(rows[entry.path].entry for entry in placed)

    @contextlib.contextmanager
    def changing(self, path: str) -> Iterator[None]:
        """Around a change of the worker's own, which no notebook must take for a result."""
        before = self.record.row(path)
        self.begin_upload([path])
        yield
        if (stamp := self.folder.stamp(path)) == before.stamp:
            self.record.update(COPY, {path: before})
        else:
            entry = replace(self.folder.entry(path), origin=Origin.OUTSIDE)
            self.record.update(COPY, {path: Row(entry, stamp)})
            self.unreported.add(path)


def _damaged(path: str) -> Row:
    return Row(replace(nothing(path), origin=Origin.OUTSIDE))


def _details(entry: FileEntry) -> tuple[object, ...]:
    """What a notebook must know of a version, beside its content."""
    return entry.origin, entry.writing, entry.moved_to
