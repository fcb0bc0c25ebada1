"""Cells' results, which IPython keeps as `_3`, `Out[3]` and `_`.

Only `_3` travels, as any name does. The others are set from it when a cell reads them. A result
that holds tensors is forgotten early, so that it does not keep their memory from being freed.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.namespace import mirrors
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.format import PART
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.table import TrackedObject
from kcoral_jupyter.namespace.walk import Walk

_NUMBERED = re.compile(r"_\d+")
_LATEST = ("_", "__", "___")
_HISTORY = {"Out", "_oh"}
_SHELLS_OWN = re.compile(r"_{1,3}|_i{1,3}|_i\d+|_[iod]h|In|Out|get_ipython|exit|quit|open")
_ALWAYS_OWN = re.compile(
    r"__(name|doc|package|loader|spec|builtins?|session|warningregistry|vsc\w*|file"
    r"|kcoral_\w+|annotate|(conditional_)?annotations)__"
)


@dataclass(frozen=True)
class Forgotten:
    """Takes the place of a cell's result that was dropped to free its memory, or was lost."""

    number: int


def is_result(name: object) -> bool:
    """Whether a name is that of a cell's result, such as `_3`."""
    return isinstance(name, str) and bool(_NUMBERED.fullmatch(name))


def spelling(name: str) -> str:
    """A name as the user would write it: `config.lr` for the mirror of that."""
    return str(mirrors.Place.of(name)) if mirrors.is_mirror(name) else name


def is_users(name: str) -> bool:
    """Whether a name is one to show in a list of the user's variables."""
    return not (is_result(name) or mirrors.is_mirror(name) or name in ("_exit_code", PART))


def travels(shell: Any, name: str, value: Any) -> bool:
    """Whether a name is kept in step. Those that IPython or Python set for themselves are not."""
    if _SHELLS_OWN.fullmatch(name):
        is_latest = name in _LATEST and getattr(shell.displayhook, name, None) is value
        return not is_latest and shell.user_ns_hidden.get(name, shell) is not value
    return not _ALWAYS_OWN.fullmatch(name)


class Results:
    """Sets a shell's `_` and `Out` from the results that travel, and forgets large results."""

    def __init__(self, shell: Any, replica: Replica) -> None:
        self._shell = shell
        self._replica = replica
        self.shown_for_notebook: set[str] = set()
        """Results that a local cell has had the worker show. They last as a local cell's do."""
        self._measurements: dict[tuple[str, int], tuple[bool, bool]] = {}

    def require(self, cell: CellUsage) -> dict[str, str]:
        """Add to `cell` the results that it names indirectly. Returns what `_` and `__` mean."""
        if cell.names.isdisjoint((*_LATEST, *_HISTORY)):
            return {}
        newest_first = self._newest_first()
        bindings = self._replica.table.bindings
        aliases = {
            alias: name
            for alias, name in zip(_LATEST, newest_first, strict=False)
            if alias in cell.names and alias not in bindings
        }
        cell.needs.update(aliases[alias] for alias in cell.needs & aliases.keys())
        cell.names.update(newest_first if cell.names & _HISTORY else aliases.values())
        return aliases

    def provide(self, cell: CellUsage, aliases: dict[str, str]) -> None:
        """Put the fetched results in `Out`, and bind the aliases that `require` returned."""
        shell = self._shell
        namespace = self._shell.user_ns
        for name in filter(is_result, cell.names & namespace.keys()):
            if not isinstance(namespace[name], Forgotten):
                namespace["_oh"][int(name[1:])] = namespace[name]
            elif name in cell.needs:
                raise CannotMove(
                    f"The result of cell {name[1:]} is no longer kept, so that its memory could be "
                    "freed, or as its worker has ended. Assign such a result to a name to keep it."
                )
        for alias, name in aliases.items():
            if name in namespace:
                setattr(shell.displayhook, alias, namespace[name])
                shell.push({alias: namespace[name]}, interactive=False)

    def keep_users_aliases(self) -> None:
        """Have IPython leave alone a `_` that the user has assigned on the other side."""
        self._replica.names.bind_placeholders(_LATEST)

    def lose_peer(self) -> None:
        """Mark the results that only the peer had, so that `_` does not mean an older one."""
        namespace = self._shell.user_ns
        bindings = self._replica.table.bindings
        names = self._newest_first()
        for name in names:
            if name not in namespace and not bindings[name].deferred:
                self._shell.push({name: Forgotten(int(name[1:]))}, interactive=False)
        aliases = {a: name for a, name in zip(_LATEST, names, strict=False) if a not in bindings}
        self.provide(CellUsage(names=set(names)), aliases)

    def forget_heavy(self, cell: CellUsage, deleting: bool) -> None:
        """On the worker, forget the results with large tensors that `cell` does not read.

        If the user is `deleting`, forget any result that is large or holds a tensor.
        """

        def is_heavy(name: str) -> bool:
            has_tensors, is_large = self._measure(name)
            if deleting:
                return has_tensors or is_large
            return has_tensors and is_large and name not in self.shown_for_notebook

        self._forget(lambda name: name not in cell.names and is_heavy(name))

    def forget_holding(self, objects: set[TrackedObject]) -> None:
        """In the notebook, forget the results that hold any of these deleted objects.

        One that stayed in `Out` would make the worker hold its copy.
        """
        self._forget(lambda name: not objects.isdisjoint(self._walk(name).known))

    def _newest_first(self) -> list[str]:
        self._replica.names.refresh()
        return sorted(filter(is_result, self._replica.table.bindings), key=lambda n: -int(n[1:]))

    def _walk(self, name: str) -> Walk:
        replica = self._replica
        walk = Walk(replica.table, follow_reach=True, limit=20_000)
        return walk.from_names([name])

    def _measure(self, name: str) -> tuple[bool, bool]:
        """Whether a result holds tensors, and whether it is large. Each is measured once."""
        key = name, id(self._shell.user_ns[name])
        if key not in self._measurements:
            walk = self._walk(name)
            has_storage = any(cls.__name__ == "UntypedStorage" for cls in walk.codecs)
            self._replica.context.scratch.clear()
            is_large = walk.gave_up or walk.size > BUDGET
            self._measurements[key] = has_storage or bool(walk.device), is_large
        return self._measurements[key]

    def _forget(self, should: Callable[[str], bool]) -> None:
        shell = self._shell
        namespace = self._shell.user_ns
        self._replica.names.refresh()
        for name in namespace.keys() & filter(is_result, self._replica.table.bindings):
            if isinstance(namespace[name], Forgotten) or not should(name):
                continue
            value = namespace[name]
            marker = Forgotten(int(name[1:]))
            namespace["_oh"].pop(marker.number, None)
            for alias in _LATEST:
                if namespace.get(alias) is value and not travels(shell, alias, value):
                    shell.push({alias: marker}, interactive=False)
                if getattr(shell.displayhook, alias) is value:
                    setattr(shell.displayhook, alias, marker)
            shell.push({name: marker}, interactive=False)
            self._replica.names.refresh()
