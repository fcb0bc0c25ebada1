"""The worker's end of file sync: report on the copy, take files, and give results."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.decide import is_same
from kcoral_jupyter.files.messages import (
    ELSEWHERE,
    CopyFiles,
    FileEntry,
    LaptopFiles,
    Need,
    Origin,
    ProjectView,
    Report,
)
from kcoral_jupyter.files.paths import parent
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.payload import FilePayload
from kcoral_jupyter.files.worker import project_packages
from kcoral_jupyter.files.worker.copy_writer import CopyWriter
from kcoral_jupyter.files.worker.project_copy import ProjectCopy
from kcoral_jupyter.files.worker.record import COPY, Row
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.streams import Priority
from kcoral_jupyter.worker.channel import Channel

_MOST_ROUNDS = 5


class WorkerFileSync:
    """The exchanges with one notebook about the copy. The notebook decides, and this obeys."""

    def __init__(self, copy: ProjectCopy, view: ProjectView, channel: Channel) -> None:
        self.absent = PathSet()
        """What a cell must ask the notebook for, each with all that is below it."""
        self.must_report_all = True
        """Whether the notebook may have lost track of the copy."""
        self.is_cell_running = False
        self.view = view
        self._copy = copy
        self._channel = channel
        self._unwritten: dict[str, str] = {}
        self._owes_offer = False
        """Whether results were reported in a message after which the notebook asks for none."""

    def report(self) -> Report:
        """What scans have found since the last report."""
        copy = self._copy
        with copy.locked():
            paths = copy.unreported
            if self.must_report_all:
                recorded = copy.record.paths() | copy.record.paths(copy.notebook)
                paths = set(filter(copy.folder.has, recorded))
            held = list(map(self._as_reported, sorted(paths)))
            agreed = ((each, copy.agreed(each.path)) for each in held)
            folders = {each.path if each.folder else parent(each.path) for each in held}
            report = Report(
                held,
                [theirs for ours, theirs in agreed if _differ(ours, theirs)],
                is_complete=self.must_report_all,
                was_wiped=copy.was_wiped,
                is_busy=copy.is_busy or self.is_cell_running,
                folder_times=copy.folder.times(folders | set(map(parent, folders))),
                unwritten=self._unwritten,
            )
            copy.unreported = set()
            copy.agreed_elsewhere = set()
            copy.was_wiped = self.must_report_all = False
            self._unwritten = {}
        return report

    def may_be_outdated(self) -> bool:
        """Whether the copy may hold something that the notebook would replace, if it knew.

        The notebook compares the laptop with the copy as it last heard of it. Meanwhile the copy
        may have been damaged, or another notebook may have sent an edit that has since been undone.
        """
        copy = self._copy
        with copy.locked():
            origins = {copy.held(path).origin for path in copy.unreported}
            return self.must_report_all or bool(copy.agreed_elsewhere or origins - {Origin.CELL})

    def serve(self, message: LaptopFiles, payload: Reader) -> None:
        """Answer the notebook's call."""
        with self._reporting_all_on_failure():
            self._take(message, payload)
            if message.to_track:
                self._copy.track(message.to_track)
            only = message.wanted if message.wanted and not self.must_report_all else None
            report, files = self._outgoing(message.wanted, only)
            self._channel.reply(CopyFiles(report), files)

    def exchange(
        self,
        need: Need | None = None,
        is_before_cell: bool = False,
        priority: Priority = Priority.URGENT,
    ) -> dict[str, str]:
        """Tell the notebook any news, and do as it says. Returns why any file was not written."""
        wanted: list[str] = []
        for _ in range(_MOST_ROUNDS):
            with self._reporting_all_on_failure():
                report, files = self._outgoing(wanted, only=wanted)
                if need or wanted or is_before_cell:
                    self._owes_offer |= report.has_news
                    is_due = bool(need or wanted or report.has_news)
                else:
                    is_due = report.has_news or self._owes_offer
                    self._owes_offer = False
                if not is_due:
                    return {}
                message = CopyFiles(report, need, is_before_cell)
                with self._channel.asking(message, files, priority=priority) as received:
                    answer = received.message
                    assert isinstance(answer, LaptopFiles)
                    writer = self._take(answer, received.payload)
            wanted = answer.wanted
            if not (wanted or writer.refused):
                return writer.failures
        name = min(writer.refused, default="a file")
        raise CannotMove(f"The worker's {name} keeps changing while it is being sent.")

    @contextlib.contextmanager
    def _reporting_all_on_failure(self) -> Iterator[None]:
        """Around a step after whose failure the notebook's view may differ from the record."""
        try:
            yield
        except BaseException:
            self.must_report_all = True
            raise

    def _as_reported(self, path: str) -> FileEntry:
        """What the copy holds. To this notebook, what another laptop has sent is a result."""
        copy = self._copy
        held = copy.held(path)
        is_upload = held.exists and held.origin in (Origin.LAPTOP, Origin.BY_HAND)
        if is_upload and not is_same(held, copy.agreed(path)):
            others = (copy.record.row(path, each).entry for each in copy.record.laptops())
            if any(is_same(held, each) for each in others):
                return replace(held, origin=Origin.CELL)
        return held

    def _outgoing(self, wanted: list[str], only: list[str] | None) -> tuple[Report, FilePayload]:
        """A report, and the versions in it that are wanted. One that cannot be read is left out.

        With `only`, the rest of the copy need not be looked at.
        """
        copy = self._copy
        with copy.locked():
            copy.scan(only)
            report = self.report()
            entries = [each for each in map(self._as_reported, wanted) if each.link != ELSEWHERE]
            return report, FilePayload(copy.folder, entries, unreadable={})

    def _take(self, message: LaptopFiles, payload: Reader) -> CopyWriter:
        copy = self._copy
        self._confirm(message.confirmed)
        if message.project:
            self.view = message.project
            project_packages.provide(self.view, copy)
        self.must_report_all |= message.everything
        if message.is_complete:
            self.absent = PathSet()
        for path in message.absent:  # Until it is in place, a cell's thread must wait for it.
            self.absent.add(path)
        writer = CopyWriter(copy, not self.must_report_all, message.force)
        with copy.folder.keeping_times(message.folder_times):
            writer.read(payload)
            writer.drop_failed()
            writer.add_placeholders(message.names)
        not_taken = {*writer.failures, *writer.refused, *writer.occupied}
        for path, is_absent in message.absent.items():
            if not (is_absent or path in not_taken):
                self.absent.discard(path)
        with copy.locked():
            copy.unreported |= not_taken
        self._unwritten |= writer.failures
        return writer

    def _confirm(self, changes: list[tuple[FileEntry, FileEntry]]) -> None:
        """Record new agreed versions, except where another notebook has recorded one meanwhile."""
        if not changes:
            return
        copy = self._copy
        with copy.locked():
            copy.scan(only=[])
            accepted = [new for old, new in changes if is_same(old, copy.agreed(old.path))]
            copy.unreported.update({new.path for _, new in changes} - {e.path for e in accepted})
            copy.agree(accepted)
            rows: dict[str, Row] = {}
            for entry in accepted:
                held, stamp = copy.record.row(entry.path)
                # The notebook may have hashed a large file, or accepted one that was in doubt.
                origins = {Origin.UNEXPLAINED: Origin.CELL, Origin.OUTSIDE: entry.origin}
                if held.is_file and is_same(held, entry):
                    origin = origins.get(held.origin, held.origin)
                    known = replace(held, digest=entry.digest or held.digest, origin=origin)
                    if known != held:
                        rows[entry.path] = Row(known, stamp)
            copy.record.update(COPY, rows)


def _differ(held: FileEntry, agreed: FileEntry) -> bool:
    """Whether the notebook needs the agreed version beside the one that is held."""
    has_same_history = (held.origin, held.writing) == (agreed.origin, agreed.writing)
    return not (is_same(held, agreed) and (has_same_history or not held.exists))
