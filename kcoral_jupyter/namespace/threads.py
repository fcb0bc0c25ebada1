"""Keep in step the values that a cell's threads go on using after the cell has ended.

Changes are normally looked for only in what a cell has reached, and the two sides take turns. A
thread changes values with no cell, and during the other side's turn. So while one runs:

- What it can reach is compared at each hand-over, and at one more after its end.
- That is given identity at once. Otherwise a list would gain it when the other side makes an alias,
  as IPython's `Out` does for a list that is shown. That counts as a change, and would conflict with
  the thread's.
- The worker tells the notebook what its threads use. A local cell that uses any of it takes a turn
  before it runs, to see their changes, and another afterwards, for them to see its own.
"""

from msgspec.structs import replace

from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.namespace import running_code, write_sets
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.table import Key, SyncStatus
from kcoral_jupyter.namespace.walk import Walk

_MOST_SHARED = 500
_MOST_WALKED = 20_000


class ThreadWatch:
    """What the threads on this side have been able to reach."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._reached: list[Key] = []

    def check(self) -> WriteSet | None:
        """Have the next hand-over compare what threads use. Returns their write set, if any run."""
        replica = self._replica
        usage = running_code.find(replica.context)
        if self._reached:
            replica.names.refresh()
            earlier = Walk(replica.table, limit=_MOST_WALKED)
            earlier.from_items(list(replica.table.get_all(self._reached)))
            replica.changes.check_later(earlier)
            self._reached = []
        if not usage:
            return None
        walk = self.give_identity(usage)
        self._reached = [*walk.names, *(tracked.key for tracked in walk.known)]
        names = walk.names & replica.table.bindings.keys()
        return replace(write_sets.find(walk, CellUsage(), 0), reads=sorted(names))

    def give_identity(self, usage: CellUsage) -> Walk:
        """Enter in the table the objects that some code can reach, and have them compared."""
        replica = self._replica
        replica.names.refresh()
        replica.table.sweep()  # A thread's temporary values are not to pile up.
        walk = Walk(replica.table, cell=usage, limit=_MOST_WALKED, shared=_MOST_SHARED)
        walk.from_objects([each for group in usage.objects for each in group])
        for obj in walk.wanted.values():
            walk.known[replica.table.add(obj, SyncStatus.PRIVATE)] = obj
        replica.changes.check_later(walk)
        return walk
