"""Bring the results of other threads to the loop."""

import contextlib
import functools
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kcoral_server.loop import Callback, Loop

_T = TypeVar("_T")


class Mailbox:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._due: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        loop.watch(self._woken, self._deliver)

    def when_done(self, future: Future[_T], then: Callable[[Future[_T]], None]) -> None:
        def post(done: Future[_T]) -> None:
            self._due.put(functools.partial(then, done))
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b".")

        future.add_done_callback(post)

    def _deliver(self) -> None:
        os.read(self._woken, 4096)
        while not self._due.empty():
            self._loop.later(0, self._due.get())
