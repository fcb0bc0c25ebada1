"""A child's end of the socket to the worker."""

import _socket  # The project may have a `socket.py` of its own.
import marshal
import os
from typing import Any

from kcoral_jupyter.errors import CannotMove


def ask(folder: str, *request: Any) -> None:
    """Have the worker carry out a request, and raise if that fails. A dead worker is no failure."""
    connection = _socket.socket(_socket.AF_UNIX)
    answer = b""
    try:
        connection.connect(os.path.join(folder, "socket"))
        connection.sendall(marshal.dumps(request))
        connection.shutdown(_socket.SHUT_WR)
        while piece := connection.recv(1 << 16):
            answer += piece
    except OSError:
        return
    finally:
        connection.close()
    if answer:
        missing_module, text = marshal.loads(answer)
        if missing_module:
            raise ModuleNotFoundError(text, name=missing_module)
        raise CannotMove(text)
