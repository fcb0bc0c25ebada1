"""Carry TCP connections inside Jupyter messages, for `%kcoral_forward`. Both ends use this.

A message's content is a stream's name and one event:

    open PORT    the notebook has accepted a connection, and the worker is to make one
    data         bytes, in the message's buffer
    taken        a piece of data has been written to its socket, and another may be sent
    end          no more bytes will come this way
    refused PORT nothing listens there. `close` follows
    close        the connection has failed, or could not be made
    probe PORT   the notebook asks whether that port of the worker's is in use
    probed       the answer
"""

import contextlib
import errno
import queue
import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from kcoral_jupyter import interrupts
from kcoral_jupyter.wire.packets import Buffer

KIND = "kcoral_tunnel"
MAX_STREAMS = 128
"""The most connections at a time. Each takes two threads and a descriptor at either end."""
_PIECE = 256 << 10
_WINDOW = 8
"""The pieces of one stream that may be on their way."""

Send = Callable[[dict[str, Any], Sequence[Buffer]], None]


class Tunnel:
    """One end of all of a session's streams. `send` must work from any thread, and not block."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._streams: dict[str, _Stream] = {}
        self._probes: dict[str, queue.SimpleQueue[bool]] = {}

    @property
    def is_full(self) -> bool:
        return len(self._streams) >= MAX_STREAMS

    def probe(self, port: int) -> bool:
        """Ask whether a port at the other end is in use, and wait. If that end is lost, it is."""
        name = uuid.uuid4().hex
        answers = self._probes[name] = queue.SimpleQueue()
        try:
            self._send({"stream": name, "event": "probe", "port": port}, ())
            return interrupts.take(answers)
        finally:
            del self._probes[name]

    def carry(self, connection: socket.socket, port: int) -> None:
        """Join a connection that was accepted here to a port at the other end."""
        name = uuid.uuid4().hex
        stream = self._add(name)
        self._send({"stream": name, "event": "open", "port": port}, ())
        stream.start(lambda: connection)

    def serve(self, content: dict[str, Any], buffers: Sequence[Buffer]) -> None:
        """`receive` for the worker. Only it answers requests, so it cannot reach laptop ports."""
        match content:
            case {"event": "open", "stream": name, "port": port}:
                self._add(name).start(lambda: self._connect(name, port))
            case {"event": "probe", "stream": name, "port": port}:
                self._send({"stream": name, "event": "probed", "in_use": _is_in_use(port)}, ())
            case _:
                self.receive(content, buffers)

    def receive(self, content: dict[str, Any], buffers: Sequence[Buffer]) -> None:
        if stream := self._streams.get(content["stream"]):
            stream.receive(content["event"], buffers)
        elif answers := self._probes.get(content["stream"]):
            answers.put(content["in_use"])

    def close_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.receive("close", ())
        for answers in list(self._probes.values()):
            answers.put(True)

    def _connect(self, name: str, port: int) -> socket.socket:
        try:
            return socket.create_connection(("localhost", port))
        except OSError:
            self._send({"stream": name, "event": "refused", "port": port}, ())
            raise

    def _add(self, name: str) -> "_Stream":
        def tell(event: str, *buffers: Buffer) -> None:
            self._send({"stream": name, "event": event}, buffers)

        stream = self._streams[name] = _Stream(tell, lambda: self._streams.pop(name))
        return stream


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


class _Stream:
    """One connection, with a thread for each direction."""

    def __init__(self, tell: Callable[..., None], on_end: Callable[[], object]) -> None:
        self._tell = tell
        self._on_end = on_end
        self._to_write: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._credit = threading.Semaphore(_WINDOW)
        self._is_closed = False

    def start(self, connect: Callable[[], socket.socket]) -> None:
        threading.Thread(target=self._run, args=[connect], name="kcoral port", daemon=True).start()

    def receive(self, event: str, buffers: Sequence[Buffer]) -> None:
        match event:
            case "data":
                self._to_write.put(bytes(buffers[0]))
            case "taken":
                self._credit.release()
            case "end":
                self._to_write.put(None)
            case "close":
                self._is_closed = True
                self._to_write.put(None)
                self._credit.release()

    def _run(self, connect: Callable[[], socket.socket]) -> None:
        try:
            with connect() as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                reader = threading.Thread(target=self._read, args=[connection], daemon=True)
                reader.start()
                self._write(connection)
                while reader.is_alive() and not self._is_closed:
                    reader.join(0.5)
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            self._fail()
        finally:
            self._on_end()

    def _read(self, connection: socket.socket) -> None:
        try:
            while self._credit.acquire() and not self._is_closed:
                if not (data := connection.recv(_PIECE)):
                    return self._tell("end")
                self._tell("data", data)
        except OSError:
            self._fail()

    def _write(self, connection: socket.socket) -> None:
        try:
            for data in iter(self._to_write.get, None):
                connection.sendall(data)
                self._tell("taken")
            connection.shutdown(socket.SHUT_WR)
        except OSError:
            self._fail()

    def _fail(self) -> None:
        if not self._is_closed:
            self._tell("close")
            self.receive("close", ())
