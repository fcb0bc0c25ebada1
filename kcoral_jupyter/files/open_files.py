"""Find out which files processes have open."""

import contextlib
import functools
import os
import signal
import sys


def open_here() -> set[str]:
    """The real places of the files that this process has open."""
    import psutil

    return {each.path for each in psutil.Process().open_files()}


class Writers:
    """Tells whether any process has a file open for writing. An answer holds for a moment only.

    On a local disk, Linux grants a read lease only if no process has. Elsewhere the user's
    processes are listed, which is slower, and misses those of another sandbox.
    """

    def __init__(self, is_local_disk: bool) -> None:
        self._has_leases = is_local_disk and sys.platform == "linux"

    def has(self, place: str) -> bool:
        if self._has_leases:
            with contextlib.suppress(OSError):
                return not _is_lease_granted(place)
        return place in self._listed

    @functools.cached_property
    def _listed(self) -> set[str]:
        """The files that any of the user's processes has open for writing."""
        import psutil

        found: set[str] = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.uids().real == os.getuid():
                    # Only Linux tells the mode.
                    opened = process.open_files()
                    found.update(each.path for each in opened if getattr(each, "mode", "w") != "r")
        return found


def _is_lease_granted(place: str) -> bool:
    import fcntl

    with contextlib.suppress(BlockingIOError):
        handle = os.open(place, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            # A writer that comes just now signals the holder, by default with one that is fatal.
            fcntl.fcntl(handle, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # A fork may have the handle too.
            return True
        finally:
            os.close(handle)
    return False
