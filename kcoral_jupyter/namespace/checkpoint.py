"""Let a later worker take up a saved one's table, so that the notebook never notices the change.

Values alone are not enough: a notebook's optimiser would go on stepping its own copy of a restored
model. So objects are saved under the numbers that the notebook knows them by, with their status.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from kcoral_jupyter.namespace.delta.writer import UNSENT
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.snapshot import Snapshotter, has_drifted, take_baselines
from kcoral_jupyter.namespace.table import Key, SyncStatus, Table, TrackedObject
from kcoral_jupyter.values.problems import Unsendable

KEPT = "_kcoral_kept_"
"""The prefix of temporary names for saving objects that only the notebook may have a name for."""


class _SavedName(Struct, array_like=True):
    status: str
    type_name: str
    size: int
    in_place: bool
    conflict: bool


class _SavedState(Struct):
    names: dict[str, _SavedName]
    objects: dict[int, str]
    remade: list[int]
    """The objects that the notebook's copy cannot become by being filled."""
    unannounced: list[str | int]
    refused: list[str | int]
    dropped: list[int]
    possibly_changed: list[str | int] = field(default_factory=list, name="unchecked")
    """What the notebook takes to be possibly changed, and the save found unchanged."""


class TableCheckpoint(Struct):
    """A worker's table, as it is saved with a session.

    The notebook may or may not have had the last delta, so there is a state for each case.
    """

    serial: int
    ack: int
    undelivered: _SavedState
    delivered: _SavedState
    kept_for_peer: list[int] = field(name="fostered")
    weakly_known: list[int]


def suspend(replica: Replica, writer: Table) -> TableCheckpoint:
    """Record a replica's table, which stays as it is, and give its numbers to another table.

    `writer` is the table of a new replica, whose hand-over of every name then has all that must be
    saved.
    """
    replica.names.refresh()
    table = replica.table.copy()
    _compare_possibly_changed(table)
    digests = _make_digests(table)
    undelivered = _state(table, digests)
    if replica.unacknowledged:
        replica.unacknowledged.rehearse_delivery(table)
    for item in table.all_items():
        if item.status is SyncStatus.SHARED and has_drifted(table, item):  # By a thread.
            table.mark_changed(item)
            undelivered.unannounced.append(item.key)
    delivered = _state(table, digests | _make_digests(table))
    known = table.targets(key for key in table.objects if key > 0)
    nameless = known.keys() & {*table.held, *table.kept_for_peer, *undelivered.unannounced}
    bind_kept(table.context.namespace, {number: known[number] for number in nameless})
    writer.next_number = table.next_number
    for number, obj in known.items():
        writer.add(obj, SyncStatus.PRIVATE, number)
    extras = list(table.kept_for_peer), list(table.weakly_known)
    table.pinned.clear()  # The copy may be a cycle, and must not keep the user's values alive.
    table.held.clear()
    table.kept_for_peer.clear()
    table.context.scratch.clear()
    return TableCheckpoint(replica.serial, replica.ack, undelivered, delivered, *extras)


def resume(replica: Replica, saved: TableCheckpoint, ack: int, refused: Iterable[Key]) -> None:
    """Restore the saved table in a replica that has received the saved values.

    `ack` and `refused` are the notebook's, and say what it has of the saved worker's last delta.
    """
    table = replica.table
    state = saved.delivered if ack == saved.serial else saved.undelivered
    replica.serial = saved.serial
    replica.ack = saved.ack
    _take_baselines(replica)
    possibly_changed = set(state.possibly_changed).difference(refused)
    table.unannounced.clear()
    table.refused = set(state.refused)
    table.dropped = set(state.dropped)
    _resume_objects(table, state, possibly_changed)
    _resume_names(table, state)
    for item in table.get_all([*refused, *state.unannounced]):
        if item.status is SyncStatus.SHARED:
            table.mark_undelivered(item)
    for key in state.unannounced:
        if (changed := table.get(key)) and changed.status is not SyncStatus.STALE:
            table.mark_changed(changed)
        elif isinstance(key, str) and not changed:
            table.mark_deleted(key)
    table.note_unshared_parts(table.all_items())
    for item in table.get_all(possibly_changed):
        table.restore_status(item, item.status, possibly=True)
    table.held = table.targets(k for k, e in table.objects.items() if e.status is SyncStatus.AHEAD)
    table.kept_for_peer = table.targets(saved.kept_for_peer)
    table.weakly_known = set(saved.weakly_known)
    release_kept(replica)


