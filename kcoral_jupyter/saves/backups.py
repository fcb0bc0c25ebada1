"""What the notebook knows of a session's backups, so that one can be merged in after a crash."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter.link.transfer import Payload
from kcoral_jupyter.namespace import checkpoint
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import Key, SyncStatus, Table
from kcoral_jupyter.saves.messages import Recover
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.pickling import ObjectPickler


@dataclass
class _LostWorker:
    """The notebook's side of what it shared with a worker that has ended.

    With `objects`, a recovered value refers to the notebook's own objects, and not to copies.
    """

    epoch: str = ""
    objects: dict[int, Any] = field(default_factory=dict)
    """By the numbers that they have in that worker's backup."""
    outdated: set[int] = field(default_factory=set)
    """Those of `objects` of which the backup has a newer state."""
    older_copies: dict[str, int | None] = field(default_factory=dict)
    """The names that went back to an older copy, each with the digest of that."""
    absent: set[str] = field(default_factory=set)
    """The names that were lost."""

    def remember(self, epoch: str, table: Table, outdated: set[Key]) -> None:
        self.epoch = epoch
        self.objects = table.targets(number for number in table.objects if number > 0)
        self.outdated = {number for number in self.objects if number in outdated}

    def keep_only_classes(self) -> None:
        """Let go of all that may be large. Recovered instances still get the right class."""
        self.objects = {
            number: obj
            for number, obj in self.objects.items()
            if isinstance(obj, type) and number not in self.outdated
        }
        self.outdated = set()

    def unchanged_copies(self, context: Context) -> set[str]:
        """The names whose older copies the notebook has neither replaced nor changed."""
        copies = self.older_copies.items()
        return {name for name, was in copies if was is not None and was == _digest(context, name)}


class Backups:
    """Tracks where a backup is newer than the notebook, and asks for that after a crash."""

    def __init__(self, sync: ShellSync) -> None:
        self._sync = sync
        self._is_of_this_worker = False
        self._newer: set[Key] = set()
        """The objects and unchecked names of which the backup may have a newer state."""
        self._lost_workers: dict[str, _LostWorker] = {}
        """By the ids of the sessions that this notebook has been in."""

    def note_backup(self) -> None:
        """Note that the session has a backup of the present worker's values."""
        self._is_of_this_worker = True
        self._newer = self._stale_copies()

    def after_delta(self) -> None:
        """Note that what has just been fetched is no older than the backup."""
        self._newer = self._stale(self._newer)

    def before_remote_cell(self) -> None:
        for lost in self._lost_workers.values():
            lost.keep_only_classes()

    def lose_worker(self, session: str, epoch: str, absent: list[str], outdated: list[str]) -> None:
        """Remember a worker that has ended, with the names that are lost or have older values."""
        context = self._sync.context
        table = self._sync.replica.table
        lost = self._lost_workers.setdefault(session, _LostWorker())
        lost.absent = set(absent)
        for name in outdated:
            if self._newer and not self._newer.isdisjoint(self._sync.stale_in(name)):
                lost.older_copies[name] = _digest(context, name)
        if self._is_of_this_worker and (absent or outdated):
            lost.remember(epoch, table, self._newer)
        if context.stand_ins:  # The backup has what they stand in for.
            lost.keep_only_classes()
        self._is_of_this_worker = False
        self._newer = set()

    @contextlib.contextmanager
    def recovering(self, session: str, request: Recover) -> Iterator[tuple[Recover, list[Payload]]]:
        """Around a recovery. Yields the complete request, and the delta that goes with it."""
        sync = self._sync
        is_guest = request.just_joined and session not in self._lost_workers
        lost = self._lost_workers.setdefault(session, _LostWorker())
        absent, outdated = sync.absent_and_outdated()
        lacking = {*absent, *outdated}
        unchanged = lost.unchanged_copies(sync.context) - lacking
        if unchanged != lost.older_copies.keys():  # Or a changed object would be filled.
            lost.keep_only_classes()
        request = replace(
            request,
            is_guest=is_guest,
            older_copies=list(unchanged),
            lacking=list(lacking),
            damaged=[*lost.absent, *lost.older_copies],
            epoch=lost.epoch,
            outdated=list(lost.outdated),
        )
        names = checkpoint.bind_kept(sync.context.namespace, lost.objects)
        try:
            yield request, [sync.replica.hand_over(CellUsage(names=names))]
        finally:
            checkpoint.delete_kept(sync.context.namespace)
        self._newer = self._stale_copies()
        lost.absent |= lost.older_copies.keys()
        lost.older_copies.clear()
        lost.keep_only_classes()

    def _stale_copies(self) -> set[Key]:
        table = self._sync.replica.table
        return self._stale(
            [*table.objects, *(k for k, b in table.bindings.items() if b.possibly_changed)]
        )

    def _stale(self, keys: Iterable[Key]) -> set[Key]:
        found = self._sync.replica.table.get_all(list(keys))
        return {item.key for item in found if item.status is SyncStatus.STALE}


def _digest(context: Context, name: str) -> int | None:
    """A digest of all that a name holds, or None if it is unbound or cannot be pickled."""
    try:
        return ObjectPickler(context).dump(context.namespace[name]).digest()
    except Exception:
        return None
    finally:
        context.scratch.clear()
