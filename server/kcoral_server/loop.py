"""The server's one thread: callbacks for readable sockets and pipes, and for timers."""

import heapq
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import zmq

log = logging.getLogger(__name__)
Callback = Callable[[], None]


class Loop:
    def __init__(self) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self.running = True
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()

    def watch(self, source: Any, callback: Callback) -> None:
        self._readers[source] = callback
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: Any) -> None:
        if self._readers.pop(source, None):
            self._poller.unregister(source)

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def run(self) -> None:
        while self.running:
            wait = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else 1
            for source, _ in self._poller.poll(math.ceil(wait * 1000)):
                if callback := self._readers.get(source):
                    _call(callback)
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                _call(heapq.heappop(self._timers)[2])

    def stop(self) -> None:
        self.running = False

    def close(self) -> None:
        self.context.destroy()


def _call(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        log.exception("internal error")  # One session's trouble must not end the others.
