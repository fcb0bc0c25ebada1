"""Sync the notebook's variables with the worker's, and tell the user what moved."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import asdict, replace

from kcoral_jupyter import formatting
from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.client.states import Replication
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import CannotMove, ConnectError, UsageError
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.rpc import VariableInfo
from kcoral_jupyter.link.transfer import Aborted, Payload, Received
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.analysis.partial_fetches import Chain
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import Binding, SyncStatus
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.notebook.magics.doubts import Doubts
from kcoral_jupyter.notebook.magics.traffic import Traffic
from kcoral_jupyter.notebook.magics.worker_threads import WorkerThreads
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.variable_sync import VariableSync, lost_sentence
from kcoral_jupyter.saves.backups import Backups
from kcoral_jupyter.saves.messages import Recover
from kcoral_jupyter.values import windows_paths
from kcoral_jupyter.values.path_map import PathMap


class _NeedsWorker(Exception):
    """A local cell reads something that only the worker has."""


class NamespaceSync(VariableSync):
    """The variables of a notebook that uses the magics, in step with its worker's."""

    has_variables = True

    def __init__(self, sync: ShellSync, notify: Callable[[Notice], None]) -> None:
        self.sync = sync
        self._shell = sync.shell
        self._notify = notify
        self._traffic = Traffic()
        self._last_remote_cell = CellUsage()
        self._warned: set[str] = set()
        self._session = self._epoch = ""
        self._newer_here: dict[int, set[str]] = {}
        self._is_first_delta = False
        self._workers_names: set[str] = set()
        """The names that a worker has had, and that a save should therefore have."""
        self._lost: set[str] = set()
        self._changes: dict[str, set[str]] = {}
        """Each sentence about the names that outlived the last worker, and those names."""
        self._backups = Backups(sync)
        self.doubts = Doubts(sync)
        self.threads = WorkerThreads(sync)
        self._set_aside: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        if os.name == "nt":
            windows_paths.watch_joins()

    # For the session

    def receipt(self) -> rpc.Receipt:
        return rpc.Receipt(self.sync.replica.ack, list(self.sync.replica.table.refused))

    def complete_join(
        self, join: rpc.Join, paths: dict[str, str]
    ) -> tuple[rpc.Join, list[Payload]]:
        if os.name == "nt":
            exists = access_hook.suspended()(os.path.lexists)
            self.sync.map_paths(windows_paths.WindowsPathMap(paths, exists, self._spellings))
        else:
            self.sync.map_paths(PathMap(paths))
        epoch = uuid.uuid4().hex
        return replace(join, epoch=epoch, resumes=self._epoch, **asdict(self.receipt())), []

    def start_afresh(self, join: rpc.Join, peer: Environment, folder: Path, session: str) -> None:
        self.sync.attach_peer(peer, join.same_folder, folder)
        self._epoch = join.epoch
        if session != self._session:
            self._newer_here.clear()
        self._session = session
        self._is_first_delta = True

    def for_cell(self, code: str, inputs: Sequence[str]) -> tuple[list[Payload], set[str]]:
        self._backups.before_remote_cell()
        self._last_remote_cell = wanted = self.sync.read(code)
        self.sync.process_state.publish()
        self.sync.replica.names.refresh()
        wanted.needs.update(inputs)
        wanted.names.update(inputs, self.sync.settings(), self.sync.set_up_names)
        if for_threads := self.threads.inputs():
            wanted.names |= for_threads.names
            wanted.objects = for_threads.objects
        self.sync.results.require(wanted)
        self.sync.threads.check()
        delta = self._count(self.sync.replica.hand_over(wanted))
        wanted.objects.clear()  # It is kept until the next cell, and must keep nothing alive.
        return [delta], wanted.texts

    def answer(self, payload: Reader) -> list[Payload]:
        self.sync.replica.receive(payload)
        return [self._count(self.sync.replica.answer())]

    def apply(self, received: Received, is_late: bool) -> None:
        replica = self.sync.replica
        is_first = self._is_first_delta
        own = set(self._shell.user_ns) if is_first else set()
        ack = getattr(received.message, "last_ack", 0)
        kept = self._newer_here.get(ack, self._newer_here.get(0, set()))

        def winner(name: str) -> Literal["mine", "theirs", None]:
            if is_first:
                return "mine" if name in kept else "theirs"
            return "mine" if is_late or results.is_result(name) else None

        summary = replica.receive(received.payload, winner)
        if isinstance(received.message, rpc.Done):
            self.threads.write_set = received.message.threads
        self.sync.arrivals.check_parts(summary.arrived)
        self._workers_names.update(summary.arrived, summary.stayed)
        for group in (self._lost, *self._changes.values()):
            group.difference_update(summary.arrived, summary.stayed)
        self._backups.after_delta()
        self._is_first_delta = False
        self._traffic.note_received(summary, received.volume)
        if is_first:
            self._report_attach({*summary.arrived, *summary.stayed}, own)
        if summary.conflicts:
            unavailable = replica.find_unavailable(replica.table.bindings).values()
            names = formatting.names(each.name for each in unavailable if each.conflict)
            self._notify(
                notices.warning(f"{names} changed on both sides at once. Nothing was overwritten.")
            )

    def detach(self, receipt: rpc.Receipt) -> None:
        self.sync.replica.acknowledge(receipt.ack, receipt.refused)
        self.sync.replica.in_background = True

    @contextlib.contextmanager
    def collecting(self, warning: str) -> Iterator[set[str]]:
        replica = self.sync.replica
        replica.in_background = False
        self.restore_set_aside()
        replica.names.refresh()
        with self.sync.process_state.arriving_late() as out_of_order:
            yield self.rebound()
        for text in (*out_of_order, *self.sync.take_warnings()):
            self._notify(notices.warning(text))
        self.doubts.end_background(" ".join(filter(None, [warning, *out_of_order])))

    def variables(self) -> list[VariableInfo]:
        return self.sync.variables()

    def rescue(self, session: Session) -> None:
        """Fetch what only the worker has, before it is ended."""
        is_behind = session.replication is Replication.BEHIND
        if session.client.is_down and (is_behind or any(self.sync.absent_and_outdated())):
            raise ConnectError("The link is down, so what only the worker holds cannot be fetched.")
        if session.client.is_down:
            return
        with session.turn():
            self.exchange(session)
            names = {name for group in self.sync.absent_and_outdated() for name in group}
            in_doubt = self.sync.only_possibly_changed(names)
            everything = CellUsage(names=names | self.sync.results.shown_for_notebook)
            try:
                self._prepare(session, everything)
            except CannotMove:  # One name must not cost the others.
                for name in sorted(names):
                    with contextlib.suppress(CannotMove):  # It will be named as lost.
                        self._prepare(session, CellUsage(names={name}))
        self.sync.replica.settle()
        failed = self.sync.replica.find_unavailable(names)
        if too_large := next((each for each in failed.values() if each.is_too_large), None):
            raise CannotMove(f"What the worker holds{too_large.problem}.")
        fetched = names - failed.keys() - in_doubt.difference(self._traffic.fetched)
        size = self._traffic.down.plain
        if fetched or size >= BUDGET:
            shown = formatting.names(fetched or in_doubt)
            self._notify(notices.quiet(f"Fetched {shown} ({formatting.size(size)})."))
        self._traffic = Traffic()

    def lose_worker(self, offer: str) -> None:
        self.sync.replica.unbind_unfilled()
        absent, outdated = self.sync.absent_and_outdated()
        in_doubt = self.sync.only_possibly_changed(outdated)
        plain = set(self.sync.holding_stand_ins()).difference(absent)
        self.doubts.lose_worker(self.threads.write_set or WriteSet(), offer)
        self.threads.write_set = None
        self._backups.lose_worker(self._session, self._epoch, absent, outdated)
        self._workers_names.clear()
        self._newer_here = self.sync.replica.newer_here()
        for ack, names in self._newer_here.items():
            if ack:
                names -= self._last_remote_cell.writes
        self.sync.results.lose_peer()
        self.sync.detach_peer()
        self._epoch = ""
        self.sync.lost.update(absent)
        self._lost = set(absent)
        self._changes = {
            "Back to the notebook's older copy: {}.": set(outdated) - in_doubt,
            "Back to the notebook's copy, which may be older if a remote cell changed it: {}.": (
                in_doubt
            ),
            "On the next worker, as here, {} will hold NumPy arrays.": plain,
        }

    def losses(self, has_save: bool = False) -> str:
        sentences = {lost_sentence(has_save): self._lost, **self._changes}
        return " ".join(text.format(formatting.names(of)) for text, of in sentences.items() if of)

    def accept_losses(self) -> None:
        self.doubts.accept_losses()

    def before_save(self) -> list[Payload]:
        self.sync.process_state.publish()
        wanted = CellUsage(names=set(filter(results.is_users, self._workers_names)))
        wanted.names |= self.sync.settings()
        return [self.sync.replica.hand_over(wanted)]

    def note_backup(self) -> None:
        self._backups.note_backup()

    @contextlib.contextmanager
    def recovering(self, request: Recover) -> Iterator[tuple[Recover, list[Payload]]]:
        with self._backups.recovering(self._session, request) as prepared:
            yield prepared
        self.doubts.dismiss(prepared[0].older_copies)
        for group in self._changes.values():
            group.difference_update(prepared[0].older_copies)
        self._traffic = Traffic()

    # For local cells

    def before_cell(self, session: Session, wanted: CellUsage) -> CodeUsage:
        """Fetch the variables that a local cell may read, and return all that it may use."""
        with session.waiting():
            if session.replication is Replication.BEHIND:
                if session.client.is_quiet:
                    self._refuse_if_shared(wanted)
                else:
                    session.catch_up()
            usage = self._prepare(session, wanted)
            if session.client.cancellation.was_pressed:  # No wait has noticed it.
                raise KeyboardInterrupt
            return usage

    def fetch(self, session: Session, delta: Delta) -> None:
        """Send a request, and apply the answer."""
        self._ask(session, delta, set())

    def rebound(self) -> set[str]:
        """The names that local cells have bound or deleted since the last remote cell."""
        changed = self.sync.replica.table.unannounced.values()
        return {each.key for each in changed if isinstance(each, Binding) and not each.in_place}

    def set_aside(self, names: set[str]) -> None:
        """Unbind names for one cell, so that binding one to the same object is seen too."""
        for name in names & self._shell.user_ns.keys():
            self._set_aside[name] = self._shell.user_ns[name]
            self.sync.replica.names.unbind(name)

    def restore_set_aside(self) -> None:
        while self._set_aside:
            name, value = self._set_aside.popitem()
            if name not in self._shell.user_ns:
                self.sync.replica.names.bind(name, value)

    def ask_for_part(self, session: Session, delta: Delta, chain: Chain) -> None:
        """Send a request for what a chain leads to, and apply the answer."""
        self._ask(session, delta, {chain.name})
        if taken := self.sync.replica.last_received.steps_taken:
            length = len(chain.steps) - len(delta.manifest.steps) + taken
            self._traffic.fetched.append(str(Chain(chain.name, chain.steps[:length])))

    def prepare_alone(self, saved: Session, wanted: CellUsage) -> CodeUsage | None:
        """As `before_cell`, but None if the cell needs a variable from the saved session."""

        def ask(delta: Delta) -> None:
            raise _NeedsWorker

        if saved.replication is not Replication.IN_STEP:
            return None
        try:
            return self.sync.before_cell(wanted, ask)
        except _NeedsWorker:
            return None

    def after_cell(self, session: Session) -> None:
        """Tell the worker now of what it can free or is waiting for, and not with the next cell."""
        replica = self.sync.replica
        is_worthwhile = self.sync.after_cell() >= BUDGET or replica.table.frees_peer
        is_awaited = self.threads.end_cell() or self.sync.process_state.has_urgent_change()
        is_worthwhile |= is_awaited and not session.background
        is_in_step = session.replication is Replication.IN_STEP
        if is_worthwhile and is_in_step and not session.client.is_quiet:
            self.exchange(session)

    def exchange(self, session: Session) -> None:
        """Have each side learn what the other has changed."""
        with session.waiting():
            session.hand_over(self.sync.replica.hand_over(self.threads.inputs()))

    def check_defined(self, names: list[str], flag: str) -> None:
        self.sync.replica.names.refresh()
        if missing := set(names) - self.sync.replica.table.bindings.keys():
            raise UsageError(f"{flag} names {formatting.names(missing)}, which is not defined.")

    def report(self) -> None:
        """Show the warnings and the traffic since the last report."""
        traffic = self._traffic
        self._traffic = Traffic()
        for warning in self.sync.take_warnings():
            if warning not in self._warned:
                self._warned.add(warning)
                self._notify(notices.warning(warning))
        traffic.stayed = {k: v for k, v in traffic.stayed.items() if k not in self._shell.user_ns}
        if line := traffic.line():
            self._notify(notices.quiet(line))

    def _prepare(self, session: Session, wanted: CellUsage) -> CodeUsage:
        return self.sync.before_cell(wanted, lambda delta: self._ask(session, delta, wanted.needs))

    def _ask(self, session: Session, delta: Delta, needs: set[str]) -> None:
        try:
            with session.turn():
                self.apply(session.exchange(rpc.Sync(), delta), is_late=True)
        except Aborted as error:
            names = formatting.names(needs & self.sync.replica.table.bindings.keys())
            raise CannotMove(
                f"The worker failed as it sent {names or 'what this cell reads'}: {error}"
            ) from None

    def _count(self, delta: Delta) -> Delta:
        self._traffic.note_sent(delta)
        self._workers_names.update(delta.sent)
        return delta

    def _refuse_if_shared(self, wanted: CellUsage) -> None:
        """Refuse a local cell that reads what a cut-off remote cell may have changed."""
        replica = self.sync.replica
        replica.names.refresh()
        walk = Walk(replica.table, cell=wanted)
        bindings = replica.table.bindings
        remote_cell = self._last_remote_cell
        named = walk.from_names(()).names
        at_risk = named & remote_cell.writes
        for binding in filter(None, map(bindings.get, named)):
            is_there = binding.status is not SyncStatus.AHEAD or binding.key in remote_cell.names
            if is_there and binding.type_name != "module":
                at_risk.add(binding.key)
        is_shared = any(each.status is not SyncStatus.PRIVATE for each in walk.known)
        if at_risk or is_shared or walk.stale:
            raise ConnectError(
                f"The link is down, and the last remote cell may have changed "
                f"{formatting.names(at_risk) or 'what this cell reads'}. Run this again when the "
                "link is back, or give the worker up with `%kcoral_disconnect --discard`."
            )

    def _report_attach(self, theirs: set[str], own: set[str]) -> None:
        theirs = {name for name in theirs if results.is_users(name)}
        self.sync.lost -= theirs
        if theirs:
            text = f"From the session: {formatting.names(theirs)}."
            if replaced := theirs & own:
                text += f" They replace the notebook's {formatting.names(replaced)}."
                text += " Its other variables still hold the old objects."
            self._notify(notices.quiet(text))
        self._traffic = Traffic()
