"""Pickle names and objects one at a time, and tell whether they have changed."""

from collections.abc import Iterable, Iterator, Sequence

from kcoral_jupyter.namespace.budgets import HASHED_PER_COST, ITEM_COST
from kcoral_jupyter.namespace.identity import PreviousNumbering, TableNumbering
from kcoral_jupyter.namespace.table import Binding, SyncStatus, Table, TrackedItem, TrackedObject
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values import diagnose
from kcoral_jupyter.values.memory import Memory
from kcoral_jupyter.values.pickling import ObjectPickler, Pickled
from kcoral_jupyter.values.problems import NO_PROBLEM, Unsendable


class Snapshot:
    """The pickles and memory of one name or object, with their digests."""

    def __init__(self, item: TrackedItem, pickles: list[Pickled], memory: Memory | None) -> None:
        self.item = item
        self.pickles = pickles
        self.memory = memory
        self.refs = tuple(pickles[0].refs | pickles[-1].refs)
        self.digest = self.make_digest = pickles[0].digest()
        if len(pickles) > 1:
            self.digest = hash((self.make_digest, pickles[1].digest()))
        self.hashes: list[int] | None = None
        self.size = sum(pickled.size for pickled in pickles)
        """Of the pickles."""
        self.nbytes = memory.nbytes if memory else None
        """Of the memory."""

    def release(self) -> None:
        """Free the content. What `commit` needs stays."""
        self.pickles = []
        self.memory = None

    def commit(self, table: Table) -> None:
        """Mark the item as shared, with this as the baseline that later changes are told from."""
        item = self.item
        table.mark_shared(item)
        item.digest = self.digest
        item.refs = self.refs
        item.problem = NO_PROBLEM
        item.conflict = False
        item.has_unshared_parts = False
        item.cost = ITEM_COST + self.size + (self.nbytes or 0) // HASHED_PER_COST
        if isinstance(item, TrackedObject):
            item.make_digest = self.make_digest
            item.size = self.size if self.nbytes is None else self.nbytes
            if self.hashes is not None:
                item.hashes = self.hashes
        else:
            item.size = max(item.size, self.size)


class Snapshotter:
    """Takes snapshots for one operation, during which no user code runs.

    An item must first have been covered by `scan`, or by a walk that was passed to `learn`.
    """

    def __init__(self, table: Table, numbering: TableNumbering | None = None) -> None:
        self._table = table
        self._numbering = numbering or TableNumbering(table)
        self._pickler = ObjectPickler(table.context, self._numbering)
        self._taken: dict[TrackedItem, Snapshot] = {}

    def learn(self, walk: Walk) -> None:
        """Take over what a walk has found out about which objects need identity."""
        self._numbering.wanted.update(walk.wanted)
        self._numbering.has_containers |= walk.has_containers

    def scan(self, items: Iterable[TrackedItem]) -> None:
        """Find which parts of some items need identity, without entering other tracked objects."""
        self.learn(Walk(self._table, through=frozenset()).from_items(list(items)))

    def take(self, item: TrackedItem, limit: float = float("inf")) -> Snapshot:
        """An item's snapshot, taken once. Raises `Unsendable`, or `TooLarge` beyond `limit`."""
        if item not in self._taken:
            self._taken[item] = self._take_fresh(item, limit)
        return self._taken[item]

    def is_changed(self, item: TrackedItem) -> bool:
        """Whether an item may differ from its baseline. Device memory always counts as changed."""
        if self._is_on_device(item):
            return True  # Hashing would copy it to the host, and Triton writes past `_version`.
        try:
            snapshot = self.take(item)
        except Unsendable:
            return True
        # The other side cannot hear of changes to a part that it never got, except this way.
        statuses = (self._table.objects[ref].status for ref in snapshot.refs)
        return item.has_unshared_parts or SyncStatus.PRIVATE in statuses or self._differs(snapshot)

    def changed_among(self, items: list[TrackedItem]) -> Iterator[TrackedItem]:
        """Scan some items, and yield each that `is_changed`."""
        self.scan(items)
        return filter(self.is_changed, items)

    def has_drifted(self, item: TrackedItem) -> bool:
        """Whether an item has certainly changed. Device memory and unstable pickles have not."""
        if self._is_on_device(item):
            return False
        try:
            snapshot = self._take_fresh(item)
            # A pickle that differs every time is no evidence.
            return self._differs(snapshot) and self._take_fresh(item).digest == snapshot.digest
        except Unsendable:
            return True

    def clean_up(self) -> None:
        """Remove the cache that pickle leaves on a class, so that a trip leaves no trace."""
        for cls in self._pickler.codecs:
            if cls.__module__ == "__main__" and "__slotnames__" in vars(cls):
                type.__delattr__(cls, "__slotnames__")

    def _is_on_device(self, item: TrackedItem) -> bool:
        obj = self._table.value(item)
        return isinstance(item, TrackedObject) and bool(self._pickler.codecs[type(obj)].device(obj))

    def _differs(self, snapshot: Snapshot) -> bool:
        if snapshot.memory and isinstance(snapshot.item, TrackedObject):
            snapshot.hashes = list(snapshot.memory.hashes())
            if snapshot.hashes != snapshot.item.hashes:
                return True
        return snapshot.digest != snapshot.item.digest

    def _take_fresh(self, item: TrackedItem, limit: float = float("inf")) -> Snapshot:
        context = self._table.context
        obj = self._table.value(item)
        memory = None
        try:
            if isinstance(item, TrackedObject):
                codec = self._pickler.codecs[type(obj)]
                pickles = self._pickler.dump_object(obj, codec, limit)
                memory = codec.memory(obj, context)
            elif isinstance(item, Binding) and item.deferred:
                pickles = [Pickled.of(*item.deferred)]
            else:
                pickles = [self._pickler.dump(obj, limit=limit)]
        except Exception as error:
            raise Unsendable(diagnose.explain(obj, error, context)) from None
        if name := context.secret_in(piece for each in pickles for piece in each.pieces):
            raise Unsendable(f" cannot be saved, as it holds the secret in ${name}")
        return Snapshot(item, pickles, memory)


def has_drifted(table: Table, item: TrackedItem) -> bool:
    """Whether something changed this side's copy while it was the other side's turn."""
    if item.digest is None or not all(ref in table.objects for ref in item.refs):
        return False
    return Snapshotter(table, PreviousNumbering(table, item)).has_drifted(item)


def take_baselines(table: Table, items: Sequence[TrackedItem]) -> None:
    """Pickle what has arrived, since each side compares only with pickles of its own."""
    snapshotter = Snapshotter(table)
    snapshotter.scan(items)
    for item in items:
        try:
            snapshot = snapshotter.take(item)
        except Unsendable:
            item.digest = None
            continue
        snapshot.commit(table)
        if snapshot.memory and isinstance(item, TrackedObject) and item.hashes is None:
            # It came as a copy, so there it is laid out otherwise, and cannot take a patch.
            item.hashes = list(snapshot.memory.hashes())
            item.make_digest = None
    table.note_unshared_parts(items)
    snapshotter.clean_up()
