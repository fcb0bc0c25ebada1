"""The floor for an encrypted transfer: chunks over one CURVE socket, into a new array."""

import subprocess
import sys
from typing import Any

import numpy as np
import zmq

CHUNK = 1 << 20


class Stream:
    """The near end. It starts the far end as a process, which ends when its input closes."""

    def __init__(self) -> None:
        self._far = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        endpoint, key = self._far.stdout.readline().split()
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_serverkey = key
        self._socket.connect(endpoint.decode())

    def push(self, array: Any) -> None:
        _send(self._socket, array)
        self._socket.recv()

    def pull(self) -> Any:
        self._socket.send(b"")
        return _receive(self._socket, self._socket.recv())


def _send(socket: Any, array: Any) -> None:
    view = memoryview(array).cast("B")
    socket.send(b"%d" % len(view))
    for start in range(0, len(view), CHUNK):
        socket.send(view[start : start + CHUNK], copy=False)


def _receive(socket: Any, size: bytes) -> Any:
    array = np.empty(int(size), np.uint8)
    for start in range(0, len(array), CHUNK):
        array.data[start : start + CHUNK] = socket.recv(copy=False).buffer
    return array


def _serve() -> None:
    socket, array = zmq.Context.instance().socket(zmq.DEALER), None
    public, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server, socket.linger = True, 0
    socket.bind("tcp://127.0.0.1:*")
    print(socket.last_endpoint.decode(), public.decode(), flush=True)
    while not zmq.select([socket, 0], [], [])[0].count(0):
        if size := socket.recv():
            array = _receive(socket, size)
            socket.send(b"")
        else:
            _send(socket, array)


if __name__ == "__main__":
    _serve()
