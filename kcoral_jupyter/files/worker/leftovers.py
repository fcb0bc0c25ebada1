"""Find the threads, tasks and programs that cells have left running in this worker."""

import asyncio
import contextlib
import os
import resource
import threading

import psutil

# The kernel's own threads and tasks, and tqdm's, which only redraws its bars.
_WRITES_NO_FILES = (
    "kcoral_jupyter", "kcoral_server", "ipykernel", "IPython", "tornado", "zmq", "tqdm",
)  # fmt: skip


class Leftovers:
    """The worker's threads, tasks and programs that may write files while no cell runs."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._programs: list[psutil.Process] = []
        self._usage_at_last_look = _usage_of_children()
        self._usage_at_start = self._usage_at_last_look
        self._has_seen_program = False

    def begin(self) -> None:
        """Note that the session's code begins to run, after a time in which none did."""
        with contextlib.suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        self._usage_at_start = _usage_of_children()
        self._has_seen_program = False

    def has_threads_or_tasks(self) -> bool:
        tasks = asyncio.all_tasks(self._loop) if self._loop else ()
        frames = filter(None, (getattr(task.get_coro(), "cr_frame", None) for task in tasks))
        return _has_threads() or any(_may_write(each.f_globals.get("__name__")) for each in frames)

    def has_run_a_program(self) -> bool:
        """Whether another process has run since `begin`. What it writes cannot be seen."""
        if not self._has_seen_program:
            self.has_programs()
        return self._has_seen_program or _usage_of_children() != self._usage_at_start

    def has_programs(self) -> bool:
        if not any(map(_is_alive, self._programs)):
            usage = _usage_of_children()
            # Listing processes is slow, and only a child can have started one.
            if self._programs or usage != self._usage_at_last_look or _has_children():
                descendants = psutil.Process(os.getppid()).children(recursive=True)
                self._programs = list(filter(_is_users, descendants))
            self._usage_at_last_look = usage
        self._has_seen_program |= bool(self._programs)
        return any(map(_is_alive, self._programs))


def _has_threads() -> bool:
    for thread in threading.enumerate():
        # Python also lists native threads that have once called it, and never learns of their end.
        is_native = type(thread).__name__ in ("_MainThread", "_DummyThread")
        if not (is_native or thread.name.startswith("kcoral ")):  # A pool of ours has only a name.
            code = getattr(thread, "_target", None) or type(thread)
            if _may_write(getattr(code, "__module__", None)):
                return True
    return False


def _may_write(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _WRITES_NO_FILES


def _usage_of_children() -> tuple[object, ...]:
    """Something that changes whenever a child process has ended and been waited for."""
    return tuple(resource.getrusage(resource.RUSAGE_CHILDREN))


def _has_children() -> bool:
    if not hasattr(os, "waitid"):  # macOS lacks it before Python 3.13.
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_users(process: psutil.Process) -> bool:
    """Whether a descendant of the keeper, which adopts orphans, is a program of a cell's."""
    with contextlib.suppress(psutil.Error):
        if "resource_tracker" in " ".join(process.cmdline()):
            return False
    return process.pid != os.getpid()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
