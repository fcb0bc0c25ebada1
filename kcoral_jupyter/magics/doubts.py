"""Refuse, once, a cell that reads a value which is not what running the cells in order gives.

That is a copy whose last change was lost with a worker, or the result of a local cell that should
have waited for a background one. A notice would not stop the next cell from writing such a value
over a good file. An error does, and running the cell again says that the user accepts the value.
"""

from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.namespace import reach
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync


class _Doubt(NamedTuple):
    value: Any
    """What the name held. An assignment ends the doubt."""
    causes: Set[object]
    """The objects or events at fault. Names that share all of them are refused only once."""
    explanation: str


class Doubts:
    """The names in doubt that no error has told the user of."""

    def __init__(self, sync: ShellSync) -> None:
        self._sync = sync
        self._doubts: dict[str, _Doubt] = {}

    def __bool__(self) -> bool:
        return bool(self._doubts)

    def add(self, causes: Mapping[str, Set[object]], explanation: str) -> None:
        """Doubt the present values of some names, each for its causes."""
        namespace = self._sync.context.namespace
        for name in causes.keys() & namespace.keys():
            self._doubts[name] = _Doubt(namespace[name], causes[name], explanation)

    def dismiss(self, names: Collection[str]) -> None:
        self._doubts = {name: each for name, each in self._doubts.items() if name not in names}

    def check(self, cell: CellUsage) -> None:
        """Raise `CannotMove` if a cell may read a name in doubt, which it then no longer is."""
        sync = self._sync
        namespace = sync.context.namespace
        self.dismiss([k for k, each in self._doubts.items() if namespace.get(k) is not each.value])
        if not self._doubts:
            return
        sync.replica.names.refresh()
        read = reach.walk_all(sync.context, sync.replica.table, cell).names & self._doubts.keys()
        if not read:
            return
        explanations = {self._doubts[name].explanation for name in read}
        told = {cause for name in read for cause in self._doubts[name].causes}
        self.dismiss([name for name, each in self._doubts.items() if each.causes <= told])
        raise CannotMove(
            f"This cell did not run, as it reads {formatting.names(read)}. "
            + " ".join(sorted(explanations))
        )
