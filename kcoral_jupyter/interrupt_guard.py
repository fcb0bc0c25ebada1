"""Have Stop raise KeyboardInterrupt only in a cell, and not in the kernel's work around it.

ipykernel lets an interrupt raise at any moment of a request. One that comes just as a cell begins
or ends then lands in the kernel's own code. It may lose the reply, or leave half of it in the
socket. It may leave the lock of IPython's history held, and the next cell then hangs for good. If
it lands where ipykernel restores the signal's handler, the kernel exits with all its variables.

No code can switch handlers at just the right moment, because the switch can itself be interrupted.
So one handler serves the whole request, and tells from the stack whose code it has stopped. An
interrupt that it holds back refuses the cell if that has not begun, and is otherwise too late to
matter. A second press always raises, so that nothing can make the kernel deaf.
"""

import ast
import traceback
from types import FrameType
from typing import Any

from IPython.core.error import InputRejected
from IPython.core.events import EventManager
from IPython.core.interactiveshell import InteractiveShell

from kcoral_jupyter import patches
from kcoral_jupyter.errors import as_content, imitation
from kcoral_jupyter.patches import Patch

_RUN_CELL = InteractiveShell.transform_ast.__code__, InteractiveShell.run_ast_nodes.__code__
_CALLS_HOOKS = EventManager.trigger.__code__


class InterruptGuard:
    """A handler for SIGINT during a cell's request, and the first of a shell's AST transformers."""

    def __init__(self, shell: Any) -> None:
        self._is_held = False
        patches.of(shell).insert(Patch.INTERRUPTS, shell, "ast_transformers", self, first=True)

    def begin_request(self) -> None:
        self._is_held = False

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_held or _is_interruptible(frame):
            self._is_held = False
            raise KeyboardInterrupt
        self._is_held = True

    def visit(self, tree: ast.AST) -> ast.AST:
        """Refuse a cell for which Stop was pressed before it could begin."""
        if self._is_held:
            self._is_held = False
            raise imitation(as_content(KeyboardInterrupt()), InputRejected)
        return tree


def _is_interruptible(top: FrameType | None) -> bool:
    """Whether a frame is that of a cell, or of another package's hook, as one that draws plots."""
    callee = None
    for frame, _ in traceback.walk_stack(top):
        if frame.f_code in _RUN_CELL:
            return True
        if frame.f_code is _CALLS_HOOKS:
            module = callee.f_globals.get("__name__", "") if callee else __name__
            return not module.startswith(("kcoral_", "IPython."))
        callee = frame
    return False
