"""Carry TCP connections on the link's streams, for `%kcoral_forward`. Both ends use this.

A stream for `PORT` begins with the port's number one way, and with whether that could be reached
the other way. The connection's bytes follow. One for `PROBE` asks whether a port is in use.
"""

import contextlib
import errno
import socket
import threading
from collections.abc import Iterable, Iterator

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.blocking import BlockingStream, Link, Waiter
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.streams import Aborted, Priority

PORT = "port"
PROBE = "probe"
MAX_STREAMS = 128
"""The most connections at a time. Each takes two threads and a descriptor at either end."""
_PIECE = 256 << 10


def probe(link: Link, port: int, waiter: Waiter) -> bool:
    """Ask whether a port of the worker's is in use. If the worker is lost, it is."""
    with contextlib.suppress(Aborted), contextlib.closing(link.open(PROBE)) as stream:
        stream.write([framed(port)], waiter)
        return Reader(stream.read(waiter)).value(bool)
    return True


def carry(link: Link, connection: socket.socket, port: int) -> bool:
    """Join a connection to a port of the worker's, until it ends. False if nothing listens."""
    with contextlib.suppress(Aborted), contextlib.closing(link.open(PORT)) as stream:
        stream.write([framed(port)], Waiter(), is_last=False)
        _start_sending(connection, stream)
        incoming = Reader(stream.read(Waiter()))
        if not incoming.value(bool):
            return False
        _receive(connection, stream, incoming.rest())
    return True


def serve(stream: BlockingStream) -> None:
    """Answer on a new thread. Only the worker does, so it cannot reach the laptop's ports."""
    threading.Thread(target=_serve, args=[stream], name="kcoral port", daemon=True).start()


def _serve(stream: BlockingStream) -> None:
    with contextlib.suppress(KCoralError), contextlib.closing(stream):
        incoming = Reader(stream.read(Waiter()))
        port = incoming.value(int)
        if stream.state.service == PROBE:
            stream.write([framed(_is_in_use(port))], Waiter())
            return
        try:
            connection = socket.create_connection(("localhost", port))
        except OSError:
            stream.write([framed(False)], Waiter())
            return
        with closing_both_ways(connection):
            stream.write([framed(True)], Waiter(), is_last=False)
            _start_sending(connection, stream)
            _receive(connection, stream, incoming.rest())


@contextlib.contextmanager
def closing_both_ways(connection: socket.socket) -> Iterator[None]:
    """Close a socket at the block's end, and wake any thread that is blocked on it."""
    with connection:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _start_sending(connection: socket.socket, stream: BlockingStream) -> None:
    def send() -> None:
        waiter = Waiter()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := connection.recv(_PIECE):
                stream.write([data], waiter, is_last=False)
            stream.write([], waiter)
            stream.link.wake(stream.state)
        except (OSError, Aborted):
            stream.close()

    stream.state.priority = Priority.BULK
    threading.Thread(target=send, name="kcoral port", daemon=True).start()


def _receive(connection: socket.socket, stream: BlockingStream, incoming: Iterable[Buffer]) -> None:
    """Write the other end's bytes, and then wait until ours have all been sent."""
    with contextlib.suppress(OSError):
        for data in incoming:
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        stream.wait(lambda: stream.state.has_sent_all, Waiter())


def _is_in_use(port: int) -> bool:
    """Whether a loopback port is taken, or may be.

    This binds the port and does not connect to it, as a debugger would take us for its one client.
    """
    # On macOS, only the same address conflicts, so the wildcards are tried too.
    for host in ("127.0.0.1", "0.0.0.0", "::1", "::"):
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((host, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return True
    return False
