"""Let a later worker take up a saved one's table, so that the notebook never notices the change.

Values alone are not enough: a notebook's optimiser would go on stepping its own copy of a restored
model. So objects are saved under the numbers that the notebook knows them by, with their status.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, field

from kcoral_jupyter.namespace.delta import reader
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.snapshot import Snapshotter, Unsendable, has_drifted
from kcoral_jupyter.namespace.table import Binding, Key, SyncStatus, Table, TrackedObject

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
    unchecked: list[str | int] = []
    """What the notebook takes to be unchecked, and was found unchanged as it was saved."""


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


def suspend(replica: Replica, start_afresh: Callable[[], Replica]) -> TableCheckpoint:
    """Record a replica's table, and have `start_afresh` replace the replica.

    Afterwards, a hand-over of every name by the fresh replica has all that must be saved.
    """
    context = replica.context
    table = replica.table
    replica.names.refresh()
    _check_unchecked(replica)
    digests = _make_digests(replica)
    undelivered = _state(table, digests)
    replica.assume_delivered()
    for item in table.all_items():
        if item.status is SyncStatus.SHARED and has_drifted(context, table, item):  # By a thread.
            table.mark_changed(item)
            undelivered.unannounced.append(item.key)
    delivered = _state(table, digests | _make_digests(replica))
    known = table.targets(key for key in table.objects if key > 0)
    nameless = known.keys() & {*table.held, *table.kept_for_peer, *undelivered.unannounced}
    bind_kept(context.namespace, {number: known[number] for number in nameless})
    fresh = start_afresh().table
    fresh.next_number = table.next_number
    for number, obj in known.items():
        fresh.add(obj, SyncStatus.PRIVATE, number)
    extras = list(table.kept_for_peer), list(table.weakly_known)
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
    unchecked = set(state.unchecked).difference(refused)
    table.unannounced.clear()
    table.refused = set(state.refused)
    table.dropped = set(state.dropped)
    for number, tracked in list(table.objects.items()):
        if tracked.status is SyncStatus.STALE:  # It did not survive the trip.
            table.dropped.add(number)
            continue
        tracked.status = SyncStatus[state.objects.get(number, "PRIVATE")]
        if tracked.status in (SyncStatus.PRIVATE, SyncStatus.AHEAD) and number not in unchecked:
            tracked.hashes = None  # They are of what it is now, and not of what the notebook has.
    for tracked in filter(None, map(table.objects.get, state.remade)):
        tracked.make_digest = None
    table.dropped |= state.objects.keys() - table.objects.keys()
    _resume_names(replica, state)
    for item in table.get_all([*refused, *state.unannounced]):
        if item.status is SyncStatus.SHARED:
            item.status = SyncStatus.AHEAD
            if isinstance(item, TrackedObject):
                item.hashes = item.make_digest = None
    for key in state.unannounced:
        if (changed := table.get(key)) and changed.status is not SyncStatus.STALE:
            table.mark_changed(changed)
        elif isinstance(key, str) and not changed:
            table.unannounced[key] = Binding(key, SyncStatus.PRIVATE)
    table.note_unshared_parts(table.all_items())
    for item in table.get_all(unchecked):
        item.unchecked = item.status is SyncStatus.AHEAD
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


def _resume_names(replica: Replica, state: _SavedState) -> None:
    table = replica.table
    for name, was in state.names.items():
        binding = table.bindings.get(name)
        status = SyncStatus[was.status]
        if not binding or binding.status is SyncStatus.STALE:  # It was not saved, or not restored.
            table.bindings.pop(name, None)
            if status is SyncStatus.AHEAD:
                table.unannounced[name] = Binding(name, SyncStatus.PRIVATE)
                continue
            table.refused.add(name)
            binding = table.bindings[name] = Binding(name, status := SyncStatus.STALE)
        binding.status = status
        binding.type_name = was.type_name
        binding.size = was.size
        binding.in_place = was.in_place
        binding.conflict = was.conflict


def _take_baselines(replica: Replica) -> None:
    """Take all baselines again, since what a pickle holds depends on who it is for."""
    items = [item for item in replica.table.all_items() if item.status is SyncStatus.SHARED]
    reader.take_baselines(replica.context, replica.table, items)
    if not replica.context.peer_has_torch:  # Some dtypes are then seen wider.
        storages = [item for item in items if isinstance(item, TrackedObject) and item.hashes]
        for tracked in storages:
            tracked.hashes = None
        reader.take_baselines(replica.context, replica.table, storages)
    replica.context.scratch.clear()


def _check_unchecked(replica: Replica) -> None:
    """Compare what is unchecked, since the baselines are not saved."""
    items = [item for item in replica.table.all_items() if item.unchecked]
    snapshotter = Snapshotter(replica.context, replica.table)
    snapshotter.scan(items)
    for item in items:
        item.unchecked = not snapshotter.is_changed(item)
    snapshotter.clean_up()


def _make_digests(replica: Replica) -> dict[int, int]:
    """How each object that has changed would be made now."""
    ahead = (e for e in replica.table.objects.values() if e.status is SyncStatus.AHEAD)
    changed = [tracked for tracked in ahead if not tracked.unchecked]
    snapshotter = Snapshotter(replica.context, replica.table)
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
        [item.key for item in table.all_items() if item.unchecked],
    )
