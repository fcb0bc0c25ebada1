"""Every use of IPython's private names.

A new release of IPython may break these, and nothing else. Importing this does not import it.
"""

from collections.abc import Callable
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.patches import Patch


def cell_numbers(shell: Any) -> dict[str, int]:
    """The shell's own table of the prompt number for each cell's file name."""
    numbers: dict[str, int] = shell.compile._filename_map
    return numbers


def traceback_display(shell: Any) -> Callable[..., None]:
    """The function that shows a formatted traceback. It takes `(kind, error, lines)`."""
    show: Callable[..., None] = shell._showtraceback
    return show


def patch_traceback_display(shell: Any, show: Callable[..., None]) -> None:
    """Replace the display of tracebacks, until the shell's patches are undone."""
    patches.of(shell).replace(Patch.TRACEBACKS, shell, "_showtraceback", show)


def autoreloader(shell: Any) -> Any:
    """The object that does the work of `%autoreload`, or None if that is not loaded."""
    return getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def prompt(shell: Any) -> int:
    """The running cell's number. Releases differ in when they advance `execution_count`."""
    running = shell.displayhook.exec_result
    return int((running and running.execution_count) or shell.execution_count)
