"""Show an editor's variable view where a value is, in place of fetching it.

A view reads the shell's namespace, where a value of the worker's is missing or outdated. So for the
length of the view's request, each such name is bound to a stand-in. Views disagree about what they
show of a value, but all show its type's name, so that is what says "ndarray on the worker". It also
keeps them from treating the stand-in as an array.
"""

import functools
import re
import threading
from typing import Any

from kcoral_jupyter.client.manager import SessionManager
from kcoral_jupyter.magics.variables import NamespaceSync
from kcoral_jupyter.namespace import mentions, results
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.syntax.editor_requests import Purpose
from kcoral_jupyter.wire.background import Reach

_THREAD_TIMEOUT = 10
_MOST_WALKED = 2000
_NOT_SHOWN = ("module", "function", "class")


class _StandIn:
    """Takes the place of a value of the worker's. Each type has a subclass with a name to show."""

    __slots__ = ()

    def __repr__(self) -> str:
        return type(self).__name__

    def __reduce__(self) -> str:
        raise TypeError(f"This {self} has not been fetched. Use it in a local cell first.")


@functools.cache
def _stand_in(type_name: str) -> object:
    attributes = {"__slots__": (), "__module__": "builtins"}  # A view shows any other module.
    return type(f"{type_name} on the worker", (_StandIn,), attributes)()


class VariableViews:
    """Knows which values are newer on the worker, and binds their stand-ins for a view."""

    def __init__(self, manager: SessionManager, variables: NamespaceSync) -> None:
        self._manager = manager
        self._variables = variables
        self._sync = variables.sync
        self._earlier_threads: set[threading.Thread] | None = None
        # Spyder runs no code for its view. Its kernel reads a copy of the namespace.
        if copy := getattr(self._sync.shell, "_get_current_namespace", None):
            self._sync.shell._get_current_namespace = functools.partial(self._for_spyder, copy)

    def close(self) -> None:
        vars(self._sync.shell).pop("_get_current_namespace", None)

    def stand_in(self, name: str) -> object | None:
        """The stand-in for a name, if the worker has changed its value or may be doing so now."""
        replica = self._sync.replica
        binding = replica.table.bindings.get(name)
        if not binding or replica.names.is_rebound(name):
            return None
        session = self._manager.session
        reach = self._variables.threads.reach or Reach()
        if session and session.background:
            reach = session.background.reach
        is_in_reach = name in reach.names and name not in reach.imports
        is_away = is_in_reach and name not in replica.table.unannounced
        is_away |= name not in self._sync.shell.user_ns
        if is_away or mentions.outdated([name], replica.table) or self._holds_any(name, reach):
            return _stand_in(binding.type_name)
        return None

    def _holds_any(self, name: str, reach: Reach) -> bool:
        """Whether a value, even one that has never moved, holds an object that is the worker's."""
        if threading.current_thread() is not threading.main_thread():
            return False  # A walk must not run beside a cell's.
        table = self._sync.replica.table
        walk = Walk(self._sync.context, table, frozenset(SyncStatus), limit=_MOST_WALKED)
        known = {tracked.key for tracked in walk.from_names([name]).known}
        self._sync.context.scratch.clear()
        return bool(walk.stale or known.intersection(reach.objects))

    def begin(self) -> None:
        """Bind the stand-ins, but not under a cell or a thread of the user's that is running."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._sync.replica.names.refresh()
        if stand_ins := self._stand_ins():
            self._earlier_threads = set(threading.enumerate())
            in_use = (self._sync.threads.check() or Reach()).reads
            for name in sorted(stand_ins.keys() - in_use):
                self._sync.replica.names.cover(name, stand_ins[name])

    def end(self) -> None:
        """Put the values back, once any thread of the view is done. VS Code's reads them on one."""
        earlier = self._earlier_threads
        if earlier is None:
            return
        self._earlier_threads = None
        try:
            for thread in set(threading.enumerate()) - earlier:
                if thread.is_alive() and not thread.name.startswith("kcoral"):
                    thread.join(_THREAD_TIMEOUT)
        finally:
            self._sync.replica.names.refresh()

    def narrowed(self, wanted: CellUsage) -> CellUsage:
        """What a request to open or delete one value uses. Its helpers only seem to read all."""
        needs = {name for name in wanted.needs if not re.match(Purpose.ONE_VALUE.value, name)}
        # The inspector deletes a variable by giving its name, as a string, to `exec`.
        deletes = wanted.texts & self._sync.replica.table.bindings.keys()
        return CellUsage(names=set(needs), writes=set(deletes), needs=needs, deletes=deletes)

    def _stand_ins(self) -> dict[str, object]:
        found = {}
        for name, binding in self._sync.replica.table.bindings.copy().items():
            is_shown = results.is_users(name) and binding.type_name not in _NOT_SHOWN
            if is_shown and (stand_in := self.stand_in(name)):
                found[name] = stand_in
        return found

    def _for_spyder(self, copy: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Spyder's copy of the namespace, with stand-ins. In the debugger it has locals too."""
        found: dict[str, Any] = copy(*args, **kwargs)
        for name, stand_in in self._stand_ins().items():
            if found.get(name) is self._sync.shell.user_ns.get(name):
                found[name] = stand_in
        return found
