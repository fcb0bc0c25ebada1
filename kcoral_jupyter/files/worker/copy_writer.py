"""Write a notebook's files into the server's copy."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from msgspec.structs import replace

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.decide import is_same
from kcoral_jupyter.files.folder import NOT_SENT, unescaped
from kcoral_jupyter.files.messages import FileEntry, Origin, nothing
from kcoral_jupyter.files.paths import parents
from kcoral_jupyter.files.worker.project_copy import ProjectCopy
from kcoral_jupyter.files.worker.record import Row
from kcoral_jupyter.files.writer import Arrival, FileWriter


class CopyWriter(FileWriter):
    """Enters each upload in the copy's record, and refuses one that the notebook decided too early.

    That is one at or above a path whose change has not been reported. Without
    `is_notebook_informed`, a report may have been lost, and it is any.
    """

    def __init__(self, copy: ProjectCopy, is_notebook_informed: bool, force: bool) -> None:
        super().__init__(copy.folder, force)
        self.refused: set[str] = set()
        self._copy = copy
        self._record = copy.record
        self._is_notebook_informed = is_notebook_informed
        self._before: dict[str, Row] = {}
        """The rows of the paths that are being placed, as they were."""

    def drop_failed(self) -> None:
        """Delete what could not be brought up to date, so that no cell takes it for current."""
        failures = dict(self.failures)
        if batch := [Arrival(nothing(path)) for path in failures if self._is_replaceable(path)]:
            self._place_batch(batch)
        self.failures = failures

    def _is_replaceable(self, path: str) -> bool:
        """Whether the copy has a file here that is not a result which the laptop still lacks."""
        held = self._record.held(path)
        is_only_here = held.origin is Origin.CELL and not is_same(held, self._record.agreed(path))
        return held.is_file_or_link and not is_only_here

    def add_placeholders(self, times: dict[str, int]) -> None:
        for path, modified in times.items():
            with contextlib.suppress(OSError, CannotMove):
                os.symlink(NOT_SENT, target := self._target(path))
                os.utime(target, ns=(modified, modified), follow_symlinks=False)
                self._folder.placeholders.add(path)

    @contextlib.contextmanager
    def _placing(self, entries: list[FileEntry]) -> Iterator[None]:
        copy = self._copy
        with copy.locked():
            copy.scan(only=[each.path for each in entries])
            there_already = [e for e in entries if is_same(e, self._record.held(e.path))]
            others = {each.path for each in entries}.difference(e.path for e in there_already)
            # The notebook decided without knowing of these changes, which may be results.
            in_doubt = {each for path in copy.unreported for each in (*parents(path), path)}
            may_change = others - in_doubt if self._is_notebook_informed else set()
            self._before = {path: self._record.row(path) for path in may_change}
            self.refused |= others - self._before.keys()
            self._record.agree(there_already)
            copy.begin_upload(self._before)
            written, occupied = len(self.written), len(self.occupied)
            try:
                yield
            finally:
                placed = self.written[written:]
                untouched = self._before.keys() - {each.path for each in placed}
                rows = {path: self._before[path] for path in untouched if self._is_as_before(path)}
                # A folder with results in it is itself a result now.
                for path in (still_there := self.occupied[occupied:]):
                    entry, stamp = rows[path]
                    rows[path] = Row(replace(entry, origin=Origin.CELL), stamp)
                copy.end_upload(placed, rows)
                self._record.agree(map(nothing, still_there))

    def _is_as_before(self, path: str) -> bool:
        return self._folder.stamp(path) == self._before[path].stamp

    def _may_place(self, arrival: Arrival) -> bool:
        return arrival.entry.path in self._before

    def _back_up(self, path: str, is_overwritten: bool) -> None:
        """Set a damaged file aside, in case it is someone's work after all."""
        old = self._before[path].entry if path in self._before else nothing(path)
        if old.size and old.origin in (Origin.OUTSIDE, Origin.UNEXPLAINED):
            backup = self._record.place / "set-aside" / unescaped(path.lstrip("/"))
            with contextlib.suppress(OSError):
                backup.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._folder.place(path), backup)
