"""Files that say until when each worker's code may have written in a project's copy.

A worker has one mark for each folder that it has a copy of, and holds a lock on it while it lives.
Between runs the mark is empty. During one it has `HEADER` and then the run's signs, and its time is
far in the future. If the worker dies then, the server sets that to the present. So whoever next
looks at the copy can tell a dead worker's last writes from later damage.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

_FAR_FUTURE = 2**31 - 1
HEADER = b"running\n"
PREFIX = "run-"


def new_name(root: str, pid: int) -> str:
    """A name for the mark of the worker `pid`, for the folder whose paths begin with `root`."""
    return f"{PREFIX}{root.lstrip('/')}-{pid}-{secrets.token_hex(4)}"


def root_of(name: str) -> str:
    root = name.split("-")[1]
    return f"/{root}" if root else ""


def append(handle: int, lines: bytes) -> None:
    os.write(handle, lines)
    os.utime(handle, (_FAR_FUTURE, _FAR_FUTURE))


def running_in(record: Path, pid: int | str = "*") -> list[Path]:
    """The marks of one worker, or of all, that show a run."""
    found = []
    with contextlib.suppress(OSError):
        for mark in record.glob(f"{PREFIX}*-{pid}-*"):
            if mark.lstat().st_size:
                found.append(mark)
    return found


def note_death(record: Path, pid: int) -> None:
    """Record that a worker, and all that it had started, has just ended."""
    for mark in running_in(record, pid):
        with contextlib.suppress(OSError):
            os.utime(mark, follow_symlinks=False)  # A sandboxed worker could have left a link.


def vouch(record: Path, roots: Iterable[str]) -> None:
    """Have the next look at the copy take what is new in it for the work of a dead worker."""
    for root in roots:
        with contextlib.suppress(OSError), open(record / new_name(root, 0), "xb") as mark:
            append(mark.fileno(), HEADER)
