"""Follow attributes and subscripts into a value, as far as this side's copy is the current one.

The notebook goes as far as nothing is stale. The worker goes on from there, as far as the notebook
has no copy that it could have changed. Neither runs the user's code, so no value changes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kcoral_jupyter.namespace.table import SyncStatus, Table, TrackedItem, TrackedObject
from kcoral_jupyter.values.registry import Codecs
from kcoral_jupyter.values.steps import Step

_AT_THE_NOTEBOOK = (SyncStatus.SHARED, SyncStatus.STALE)


class End(NamedTuple):
    """Where a chain has led, after so many steps, and the tracked objects that it went through."""

    obj: Any
    taken: int
    passed: list[TrackedObject]


def follow_fresh(table: Table, obj: Any, steps: Sequence[Step]) -> End:
    """In the notebook, take the steps that read nothing stale."""
    return _follow(table, obj, steps, [SyncStatus.STALE])


def follow_newer(table: Table, item: TrackedItem, steps: Sequence[Step]) -> End | None:
    """On the worker, take the steps that only it can. None if all of `item` must be sent."""
    obj = table.value(item)
    if item.status is not SyncStatus.AHEAD or obj is None:
        return None
    end = _follow(table, obj, steps, _AT_THE_NOTEBOOK)
    tracked = table.by_address.get(id(obj))
    return end if end.taken or (tracked and tracked.status in _AT_THE_NOTEBOOK) else None


def _follow(table: Table, obj: Any, steps: Sequence[Step], barred: Sequence[SyncStatus]) -> End:
    """Take steps up to an object whose status is `barred`, or whose class is stale."""

    def entries(*objects: Any) -> list[TrackedObject]:
        return list(filter(None, map(table.by_address.get, map(id, objects))))

    def is_barred(*objects: Any) -> bool:
        return any(each.status in barred for each in entries(*objects))

    codecs = Codecs()
    passed: list[TrackedObject] = []
    for taken, step in enumerate(steps):
        codec = codecs[type(obj)]
        is_class_stale = any(e.status is SyncStatus.STALE for e in entries(*type(obj).__mro__))
        if is_class_stale or is_barred(obj) or codec.reference(obj, table.context):
            return End(obj, taken, passed)
        found = codec.step(obj, step, table.context)
        if not found or is_barred(*found.via):
            return End(obj, taken, passed)
        passed += entries(obj, *found.via)
        obj = found.value
    return End(obj, len(steps), passed)
