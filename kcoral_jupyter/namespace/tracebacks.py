"""Adjust a shell's tracebacks: leave out our own frames, and add a hint for some errors."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from kcoral_jupyter import ipython_internals, patches
from kcoral_jupyter.patches import Patch

_OURS = ("kcoral_jupyter.", "kcoral_server.", "importlib._bootstrap")


def install(shell: Any, explain: Callable[[BaseException], str]) -> None:
    """Wrap the shell's traceback display. `explain` returns a hint for an error, or "" for none."""
    display = ipython_internals.traceback_display(shell)

    def display_with_hint(cls: type, error: BaseException, lines: Iterable[str]) -> None:
        hint = "" if hasattr(error, "_render_traceback_") else explain(error)
        display(cls, error, [*lines, hint] if hint else lines)

    show = functools.partial(_show_without_our_frames, shell.showtraceback)
    patches.of(shell).replace(Patch.TRACEBACKS, shell, "showtraceback", show)
    ipython_internals.patch_traceback_display(shell, display_with_hint)


def _show_without_our_frames(show: Any, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
    current = (exc_tuple or sys.exc_info())[2]
    while current and (following := current.tb_next):
        if following.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
            current.tb_next = following.tb_next
        else:
            current = following
    show(exc_tuple, *args, **kwargs)
