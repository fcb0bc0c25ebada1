"""Every use of ipykernel's private names, and what differs between its versions.

A new release of ipykernel may break these, and nothing else. Importing this does not import it.
"""

import signal
from collections.abc import Callable
from importlib import metadata
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.patches import Patch


def installed_version() -> str:
    return metadata.version("ipykernel")


def has_subshells(version: str) -> bool:
    return int(version.partition(".")[0]) >= 7


def allows_input(kernel: Any) -> bool:
    """Whether the front end that sent the running cell can answer `input()`."""
    return bool(kernel._allow_stdin)


def starts_debugger(code: str) -> bool:
    """Whether this is the cell by which the debugger starts itself, which binds `debugpy`."""
    return code.startswith("import debugpy;debugpy.listen")


def remove_pause_after_cells(config: Any) -> None:
    """By default a kernel sleeps after each cell, to let its output go out before the reply."""
    config.Kernel._execute_sleep = 0.0


def last_traceback(shell: Any) -> list[str]:
    """The traceback that the kernel puts in the reply to a failed cell."""
    lines: list[str] = shell._last_traceback
    return lines


def set_last_traceback(shell: Any, lines: list[str]) -> None:
    shell._last_traceback = lines


def message_callback(comm: Any) -> Any:
    """What `comm.on_msg` was given, if anything."""
    return getattr(comm, "_msg_callback", None)


def mark_closed(comm: Any) -> None:
    """Close a comm without telling the front end."""
    comm._closed = True


def echo_input_only_if(kernel: Any, is_wanted: Callable[[dict[str, Any]], bool]) -> None:
    """Publish `execute_input` only for the requests that `is_wanted` accepts."""
    publish = kernel._publish_execute_input

    def publish_if_wanted(code: str, parent: dict[str, Any], execution_count: int) -> None:
        if is_wanted(parent):
            publish(code, parent, execution_count)

    kernel._publish_execute_input = publish_if_wanted


def guard_cells(kernel: Any, guard: Any) -> None:
    """Have an `InterruptGuard` handle SIGINT during each `execute_request`."""
    install_usual_handler = kernel.pre_handler_hook

    def install_handler() -> None:
        if kernel.get_parent("shell")["header"]["msg_type"] == "execute_request":
            guard.begin_request()
            kernel.saved_sigint_handler = signal.signal(signal.SIGINT, guard.on_signal)
        else:
            install_usual_handler()

    patches.of(kernel.shell).replace(Patch.INTERRUPTS, kernel, "pre_handler_hook", install_handler)


def replace_socket_binding(app: Any, bind: Callable[[Any, int], int]) -> None:
    """Have the application call `bind(socket, port)`, which returns the port, for each socket."""
    app._bind_socket = bind
