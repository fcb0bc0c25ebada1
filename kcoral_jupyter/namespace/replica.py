"""The replica: one side's copy of the namespace, and the steps of a turn.

Cells run in two processes, and must give the answers that one would. Sending the whole namespace
for each cell would move a model twice to print a number. Sending only the names that a cell
assigns would miss `model.fit()`, and Python tells nobody when an object is changed in place.

So the two sides take turns, and *news* travels apart from *values*. A turn ends with a hand-over:
a delta that names every change, but carries only the values that the next cell reads, or that are
small. The peer marks the rest as stale, and fetches a stale value when a cell can reach it.
Changes are found by pickling again what the turn's cells could reach, and comparing digests.

    receive ─▶ prepare ─▶ (the cell runs) ─▶ settle ─▶ hand_over
                 └─ request ⇄ the peer's `answer`, until nothing that the cell reaches is stale

For example, after `w = torch.rand(10**8); n = 3` on the worker, the hand-over names both, and
carries `n`. A local `print(n)` needs nothing more. Before a local `w.sum()`, `prepare` finds `w`
stale and requests it, and the worker's `answer` brings it.

Invariants:

- A cell never reads a stale value. If the value cannot come, the cell is refused, or runs with
  that name unbound (`unavailable`).
- Nothing counts as delivered until the peer's next delta acknowledges it, and a receiver changes
  no value until it has read a whole delta. So a transfer may be cut at any byte.
- What arrives is applied in place, so aliases survive (`identity`).
- A change on both sides at once, as by a thread, is a conflict. Neither copy is overwritten until
  the user has been told.

A replica has no lock and no thread, and whichever thread has the turn owns it. That is the one
that runs cells, except on a worker during a background cell, where calls are answered one at a
time beside the cell. No names are checked for changes then: those are reported at the end.
"""

import contextlib
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter import interrupts
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.namespace import garbage, mentions, mirrors, unavailable
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.budgets import Budgets
from kcoral_jupyter.namespace.changes import ChangeFinder
from kcoral_jupyter.namespace.delta import invalidation
from kcoral_jupyter.namespace.delta.format import PART, Manifest
from kcoral_jupyter.namespace.delta.invalidation import DeltaSummary, Winner
from kcoral_jupyter.namespace.delta.reader import DeltaReader, explain
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.drift import DriftFinder
from kcoral_jupyter.namespace.name_tracker import NameTracker
from kcoral_jupyter.namespace.process_state.sync import PeerSettings
from kcoral_jupyter.namespace.snapshot import Snapshotter, take_baselines
from kcoral_jupyter.namespace.table import Binding, Key, SyncStatus, Table, TrackedItem
from kcoral_jupyter.namespace.unavailable import Side, UnavailableName
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.namespace.walk_cache import WalkCache
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.pickling import Unpickler
from kcoral_jupyter.values.problems import NO_PROBLEM
from kcoral_jupyter.values.steps import Step

_BUILT_IN = {list, dict, set, tuple}
_ATOM_NAMES = {cls.__name__ for cls in ATOMS}


