"""A ZeroMQ socket on the event loop.

ZeroMQ's descriptor does not mean "a message can be read". It means "the socket's state may have
changed", and any call on the socket, even a send, may use that signal up. A loop that only waits
on the descriptor therefore sleeps for ever on a message that arrived during a send. So every use of
the socket here ends with a check of its state, and comes back soon if there is more to do.

`zmq.asyncio` does the same, but spends a future and a turn of the loop on each message. An empty
cell is a dozen messages, so this calls back instead.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from kcoral_jupyter.link import zmq_io
from kcoral_jupyter.link.packets import Frames, weight

_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_WRITABLE = int(zmq.POLLOUT)


class MessageSocket:
    """Gives each message that arrives to `on_message`, and sends without ever blocking.

    Set options on `raw`, and bind or connect it, before returning to the loop. Any later use of
    `raw` may lose a wake-up.
    """

    def __init__(
        self, raw: "zmq.Socket[Any]", on_message: Callable[[list[memoryview]], None]
    ) -> None:
        self.raw = raw
        self.queued_bytes = 0
        """What waits because the peer is not reading. It is for the sender to bound this."""
        self._on_message = on_message
        self._queue: deque[Frames] = deque()
        self._descriptor = raw.fileno()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self.poll)
        self._loop.call_soon(self.poll)
        self._is_poll_due = True

    @classmethod
    def open(cls, kind: int, on_message: Callable[[list[memoryview]], None]) -> "MessageSocket":
        return cls(zmq.Context.instance().socket(kind), on_message)

    @property
    def can_send(self) -> bool:
        return bool(self._check() & _WRITABLE)

    def send(self, frames: Frames) -> None:
        """Send a message now, or once the peer has room. A closed socket drops it."""
        if self.raw.closed:
            return
        if self._queue or not self._try_to_send(frames):
            self._queue.append(frames)
            self.queued_bytes += weight(frames)
        self._check()

    def poll(self) -> None:
        """Send what has been waiting, and deliver what has arrived."""
        self._is_poll_due = True  # Sends by `on_message` need not plan a poll: `finally` does.
        try:
            while self._queue and self._try_to_send(self._queue[0]):
                self.queued_bytes -= weight(self._queue.popleft())
            for frames in zmq_io.waiting(self.raw):
                self._on_message(frames)
        finally:
            self._is_poll_due = False
            self._check()

    def close(self) -> None:
        if not self.raw.closed:
            self._loop.remove_reader(self._descriptor)
            self._queue.clear()
            self.raw.close()

    def _try_to_send(self, frames: Frames) -> bool:
        try:
            zmq_io.send(self.raw, frames)
        except zmq.Again:
            return False
        return True

    def _check(self) -> int:
        """Read the socket's state, which arms its descriptor again. Plan a poll if work is left."""
        if self.raw.closed:
            return 0
        events: int = zmq_io.Socket.get(self.raw, _EVENTS)
        has_work = events & _READABLE or (self._queue and events & _WRITABLE)
        if has_work and not self._is_poll_due:
            self._is_poll_due = True
            self._loop.call_soon(self.poll)
        return events
