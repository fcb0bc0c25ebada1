"""Run a local cell with partial fetches, which leave its large values on the worker."""

import ast
import builtins
import functools
from collections.abc import Callable
from typing import Any

from kcoral_jupyter.client.states import Replication
from kcoral_jupyter.namespace import parts
from kcoral_jupyter.namespace.analysis import partial_fetches
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.analysis.partial_fetches import READ_PART, SHOW, Chain, PartialFetches
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.values.codec import ATOMS

_LONGEST_TEXT = 10_000
_SHOWING_FUNCTIONS = ("print", "display", "str", "repr")
_SHOWING_LAST = ("last_expr", "last_expr_or_assign", "all")


class PartialFetchRunner:
    """Rewrites the running cell, and provides the functions that it then calls.

    `prepare` syncs the cell, with the usage that `extend` gives. `run_remotely` runs a statement.
    """

    def __init__(
        self,
        session: Session,
        variables: NamespaceSync,
        prepare: Callable[[], None],
        run_remotely: Callable[[str], None],
    ) -> None:
        self._shell = variables.sync.shell
        self._session = session
        self._variables = variables
        self._prepare = prepare
        self._run_remotely = run_remotely
        self._partial_fetches = PartialFetches()
        self._reader: parts.PartReader | None = None

    def rewrite(self, tree: ast.Module, cell: CellUsage) -> bool:
        """Rewrite a cell in place if that spares a large fetch. Returns whether it does."""
        if not cell.needs:
            return False
        lifecycle.check(self._session)
        if self._session.replication is not Replication.IN_STEP:
            return False
        if not (large := parts.worth_reading_in_part(self._variables.sync.replica, cell)):
            return False
        self._partial_fetches = partial_fetches.rewrite(tree, large, self._display(cell))
        self._shell.user_ns.update({READ_PART: self._read, SHOW: self._show})
        return True

    def fetch(self) -> None:
        """Fetch the parts ahead, so that a cell which cannot have one does not begin."""
        for chain in self._partial_fetches.chains:
            lifecycle.retry_if_saved(self._session, functools.partial(self._fetch, chain))

    def extend(self, cell: CellUsage) -> CellUsage:
        return self._reader.extend(cell) if self._reader else cell

    def finish(self) -> None:
        """Let go of all that the cell has needed."""
        self._partial_fetches = PartialFetches()
        self._reader = None
        for name in (READ_PART, SHOW):
            self._shell.user_ns.pop(name, None)

    def _display(self, cell: CellUsage) -> partial_fetches.Display:
        namespace = self._shell.user_ns

        def is_small(name: str) -> bool:
            value = namespace.get(name)
            is_long = isinstance(value, str | bytes) and len(value) > _LONGEST_TEXT
            is_known = name in namespace and name not in cell.writes
            return is_known and type(value) in ATOMS and not is_long

        def is_built_in(name: str) -> bool:
            is_bound = name in self._variables.sync.replica.table.bindings
            return not is_bound or namespace.get(name) is getattr(builtins, name, self)

        shows_last = self._shell.ast_node_interactivity in _SHOWING_LAST
        shows_last &= not self._shell.displayhook.quiet()
        return partial_fetches.Display(
            set(filter(is_built_in, _SHOWING_FUNCTIONS)), shows_last, is_small
        )

    def _current_reader(self) -> parts.PartReader:
        replica = self._variables.sync.replica
        if not self._reader or self._reader.replica is not replica:
            self._reader = parts.PartReader(replica, self._ask, self._prepare)
        return self._reader

    def _ask(self, request: Callable[[], Delta], chain: Chain) -> None:
        replica = self._variables.sync.replica
        if lifecycle.resume(self._session) and self._variables.sync.replica is replica:
            self._variables.ask_for_part(self._session, request(), chain)

    def _fetch(self, chain: Chain) -> None:
        self._current_reader().fetch(chain)

    def _read(self, index: int) -> Any:
        __tracebackhide__ = True
        return self._current_reader().read(self._partial_fetches.chains[index])

    def _show(self, index: int) -> None:
        self._run_remotely(self._partial_fetches.statements[index])
