"""The notebook's half of `namespace.threads`: which local cells concern the worker's threads."""

from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.namespace import write_sets
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync


class WorkerThreads:
    """The threads that remote cells have left running, as of the worker's last turn."""

    def __init__(self, sync: ShellSync) -> None:
        self.write_set: WriteSet | None = None
        self._sync = sync
        self._is_concerned = False

    def note_cell(self, cell: CellUsage) -> bool:
        """Note a local cell that is about to run. Returns whether it uses what the threads use."""
        if not self.write_set:
            return False
        sync = self._sync
        sync.replica.names.refresh()
        walk = write_sets.walk_all(sync.replica.table, cell)
        is_written = not walk.usage.writes.isdisjoint(self.write_set.reads)
        self._is_concerned |= is_written or bool(write_sets.touched(self.write_set, walk, ()))
        return self._is_concerned

    def end_cell(self) -> bool:
        """Return whether the last local cell may have changed what the threads use."""
        was_concerned = self._is_concerned
        self._is_concerned = False
        return was_concerned

    def inputs(self) -> CellUsage | None:
        """What must go with every hand-over, since the threads cannot ask for it."""
        if not self.write_set:
            return None
        objects = self._sync.replica.table.targets(self.write_set.objects)
        return CellUsage(names=set(self.write_set.reads), objects=list(objects.values()))
