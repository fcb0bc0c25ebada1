"""The laptop's loopback ports that `%kcoral_forward` has joined to the worker's.

The worker may be on this very machine, whatever the URL says. Its ports are then ours, and a
listener on a port that is forwarded would be led back to itself without end. So there, no listener
is made on a port that any of them leads to.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Set

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.link.blocking import Link, Waiter
from kcoral_jupyter.ports import tunnel

_TOO_MANY = (
    f"A forwarded connection was dropped: a session carries {tunnel.MAX_STREAMS} at a time. Close "
    "some, or have the program make fewer."
)


class Ports:
    """One session's forwarded ports. `link` gives the link to its present worker."""

    def __init__(self, link: Callable[[], Link]) -> None:
        self._link = link
        self._places = threading.Semaphore(tunnel.MAX_STREAMS)
        self._listeners: dict[int, tuple[socket.socket, int]] = {}
        """By the port here, its socket and the worker's port."""
        self._warnings: dict[str, bool] = {}
        """What has gone wrong with connections, and whether the user has been told."""

    def forward(self, port: int, local: int | None) -> int:
        """Listen for connections to the worker's `port`. Returns the port here."""
        self._warnings.clear()
        for here, (_, there) in self._listeners.items():
            if there == port and local in (here, None):
                return here
        targets = {port, *(there for _, there in self._listeners.values())}
        avoided = targets if self._is_worker_here() else set()
        if local in avoided:
            raise UsageError(
                f"Cannot listen on port {local} here: the worker is on this machine, so that is "
                "the very port that is forwarded. Choose another --local, or leave it out."
            )
        listener = _listen(local) if local else _listen_preferring(port, avoided)
        here = int(listener.getsockname()[1])
        self._listeners[here] = listener, port
        threading.Thread(target=self._accept, args=[listener, port], daemon=True).start()
        return here

    def is_served(self, port: int) -> bool:
        """Whether something may listen on the worker's `port`. This waits for the worker."""
        return tunnel.probe(self._link(), port, Waiter())

    def take_warnings(self) -> list[str]:
        """What to tell the user. Each is told once, however often a browser tries again."""
        untold = [text for text, is_told in list(self._warnings.items()) if not is_told]
        self._warnings.update(dict.fromkeys(untold, True))
        return untold

    def close(self) -> None:
        listeners, self._listeners = self._listeners, {}
        for listener, _ in listeners.values():
            with contextlib.suppress(OSError):  # On Linux, closing alone does not end `accept`.
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _is_worker_here(self) -> bool:
        """Whether the worker has our loopback, in which case it finds taken any port that we take.

        Host names do not tell, as containers may share a name or a network without the other.
        """

        def sees_our_port() -> bool:
            with _listen(0) as taken:
                return self.is_served(taken.getsockname()[1])

        return all(sees_our_port() for _ in range(3))  # One may be in use there by chance.

    def _accept(self, listener: socket.socket, port: int) -> None:
        while listener.fileno() >= 0:
            try:
                connection, _ = listener.accept()
            except OSError:  # It was closed, or there is no descriptor to be had for now.
                time.sleep(0.1)
                continue
            if self._places.acquire(blocking=False):
                threading.Thread(target=self._carry, args=[connection, port], daemon=True).start()
            else:
                self._warnings.setdefault(_TOO_MANY, False)
                connection.close()

    def _carry(self, connection: socket.socket, port: int) -> None:
        refusal = f"A forwarded connection failed: nothing listens on the worker's port {port}."
        try:
            with tunnel.closing_both_ways(connection):
                if not tunnel.carry(self._link(), connection, port):
                    self._warnings.setdefault(refusal, False)
        finally:
            self._places.release()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot listen on port {port} here: {why}.") from None


def _listen_preferring(port: int, avoided: Set[int]) -> socket.socket:
    """A listener on `port` if that is free, or else on any, but on none of those `avoided`."""
    if port not in avoided:
        with contextlib.suppress(UsageError):
            return _listen(port)
    while (listener := _listen(0)).getsockname()[1] in avoided:
        listener.close()
    return listener
