"""Run a function on the kernel's main thread, between its requests."""

from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from kcoral_jupyter.link import jupyter, zmq_io


class MainThread:
    """Queues work for the main thread, by a message to the kernel's own shell socket.

    A callback on the kernel's event loop would run in the midst of a cell that awaits. A message
    waits for its turn, and the kernel reports itself busy meanwhile, as it does for any request.
    """

    def __init__(self, kernel: Any, context: "zmq.Context[Any]", shell_port: int) -> None:
        self._work: deque[Callable[[], None]] = deque()
        self._socket = context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.linger = 0
        self._socket.connect(f"inproc://{shell_port}")
        for kind in (jupyter.SERVING, jupyter.SAVING):
            kernel.shell_handlers[kind] = lambda *_: self._work.popleft()()

    def submit(self, kind: str, work: Callable[[], None]) -> None:
        """Queue work, from one thread at a time. `kind` tells the server what the work is."""
        self._work.append(work)
        zmq_io.send(self._socket, [jupyter.DELIMITER, b"", *jupyter.Message.new(kind, {}).frames()])
