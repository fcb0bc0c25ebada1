"""Choose what goes into a delta, and write it."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator

from kcoral_jupyter import formatting
from kcoral_jupyter.link.chunks import CHUNK, framed
from kcoral_jupyter.link.dedup import Segment
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.transfer import Payload
from kcoral_jupyter.namespace import chains
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.format import PART, Change, Manifest, Record
from kcoral_jupyter.namespace.name_tracker import NameTracker
from kcoral_jupyter.namespace.snapshot import Snapshot, Snapshotter
from kcoral_jupyter.namespace.table import (
    Binding,
    Key,
    SyncStatus,
    Table,
    TrackedItem,
    TrackedObject,
)
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values import class_statements, diagnose, memory
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.pickling import TooLarge
from kcoral_jupyter.values.problems import Cause, Problem, Unsendable

NO_ROOM = Problem(" did not fit on the disk", Cause.NO_DISK_SPACE)
UNSENT = frozenset({SyncStatus.PRIVATE, SyncStatus.AHEAD})
_WALK_LIMIT = 50_000


class Delta(Payload):
    """One outgoing delta. It is kept until the other side has acknowledged it."""

    def __init__(self, table: Table, serial: int, ack: int) -> None:
        self.manifest = Manifest(serial)
        self.snapshotter = Snapshotter(table)
        self.size = 0
        self.sent: dict[str, int] = {}
        """The bytes that travel on account of each name."""
        self._table = table
        self._ack = ack
        self._snapshots: dict[Key, Snapshot] = {}
        self._announced: dict[Key, TrackedItem] = {}
        self._unremarkable: dict[Key, int] = {}
        self._is_hashed = False

    @property
    def keys(self) -> Collection[Key]:
        """The items that are shared once this has been delivered."""
        return self._snapshots.keys()

    def include(self, keys: Iterable[Key], budget: float = float("inf")) -> None:
        """Add each item that the peer lacks, with all its parts, or note why it cannot go."""
        for key in keys:
            item = self._table.get(key)
            if item and item.status in UNSENT:
                try:
                    self._add(item, self._gather(item, budget - self.size))
                except Unsendable as why:
                    self._refuse(key, why.problem)
                except TooLarge:
                    self._refuse(key, NO_ROOM)

    def include_reached(self, first: Iterable[Key], walk: Walk) -> None:
        """Add the `first` items, and then all that a walk has met and the peer lacks."""
        ahead = [tracked.key for tracked in walk.known if tracked.status is SyncStatus.AHEAD]
        self.include(dict.fromkeys([*first, *sorted(walk.names), *ahead]))

    def confirm(self, items: list[TrackedItem]) -> list[TrackedItem]:
        """Compare possibly changed items, but not their parts. Returns the unchanged items."""
        for item in self.snapshotter.changed_among(items):
            self._table.confirm_change(item)
        unchanged = [item for item in items if item.possibly_changed]
        for item in unchanged:
            self._add_unchanged(self.snapshotter.take(item))
        return unchanged

    def include_small_changes(self, budget: int, is_wanted: Callable[[Key], bool]) -> None:
        """Add what nobody asked for, smallest first, while it fits the budget."""
        self.manifest.unasked = True
        walks = []
        counted: set[int] = set()
        met: set[TrackedItem] = set()
        walked = 0
        for item in self._table.unannounced.values():
            is_repeat = item in met and walked > _WALK_LIMIT  # As for each link of a long chain.
            if item.status is SyncStatus.AHEAD and not (item.possibly_changed or is_repeat):
                walk = Walk(self._table, UNSENT, limit=_WALK_LIMIT)
                item.size = walk.from_items([item]).size
                met.update(walk.known)
                walked += walk.count
                if isinstance(item, Binding) and is_wanted(item.key):
                    self._unremarkable[item.key] = _unremarkable(walk, counted)
                # Device memory is taken to have changed whenever a cell reached it.
                is_guess = walk.device and any(t.status is SyncStatus.AHEAD for t in walk.known)
                if walk.size <= budget and not (walk.gave_up or is_guess) and is_wanted(item.key):
                    walks.append((item, walk))
        for item, walk in sorted(walks, key=lambda pair: pair[0].size):
            self.snapshotter.learn(walk)
            with contextlib.suppress(Unsendable, TooLarge):
                self._add(item, self._gather(item, budget - self.size))

    def include_smallest(self, names: Iterable[str], budget: int) -> None:
        """Add as many names as fit the budget, smallest first, and note why the rest cannot go."""

        def size(item: TrackedItem) -> int:
            return Walk(self._table, UNSENT).from_items([item]).size

        items = sorted(self._table.get_all(sorted(names)), key=size)
        self.include((item.key for item in items), budget)

    def include_part(self, names: NameTracker, asked: Manifest) -> bool:
        """Add what the steps of a request lead to, bound as `PART`. False if the whole must go."""
        table = self._table
        item = table.get(asked.wanted[0]) if asked.steps else None
        if not item or not (end := chains.follow_newer(table, item, asked.steps)):
            return False
        is_untracked = type(end.obj) not in ATOMS and id(end.obj) not in table.by_address
        if item.possibly_changed and is_untracked:
            # Sent alone, it would not be part of the notebook's copy, which may well be current.
            del end  # Or it would look shared.
            return bool(self.confirm([item])) or self.include_part(names, asked)
        self.manifest.steps_taken = end.taken
        names.bind(PART, end.obj)
        table.add_name(PART, "")
        self.snapshotter.learn(Walk(table, UNSENT).from_names([PART]))
        self.include([PART])
        return True

    def refuse_large(self, too_large: "Delta", asked: Manifest) -> None:
        """Add the small names of an answer that the peer has no room for, and refuse the rest."""
        small = [name for name, size in too_large.sent.items() if size <= BUDGET and name != PART]
        self.snapshotter.learn(Walk(self._table).from_names(small))
        self.include(small)
        text = (
            f" needs {formatting.size(too_large.size)} of memory, and the notebook's machine has "
            f"only {formatting.size(asked.room)} free"
        )
        for key in set(asked.wanted).difference(small):
            self._refuse(key, Problem(text, Cause.NO_MEMORY))

    def _refuse(self, key: Key, problem: Problem) -> None:
        self.manifest.unsendable.append(Change(key, problem=problem.text, cause=problem.cause))

    def seal(self, announces: bool = True) -> "Delta":
        """Complete the manifest, with this side's changes if it `announces`. Nothing can follow."""
        manifest = self.manifest
        self._announced = dict(self._table.unannounced) if announces else {}
        for key, item in self._announced.items():
            if isinstance(item, Binding) and item.status is SyncStatus.PRIVATE:
                manifest.deleted.append(item.key)
            elif isinstance(item, Binding):
                change = Change(key, item.type_name, item.size, item.in_place)
                change.possibly_changed = item.possibly_changed
                change.unremarkable = self._unremarkable.get(key, 0)
                manifest.changed.append(change)
            else:
                change = Change(key, size=item.size, possibly_changed=item.possibly_changed)
                manifest.changed.append(change)
        manifest.refused = list(self._table.refused)
        manifest.dropped = list(self._table.dropped)
        self._table.frees_peer = False
        self.snapshotter.clean_up()
        del self.snapshotter
        return self

    def preview(self) -> Iterator[Buffer | Segment]:
        """Yield the delta's bytes, and keep them for another reading."""
        yield from self._head()
        for chunk, digest in self._chunks():
            yield Segment(CHUNK, digest.to_bytes(16, "big")) if len(chunk) == CHUNK else chunk

    def pieces(self) -> Iterator[Buffer]:
        """Yield the delta's bytes for the last time, and then free them."""
        yield from self._head()
        yield from (chunk for chunk, _ in self._chunks())
        for snapshot in self._snapshots.values():
            snapshot.release()

    def _head(self) -> Iterator[Buffer]:
        yield self._ack.to_bytes(8, "big")
        yield framed(self.manifest)
        for snapshot in self._snapshots.values():
            for pickled in snapshot.pickles:
                yield from pickled.pieces
                yield from pickled.buffers

    def _chunks(self) -> Iterator[tuple[Buffer, int]]:
        """Each chunk of memory, with its digest.

        Memory is hashed as it is first read. What a thread changes later shows next turn.
        """
        for record in self.manifest.records:
            snapshot = self._snapshots[record.key]
            if snapshot.memory is None:
                continue
            hashes = snapshot.hashes or [0] * len(memory.indices(snapshot.memory.nbytes))
            snapshot.hashes = hashes
            for index in record.chunk_indices():
                chunk = snapshot.memory.chunk(index)
                if not self._is_hashed:
                    hashes[index] = memory.digest(chunk)
                yield chunk, hashes[index]
        self._is_hashed = True

    def delivered(self, refused: set[Key]) -> None:
        """Update the table, now that the peer has applied all but `refused`."""
        table = self._table
        self._drop_announced(table)
        for key, snapshot in self._snapshots.items():
            if key not in refused:
                snapshot.commit(table)
                table.held.pop(key, None)  # type: ignore[arg-type]
            elif isinstance(key, str):
                table.confirm_change(snapshot.item)
            elif table.get(key) is snapshot.item:
                table.mark_undelivered(snapshot.item)

    def rehearse_delivery(self, trial: Table) -> None:
        """Update a copy of the table as `delivered` would update the table, which stays as is."""
        self._drop_announced(trial)
        for key, snapshot in self._snapshots.items():
            # A name that has been bound again since has another entry, of which this says nothing.
            if self._table.get(key) is snapshot.item and (item := trial.get(key)):
                twin = copy.copy(snapshot)
                twin.item = item
                twin.commit(trial)
            trial.held.pop(key, None)  # type: ignore[arg-type]

    def _drop_announced(self, table: Table) -> None:
        """Take what this delta has told the peer off the lists of what the peer has yet to hear."""
        for key, item in self._announced.items():
            if self._table.unannounced.get(key) is item:
                del table.unannounced[key]
        table.refused.difference_update(self.manifest.refused)
        table.dropped.difference_update(self.manifest.dropped)

    def _gather(self, root: TrackedItem, budget: float = float("inf")) -> dict[Key, Snapshot]:
        """Snapshots of `root`, and of all that it needs and the other side lacks."""
        found: dict[Key, Snapshot] = {}
        pending = [root]
        while pending:
            item = pending.pop()
            if item.key in found or item.key in self._snapshots:
                continue
            try:
                snapshot = found[item.key] = self.snapshotter.take(item, budget)
            except Unsendable as why:
                if item is root or budget != float("inf"):
                    raise
                value = self._table.value(root)
                raise Unsendable(diagnose.explain(value, why, self._table.context)) from None
            budget -= snapshot.size + (snapshot.nbytes or 0)
            if budget < 0:
                raise TooLarge
            for tracked in map(self._table.objects.get, snapshot.refs):
                if tracked is None or tracked.key < 0:
                    raise Unsendable(" holds an object that is out of date")
                if tracked.status in UNSENT:
                    pending.append(tracked)
        return found

    def _add(self, root: TrackedItem, snapshots: dict[Key, Snapshot]) -> None:
        before = self.size
        for key, snapshot in snapshots.items():
            if snapshot.item.possibly_changed and not self.snapshotter.is_changed(snapshot.item):
                self._add_unchanged(snapshot)
                continue
            self._snapshots[key] = snapshot
            for pickled in snapshot.pickles:  # Its digests stay those of our own spelling.
                pickled.pieces = self._table.context.path_map.outgoing(pickled.pieces)
            record = self._record(snapshot)
            self.manifest.records.append(record)
            self.size += record.size
        if isinstance(root, Binding):
            self.sent[root.key] = self.size - before
            root.size = max(root.size, self.size - before)

    def _add_unchanged(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot.item.key] = snapshot
        self.manifest.unchanged.append(snapshot.item.key)
        snapshot.release()

    def _record(self, snapshot: Snapshot) -> Record:
        """Describe a snapshot, and choose the chunks that the other side lacks."""
        item = snapshot.item
        sizes = [[sum(map(len, p.pieces)), *map(len, p.buffers)] for p in snapshot.pickles]
        record = Record(item.key, sizes, snapshot.refs)
        if not isinstance(item, TrackedObject):
            return record
        # An argument that the peer lacks will be a new object there, though its number is the same.
        made_from = (self._table.objects[ref].status for ref in snapshot.pickles[0].refs)
        record.remade = snapshot.make_digest != item.make_digest or SyncStatus.PRIVATE in made_from
        record.needs_whole_arguments = class_statements.is_recorded(self._table.target(item))
        if snapshot.memory:
            record.nbytes = snapshot.memory.nbytes
            if item.hashes is not None and not record.remade:
                snapshot.hashes = snapshot.hashes or list(snapshot.memory.hashes())
                pairs = enumerate(zip(snapshot.hashes, item.hashes, strict=True))
                record.chunks = [index for index, (new, old) in pairs if new != old]
        return record


def _unremarkable(walk: Walk, counted: set[int]) -> int:
    """The bytes of a new value that another name has, or the notebook. Adds to `counted`."""
    if any(codec.is_seen_when_made for codec in walk.codecs.values()):
        return walk.size
    counted.update(tracked.address for tracked in walk.known if tracked.possibly_changed)
    repeated = sum(size for address, size in walk.bulk.items() if address in counted)
    counted.update(walk.bulk)
    return repeated
