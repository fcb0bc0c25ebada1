"""Deal with the names that a cell has only as words in its strings. See `analysis.strings`."""

from collections.abc import Iterable
from typing import Any

from kcoral_jupyter.namespace.table import SyncStatus, Table
from kcoral_jupyter.namespace.walk import Walk

_NUMBERS = {bool, int, float}
_MOST_SEARCHED = 10_000
_MOST_SENT = 64 << 10


def worth_sending(names: Iterable[str], table: Table) -> list[str]:
    """The names that hold only a few numbers. Text might be a secret, so it never goes unasked."""
    found = []
    for name in names:
        if _is_numeric(table.context.namespace.get(name)):
            walk = Walk(table, follow_reach=True, limit=1000).from_names([name])
            if walk.size < _MOST_SENT and not (walk.gave_up or walk.stale or walk.usage.texts):
                found.append(name)
    return found


def _is_numeric(value: Any) -> bool:
    """Whether a value is a number, a flat list of them, or an array or a frame of numbers.

    A walk's strings would not do as the test: they leave out bytes and long text, such as a key.
    """
    cls = type(value)
    if cls in (list, tuple):
        return _NUMBERS.issuperset(map(type, value))
    if hasattr(cls, "dtype") or hasattr(cls, "dtypes"):
        dtypes = [value.dtype] if hasattr(cls, "dtype") else value.dtypes
        return all(getattr(each, "kind", "f") in "biufc" for each in dtypes)  # torch has no kinds.
    return cls in _NUMBERS


def outdated(names: Iterable[str], table: Table) -> list[str]:
    """The names that are stale or hold a stale object, by the table alone, which is quick."""
    found = []
    for binding in filter(None, map(table.bindings.get, names)):
        held = table.closure(binding.refs[:_MOST_SEARCHED], _MOST_SEARCHED)
        if any(item.status is SyncStatus.STALE for item in (binding, *held)):
            found.append(binding.key)
    return found
