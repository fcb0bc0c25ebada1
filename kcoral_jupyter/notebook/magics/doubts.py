"""Refuse, once, a cell that reads a value which is not what running the cells in order gives.

That is a copy whose last change was lost with a worker, or the result of a local cell that should
have waited for a background one. A notice would not stop the next cell from writing such a value
over a good file. An error does, and running the cell again says that the user accepts the value.
"""

import sys
from collections.abc import Collection, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from kcoral_jupyter import formatting
from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.namespace import mirrors, results, write_sets
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.mirrors import Place
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.namespace.walk import Walk

_DEFINITIONS = ModuleType, FunctionType, type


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
        self._last_outdated: list[str] = []
        self._made_early: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._doubts)

    def lose_worker(self, threads: WriteSet, offer: str) -> None:
        """Doubt the older copies that are left here, and what the worker's threads were changing.

        `offer` says how to get a save back.
        """
        sync = self._sync
        table = sync.replica.table
        advice = f"{offer} To go on with the notebook's older copy, run this cell again.".strip()
        worker = object()  # The next worker's objects have the same numbers.
        self._last_outdated = []
        has_stale = any(item.status is SyncStatus.STALE for item in table.all_items())
        if not (has_stale or threads.names):  # As after a restart, which has fetched everything.
            return
        for name in list(table.bindings):
            walk = Walk(table, follow_reach=True).from_names([name])
            stale = walk.stale
            in_threads = {tracked.key for tracked in walk.known}.intersection(threads.objects)
            if not (stale or in_threads or (name in threads.names and results.is_users(name))):
                continue
            is_certain = not all(item.possibly_changed for item in table.get_all(stale))
            was = "was" if is_certain else "may have been"
            text = f"A change to `{results.spelling(name)}` {was} lost with the worker. {advice}"
            for holder in self._holders(name):
                self._last_outdated.append(holder)
                self._add(holder, {(worker, key) for key in stale | in_threads or [name]}, text)

    def _holders(self, name: str) -> list[str]:
        """The names by which a cell reads a value. For `config.lr`, those of the module."""
        if not mirrors.is_mirror(name):
            return [name]
        module = sys.modules.get(Place.of(name).module, self)
        return [key for key, value in self._sync.context.namespace.items() if value is module]

    def accept_losses(self) -> None:
        self.dismiss(self._last_outdated)

    def note_early_cell(self, usage: CodeUsage) -> None:
        """Note a local cell that does not wait for a background cell, and what it could spoil."""
        is_seeded = any("seed" in word for word in usage.words | usage.names | usage.writes)
        may_draw = usage.modules and not is_seeded
        if may_draw or write_sets.file_names(usage) or usage.names & self._made_early:
            self._made_early |= usage.writes

    def end_background(self, disorder: str) -> None:
        """Doubt the early cells' results if there is `disorder`: words for what they missed."""
        names = self._made_early
        self._made_early = set()
        if not disorder:
            return
        explanation = f"{disorder} To go on with the values as they are, run this cell again."
        for name in names:
            if not isinstance(self._sync.context.namespace.get(name), _DEFINITIONS):
                self._add(name, {disorder}, explanation)

    def _add(self, name: str, causes: Set[object], explanation: str) -> None:
        if name in self._sync.context.namespace:
            self._doubts[name] = _Doubt(self._sync.context.namespace[name], causes, explanation)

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
        sync.results.require(cell)
        read = write_sets.walk_all(sync.replica.table, cell).names & self._doubts.keys()
        if not read:
            return
        explanations = {self._doubts[name].explanation for name in read}
        told = {cause for name in read for cause in self._doubts[name].causes}
        self.dismiss([name for name, each in self._doubts.items() if each.causes <= told])
        raise CannotMove(
            f"This cell did not run, as it reads {formatting.names(read)}. "
            + " ".join(sorted(explanations))
        )
