"""Answer a request with less than it asked for: a part of a value, or a refusal."""

from kcoral_jupyter import formatting
from kcoral_jupyter.namespace import chains
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.format import PART, Change, Manifest
from kcoral_jupyter.namespace.delta.writer import UNSENT, Delta
from kcoral_jupyter.namespace.name_tracker import NameTracker
from kcoral_jupyter.namespace.table import Table
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.problems import Cause, Problem


def add_part(delta: Delta, table: Table, names: NameTracker, asked: Manifest) -> bool:
    """Add what the steps of a request lead to, bound as `PART`. False if the whole must go."""
    item = table.get(asked.wanted[0]) if asked.steps else None
    if not item or not (end := chains.follow_newer(table, item, asked.steps)):
        return False
    if item.possibly_changed and type(end.obj) not in ATOMS and id(end.obj) not in table.by_address:
        # Sent alone, it would not be part of the notebook's copy, which may well be current.
        del end  # Or it would look shared.
        return bool(delta.confirm([item])) or add_part(delta, table, names, asked)
    delta.manifest.steps_taken = end.taken
    names.bind(PART, end.obj)
    table.add_name(PART, "")
    delta.snapshotter.learn(Walk(table, UNSENT).from_names([PART]))
    delta.include([PART])
    return True


def refuse_large(delta: Delta, too_large: Delta, table: Table, asked: Manifest) -> None:
    """Add the small names of an answer that the other side has no room for, and refuse the rest."""
    small = [name for name, size in too_large.sent.items() if size <= BUDGET and name != PART]
    delta.snapshotter.learn(Walk(table).from_names(small))
    delta.include(small)
    problem = Problem(
        f" needs {formatting.size(too_large.size)} of memory, and the notebook's machine has only "
        f"{formatting.size(asked.room)} free",
        Cause.NO_MEMORY,
    )
    refused = set(asked.wanted).difference(small)
    delta.manifest.unsendable += (Change.unsendable(key, problem) for key in refused)
