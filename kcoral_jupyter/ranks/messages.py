"""What the worker and the ranks that it has started say to each other.

A rank's thread or forked child may speak at any time, so each message has a connection of its own.
That is passed over a datagram socket which all of them inherit. Deltas go through files.
"""

import socket
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kcoral_jupyter import interrupts

INPUTS = "_kcoral_inputs"
"""The name under which rank 0 keeps its inputs, so that they come back even if they are rebound."""
RESULT = "_kcoral_result"


@dataclass
class Assignment:
    """All that a rank needs to begin. It is the first message on its own connection."""

    code: str
    count: int
    """The cell's number."""
    rank: int
    ranks: int
    has_gpu: bool
    folder: Path
    """Has the files `inputs`, `results` and `store`."""
    project: Path | None
    mounts: tuple[str, ...]
    cwd: str
    path: list[str]
    set_up: list[str]
    hidden: list[str]
    """The names whose values on the worker are outdated."""


@dataclass
class Outcome:
    """How a rank's run has ended."""

    rank: int
    error: dict[str, Any] | None = None
    """The content of an `error` message."""
    shown: tuple[dict[str, Any], dict[str, Any]] | None = None
    """The data and metadata that show its result."""
    notes: tuple[str, ...] = ()


def tell(mailbox: socket.socket, *message: Any) -> None:
    """In a rank: send a message, and wait until the worker has acted on it, or has failed to."""
    ours, theirs = socket.socketpair()
    with Connection(ours.detach()) as connection:
        # The worker reads one message at a time, and an interrupt's handler sends another.
        with interrupts.held_back():
            with theirs:
                socket.send_fds(mailbox, [b"."], [theirs.fileno()])
            connection.send(message)
        if error := connection.recv():
            raise error


def accept(mailbox: socket.socket) -> Connection:
    """In the worker: the connection that has the next message."""
    return Connection(socket.recv_fds(mailbox, 1, 1)[1][0])
