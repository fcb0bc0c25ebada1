"""Many connections, and lines of text, over one pair of streams: those of an `ssh` command.

A command's standard streams are the one thing that every ssh host offers. A forwarded port may be
forbidden, and asking for one also opens the user's own forwards. One login must serve several
connections, at once and one after another, so each has a number, and its bytes travel as

    kcoral-data NUMBER LENGTH, a newline, and LENGTH bytes

A new number opens a connection, and a length of 0 closes it. Any other line is text. So a program
that a start-up file has left running may print what it likes: if that lands inside a frame, CURVE
rejects the connection, and the next one works. The relay cannot read what it carries.

There is no flow control here. Both ends are ZeroMQ, which always reads, and `link.streams` limits
what is in flight.
"""

import contextlib
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

_HEADER = re.compile(rb"kcoral-data (\d+) (\d{1,7})\n")
_LARGEST_FRAME = 1 << 20


class Multiplexer:
    """One end. The notebook's is given connections by `add`, and the host's makes its own."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer
        self._writing = threading.Lock()
        self._sockets: dict[int, socket.socket] = {}
        _widen(reader)
        _widen(writer)

    def lines(self, connect: Callable[[], socket.socket] = socket.socket) -> Iterator[str]:
        """Deliver frames until the input ends, and yield the lines of text between them.

        `connect` makes the socket for a new number. If that is unconnected, the far end is told.
        """
        for line in self._reader:
            if not (header := _HEADER.fullmatch(line)):
                yield line.decode(errors="replace")
                continue
            number = int(header[1])
            data = self._reader.read(int(header[2]))
            if number not in self._sockets:
                self.add(number, connect())
            with contextlib.suppress(OSError):
                if data:
                    self._sockets[number].sendall(data)
                else:
                    self._sockets[number].shutdown(socket.SHUT_RDWR)

    def add(self, number: int, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # A Unix socket has no such delay.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[number] = connection
        threading.Thread(
            target=self._forward, args=[number, connection], name="kcoral relay", daemon=True
        ).start()

    def write(self, data: bytes) -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._writer.write(data)
            self._writer.flush()

    def close(self) -> None:
        """Hang up on every connection, and on the far end."""
        for connection in list(self._sockets.values()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        # A write may be stuck, if a ControlMaster holds the pipe and has lost its network.
        if self._writing.acquire(timeout=1):
            with contextlib.suppress(OSError):
                self._writer.close()
            self._writing.release()

    def _forward(self, number: int, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(_LARGEST_FRAME):
                self.write(b"\nkcoral-data %d %d\n%b" % (number, len(data), data))
        self.write(b"\nkcoral-data %d 0\n" % number)


def _widen(pipe: IO[bytes]) -> None:
    """Let a pipe hold a whole frame. At the usual 64 KiB, its two ends keep waking each other."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGEST_FRAME)
