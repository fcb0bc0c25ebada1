"""The worker's socket to the server, and its I/O thread, for all that is not a Jupyter message."""

import select
import threading
from collections.abc import Callable
from typing import Any

import zmq

from kcoral_jupyter.link import packets, zmq_io
from kcoral_jupyter.link.packets import Body, Frames, Packet


def listen(socket: "zmq.Socket[Any]", listener: int) -> None:
    """Have a socket accept connections on a descriptor that the server has opened."""
    socket.setsockopt(zmq.USE_FD, listener)
    socket.bind(f"ipc://listener-{listener}")  # Only a name: no file is made.


class ServerSocket:
    """Sends packets from any thread, and delivers those that arrive, in order and under `lock`.

    A packet is sent by the thread that made it. If the I/O thread had to do that, it could wait for
    the GIL for as long as a cell's next C call lasts.
    """

    def __init__(self, context: "zmq.Context[Any]", listener: int) -> None:
        self.lock = threading.RLock()
        self._socket = context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.linger = 0
        self._socket.rcvhwm = 32
        self._waker = zmq_io.Waker()
        listen(self._socket, listener)

    def start(self, on_packet: Callable[[Body, Frames], None]) -> None:
        self._on_packet = on_packet
        descriptor = self._socket.getsockopt(zmq.FD)
        self._thread = threading.Thread(
            target=self._run, args=[descriptor], name="kcoral link", daemon=True
        )
        self._thread.start()

    @property
    def may_wait(self) -> bool:
        """Whether packets could still arrive if this thread waited for one.

        The garbage collector runs the user's finalizers on any thread and at any point, and one of
        those may open a file that only the notebook has.
        """
        holds_lock = self.lock._is_owned()  # type: ignore[attr-defined]
        return not holds_lock and threading.current_thread() is not self._thread

    def send(self, body: Body, payload: Frames = ()) -> None:
        with self.lock:
            zmq_io.send(self._socket, [packets.encode(Packet(body)), *payload])
            # ZeroMQ's descriptor signals an arrival only once, and a send may use that up.
            if zmq_io.can_receive(self._socket):
                self._waker.wake()

    def poll(self) -> None:
        """Deliver what has arrived, on this thread, for a caller that must not miss a packet."""
        with self.lock:
            for frames in zmq_io.waiting(self._socket, most=100_000):
                packet, payload = packets.decode(frames)
                self._on_packet(packet.body, payload)

    def _run(self, descriptor: int) -> None:
        poller = select.poll()
        for source in (descriptor, self._waker):
            poller.register(source, select.POLLIN)
        while True:
            self.poll()
            self._waker.clear(dict(poller.poll()))
