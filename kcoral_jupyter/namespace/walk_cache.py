"""Find what a cell can reach, without walking large values again and again.

A walk before a cell serves to find stale objects, shared objects that the cell may change, and the
globals of functions. Once a large value has been walked, it can gain those only from what cells
have reached since, and from what deltas have mentioned. So it is enough to look at these. If that
finds work to do, the value is walked after all, as they may have nothing to do with it.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.changes import ChangeFinder
from kcoral_jupyter.namespace.table import Binding, Key, SyncStatus, Table, TrackedObject
from kcoral_jupyter.namespace.walk import Walk

_MOST_OBJECTS = 2000
_MOST_COST = 1 << 20
_IN_STEP_OR_STALE = (SyncStatus.SHARED, SyncStatus.STALE)


@dataclass
class _Summary:
    """What stands in for the walk of one name. It may hold too much, but never too little."""

    binding: Binding
    usage: CodeUsage
    numbers: set[int] = field(default_factory=set)
    """The objects that may be in the value, and have become shared or stale since its walk."""


class WalkCache:
    """Walks for cells, and keeps a summary of each value that has more than `large` objects."""

    def __init__(self, table: Table, changes: ChangeFinder, large: int) -> None:
        self._table = table
        self._changes = changes
        self._large = large
        self._summaries: dict[str, _Summary] = {}

    def walk(self, cell: CellUsage) -> Walk:
        """All that a cell can reach, but for what is known to need neither a fetch nor a check."""
        for name, summary in list(self._summaries.items()):
            binding = self._table.bindings.get(name)
            if binding is not summary.binding or binding.status is SyncStatus.STALE:
                del self._summaries[name]
        skip = set(self._summaries)
        walk = Walk(self._table, cell=cell, follow_reach=True, skip=skip, large=self._large)
        if self._add_summaries(walk.from_objects(cell.objects)):
            return walk
        for name in walk.names:
            self._summaries.pop(name, None)
        del walk  # Its references would count.
        return self.walk(cell)

    def remember(self, cell: CellUsage, walk: Walk) -> None:
        """Record the walk for a cell that is about to run, and may put its code anywhere."""
        usage = walk.usage
        if usage.everything:
            self._summaries.clear()
        lasting = dataclasses.replace(
            usage,
            names=walk.names_in_code | cell.names_in_code,
            writes=usage.writes - cell.writes,
            texts=set(),
            mentions=set(),
        )
        if not walk.stale:  # Otherwise the walk has stopped short.
            for name in walk.large_names:
                texts = usage.texts - cell.texts
                found = CodeUsage(texts=texts, mentions=usage.mentions - cell.mentions)
                self._summaries[name] = _Summary(self._table.bindings[name], found)
        for summary in self._summaries.values():
            summary.usage.absorb(lasting)

    def note_synced(self, keys: Iterable[Key]) -> None:
        """Record that these objects may be shared or stale now."""
        if not self._summaries:
            return
        numbers = {key for key in keys if isinstance(key, int)}
        for name, summary in list(self._summaries.items()):
            summary.numbers |= numbers
            if len(summary.numbers) > _MOST_OBJECTS:
                del self._summaries[name]

    def drop(self, keys: Iterable[Key]) -> None:
        """Have each name among `keys` walked again."""
        for name in self._summaries.keys() & keys:
            del self._summaries[name]

    def clear(self) -> None:
        self._summaries.clear()

    def _add_summaries(self, walk: Walk) -> bool:
        """Extend a walk by the summaries of the names that it skipped. False if that finds work."""
        known = set(walk.known)
        stale = len(walk.stale)
        count = walk.count
        added: set[str] = set()
        while names := (walk.names & self._summaries.keys()) - added:
            added |= names
            for summary in map(self._summaries.__getitem__, names):
                entries = filter(None, map(self._table.objects.get, summary.numbers))
                summary.numbers = {each.key for each in entries if each.status in _IN_STEP_OR_STALE}
                walk.usage.absorb(summary.usage)
                walk.names_in_code |= summary.usage.names
                walk.from_objects(list(self._table.targets(summary.numbers).values()))
        is_small = len(walk.stale) == stale and walk.count - count <= _MOST_OBJECTS
        return is_small and self._is_cheap_to_check(walk, walk.known.keys() - known)

    def _is_cheap_to_check(self, walk: Walk, entries: set[TrackedObject]) -> bool:
        entries -= self._changes.reached.keys()
        shared = {each: walk.known[each] for each in entries if each.status is SyncStatus.SHARED}
        is_on_device = any(walk.codecs[type(obj)].device(obj) for obj in shared.values())
        return not is_on_device and sum(each.cost for each in shared) <= _MOST_COST
