"""The worker's thread for files, which works while the main thread runs a cell."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from kcoral_jupyter.errors import CannotMove, describe
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.wire.files import Need

_OFFER_EVERY = 1.0
_LONGEST_PAUSE = 60.0
_LONGEST_MESSAGE = 1 << 17


class FileThread:
    """Calls `offer_changes` about once a second, and `request` for each forked process that asks.

    A forked process, such as a `DataLoader`'s, cannot use the channel to the notebook itself.
    """

    def __init__(
        self, offer_changes: Callable[[], None], request: Callable[[Need], object]
    ) -> None:
        self._offer_changes = offer_changes
        self._request = request
        self._ours, self._forks = socket.socketpair(type=socket.SOCK_DGRAM)
        self._ours.settimeout(_OFFER_EVERY / 4)
        self._forks.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _LONGEST_MESSAGE)
        self._ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _LONGEST_MESSAGE)
        threading.Thread(target=self._run, name="kcoral files", daemon=True).start()

    def request_from_fork(self, need: Need) -> None:
        """In a forked process: have the worker ask, and wait until it has."""
        while len(message := msgspec.msgpack.encode(need)) > _LONGEST_MESSAGE:
            need = msgspec.structs.replace(need, texts=need.texts[: len(need.texts) // 2])
        answers, theirs = os.pipe()
        with open(answers, "rb") as file:
            try:
                socket.send_fds(self._forks, [message], [theirs])
            finally:
                os.close(theirs)
            if failure := file.readline().strip():
                raise CannotMove(failure.decode())

    def _run(self) -> None:
        next_offer = 0.0
        with access_hook.suspended():
            while True:
                with contextlib.suppress(OSError):
                    self._serve_fork()
                if (began := time.monotonic()) > next_offer:
                    with contextlib.suppress(Exception):  # The cell's last report makes up for it.
                        self._offer_changes()
                    # On a slow link, a growing log takes a tenth of the time at most.
                    pause = min(10 * (time.monotonic() - began), _LONGEST_PAUSE)
                    next_offer = time.monotonic() + max(pause, _OFFER_EVERY)

    def _serve_fork(self) -> None:
        message, (answers,), *_ = socket.recv_fds(self._ours, _LONGEST_MESSAGE, 1)
        failure = ""
        try:
            self._request(msgspec.msgpack.decode(message, type=Need))
        except Exception as error:
            failure = describe(error)
        # A line, since a process that was forked meanwhile holds the pipe open too.
        with open(answers, "w", encoding="utf-8", errors="replace") as file:
            print(" ".join(failure.splitlines()), file=file)