def bind_kept(namespace: dict[str, Any], objects: dict[int, Any]) -> set[str]:
    """Give each object a temporary name with its number, and return those names."""
    named = {f"{KEPT}{number}": obj for number, obj in objects.items()}
    namespace.update(named)
    return set(named)


def kept_objects(namespace: dict[str, Any]) -> dict[int, Any]:
    """What the temporary names hold, by number."""
    names = [name for name in namespace if isinstance(name, str) and name.startswith(KEPT)]
    return {int(name.removeprefix(KEPT)): namespace[name] for name in names}


def delete_kept(namespace: dict[str, Any]) -> None:
    """Delete the temporary names, as a cell might."""
    for number in kept_objects(namespace):
        del namespace[f"{KEPT}{number}"]


def release_kept(replica: Replica) -> None:
    """Unbind the temporary names that `suspend` made."""
    for name in [name for name in replica.table.bindings if name.startswith(KEPT)]:
        replica.names.end(name)
        replica.names.unbind(name)


def _resume_objects(table: Table, state: _SavedState, possibly_changed: set[Key]) -> None:
    for number, tracked in list(table.objects.items()):
        if tracked.status is SyncStatus.STALE:  # The object could not be rebuilt.
            table.dropped.add(number)
            continue
        table.restore_status(tracked, SyncStatus[state.objects.get(number, "PRIVATE")])
        if tracked.status in UNSENT and number not in possibly_changed:
            tracked.hashes = None  # They describe the restored memory, and not the notebook's.
    for tracked in filter(None, map(table.objects.get, state.remade)):
        tracked.make_digest = None
    table.dropped |= state.objects.keys() - table.objects.keys()


def _resume_names(table: Table, state: _SavedState) -> None:
    for name, was in state.names.items():
        binding = table.bindings.get(name)
        if binding and binding.status is not SyncStatus.STALE:
            table.restore_status(binding, SyncStatus[was.status])
            binding.type_name = was.type_name
            binding.size = was.size
            binding.conflict = was.conflict
        elif SyncStatus[was.status] is SyncStatus.AHEAD:  # The only current value is lost.
            table.bindings.pop(name, None)
            table.mark_deleted(name)
            continue
        else:  # The value was not saved, or not restored, and the notebook can send it again.
            binding = table.add_stale_name(name, was.type_name, was.size, was.conflict)
            table.refused.add(name)
        binding.in_place = was.in_place


def _take_baselines(replica: Replica) -> None:
    """Take all baselines again, since what a pickle holds depends on who it is for."""
    items = [item for item in replica.table.all_items() if item.status is SyncStatus.SHARED]
    take_baselines(replica.table, items)
    if not replica.context.peer_has_torch:  # Some dtypes are then seen wider.
        storages = [item for item in items if isinstance(item, TrackedObject) and item.hashes]
        for tracked in storages:
            tracked.hashes = None
        take_baselines(replica.table, storages)
    replica.context.scratch.clear()


def _compare_possibly_changed(table: Table) -> None:
    """Compare what is possibly changed now, since the baselines are not saved."""
    items = [item for item in table.all_items() if item.possibly_changed]
    snapshotter = Snapshotter(table)
    for item in snapshotter.changed_among(items):
        table.confirm_change(item)
    snapshotter.clean_up()


def _make_digests(table: Table) -> dict[int, int]:
    """Return, for each object that has changed, the digest of how it would be made now."""
    ahead = (each for each in table.objects.values() if each.status is SyncStatus.AHEAD)
    changed = [tracked for tracked in ahead if not tracked.possibly_changed]
    snapshotter = Snapshotter(table)
    found = {}
    snapshotter.scan(changed)
    for tracked in changed:
        with contextlib.suppress(Unsendable):
            found[tracked.key] = snapshotter.take(tracked).make_digest
    snapshotter.clean_up()
    return found


def _is_remade(tracked: TrackedObject, digests: dict[int, int]) -> bool:
    agreed = tracked.make_digest
    return agreed is None or agreed != digests.get(tracked.key, agreed)


def _state(table: Table, digests: dict[int, int]) -> _SavedState:
    known = [e for e in table.objects.values() if e.status is not SyncStatus.PRIVATE and e.key > 0]
    return _SavedState(
        {
            name: _SavedName(b.status.name, b.type_name, b.size, b.in_place, b.conflict)
            for name, b in table.bindings.items()
        },
        {tracked.key: tracked.status.name for tracked in known},
        [tracked.key for tracked in known if _is_remade(tracked, digests)],
        list(table.unannounced),
        list(table.refused),
        list(table.dropped),
        [item.key for item in table.all_items() if item.possibly_changed],
    )
