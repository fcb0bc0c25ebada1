"""Run a server or an agent on asyncio, so that a fault in one session ends no other.

The event loop's thread owns every socket, session and queue, so none of them has a lock. Other
threads only read and write folders, call Ray, or serve the metrics that the loop has collected.
"""

import asyncio
import functools
import signal
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec

import zmq

from kcoral_server import logs

_P = ParamSpec("_P")
_MOST_THREADS = 4096
_running: set[asyncio.Task[None]] = set()  # The loop itself holds tasks only weakly.


def entry_point(main: Callable[_P, Coroutine[Any, Any, None]]) -> Callable[_P, None]:
    """Make a blocking function of `main`, which then runs on an event loop of its own."""

    async def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_fault)
        # A folder's copying keeps its thread, so a small pool would let one session stall others.
        loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        # asyncio would put off a Ctrl+C until the first `await`, and joining Ray blocks for long.
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            await main(*args, **kwargs)
        finally:  # asyncio would first let the tasks run once more, on things that are closed.
            for task in _running:
                task.cancel()

    @functools.wraps(main)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        asyncio.run(guarded(*args, **kwargs))
        zmq.Context.instance().destroy()  # This waits for the last packets to leave.

    return run


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run a coroutine that nobody awaits. An exception that escapes it is logged at once."""

    def finish(task: asyncio.Task[None]) -> None:
        _running.remove(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(finish)
    return task


def later(seconds: float, action: Callable[..., object], *args: object) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(seconds, action, *args)


def repeat(seconds: float, action: Callable[[], object]) -> None:
    """Call `action` now and at intervals. A later call that raises is logged, and no more."""

    async def go_on() -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                action()
            except Exception:
                logs.internal_error()

    spawn(go_on())
    action()


def _log_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logs.internal_error(context.get("exception") or RuntimeError(context["message"]))
