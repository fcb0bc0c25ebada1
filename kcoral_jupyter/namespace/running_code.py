"""Find the user's code that runs outside any cell: in threads, timers and asyncio tasks."""

import asyncio
import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from kcoral_jupyter.namespace.analysis import bytecode
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.values.context import Context


def find(context: Context) -> CellUsage | None:
    """The globals and objects that such code may use, or None if there is none."""
    usage = CellUsage()
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            usage.objects.append([thread.function, *thread.args, *thread.kwargs.values()])
    for frame in _other_frames():
        is_notebooks = frame.f_globals is context.namespace
        if is_notebooks:
            usage.absorb(bytecode.of_code(frame.f_code))
        if is_notebooks or context.is_own(sys.modules.get(frame.f_globals.get("__name__", ""))):
            is_top_level = frame.f_locals is frame.f_globals
            usage.objects.append([] if is_top_level else list(frame.f_locals.values()))
    return usage if usage.objects else None


def _other_frames() -> Iterator[FrameType]:
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident():
            yield from (frame for frame, _ in traceback.walk_stack(top))
    with contextlib.suppress(RuntimeError):  # There may be no event loop.
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            yield from task.get_stack()
