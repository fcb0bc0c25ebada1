"""Keep IPython from taking a variable that is on the worker for a magic of the same name."""

from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.patches import Patch


class AbsentNameChecker:
    """A checker for IPython's prefilter, which sees each cell of one line before it is analysed.

    That runs `history[0]` as `%history [0]` unless `history` is bound, and here it may not be yet.
    """

    priority = 0
    enabled = True

    def __init__(self, sync: ShellSync) -> None:
        self._sync = sync
        self._manager = sync.shell.prefilter_manager
        self._manager.register_checker(self)
        patches.of(sync.shell).add(Patch.AUTOMAGIC, lambda: self._manager.unregister_checker(self))

    def check(self, line: Any) -> Any:
        """The handler for plain Python, or None to leave the line to the other checkers."""
        name = line.ifun.partition(".")[0]
        is_variable = name in self._sync.replica.table.bindings or name in self._sync.lost
        if is_variable and name not in self._sync.shell.user_ns:
            return self._manager.get_handler_by_name("normal")
        return None
