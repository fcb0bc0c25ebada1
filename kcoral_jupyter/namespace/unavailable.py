"""Why a name cannot be read on this side, and what becomes of a cell that would read it."""

import builtins
import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.namespace import mentions
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.table import Table
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.problems import NO_PROBLEM, Cause, Problem


class Side(enum.Enum):
    """Where a cell runs. The value is how a refusal there begins."""

    NOTEBOOK = "Cannot fetch"
    WORKER = "Cannot send"
    RANK = "Cannot give the ranks"


@dataclass
class UnavailableName:
    """A name that this side cannot bring up to date, and the reason."""

    name: str
    problem: Problem = NO_PROBLEM
    conflict: bool = False
    is_only_mentioned: bool = False
    """Whether the name was not asked for, since the cell has it only as a word in a string."""

    @property
    def is_too_large(self) -> bool:
        return self.problem.cause is Cause.NO_MEMORY

    def message(self, side: Side) -> str:
        """What to tell the user, with advice."""
        name = self.name
        problem = self.problem
        here = "the worker" if side is Side.WORKER else "the notebook"
        there = "the notebook" if side is Side.WORKER else "the worker"
        if self.conflict:
            return (
                f"`{name}` changed on both sides at once: a thread or a callback changed it in "
                f"{here}, and a cell changed it in {there}. Nothing was overwritten. Run this cell "
                f"again to take the value from {there}."
            )
        if self.is_only_mentioned:
            return (
                f"`{name}` is newer in {there}, and this cell has it only in a string. Add the "
                f"line `{name};` to the cell, to bring it."
            )
        refusal = f"{side.value} `{name}`:"
        if not problem:
            return (
                f"{refusal} {there} does not have all of it, as when a part could not be saved "
                "with the session. Assign it again."
            )
        if problem.cause is Cause.MISSING_PACKAGE:
            # This is a module's name, and an index's package of that name may be a stranger's.
            advice = "Look up its name on the index, which may differ, and `%pip install` that."
            if side is Side.WORKER:
                advice = f"Install it with `%kcoral_install {problem.package}`."
            return f"{refusal} it{problem} for {here}. {advice}"
        if problem.cause is Cause.BROKEN_GPU:
            advice = "Its content is lost. Run %kcoral_restart for a fresh worker."
        elif side is Side.RANK:
            return f"{refusal} {name}{problem}."
        elif self.is_too_large:
            advice = "It is still on the worker: use it in a %%kcoral cell, or read a part of it."
        elif side is Side.WORKER:
            advice = "Create it in a %%kcoral cell instead, or run this cell locally."
        else:
            advice = "It is still on the worker: use it in a %%kcoral cell."
        return f"{refusal} {name}{problem}. {advice}"


def find(table: Table, names: Iterable[str]) -> dict[str, UnavailableName]:
    """Return, of `names`, each name that is stale or holds a stale object."""
    found = {}
    for name in sorted(names):
        stale = Walk(table, follow_reach=True).from_names([name]).stale
        if items := list(table.get_all(stale)):
            worst = max(items, key=lambda item: (item.conflict, bool(item.problem)))
            named = table.by_address.get(id(table.context.namespace.get(name)))
            problem = worst.problem
            if problem.names_a_part and not (worst.key == name or worst is named):
                problem = replace(problem, text=f"…{problem}")  # The path starts further in.
            found[name] = UnavailableName(name, problem, worst.conflict)
    return found


def refuse_if_needed(
    unavailable: dict[str, UnavailableName], cell: CellUsage, walk: Walk, side: Side
) -> None:
    """Raise `CannotMove` unless the cell can safely run with the unavailable names unbound.

    Reading an unbound name is a `NameError`, and no wrong answer. But for a name such as `max`,
    the cell would silently get the built-in.
    """
    fatal = [
        each.message(side)
        for name, each in unavailable.items()
        if name in cell.needs or each.conflict or hasattr(builtins, name)
    ]
    if fatal:
        for item in walk.table.get_all(walk.stale):
            item.conflict = False  # The user has been told. The peer's value comes next time.
        raise CannotMove("\n".join(fatal))


def only_mentioned(cell: CellUsage, walk: Walk) -> dict[str, UnavailableName]:
    """Return the outdated names that a cell has only as words in its strings."""
    if cell.lists_names:
        return {}
    outdated = mentions.outdated(walk.usage.mentions - walk.names - cell.deletes, walk.table)
    return {name: UnavailableName(name, is_only_mentioned=True) for name in outdated}
