"""Find out which of the values that cells have reached were changed in place."""

from typing import Any

from kcoral_jupyter.namespace.budgets import ITEM_COST
from kcoral_jupyter.namespace.cycles import counted
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.name_tracker import NameTracker
from kcoral_jupyter.namespace.snapshot import Snapshotter, has_drifted
from kcoral_jupyter.namespace.table import Binding, SyncStatus, Table, TrackedItem, TrackedObject
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.instances import ALONE


class ChangeFinder:
    """Collects what a turn has reached, and compares it with its baselines."""

    def __init__(self, table: Table, names: NameTracker) -> None:
        self.reached: dict[TrackedObject, Any] = {}
        """What cells have reached. A shared entry's object is held, to outlive a `del`."""
        self._table = table
        self._names = names
        self._orphans: set[int] = set()

    def check_later(self, walk: Walk) -> None:
        """Have the next `find` compare all that a walk has met."""
        self._names.to_check |= walk.names
        for tracked, obj in walk.known.items():
            self.check_object_later(tracked, obj)

    def check_object_later(self, tracked: TrackedObject, obj: object) -> None:
        if self.reached.get(tracked) is None:
            self.reached[tracked] = obj if tracked.status is SyncStatus.SHARED else None

    def find(
        self, snapshotter: Snapshotter, covered: Walk | None, budget: float
    ) -> list[TrackedItem]:
        """Mark the reached items whose pickles are no longer the agreed ones. Returns the others.

        Items that cost more to compare than `budget` allows are marked as possibly changed.
        """
        table = self._table
        items = self._shared_items()
        affordable = self._affordable(items, budget)
        done: set[object] = {*covered.known, *covered.names} if covered else set()
        unscanned = (item for item in items if not (item in done or item.key in done))
        snapshotter.scan(filter(affordable.__contains__, unscanned))
        unchanged = []
        for item in items:
            if item not in affordable or snapshotter.is_changed(item):
                table.mark_changed_in_place(item, possibly=item not in affordable)
            else:
                unchanged.append(item)
        self._names.to_check.clear()
        self.reached.clear()
        return unchanged

    def release_dropped(self, delta: Delta) -> None:
        """Compare the possibly changed objects that a cell has taken out of their owners.

        Such objects are held for the notebook, and would not be freed until it read the owners.
        """
        table = self._table
        alone = (n for n, count in counted(table.held) if count <= ALONE + (n in table.pinned))
        entries = filter(None, map(table.objects.get, alone))
        orphans = {each.key for each in entries if each.possibly_changed} - self._orphans
        if not orphans:
            return
        self._orphans = self._orphans & table.held.keys() | orphans
        suspects = (item for item in table.all_items() if item.possibly_changed)
        owners = [item for item in suspects if not orphans.isdisjoint(item.refs)]
        for owner in delta.snapshotter.changed_among(owners):
            table.mark_changed_in_place(owner)
            dropped = table.closure(ref for ref in owner.refs if ref in orphans)
            undecided = (each for each in dropped if each.key not in delta.keys)
            delta.confirm([each for each in undecided if each.possibly_changed])

    def reached_classes(self) -> dict[TrackedObject, type]:
        return {entry: obj for entry, obj in self.reached.items() if issubclass(type(obj), type)}

    def discard(self) -> None:
        """Have the other side's copies replace what this turn has changed in place."""
        table = self._table
        for item in self._shared_items():
            if has_drifted(table, item):
                table.mark_outdated(item)
                if isinstance(item, Binding):
                    self._names.unbind(item.key)

    def _shared_items(self) -> list[TrackedItem]:
        table = self._table
        bindings = filter(None, map(table.bindings.get, self._names.to_check))
        bindings = filter(self._may_change_in_place, bindings)
        alive = (tracked for tracked in self.reached if table.objects.get(tracked.key) is tracked)
        return [item for item in (*bindings, *alive) if item.status is SyncStatus.SHARED]

    def _may_change_in_place(self, binding: Binding) -> bool:
        """False for a name that holds an atom, which need not be pickled again."""
        if binding.key not in self._table.context.namespace:
            return False
        cls = type(self._table.context.namespace[binding.key])
        return cls not in ATOMS - {bytes} or binding.type_name != cls.__name__

    def _affordable(self, items: list[TrackedItem], budget: float) -> set[TrackedItem]:
        """The items to compare now: whole variables, cheapest first.

        So all of a model is put off, but not the class that the model shares with a name.
        """
        candidates = set(items)
        if _cost(candidates) <= budget:
            return candidates
        most = int(budget // ITEM_COST) + 1
        variables = [
            candidates & {binding, *closure}
            for binding in self._table.bindings.values()
            if len(closure := self._table.closure(binding.refs[:most], most)) < most
        ]
        chosen: set[TrackedItem] = set()
        for variable in sorted(variables, key=_cost):
            budget -= _cost(variable - chosen)
            if budget < 0:
                break
            chosen |= variable
        return chosen


def _cost(items: set[TrackedItem]) -> int:
    return sum(item.cost for item in items)
