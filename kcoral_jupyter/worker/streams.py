"""The worker's `sys.stdout`, `sys.stderr` and iopub socket, which tie output to its cell."""

import contextvars
import functools
import io
import threading
from typing import Any

from jupyter_client.session import extract_header

from kcoral_jupyter.link import jupyter
from kcoral_jupyter.link.packets import Frames
from kcoral_jupyter.worker.ipc.output_pipe import PipeWriter

_DISPLAYS = ("display_data", "update_display_data", "clear_output")
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


class Publisher:
    """Takes the place of the iopub socket.

    A thread's output belongs to the cell that started the thread, however late it comes. A pool's
    threads work for whichever cell is running.
    """

    def __init__(self, writer: PipeWriter) -> None:
        self.writer = writer
        self.latest = b"{}"
        self.is_muted = False
        """Whether text and displays are dropped."""
        self.parent: contextvars.ContextVar[bytes] = contextvars.ContextVar("parent")
        start = threading.Thread.start

        @functools.wraps(start)
        def start_for_this_cell(thread: threading.Thread) -> None:
            target = getattr(thread, "_target", None)
            if getattr(target, "__module__", "") not in _POOLS:
                vars(thread)["_kcoral_parent"] = self.parent.get(None) or _thread_parent()
            start(thread)

        threading.Thread.start = start_for_this_cell  # type: ignore[method-assign, assignment]

    def current(self) -> bytes:
        """The encoded header of the request that this thread's output belongs to."""
        return self.parent.get(None) or _thread_parent() or self.latest

    def send_multipart(self, frames: Frames, **options: Any) -> None:
        header, parent, *rest = jupyter.strip_routing(frames)
        if self.parent.get(None) is None:
            parent = _thread_parent() or parent
        if not (self.is_muted and jupyter.parse_part(header)["msg_type"] in _DISPLAYS):
            self.writer.send([header, parent, *rest])


def _thread_parent() -> bytes | None:
    """The header of the cell that started this thread, if one did."""
    return getattr(threading.current_thread(), "_kcoral_parent", None)


class Stream(io.TextIOBase):
    """`sys.stdout` or `sys.stderr`, written to the worker's output pipe.

    It is unbuffered, so the order of stdout, stderr and displays is the order of the code.
    """

    encoding = "UTF-8"

    def __init__(self, name: str, publisher: Publisher) -> None:
        self.name = name
        self._publisher = publisher

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text)}")
        if text and not self._publisher.is_muted:
            encoded = text.encode(errors="replace")
            self._publisher.writer.send([self.name.encode(), self._publisher.current(), encoded])
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def close(self) -> None:
        """Do nothing, since later cells still need the stream."""

    # ipykernel and ipywidgets call the rest.

    @property
    def parent_header(self) -> dict[str, Any]:
        return jupyter.parse_part(self._publisher.current())

    def set_parent(self, parent: dict[str, Any]) -> None:
        self.set_thread_parent(parent)
        self._publisher.latest = self._publisher.current()

    def set_thread_parent(self, parent: dict[str, Any]) -> contextvars.Token[bytes]:
        return self._publisher.parent.set(jupyter.encode_part(extract_header(parent)))

    def reset_thread_parent(self, token: contextvars.Token[bytes]) -> None:
        self._publisher.parent.reset(token)
