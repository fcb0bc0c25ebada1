"""Why a name cannot be read on this side."""

from collections.abc import Iterable
from dataclasses import dataclass

from kcoral_jupyter.namespace.table import Table
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.codec import BROKEN_GPU
from kcoral_jupyter.values.context import Context

_NO_MEMORY = " of memory, and the notebook's machine has only "


@dataclass
class UnavailableName:
    """A name that this side cannot bring up to date, and the reason."""

    name: str
    problem: str
    """Follows the name, as in `["writer"].lock is a thread lock`."""
    conflict: bool = False
    is_only_mentioned: bool = False
    """Whether it was not asked for, since the cell has it only as a word in a string."""

    @property
    def is_too_large(self) -> bool:
        return _NO_MEMORY in self.problem

    def message(self, on_worker: bool) -> str:
        """What to tell the user, with advice."""
        name = self.name
        problem = self.problem
        here = "the worker" if on_worker else "the notebook"
        there = "the notebook" if on_worker else "the worker"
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
        refusal = f"Cannot {'send' if on_worker else 'fetch'} `{name}`:"
        if not problem:
            return (
                f"{refusal} {there} does not have all of it, as when a part could not be saved "
                "with the session. Assign it again."
            )
        if problem.startswith(" needs the package"):
            # This is a module's name, and an index's package of that name may be a stranger's.
            advice = "Look up its name on the index, which may differ, and `%pip install` that."
            if on_worker:
                advice = f"Install it with `%kcoral_install {problem.split('`')[1]}`."
            return f"{refusal} it{problem} for {here}. {advice}"
        if problem.endswith(BROKEN_GPU):
            advice = "Its content is lost. Run %kcoral_restart for a fresh worker."
        elif self.is_too_large:
            advice = "It is still on the worker: use it in a %%kcoral cell, or read a part of it."
        elif on_worker:
            advice = "Create it in a %%kcoral cell instead, or run this cell locally."
        else:
            advice = "It is still on the worker: use it in a %%kcoral cell."
        return f"{refusal} {name}{problem}. {advice}"


def no_memory(needed: str, free: str) -> str:
    """The problem of a value that is too large to fetch."""
    return f" needs {needed}{_NO_MEMORY}{free} free"


def find(context: Context, table: Table, names: Iterable[str]) -> dict[str, UnavailableName]:
    """Those of `names` that are stale, or hold something that is."""
    found = {}
    for name in sorted(names):
        stale = Walk(context, table, follow_reach=True).from_names([name]).stale
        if items := list(table.get_all(stale)):
            worst = max(items, key=lambda item: (item.conflict, bool(item.problem)))
            named = table.by_address.get(id(context.namespace.get(name)))
            is_own = worst.key == name or worst is named
            is_path = worst.problem.startswith((".", "[", " is "))
            problem = worst.problem if is_own or not is_path else f"…{worst.problem}"
            found[name] = UnavailableName(name, problem, worst.conflict)
    return found
