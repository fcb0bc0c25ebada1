"""Whole messages to and from ZeroMQ sockets, without pyzmq's enums, which cost more than I/O."""

import contextlib
import socket as sockets
from collections.abc import Container, Iterator
from typing import Any

import zmq
import zmq.backend

from kcoral_jupyter.link.packets import Frames

Socket: Any = zmq.backend.Socket
_EVENTS = int(zmq.EVENTS)
_IN = int(zmq.POLLIN)
_LAST = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_ZERO_COPY_FROM = 1 << 16

# Once it has freed a block this large, glibc keeps as much for reuse. Otherwise it would give the
# memory of each chunk back to the system, and fault it in again for the next.
bytes(16 << 20)


def can_receive(socket: "zmq.Socket[Any]") -> bool:
    return bool(Socket.get(socket, _EVENTS) & _IN)


def send(socket: "zmq.Socket[Any]", frames: Frames) -> None:
    """Send a message, or raise `zmq.Again` rather than wait. A large frame is not copied."""
    for index, frame in enumerate(frames, 1 - len(frames)):
        is_large = len(frame) >= _ZERO_COPY_FROM
        whole = getattr(frame, "obj", None)
        if is_large and type(whole) is zmq.Frame and len(whole) == len(frame):
            frame = whole  # type: ignore[assignment]
        Socket.send(socket, frame, _MORE if index else _LAST, not is_large)


def waiting(socket: "zmq.Socket[Any]", most: int = 200) -> Iterator[list[memoryview]]:
    """The messages that can be read at once, but not so many that other sockets starve."""
    for _ in range(most):
        if socket.closed or not can_receive(socket):
            return
        frames: list[Any] = [Socket.recv(socket, 0, False)]
        while frames[-1].more:
            frames.append(Socket.recv(socket, 0, False))
        yield [memoryview(frame) for frame in frames]


class Waker:
    """Wakes a polling thread from any other. It is two sockets, as Windows cannot poll a pipe."""

    def __init__(self) -> None:
        self._reader, self._writer = sockets.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b".")

    def clear(self, ready: Container[object]) -> None:
        """Call this after each poll, with what that returned."""
        if self.fileno() in ready:
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
