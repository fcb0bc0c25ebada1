"""Tell whether the front end that started the kernel is still running."""

import contextlib
import os
import sys

import psutil


class Parent:
    """The process that started this one. It counts only if it has set `JPY_PARENT_PID`."""

    def __init__(self) -> None:
        self._named = os.environ.get("JPY_PARENT_PID", "")
        self._pid = os.getppid()
        self._process = psutil.Process().parent() if self._named else None

    @property
    def has_ended(self) -> bool:
        if not self._named:
            return False
        if sys.platform == "win32":
            # Windows gives an orphan no new parent, and in a virtual environment the parent is only
            # a launcher. So Jupyter puts a handle to itself in the variable, and not its id.
            import _winapi

            with contextlib.suppress(OSError, ValueError):
                return _winapi.WaitForSingleObject(int(self._named), 0) == _winapi.WAIT_OBJECT_0
            return bool(self._process and not self._process.is_running())
        return os.getppid() != self._pid
