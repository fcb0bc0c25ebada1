"""The worker's supervisor: it runs one worker, and leaves none of its descendants behind.

This is a process of its own, since a worker may hold the GIL for minutes and a server may be
killed outright. It prints the worker's process id, and later its exit status. When its standard
input closes, it kills the worker. It is run as an isolated script, and imports nothing of ours.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable

_PR_SET_CHILD_SUBREAPER = 36
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446
_SCOPE_ABSTRACT_SOCKETS = 1
_SCOPE_SIGNALS = 2


def supervise(start: Callable[[], int]) -> None:
    """Supervise a worker until it has ended. `start` starts it, and returns its process id."""
    if sys.platform == "linux":  # Orphans become our children, even those that call `setsid`.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: None)  # The server decides when workers end.
    worker = start()
    _print_number(worker)
    while (status := _reap(worker)) is None:
        if select.select([0, woken], [], [])[0] == [woken]:
            os.read(woken, 4096)
        else:
            _kill_descendants(worker)
    _kill_descendants(worker)  # First, so that nothing writes a file after the server has heard.
    _print_number(status)


def confine() -> None:
    """Cut this process off from others with Landlock, where the kernel can.

    From Linux 6.12: no signal to, or abstract socket of, a process that it did not start.
    """
    call = ctypes.CDLL(None).syscall
    long = ctypes.c_long
    rules = (ctypes.c_uint64 * 3)(0, 0, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS)
    handle = call(long(_LANDLOCK_CREATE_RULESET), rules, long(ctypes.sizeof(rules)), long(0))
    if handle >= 0:
        call(long(_LANDLOCK_RESTRICT_SELF), long(handle), long(0))


def _print_number(number: int) -> None:
    """Print a line for the server, which may be gone."""
    with contextlib.suppress(OSError):
        os.write(1, b"%d\n" % number)


def _reap(worker: int) -> int | None:
    """Collect every child that has ended. Returns the worker's status if it is one of them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, worker):
            return os.waitstatus_to_exitcode(status) if pid else None


def _kill_descendants(group: int) -> None:
    """Kill the worker's process group, and all else that descends from this process."""
    import psutil

    descendants = psutil.Process().children(recursive=True)
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _main() -> None:
    """Start the command on the command line, with the descriptors that are listed there."""
    _, psutil_path, confined, numbers, *command = sys.argv
    sys.path.append(psutil_path)
    stdout, stderr, *passed = map(int, numbers.split(","))
    started = []  # A `Popen` that is let go of collects its process, and with it the status.

    def start() -> int:
        worker = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            start_new_session=True,
            preexec_fn=confine if confined else None,
        )
        started.append(worker)
        return worker.pid

    supervise(start)


if __name__ == "__main__":
    _main()
