"""Enter in the table what a delta says has changed, and sum up what it brought."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kcoral_jupyter.namespace.delta.format import Change, Manifest
from kcoral_jupyter.namespace.name_tracker import NameTracker
from kcoral_jupyter.namespace.snapshot import has_drifted
from kcoral_jupyter.namespace.table import Binding, SyncStatus, Table, TrackedItem
from kcoral_jupyter.values.problems import NO_PROBLEM, Problem

Winner = Callable[[str], Literal["mine", "theirs", None]]
"""Chooses the side whose value stays, for a name that both have bound. None is a conflict."""


@dataclass
class DeltaSummary:
    """What a received delta brought: its bytes, and the names that arrived or were announced."""

    size: int
    arrived: list[str]
    stayed: dict[str, int]
    """The values that were only announced, with their sizes as a notice should give them."""
    deleted: bool
    conflicts: bool


def apply(manifest: Manifest, table: Table, names: NameTracker, winner: Winner) -> None:
    """Mark as stale what the other side has changed, and unbind what it rebound or deleted."""
    for item in table.get_all(manifest.refused):
        is_suspected = item.status is SyncStatus.AHEAD and item.possibly_changed
        if item.status is SyncStatus.SHARED or is_suspected:  # The other side lacks it after all.
            table.mark_undelivered(item)
            table.mark_changed(item)
    for name in manifest.deleted:
        if name not in table.unannounced or winner(name) == "theirs":
            names.end(name)
            names.unbind(name)
    for change in manifest.changed:
        if isinstance(change.key, str):
            _name_changed(change, table, names, winner)
        elif tracked := table.objects.get(change.key):
            table.mark_changed_by_peer(tracked, change.possibly_changed)
            tracked.size = change.size or tracked.size
    for item in table.get_all(manifest.unchanged):
        if item.status is SyncStatus.STALE and item.possibly_changed and not item.conflict:
            table.mark_shared(item)
            item.problem = NO_PROBLEM
        elif item.status is SyncStatus.STALE:
            table.refused.add(item.key)
    for change in manifest.unsendable:
        if (asked := table.get(change.key)) and asked.status is SyncStatus.STALE:
            asked.problem = Problem(change.problem, change.cause)


def summarize(manifest: Manifest, table: Table, done: list[TrackedItem]) -> DeltaSummary:
    """Sum up a delta, of which the items in `done` were applied."""
    changes = {change.key: change for change in manifest.changed}
    stale = [item for item in table.get_all(changes) if item.status is SyncStatus.STALE]
    names = [item.key for item in stale if isinstance(item, Binding)]
    return DeltaSummary(
        sum(record.size for record in manifest.records),
        [item.key for item in done if isinstance(item, Binding)],
        {name: changes[name].size - changes[name].unremarkable for name in names},
        bool(manifest.deleted),
        any(item.conflict for item in stale),
    )


def _name_changed(change: Change, table: Table, names: NameTracker, winner: Winner) -> None:
    name = str(change.key)
    old = table.bindings.get(name)
    is_conflict = False
    if name in table.unannounced:
        if winner(name) == "mine":
            return
        is_conflict = winner(name) is None
        del table.unannounced[name]
    elif change.possibly_changed and old and old.may_be_same:
        # The name stays bound, as a comparison is likely to find this copy current.
        table.mark_changed_by_peer(old, possibly=True)
        return
    elif change.in_place and old and old.may_be_same:
        is_conflict = has_drifted(table, old)
    names.end(name)
    table.add_stale_name(name, change.type_name, change.size, is_conflict)
    if not is_conflict:
        names.unbind(name)
