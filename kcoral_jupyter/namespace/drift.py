"""Find changes, made outside any cell, to the notebook's copy of a possibly changed value.

A remote cell that reads a shared value has the value compared first, since a thread or a library
may have changed it. Doing that for a possibly changed value would cost the time that the worker
has saved, so such a comparison takes a reason.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kcoral_jupyter.namespace import running_code
from kcoral_jupyter.namespace.snapshot import has_drifted
from kcoral_jupyter.namespace.table import Key, Table, TrackedItem, TrackedObject
from kcoral_jupyter.values.registry import Codecs


class _Activity(NamedTuple):
    """How often code has run that may change more than a walk shows."""

    libraries: int = 0
    unanalysed: int = 0


class DriftFinder:
    """Counts the reasons to compare possibly changed values, and compares once for each reason."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._activity = _Activity()
        self._compared_at: dict[Key, _Activity] = {}
        self.had_background = False
        """Whether the notebook's code was running in the background at the last remote cell."""

    def note_library_use(self) -> None:
        """A library may change an object of its own unseen, as `plt.title` does a figure."""
        self._activity = self._activity._replace(libraries=self._activity.libraries + 1)

    def note_unanalysed_code(self) -> None:
        """A widget's callback, or a thread, may have changed anything."""
        self._activity = self._activity._replace(unanalysed=self._activity.unanalysed + 1)

    def find(self, stale: Iterable[Key]) -> None:
        """Mark as changed here each `stale` item, or part of one, that has drifted."""
        table = self._table
        has_background = bool(running_code.find(self._table.context))
        if has_background or self.had_background:
            self.note_unanalysed_code()
        self.had_background = has_background
        roots = [item for item in table.get_all(stale) if item.possibly_changed]
        last = {root: self._compared_at.get(root.key, _Activity()) for root in roots}
        due = [root for root in roots if last[root] != self._activity]
        is_all_due = any(last[root].unanalysed != self._activity.unanalysed for root in due)
        codecs = Codecs()
        for item in {*due, *table.closure(ref for root in due for ref in root.refs)}:
            is_due = item.possibly_changed and (is_all_due or self._is_exposed(item, codecs))
            if is_due and has_drifted(table, item):
                table.mark_changed_in_place(item)
        self._compared_at |= {root.key: self._activity for root in due}

    def _is_exposed(self, item: TrackedItem, codecs: Codecs) -> bool:
        if not isinstance(item, TrackedObject):
            return False
        obj = self._table.target(item)
        return codecs[type(obj)].may_change_unseen(obj)
