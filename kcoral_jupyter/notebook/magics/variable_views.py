"""Show an editor's variable view where a value is, in place of fetching it.

A view reads the shell's namespace, where a value of the worker's is missing or outdated. So for the
length of the view's request, each such name is bound to a stand-in. Views disagree about what they
show of a value, but all show its type's name, so that is what says "ndarray on the worker". It also
keeps them from treating the stand-in as an array.

A view also runs the user's code, such as a `__repr__`, which could keep a stand-in that it finds in
a global. So a value whose code reads such a name gets a stand-in too. If code that this search
misses keeps one, it raises when it is used after the view.
"""

import functools
import re
import threading
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.namespace import mentions, results
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.syntax.editor_requests import Purpose

_THREAD_TIMEOUT = 10
_MOST_WALKED = 2000
_NOT_SHOWN = ("module", "function", "class")


class _StandIn:
    """Takes the place of a value of the worker's. Each type has a subclass with a name to show.

    It can be used only while `is_shown` is set. What it has no method for fails in any case.
    """

    __slots__ = ("_is_shown",)

    def __init__(self, is_shown: threading.Event | None) -> None:
        self._is_shown = is_shown

    def __repr__(self) -> str:
        self._refuse_if_kept()
        return type(self).__name__

    def __bool__(self) -> bool:
        self._refuse_if_kept()
        return True

    def __eq__(self, other: object) -> bool:
        self._refuse_if_kept()
        return other is self

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        raise TypeError(f"This {self} has not been fetched. Use it in a local cell first.")

    def _refuse_if_kept(self) -> None:
        if self._is_shown and not self._is_shown.is_set():
            raise TypeError(
                f"This is not the {type(self).__name__}, but what stood in for it in the editor's "
                "view of the variables. Code that the view ran has kept it. Assign it again."
            )


@functools.cache
def _stand_in_class(label: str) -> type[_StandIn]:
    attributes = {"__slots__": (), "__module__": "builtins"}  # A view shows any other module.
    return type(label, (_StandIn,), attributes)


class VariableViews:
    """Knows which values are newer on the worker, and binds their stand-ins for a view."""

    def __init__(self, session: Session, variables: NamespaceSync) -> None:
        self._session = session
        self._variables = variables
        self._sync = variables.sync
        self._earlier_threads: set[threading.Thread] | None = None
        self._is_showing = threading.Event()
        # Spyder runs no code for its view. Its kernel reads a copy of the namespace.
        shell = self._sync.shell
        if copy := getattr(shell, "_get_current_namespace", None):
            ours = functools.partial(self._for_spyder, copy)
            patches.of(shell).replace(Patch.SPYDER_VIEW, shell, "_get_current_namespace", ours)

    def stand_in(self, name: str) -> _StandIn | None:
        """The stand-in for a name, if the worker has changed its value or may be doing so now."""
        replica = self._sync.replica
        binding = replica.table.bindings.get(name)
        if not binding or replica.names.is_rebound(name):
            return None
        session = self._session
        write_set = self._variables.threads.write_set or WriteSet()
        if session.background:
            write_set = session.background.write_set
        may_be_written = name in write_set.names and name not in write_set.imports
        is_away = may_be_written and name not in replica.table.unannounced
        is_away |= name not in self._sync.shell.user_ns
        if is_away or mentions.outdated([name], replica.table) or self._holds_any(name, write_set):
            return _stand_in_class(f"{binding.type_name} on the worker")(None)
        return None

    def _holds_any(self, name: str, write_set: WriteSet) -> bool:
        """Whether a value, even one that has never moved, holds an object that is the worker's."""
        if threading.current_thread() is not threading.main_thread():
            return False  # A walk must not run beside a cell's.
        table = self._sync.replica.table
        walk = Walk(table, frozenset(SyncStatus), limit=_MOST_WALKED)
        known = {tracked.key for tracked in walk.from_names([name]).known}
        self._sync.context.scratch.clear()
        return bool(walk.stale or known.intersection(write_set.objects))

    def begin(self) -> None:
        """Bind the stand-ins, but not under a cell or a thread of the user's that is running."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._sync.replica.names.refresh()
        self._is_showing.set()
        if classes := {name: type(each) for name, each in self._stand_ins().items()}:
            self._earlier_threads = set(threading.enumerate())
            in_use = (self._sync.threads.check() or WriteSet()).reads
            classes = self._readers_of(classes.keys() - in_use) | classes
            for name in sorted(classes.keys() - in_use):
                self._sync.replica.names.cover(name, classes[name](self._is_showing))

    def _readers_of(self, away: set[str]) -> dict[str, type[_StandIn]]:
        """The class of stand-in for each other value whose code may read one of these names."""
        found = {}
        table = self._sync.replica.table
        for name, binding in table.bindings.copy().items():
            # An editor's own helpers begin with `_`, and read all names.
            if not (name in away or name.startswith("_") or binding.type_name in _NOT_SHOWN):
                walk = Walk(table, cell=CellUsage(), limit=_MOST_WALKED, skip=away)
                if walk.from_names([name]).names & away:
                    found[name] = _stand_in_class(f"{binding.type_name} using the worker's values")
        self._sync.context.scratch.clear()
        return found

    def end(self) -> None:
        """Put the values back, once any thread of the view is done. VS Code's reads them on one."""
        earlier = self._earlier_threads
        if earlier is None:
            self._is_showing.clear()
            return
        self._earlier_threads = None
        try:
            for thread in set(threading.enumerate()) - earlier:
                if thread.is_alive() and not thread.name.startswith("kcoral"):
                    thread.join(_THREAD_TIMEOUT)
        finally:
            self._is_showing.clear()
            self._sync.replica.names.refresh()

    def narrowed(self, wanted: CellUsage) -> CellUsage:
        """What a request to open or delete one value uses. Its helpers only seem to read all."""
        needs = {name for name in wanted.needs if not re.match(Purpose.ONE_VALUE.value, name)}
        # The inspector deletes a variable by giving its name, as a string, to `exec`.
        deletes = wanted.texts & self._sync.replica.table.bindings.keys()
        return CellUsage(names=set(needs), writes=set(deletes), needs=needs, deletes=deletes)

    def _stand_ins(self) -> dict[str, _StandIn]:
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
