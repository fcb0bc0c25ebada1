"""In the notebook, read the chains of a rewritten cell, and fetch only what they lead to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kcoral_jupyter.namespace import chains
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.analysis.partial_fetches import Chain
from kcoral_jupyter.namespace.delta.format import PART
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.snapshot import has_drifted
from kcoral_jupyter.namespace.table import Binding, Key, SyncStatus, TrackedItem
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.steps import Step

Ask = Callable[[Callable[[], Delta], Chain], object]
_MOST_MEASURED = 2000


class _Position(NamedTuple):
    """An object along a chain, and the steps that are left."""

    obj: Any
    steps: tuple[Step, ...]


def worth_reading_in_part(replica: Replica, cell: CellUsage) -> set[str]:
    """The names that a cell needs, and of which much is missing here."""
    if cell.everything:
        return set()
    replica.names.refresh()
    bindings = filter(None, map(replica.table.bindings.get, cell.needs))
    return {each.key for each in bindings if _is_much_missing(replica, each)}


def _is_much_missing(replica: Replica, binding: Binding) -> bool:
    held = replica.table.closure(binding.refs[:_MOST_MEASURED], _MOST_MEASURED)
    stale = [item for item in (binding, *held) if item.status is SyncStatus.STALE]
    is_much = len(held) == _MOST_MEASURED or sum(i.size for i in stale) >= replica.budgets.fetch
    if not (stale and is_much) or any(item.conflict for item in stale):
        return False
    # A change on both sides at once shows only in a fetch of the whole.
    drifted = (has_drifted(replica.table, item) for item in stale)
    return not (replica.drift.had_background and any(drifted))


class PartReader:
    """Evaluates the chains of one cell, each at its place in the cell.

    `ask` has a request about a chain written, once there is a worker, and carries it there.
    `prepare` brings the cell up to date again, with the usage that `extend` gives.
    """

    def __init__(self, replica: Replica, ask: Ask, prepare: Callable[[], None]) -> None:
        self.replica = replica
        self._ask = ask
        self._prepare_cell = prepare
        self._whole: set[str] = set()
        self._parts: dict[int, Any] = {}
        self._answers: dict[tuple[Key, tuple[Step, ...]], _Position | None] = {}
        self._basis: object = None
        self._classes = replica.changes.reached_classes()

    def extend(self, cell: CellUsage) -> CellUsage:
        """Add to a cell's usage what its chains have led to."""
        cell.names |= self._whole
        cell.needs |= self._whole
        cell.objects += self._parts.values()
        return cell

    def read(self, chain: Chain) -> Any:
        """The value of a chain."""
        __tracebackhide__ = True
        obj, steps = self.fetch(chain) or (self._value(chain.name), chain.steps)
        for step in steps:
            obj = getattr(obj, str(step.key)) if step.is_attribute else obj[step.key]
        return obj

    def fetch(self, chain: Chain) -> _Position | None:
        """Bring up to date all that a chain can reach. None if that is the name's whole value."""
        if chain.name in self._whole:
            return None
        replica = self.replica
        serial = replica.serial
        end = self._locate(chain)
        if end and len(end.steps) < len(chain.steps):
            is_new = type(end.obj) not in ATOMS and id(end.obj) not in self._parts
            if is_new:
                self._parts[id(end.obj)] = end.obj
            if is_new or replica.serial != serial:
                self._prepare()
            if not (is_new and replica.has_unavailable and self._holds_stale(end.obj)):
                return end
            del self._parts[id(end.obj)]
        self._whole.add(chain.name)  # If it cannot come, that is refused in the usual words.
        self._prepare()
        return None

    def _value(self, name: str) -> Any:
        __tracebackhide__ = True
        if name not in self.replica.context.namespace:
            raise NameError(f"name {name!r} is not defined", name=name)
        return self.replica.context.namespace[name]

    def _holds_stale(self, obj: Any) -> bool:
        walk = Walk(self.replica.table, follow_reach=True)
        return bool(walk.from_objects([obj]).stale)

    def _locate(self, chain: Chain) -> _Position | None:
        """Go along a chain as far as can be, here and on the worker in turn."""
        replica = self.replica
        table = replica.table
        binding = table.bindings.get(chain.name)
        if not binding or binding.deferred or replica.names.is_rebound(chain.name):
            return None
        position = None
        if binding.status is SyncStatus.STALE:
            position = self._from_worker(chain, binding, chain.steps)
        if binding.status is not SyncStatus.STALE and not binding.deferred:
            position = _Position(self._value(chain.name), chain.steps)
            replica.names.to_check.add(chain.name)
        while position:
            end = chains.follow_fresh(table, *position)
            for tracked in end.passed:  # A part with no identity changes with its owner.
                replica.changes.check_object_later(tracked, table.target(tracked))
            position = _Position(end.obj, position.steps[end.taken :])
            last = table.by_address.get(id(end.obj))
            if not (position.steps and last and last.status is SyncStatus.STALE):
                break
            further = self._from_worker(chain, last, position.steps)
            if further and further.steps != position.steps:
                position = further
            elif last.status is SyncStatus.STALE:
                break
        return position

    def _from_worker(
        self, chain: Chain, item: TrackedItem, steps: tuple[Step, ...]
    ) -> _Position | None:
        """Have the worker follow steps from a stale item. None if it sent no part of it."""
        replica = self.replica
        self._drop_outdated_answers()
        if (item.key, steps) in self._answers or item.conflict:
            return self._answers.get((item.key, steps))
        for tracked in self._classes:  # The worker must not go by an old one.
            is_shared = tracked.status is SyncStatus.SHARED
            if is_shared and has_drifted(replica.table, tracked):
                replica.table.mark_changed(tracked)
        try:
            self._ask(lambda: replica.request([item.key], steps), chain)
            has_come = PART in replica.context.namespace
            part = replica.context.namespace.get(PART)
        finally:
            replica.names.remove(PART)
        position = _Position(part, steps[replica.last_received.steps_taken :]) if has_come else None
        if position and (root := replica.table.bindings.get(chain.name)):
            root.kept_parts = {**(root.kept_parts or {}), (item.key, steps): part}
        self._drop_outdated_answers()
        self._answers[item.key, steps] = position
        return position

    def _drop_outdated_answers(self) -> None:
        """An answer holds until an object arrives that it went through, or a class is changed."""
        members = [id(each) for cls in self._classes.values() for each in vars(cls).values()]
        if self._basis != (basis := (self.replica.version, members)):
            self._basis = basis
            self._answers.clear()

    def _prepare(self) -> None:
        self._prepare_cell()
        self._classes = self.replica.changes.reached_classes()
