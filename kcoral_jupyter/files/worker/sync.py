"""The worker's end of file sync: report on the copy, take files, and give results."""

import contextlib
from collections.abc import Iterator

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.messages import CopyFiles, LaptopFiles, Need, Origin, ProjectView, Report
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.payload import FilePayload
from kcoral_jupyter.files.worker import project_packages
from kcoral_jupyter.files.worker.copy_writer import CopyWriter
from kcoral_jupyter.files.worker.project_copy import ProjectCopy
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
        self.copy = copy
        self.channel = channel
        self._unwritten: dict[str, str] = {}
        self._owes_offer = False
        """Whether results were reported in a message after which the notebook asks for none."""

    def report(self) -> Report:
        """What scans have found since the last report."""
        copy = self.copy
        with copy.locked():
            paths = copy.unreported
            if self.must_report_all:
                recorded = copy.record.paths() | copy.record.paths(copy.record.notebook)
                paths = set(filter(copy.folder.has, recorded))
            held = list(map(copy.record.as_reported, sorted(paths)))
            report = Report(
                held,
                list(copy.record.agreed_otherwise(held)),
                is_complete=self.must_report_all,
                was_wiped=copy.was_wiped,
                is_busy=copy.is_busy or self.is_cell_running,
                folder_times=copy.folder.times_around(held),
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
        copy = self.copy
        with copy.locked():
            origins = {copy.record.held(path).origin for path in copy.unreported}
            return self.must_report_all or bool(copy.agreed_elsewhere or origins - {Origin.CELL})

    def serve(self, message: LaptopFiles, payload: Reader) -> None:
        """Answer the notebook's call."""
        with self._reporting_all_on_failure():
            self._take(message, payload)
            if message.to_track:
                self.copy.track(message.to_track)
            only = message.wanted if message.wanted and not self.must_report_all else None
            report, files = self._outgoing(message.wanted, only)
            self.channel.reply(CopyFiles(report), files)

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
                with self.channel.asking(message, files, priority=priority) as received:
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

    def _outgoing(self, wanted: list[str], only: list[str] | None) -> tuple[Report, FilePayload]:
        """A report, and the versions in it that are wanted. One that cannot be read is left out.

        With `only`, the rest of the copy need not be looked at.
        """
        copy = self.copy
        with copy.locked():
            copy.scan(only)
            report = self.report()
            entries = [e for e in map(copy.record.as_reported, wanted) if not e.leads_elsewhere]
            return report, FilePayload(copy.folder, entries, unreadable={})

    def _take(self, message: LaptopFiles, payload: Reader) -> CopyWriter:
        copy = self.copy
        if message.confirmed:
            with copy.locked():
                copy.scan(only=[])
                copy.unreported |= copy.record.confirm(message.confirmed)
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
