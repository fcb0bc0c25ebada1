"""Deal with the names that a cell has only as words in its strings. See `analysis.strings`."""

from collections.abc import Iterable

from kcoral_jupyter.namespace.table import SyncStatus, Table
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.context import Context

_MOST_SEARCHED = 10_000
_MOST_SENT = 64 << 10


def worth_sending(names: Iterable[str], context: Context, table: Table) -> list[str]:
    """The names that hold only a few numbers. Text might be a secret, so it never goes unasked."""
    found = []
    for name in names:
        cls = type(context.namespace.get(name))
        if cls in (int, float, list, tuple) or hasattr(cls, "shape"):
            walk = Walk(context, table, follow_reach=True, limit=1000).from_names([name])
            if walk.size < _MOST_SENT and not (walk.gave_up or walk.stale or walk.usage.texts):
                found.append(name)
    return found


def outdated(names: Iterable[str], table: Table) -> list[str]:
    """The names that are stale or hold a stale object, by the table alone, which is quick."""
    found = []
    for binding in filter(None, map(table.bindings.get, names)):
        held = table.closure(binding.refs[:_MOST_SEARCHED], _MOST_SEARCHED)
        if any(item.status is SyncStatus.STALE for item in (binding, *held)):
            found.append(binding.key)
    return found
