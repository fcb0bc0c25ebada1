"""Choose what Ctrl+C does inside a block: raise, call a handler, or wait for the block's end."""

import _signal  # type: ignore[import-not-found]
import contextlib
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def handled_by(handler: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `handler` for each SIGINT, in place of raising KeyboardInterrupt."""
    return installed(lambda *_: handler())


def raising() -> contextlib.AbstractContextManager[None]:
    """Have SIGINT raise KeyboardInterrupt, as usual."""
    return installed(signal.default_int_handler)


@contextlib.contextmanager
def installed(handler: Callable[..., Any]) -> Iterator[None]:
    """Make `handler` the signal handler for SIGINT."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals only ever reach the main thread.
        return
    # `signal.signal` raises and catches an error for each handler, which is slower than the call.
    previous = _signal.signal(_signal.SIGINT, handler)
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, previous)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Deliver a SIGINT only when the block has ended."""
    pressed: list[bool] = []
    try:
        with handled_by(lambda: pressed.append(True)):
            yield
    finally:
        if pressed:
            signal.raise_signal(signal.SIGINT)


def take(items: "queue.SimpleQueue[_Item]", timeout: float = math.inf) -> _Item:
    """As `items.get`, in short waits, since no signal ends a wait for a lock on Windows."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=0.1)
    raise queue.Empty
