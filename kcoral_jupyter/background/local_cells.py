"""Keep local cells in order with a background cell, and peek at its values."""

import copy
from typing import Any

from kcoral_jupyter.background.follower import Failures
from kcoral_jupyter.background.messages import Peek, WriteSet
from kcoral_jupyter.errors import CannotMove, KCoralError, UsageError, imitation
from kcoral_jupyter.files.notebook.local_cells import shared_with_background
from kcoral_jupyter.namespace import results, write_sets
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.syntax import magics
from kcoral_jupyter.values import copies
from kcoral_jupyter.values.codec import Immovable


class _MustWait(Exception):
    """A local cell cannot run beside the background one. The text names what it uses."""


class BesideBackground:
    """What local cells do about a cell that runs in the background, or has failed there."""

    def __init__(self, session: Session, variables: NamespaceSync) -> None:
        self._session = session
        self._variables = variables
        self._sync = variables.sync

    def prepare(self, wanted: CellUsage) -> CodeUsage | None:
        """Fetch what a local cell reads, and return its usage, if it can run beside the other.

        Otherwise this waits for the background cell, if there is one, and returns None.
        """
        session = self._session
        if not (cell := session.running):
            return None
        variables = self._variables

        def check() -> Walk:
            walk = self._walk(wanted)
            rebound = variables.rebound()
            unknown = wanted.deletes - self._sync.replica.table.bindings.keys()
            walk.names |= set(cell.write_set.names) if wanted.lists_names else unknown
            if touched := write_sets.touched(cell.write_set, walk, rebound):
                raise _MustWait(touched)
            if wanted.runs_shell and (path := shared_with_background(session, walk.usage.texts)):
                raise _MustWait(f"`{path}`")
            return walk

        def ask(delta: Delta) -> None:
            with session.turn_beside_background() as is_running:
                try:
                    if is_running:
                        variables.fetch(session, delta)
                except CannotMove:  # As when the cell's values lead to it on the worker.
                    is_running = False
            if not is_running:
                names = (f"`{key}`" for key in delta.manifest.wanted if isinstance(key, str))
                raise _MustWait(next(names, "a value of the worker's"))
            check()

        try:
            check()
            self.refuse_if_failed(wanted)
            usage = self._sync.before_cell(copy.deepcopy(wanted), ask)
        except _MustWait as touched:
            cell.wait(f", since this cell uses {touched}")
            return None
        finally:
            variables.report()
        self._sync.process_state.note_used_early(usage.modules)
        variables.doubts.note_early_cell(usage)
        may_bind = set(filter(results.is_users, usage.writes - usage.names - wanted.deletes))
        variables.set_aside(may_bind.intersection(cell.write_set.names) - {"_"})
        return usage

    def refuse_if_failed(self, wanted: CellUsage) -> None:
        """Raise, once, the error of a background cell that a local cell depends on."""
        failures: Failures = lifecycle.failures(self._session)
        if not failures.unseen:
            return
        walk = self._walk(wanted)
        for failure in failures.unseen:
            if touched := write_sets.touched(failure.write_set, walk, ()):
                failures.take(failure.count)
                raise imitation(failure.error_for(touched))
        failures.note_bound(wanted.writes)

    def peek(self, line: str) -> Any:
        """Carry out `%kcoral_peek`."""
        expression = magics.read_expression(line)
        session = self._session
        lifecycle.connect(session)
        self._variables.doubts.check(self._sync.read(expression))
        names = self._sync.read(expression).names
        try:
            with session.turn_beside_background():
                cell = session.running
                table = self._sync.replica.table
                if cell:
                    cell.explain_peek(expression)
                else:
                    session.hand_over(self._sync.replica.hand_over(CellUsage(names=names)))
                shared = table.shared_classes()
                newer = self._newer_here(names, cell.write_set) if cell else {}
                may_be_written = table.targets(cell.write_set.objects if cell and newer else ())
                given = copies.Copy(newer, self._sync.context, shared | may_be_written)
                answer = session.call(Peek(expression, list(shared)), given)
                data = b"".join(map(bytes, answer.payload.rest()))
        except CannotMove as error:
            raise KCoralError(f"Cannot peek at `{expression}`: {error}") from None
        except Immovable as why:
            raise UsageError(f"Cannot send what `{expression}` uses: names{why}.") from None
        return copies.load(data, self._sync.context, shared)

    def _newer_here(self, names: set[str], cell: WriteSet) -> dict[str, Any]:
        """Of what these names lead to, the variables that the notebook has the say on."""
        namespace = self._sync.shell.user_ns
        theirs = set(cell.names) - self._variables.rebound()
        walk = self._walk(CellUsage(names=names))
        ours = (walk.names & walk.table.bindings.keys() & namespace.keys()) - theirs
        ours -= self._sync.replica.find_unavailable(ours).keys()
        return {name: namespace[name] for name in ours}

    def _walk(self, wanted: CellUsage) -> Walk:
        self._sync.replica.names.refresh()
        return write_sets.walk_all(self._sync.replica.table, wanted)
