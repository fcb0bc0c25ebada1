"""Runs a worker, and sees to it that neither it nor anything that it started outlives its use.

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

_PR_SET_CHILD_SUBREAPER = 36
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2


def main(confined: bool, stdout: int, stderr: int, passed: list[int], command: list[str]) -> None:
    if sys.platform == "linux":  # Orphans become our children, even those that call `setsid`.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: None)  # The server decides when workers end.
    worker = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=passed,
        start_new_session=True,
        preexec_fn=_confine if confined else None,
    )
    _tell(worker.pid)
    while (status := _reap(worker.pid)) is None:
        if select.select([0, woken], [], [])[0] == [woken]:
            os.read(woken, 4096)
        else:
            _kill_descendants(worker.pid)
    _tell(status)
    _kill_descendants(worker.pid)


def _confine() -> None:
    """From Linux 6.12: no signal to, or abstract socket of, a process that it did not start."""
    call, long = ctypes.CDLL(None).syscall, ctypes.c_long
    rules = (ctypes.c_uint64 * 3)(0, 0, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS)
    handle = call(long(_LANDLOCK_CREATE_RULESET), rules, long(ctypes.sizeof(rules)), long(0))
    if handle >= 0:
        call(long(_LANDLOCK_RESTRICT_SELF), long(handle), long(0))


def _tell(number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(1, b"%d\n" % number)


def _reap(worker: int) -> int | None:
    """Collect every child that has ended. Returns the worker's status if it is one of them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, worker):
            return os.waitstatus_to_exitcode(status) if pid else None


def _kill_descendants(group: int) -> None:
    import psutil

    descendants = psutil.Process().children(recursive=True)
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _, psutils_home, confined, numbers, *command = sys.argv
    sys.path.append(psutils_home)
    stdout, stderr, *passed = map(int, numbers.split(","))
    main(bool(confined), stdout, stderr, passed, command)