class Replica:
    """One side's copy of the namespace, which writes deltas for a peer and applies the peer's.

    `travels` says which names are kept in step. `drop_references` is called with the objects that
    have outlived a `del` here, and so hold memory on the other side. `free_memory` gives the
    bytes that a fetch may take.
    """

    def __init__(
        self,
        context: Context,
        is_worker: bool,
        travels: Callable[[str, Any], bool] = lambda name, value: not name.startswith("__"),
        settings: PeerSettings | None = None,
        drop_references: garbage.DropReferences = lambda objects: None,
        free_memory: Callable[[], int] | None = None,
        budgets: Budgets = Budgets(),  # noqa: B008
    ) -> None:
        self.context = context
        self.budgets = budgets
        self.table = Table(context, first_number=2 if is_worker else 1)
        self.side = Side.WORKER if is_worker else Side.NOTEBOOK
        self._is_worker = is_worker
        self._settings = settings
        self._drop_references = drop_references
        self.names = NameTracker(self.table, travels)
        self.changes = ChangeFinder(self.table, self.names)
        self.drift = DriftFinder(self.table)
        self._walks = WalkCache(self.table, self.changes, budgets.walk)
        self._free_memory = free_memory
        self.unavailable: dict[str, UnavailableName] = {}
        """Names that the running cell might read, but cannot."""
        self.has_unavailable = False
        """Whether the last `prepare` left anything stale that was in reach."""
        self.last_received = Manifest(0)
        """What the other side has last asked for or answered. It has no records."""
        self.version = 0
        """Rises with each delta, but for one that brings only a part with no identity."""
        self.serial = 0
        """The serial number of the last delta that was written here."""
        self.ack = 0
        """The serial number of the last delta that was applied here."""
        self.in_background = False
        """Whether the worker's cell runs in the background. Neither side reports changes then."""
        self.unacknowledged: Delta | None = None
        """The last delta that was written here, until the peer says that it has applied it."""

    # Around a cell

    def prepare(self, cell: CellUsage, ask: Callable[[Delta], object]) -> CodeUsage:
        """Bring up to date all that a cell can reach, and return all that the cell may use.

        `ask` carries a delta to the other side, and has this side `receive` the answer.
        """
        self._refresh()
        asked: Counter[Key] = Counter()
        while True:  # What arrives may lead to more: a function, to the globals that it uses.
            walk = self._walks.walk(cell)
            items = list(self.table.get_all(walk.stale))
            if sum(map(self._load_deferred, items)):
                continue
            missing = [item.key for item in items if _is_worth_asking(item, asked[item.key])]
            if not missing:
                break
            del walk  # Its references would make the values that it has met look shared.
            asked.update(missing)
            ask(self.request(missing))
        self._hide_unavailable(cell, walk)
        self.changes.check_later(walk)
        self._walks.remember(cell, walk)
        if not walk.stale:  # Whole values are here now, and own what partial fetches brought.
            for binding in filter(None, map(self.table.bindings.get, walk.names)):
                binding.kept_parts = None
        if walk.usage.modules or walk.names & walk.skip or not walk.codecs.keys() <= _BUILT_IN:
            self.drift.note_library_use()
        self.names.bind_placeholders(self.table.bindings if cell.lists_names else cell.deletes)
        self.names.release(walk.usage.writes)
        self.context.scratch.clear()
        return walk.usage

    def touch(self, objects: list[Any]) -> None:
        """Have the next hand-over compare some objects, which code outside any cell has used."""
        self._refresh()
        walk = Walk(self.table, cell=CellUsage(), follow_reach=True)
        self.changes.check_later(walk.from_objects(objects))
        self._walks.clear()

    def settle(self) -> int:
        """After a cell, let go of what it unbound. Returns the bytes that this frees elsewhere."""
        self._refresh()
        freed = sum(binding.size for binding in self.names.ended)
        if any(binding.refs for binding in self.names.ended):
            self._find_changes(Snapshotter(self.table))
        self._sweep()
        return freed

    def discard_in_place_changes(self) -> None:
        """Have the other side's copies replace what this turn has changed in place."""
        self._refresh()
        self.changes.discard()
        self._walks.clear()

    # Deltas out

    @garbage.collector_paused()
    def hand_over(
        self,
        next_cell: CellUsage | None = None,
        budget: int = 0,
        is_wanted: Callable[[Key], bool] = lambda key: True,
    ) -> Delta:
        """End the turn: report every change, and send what `next_cell` reads or fits `budget`.

        With both, the cell gets as many of its names as fit. `next_cell` gains the strings in the
        functions that it reaches.
        """
        delta = self._new_delta()
        if next_cell:
            walk = Walk(self.table, cell=next_cell).from_objects(next_cell.objects)
            mentioned = walk.usage.mentions - walk.names
            walk.from_names(mentions.worth_sending(mentioned, self.table))
            self.changes.check_later(walk)  # A thread may have changed what the cell reads.
            self.drift.find(walk.stale)
            delta.snapshotter.learn(walk)
            self._find_changes(delta.snapshotter, covered=walk)
            if budget:
                delta.include_smallest(walk.names, budget)
            else:
                delta.include_reached(sorted(next_cell.needs), walk)
            next_cell.texts |= walk.usage.texts
        else:
            self._find_changes(delta.snapshotter)
            self.changes.release_dropped(delta)
            if budget:
                delta.include_small_changes(budget, is_wanted)
        if self._settings:
            delta.manifest.process_state = self._settings.ledger.changes()
        return self._seal(delta)

    @garbage.collector_paused()
    def answer(self) -> Delta:
        """Write a delta with what the other side's last delta asked for."""
        asked = self.last_received
        try:
            delta = self._new_delta()
            if not delta.include_part(self.names, asked):
                walk = Walk(self.table, cell=CellUsage())
                delta.snapshotter.learn(walk.from_items(list(self.table.get_all(asked.wanted))))
                delta.include_reached(asked.wanted, walk)
            if asked.room and delta.size > asked.room:
                too_large = delta
                self.names.remove(PART)
                delta = self._new_delta()
                delta.refuse_large(too_large, asked)
            return self._seal(delta)
        finally:
            self.names.remove(PART)

    def request(self, keys: list[Key], steps: Sequence[Step] = ()) -> Delta:
        """Write a delta that asks for some items, or for the part of one that `steps` lead to."""
        delta = self._new_delta()
        delta.manifest.wanted = keys
        delta.manifest.steps = list(steps)
        delta.manifest.room = self._free_memory() if self._free_memory else 0
        return self._seal(delta)

    def _new_delta(self) -> Delta:
        self._refresh()
        self.serial += 1
        self.unacknowledged = None
        return Delta(self.table, self.serial, self.ack)

    def _seal(self, delta: Delta) -> Delta:
        self.context.scratch.clear()
        self.unacknowledged = delta.seal(announces=self._is_worker or not self.in_background)
        return delta

    def _find_changes(self, snapshotter: Snapshotter, covered: Walk | None = None) -> None:
        """Only the worker may put a comparison off: the notebook outlives it, and must be sure."""
        budget = self.budgets.check if self._is_worker else float("inf")
        unchanged = self.changes.find(snapshotter, covered, budget)
        self._walks.note_synced(item.key for item in unchanged)

    # Deltas in

    @garbage.collector_paused()
    def receive(self, reader: Reader, winner: Winner = lambda name: None) -> DeltaSummary:
        """Apply a delta. A name that both sides bound is a conflict, unless there is a winner."""
        with self._settings.receiving() if self._settings else contextlib.nullcontext():
            return self._receive(reader, winner)

    def _receive(self, reader: Reader, winner: Winner) -> DeltaSummary:
        ack = int.from_bytes(reader.read(8), "big")
        manifest = reader.value(Manifest)
        self.acknowledge(ack, manifest.refused)
        module_count = len(sys.modules)
        if self._settings:
            self._settings.process.apply_environment(manifest.process_state)
        incoming = DeltaReader(self.table, manifest, reader, self._load_deferred)
        if self._settings:
            self._settings.process.apply(manifest.process_state)
        # All bytes are read by now. An interrupt from here on would leave half a delta applied.
        with interrupts.held_back():
            orphans = garbage.possible_orphans(self.table, manifest, self._is_worker)
            invalidation.apply(manifest, self.table, self.names, winner)
            summary = invalidation.summarize(manifest, self.table, incoming.apply(self._bind))
            orphans |= self.table.targets(self.table.weakly_known)
            del incoming
            for number in manifest.dropped:
                self.table.mark_private(number)
            self.context.scratch.clear()  # Or its references would look like owners.
            if self.table.weakly_known and len(sys.modules) != module_count:
                gc.collect()  # So would our frames, in the tracebacks that an import has left.
            self.table.keep_for_peer(orphans, only_weakly_known=not self._is_worker)
            self.ack = manifest.serial
            self._note_received(manifest)
            self._sweep(always=bool(manifest.records or manifest.dropped))
        return summary

    def _note_received(self, manifest: Manifest) -> None:
        keys = {change.key for change in manifest.changed}
        keys.update(manifest.unchanged, manifest.deleted, (each.key for each in manifest.records))
        self._walks.note_synced(keys)
        self._walks.drop(keys)
        if keys != {PART}:
            self.version += 1
        self.last_received = replace(manifest, changed=[], records=[], process_state={})

    def _bind(self, name: str, value: Any) -> None:
        self.names.bind(name, value)
        if self._settings and mirrors.is_setting(name):
            self._settings.process.assignments.apply([name])

    def acknowledge(self, serial: int, refused: Iterable[Key]) -> None:
        """Take note that the other side has applied our delta `serial`, all but `refused`.

        This must be known before the next delta is written, which replaces the pending one.
        """
        self._refresh()
        if serial == self.serial and (delta := self.unacknowledged):
            self.unacknowledged = None
            delta.delivered(set(refused))
            self._walks.note_synced(delta.keys)
            if self._settings and delta.manifest.process_state:
                self._settings.ledger.delivered()

    def report_unacknowledged(self) -> None:
        """Have what was in the last delta count as changed, if it may or may not have arrived."""
        if delta := self.unacknowledged:
            for item in self.table.get_all(delta.keys):
                self.table.mark_changed(item)

    # When the peer is lost

    def newer_here(self) -> dict[int, set[str]]:
        """Return the names with changes that the lost peer lacked, by the peer's last `ack`.

        A delta may be unacknowledged and yet have arrived. Under 0 is the answer if it has not.
        """
        self._refresh()
        self._find_changes(Snapshotter(self.table))
        found = {0: self._names_ahead()}
        if self.assume_delivered():
            found[self.serial] = self._names_ahead()
        return found

    def unbind_unfilled(self) -> None:
        """When the peer is lost, unbind the names that hold an object which never came whole."""
        self._refresh()
        unfilled = {each.key for each in self.table.objects.values() if each.is_unfilled}
        if not unfilled:
            return
        for name in list(self.table.bindings):
            if not unfilled.isdisjoint(Walk(self.table).from_names([name]).stale):
                self.names.unbind(name)

    def assume_delivered(self) -> bool:
        """Take the last delta as acknowledged. False if it is already."""
        pending = self.unacknowledged
        self.unacknowledged = None
        if pending:
            pending.delivered(set())
        return bool(pending)

    def ignore_settings(self) -> None:
        """From now on, apply only the values of a delta, and not its process state."""
        self._settings = None

    def _names_ahead(self) -> set[str]:
        holders = self.table.names_holding(lambda tracked: tracked.status is SyncStatus.AHEAD)
        return {*holders, *self.table.bindings.keys() & self.table.unannounced.keys()}

    # The rest

    def _refresh(self) -> None:
        self.context.scratch.clear()
        if not (self._is_worker and self.in_background):
            self.names.refresh()

    def _sweep(self, always: bool = False) -> None:
        ended = self.names.ended
        self.names.ended = []
        # The end of a number or a string leaves no garbage.
        if always or any(binding.type_name not in _ATOM_NAMES for binding in ended):
            self.table.sweep(self.table.closure(ref for binding in ended for ref in binding.refs))
            if not self._is_worker:
                garbage.free_peer(self.table, ended, self._drop_references)

    def _load_deferred(self, item: TrackedItem) -> bool:
        """Unpickle a name's deferred value, if it has one. True if the name is now bound."""
        if not isinstance(item, Binding) or not item.deferred:
            return False
        try:
            self._bind(item.key, Unpickler(*item.deferred, self.context).load())
        except Exception as error:
            item.problem = explain(error)
            return False
        item.deferred = None
        item.problem = NO_PROBLEM
        if item.status is SyncStatus.SHARED:
            take_baselines(self.table, [item])
        return True

    def _hide_unavailable(self, cell: CellUsage, walk: Walk) -> None:
        """Unbind, for one cell, each name that is still outdated. Refuse a cell that needs one."""
        self.has_unavailable = bool(walk.stale)
        self.unavailable = self.find_unavailable(walk.names) if walk.stale else {}
        unavailable.refuse_if_needed(self.unavailable, cell, walk, self.side)
        self.unavailable |= unavailable.only_mentioned(cell, walk)
        for name in self.unavailable:
            self.names.hide(name)

    def find_unavailable(self, names: Iterable[str]) -> dict[str, UnavailableName]:
        """Return, of `names`, each that is stale or holds a stale object, with the reason."""
        return unavailable.find(self.table, names)


def _is_worth_asking(item: TrackedItem, times: int) -> bool:
    """Whether to ask for a stale item that has been asked for so many times already.

    A failure with no reason given was bad luck, such as a part that died on the way.
    """
    if item.conflict or (isinstance(item, Binding) and item.deferred):
        return False
    if isinstance(item.key, int) and item.key < 0:  # `Table.replace` has set it aside.
        return False
    return times == 0 or (times < 3 and not item.problem)
