"""Move files between the notebook's project and the worker's copy of it."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from kcoral_jupyter import formatting
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import access_hook, selection
from kcoral_jupyter.files.decide import DAMAGE
from kcoral_jupyter.files.downloads import Downloads
from kcoral_jupyter.files.git import Git, ignored_in
from kcoral_jupyter.files.git_skeleton import Repositories
from kcoral_jupyter.files.laptop_writer import Demand, LaptopWriter
from kcoral_jupyter.files.messages import CopyFiles, GetSkeletons, LaptopFiles, Report, nothing
from kcoral_jupyter.files.notebook.hints import explain_own_module
from kcoral_jupyter.files.notebook.notices import FileNotices
from kcoral_jupyter.files.notebook.project_link import ProjectLink
from kcoral_jupyter.files.paths import parents
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.payload import FilePayload
from kcoral_jupyter.files.privacy import Privacy
from kcoral_jupyter.files.selection import Plan
from kcoral_jupyter.files.sync_state import SyncState
from kcoral_jupyter.files.trash import Trash
from kcoral_jupyter.files.uploads import Uploads
from kcoral_jupyter.hosts.packages.messages import ExplainModule
from kcoral_jupyter.hosts.packages.sync import explain_missing
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import CHUNK, Reader
from kcoral_jupyter.link.transfer import Aborted, Received

_T = TypeVar("_T")
_MOST_ROUNDS = 4


class FileSync:
    """The notebook's end of file sync, for one worker. It carries out what has been planned.

    `call` sends an RPC and returns its answer. `earlier` served the session's last worker. With
    `is_returning`, what the copy has from before this notebook joined comes home as if it were
    new; otherwise it is only listed. The main thread uses this, and so does a background cell's.
    """

    def __init__(
        self,
        link: ProjectLink,
        call: Callable[..., Received],
        notify: Callable[[Notice], None],
        earlier: "FileSync | None",
        is_returning: bool,
    ) -> None:
        self.link = link
        self.folder = link.folder
        self.is_busy = False
        """Whether code was running on the server at the last report, or has been started since."""
        gits = {prefix: Git(root) for prefix, root in link.folder.roots.items()}
        self._git = gits[""]
        privacy = Privacy(link.folder, link.aliased_paths(), self._git.is_tracked)
        self.state = SyncState(link.folder, privacy)
        if earlier and earlier.folder.roots == self.folder.roots:
            self.state.continue_from(earlier.state)
        self.uploads = Uploads(self.state, functools.partial(ignored_in, gits), link.prefetches)
        self.downloads = Downloads(self.state)
        self.notices = FileNotices(self.state, notify)
        self._repositories = Repositories(self.state)
        self._metadata = link.metadata()
        """What the worker has been told of the project's packages."""
        self._call = call
        self._trash = Trash()
        self._is_returning = is_returning
        self._is_first_cell = True
        self._heard_at = 0.0
        self._missed_report = False
        """Whether a report of the worker's may have been missed."""
        self._folder_times: dict[str, int] = {}
        self._requested: set[str] = set()
        """What the worker has been asked for in the midst of a cell."""
        self._used_early: set[str] = set()
        """The paths and patterns that local cells have used beside a background cell."""
        self._written_since: set[str] = set()
        """What that cell has written of those, after their use."""
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around all use of the state, which hears nothing of its own use of files."""
        with access_hook.suspended(), self._lock:
            yield

    def close(self) -> None:
        self.state.index.close()
        self.link.remember_digests()

    def top_names(self) -> list[str]:
        with self.working():
            return [path for root in self.folder.roots for path in self.folder.children(root)]

    def summary(self) -> str:
        """For the banner: the project, and how much of it goes ahead."""
        with self.working():
            self.state.look_again()
            files = [entry for entry in self.uploads.prefetch().entries if entry.is_file_or_link]
        size = formatting.size(sum(entry.size or 0 for entry in files))
        ahead = f"{formatting.counted(len(files), 'file')} ({size}) to send ahead"
        if not (files or self.link.prefetches):
            ahead = "files go as cells need them"
        elif not (files or self._git.is_installed):
            ahead = "files go as cells need them, as there is no git to say what is ignored"
        roots = map(formatting.path, self.folder.roots.values())
        return f"{formatting.listed(roots, 16)}: {ahead}"

    # Around a remote cell

    def before_cell(self) -> None:
        """Send what has changed, and say what else the worker lacks."""
        state = self.state
        self.downloads.begin_cell()
        self._trash.begin_batch()
        self.take_written_since()
        self.notices.begin_cell()
        with self.working():
            if self._missed_report:
                self.poll()
            state.look_again()
            for _ in range(_MOST_ROUNDS):  # An answer may report more that needs sending.
                plan = self._plan_prefetch()
                if not (plan.entries or state.unconfirmed or state.absent_changes != {}):
                    break
                self.exchange(plan)
            if self.link.metadata() != self._metadata:
                self.exchange(Plan(), project=self.link.view())
                self._metadata = self.link.metadata()
            if self._is_first_cell:
                self._is_first_cell = False
                self.link.remember_digests()
        self.is_busy = True
        self.notices.flush()

    def apply(self, report: Report) -> None:
        """Take in the worker's report of the copy."""
        with self.working():
            self.is_busy = report.is_busy
            self._heard_at = time.time()
            self._folder_times |= report.folder_times
            self.notices.reported(report, lost=self.state.apply(report))
            changed = self.state.newer.paths.intersection(each.path for each in report.held)
            if self._used_early and changed:
                files = PathSet(path for path in changed if not self.state.copy(path).folder)
                self._written_since.update(*map(files.find, self._used_early))
            if self._is_returning:
                self.downloads.note_results(changed)
            else:
                self.downloads.leave(changed)
                self.notices.staying(changed)
            self._is_returning = True
            self.uploads.unmovable.update(report.unwritten)

    def download_results(self) -> None:
        """Fetch the new results, within the budget, and list what stays."""
        with self.working():
            try:
                self._fetch(self._plan_downloads(is_cell_running=False), Demand.NOBODY)
            except (Aborted, CannotMove) as error:
                self.notices.warn([f"Some new files stay on the worker until needed. {error}"])
            self.notices.flush()

    def serve(self, message: rpc.Rpc, payload: Reader, answer: Callable[..., None]) -> None:
        """Answer a request that the worker makes while a cell runs."""
        with self.working():
            if isinstance(message, ExplainModule):
                hint = explain_own_module(self.state, message.name) or explain_missing(message.name)
                answer(rpc.Done(warnings=[hint]))
                return
            if isinstance(message, GetSkeletons):
                answer(self._repositories.answer(message))
                return
            assert isinstance(message, CopyFiles)
            requested = self._requested
            self._requested = set()
            self._receive(message.report, payload, requested, Demand.NOBODY)
            if message.is_before_cell or message.need:
                self.state.look_again()
            if message.is_before_cell:
                plan = self._plan_prefetch()
            elif message.need:
                plan = self.uploads.needed(message.need)
                self.notices.explain(plan, "%kcoral_send")
            else:
                # The user's edits wait for the next cell, but damage is mended at once.
                damaged = (each.path for each in message.report.held if each.origin in DAMAGE)
                plan = self.uploads.updates(filter(self.state.is_known, damaged))
                if not requested:  # Or a log that keeps growing would keep us here.
                    self._requested = self._plan_downloads(is_cell_running=True)
            self._send(plan, answer, wanted=sorted(self._requested))

    def _plan_prefetch(self) -> Plan:
        plan = self.uploads.prefetch()
        self.state.compared = set()
        self.notices.explain(plan)
        return plan

    def _plan_downloads(self, is_cell_running: bool) -> set[str]:
        if not self.downloads.fresh:
            return set()
        self.state.look_again(self.downloads.fresh)
        self.apply_renames()
        plan = self.downloads.automatic(is_cell_running)
        self.notices.explain_results(plan)
        if plan.too_large:
            self.link.note_results_left()
        for path in self.downloads.false_starts(plan.too_large):
            self._new_writer(Demand.NOBODY).withdraw(path)
            self.notices.withdrawn(path)
        with self._keeping_times(plan.too_large):
            return {entry.path for entry in plan.entries}

    # For local cells

    def note_used_early(self, names: Iterable[str]) -> None:
        """Note paths or patterns that a local cell uses while a background cell runs."""
        with self._lock:
            self._used_early.update(names)

    def take_written_since(self) -> list[str]:
        """At a background cell's end, the files that it wrote after a local cell had used them."""
        with self._lock:
            found, self._written_since = self._written_since, set()
            self._used_early = set()
        return sorted(map(self.folder.shown, found))

    def poll(self, to_track: Iterable[str] = ()) -> None:
        """Hear what has changed in the copy, and tell the worker what has come home."""
        with self.working():
            self.exchange(Plan(), to_track=list(to_track))

    def may_have_missed_results(self) -> bool:
        """Whether the copy may have gained results since the last report."""
        return self.is_busy or self.link.results_left_at() > self._heard_at

    def has_newer(self, names: Iterable[str], *, is_guess: bool) -> bool:
        """Whether the laptop lacks a result that these paths or patterns match."""
        if not (self.state.newer.paths or self.state.lost):
            return False
        with self.working():
            plan = self.downloads.needed(names, is_guess=is_guess)
            self.notices.refuse_withheld(plan)
        return bool(plan.entries or plan.too_large)

    def fetch_newer(self, names: Iterable[str], *, is_guess: bool) -> None:
        """Fetch the results that these paths or patterns match. Raises if it cannot."""
        with self.working():
            self.apply_renames()
            plan = self.downloads.needed(names, is_guess=is_guess)
            self.notices.explain(plan, "%kcoral_fetch")
            paths = [entry.path for entry in plan.entries]
            selection.refuse_unsettled(self.state, paths)
            self.fetch_all(paths, Demand.CELL)

    def fetch_outdated(self) -> None:
        """Update the local files that have a newer result, though no cell reads them."""
        with self.working():
            self.state.look_again()
            self.apply_renames()
            self._fetch({entry.path for entry in self.downloads.outdated()}, Demand.NOBODY)
            self.notices.flush()

    def fetch_all(self, paths: Iterable[str], demand: Demand) -> None:
        """Fetch these paths, and raise if any of them cannot be had."""
        for path, reason in self._fetch(set(paths), demand).items():
            raise CannotMove(f"Cannot fetch {self.folder.shown(path)}: {reason.rstrip('.')}.")

    def unfetched(self) -> list[str]:
        """The files whose newest content only the copy has."""
        results = map(self.state.copy, sorted(self.state.newer.paths))
        return [self.folder.shown(each.path) for each in results if self.notices.is_of_note(each)]

    # Exchanges

    def exchange(
        self, plan: Plan, demand: Demand = Demand.NOBODY, **fields: Any
    ) -> tuple[Report, dict[str, str]]:
        """Send a plan in a call of its own. Returns the report, and why any file did not come."""
        everything = self._missed_report
        self._missed_report = True  # Unless the answer is read to its end.
        answer, payload, _ = self._send(plan, self._call, everything=everything, **fields)
        assert isinstance(answer, CopyFiles)
        failures = self._receive(answer.report, payload, set(fields.get("wanted", ())), demand)
        self._missed_report = False
        return answer.report, failures

    def _send(self, plan: Plan, send: Callable[..., _T], **fields: Any) -> _T:
        """Send a plan's files, with all that the worker has yet to hear."""
        state = self.state
        unreadable: dict[str, str] = {}
        payload = FilePayload(self.folder, plan.entries, unreadable)
        payload.is_worth_caching = any((entry.size or 0) > CHUNK for entry in plan.entries)
        payload.entries += map(nothing, unreadable)  # The copy's is outdated.
        self.uploads.unmovable.update(unreadable)
        self.notices.failed(unreadable, "did not go")

        changes = state.absent_changes
        absent = dict.fromkeys(state.absent, True) if changes is None else dict(changes)
        absent |= {entry.path: state.stays_absent(entry) for entry in payload.entries}
        placed = [*plan.entries, *map(nothing, plan.names)]
        message = LaptopFiles(
            confirmed=list(state.unconfirmed.values()),
            absent=absent,
            is_complete=changes is None,
            names={path: state.index.stamps[path].modified for path in plan.names},
            folder_times=self.folder.times_around(placed),
            **fields,
        )
        answer = send(message, payload)
        self.notices.sent(payload.entries)
        state.unconfirmed = {}
        state.note_sent(payload.entries)
        state.absent_changes = {}
        return answer

    def _receive(
        self, report: Report, payload: Reader, asked: set[str], demand: Demand
    ) -> dict[str, str]:
        """Take in a report, and then the files that came with it. Returns why any did not come."""
        self.apply(report)
        writer = self._new_writer(demand)
        try:
            with self._keeping_times(asked):
                writer.read(payload, asked)
        finally:
            self.notices.fetched(writer.written, writer.trashed)
        self.state.index.refresh_paths(asked)
        self.state.compare()
        self.downloads.rewritten.update(writer.held_back)
        self.notices.staying(writer.held_back)
        failures = dict.fromkeys(asked - writer.received, "it cannot be read there")
        failures |= writer.failures
        if demand is Demand.NOBODY:
            self.notices.failed(failures, "stays as it is here")
        return failures

    def _fetch(self, paths: set[str], demand: Demand) -> dict[str, str]:
        """Fetch paths, and confirm them. Returns why any did not come."""
        failures: dict[str, str] = {}
        while ready := self.downloads.ready(paths):
            paths -= ready
            failures |= self.exchange(Plan(), demand, wanted=sorted(ready))[1]
        self.downloads.fresh |= paths
        if self.state.unconfirmed:
            self.poll()
        return failures

    def apply_renames(self) -> None:
        """Move files here as cells have moved them there, which sends no content."""
        respelled = self.downloads.respellings()
        moves = self.downloads.renames()
        renames = [(old, new) for old, new in moves if respelled.get(old) != new.path]
        if not (renames or respelled):
            return
        writer = self._new_writer(Demand.NOBODY)
        with self._keeping_times(path for old, new in renames for path in (old, new.path)):
            done = {old: new.path for old, new in renames if writer.rename(old, new)}
        if respelled:
            done |= writer.respell(respelled, self.downloads.deletions_below(respelled))
            self.downloads.note_results(respelled.values())
        self.notices.renamed(done, writer.trashed)
        self.notices.fetched(writer.written, {})
        self.state.look_again()

    def _new_writer(self, demand: Demand) -> LaptopWriter:
        return LaptopWriter(self.state, self._trash, demand, self.is_busy)

    def _keeping_times(self, paths: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Around changes to these paths, after which their folders have the copy's times."""
        folders = {each for path in paths for each in (*parents(path), path)}
        known = folders & self._folder_times.keys()
        return self.folder.keeping_times({path: self._folder_times[path] for path in known})
