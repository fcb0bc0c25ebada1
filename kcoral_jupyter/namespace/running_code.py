"""Find the user's code that runs, or waits to run, outside any cell.

That is in a thread, a timer, a pool's queue, an asyncio task or a callback of the event loop.
"""

import asyncio
import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CoroutineType, FrameType
from typing import Any

from kcoral_jupyter.namespace.analysis import bytecode
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.values.context import Context


def find(context: Context) -> CellUsage | None:
    """The globals and objects that such code may use, or None if there is none.

    Its `objects` are lists, one for each frame or pending call.
    """
    usage = CellUsage(objects=list(_pending_calls()))
    folder = str(context.folder)
    for frame in _other_frames():
        module = frame.f_globals.get("__name__", "")
        is_notebooks = frame.f_globals is context.namespace
        if is_notebooks:
            usage.absorb(bytecode.of_code(frame.f_code))
        is_in_project = frame.f_code.co_filename.startswith(folder)  # Quicker than `is_own`.
        if is_notebooks or (is_in_project and context.is_own(sys.modules.get(module))):
            is_top_level = frame.f_locals is frame.f_globals
            usage.objects.append([] if is_top_level else list(frame.f_locals.values()))
        elif module == "concurrent.futures.thread":
            usage.objects += _pool_jobs(frame.f_locals)
    return usage if usage.objects else None


def _pending_calls() -> Iterator[list[Any]]:
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            yield [thread.function, *thread.args, *thread.kwargs.values()]
    for handle in getattr(asyncio._get_running_loop(), "_scheduled", ()):
        # The kernel has timers of its own there. A method such as `results.append` has no module.
        if handle._callback and getattr(handle._callback, "__module__", "") in ("__main__", None):
            yield [handle._callback, *handle._args]


def _pool_jobs(variables: dict[str, Any]) -> Iterator[list[Any]]:
    """The jobs that a frame of a pool's thread is running or has yet to take, with callbacks."""
    queued = gc.get_referents(variables.get("work_queue"))
    queued += [job for each in queued if type(each) is list for job in each]
    jobs: list[Any] = [variables.get("self"), *queued]
    for job in jobs:
        if type(job).__name__ == "_WorkItem":
            call = (part for name, part in vars(job).items() if name != "future")
            yield [*call, *job.future._done_callbacks]


def _other_frames() -> Iterator[FrameType]:
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident():
            yield from (frame for frame, _ in traceback.walk_stack(top))
    with contextlib.suppress(RuntimeError):  # There may be no event loop.
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            yield from _coroutine_frames(task.get_coro())


def _coroutine_frames(coroutine: object) -> Iterator[FrameType]:
    """The frames of a coroutine, of what it awaits, and of those that it has been given."""
    if isinstance(coroutine, CoroutineType) and coroutine.cr_frame:
        yield coroutine.cr_frame
        for each in gc.get_referents(coroutine, coroutine.cr_frame):
            yield from _coroutine_frames(each)
