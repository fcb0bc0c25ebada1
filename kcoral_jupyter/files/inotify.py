"""Linux's notices of changes in folders and files.

A change is queued by the time the call that made it returns. So, unlike with a library that
gathers events on a thread, what is read before a cell is complete.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

_MODIFY = 0x2
_ATTRIB = 0x4
_CLOSE_WRITE = 0x8
_MOVE_CREATE_DELETE = 0x40 | 0x80 | 0x100 | 0x200
_OVERFLOW = 0x4000
_WATCH_ENDED = 0x8000
_IS_FOLDER = 0x40000000
_EVENT = struct.Struct("iIII")
# On these, a change that another machine makes is not reported.
_NETWORKED = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "vboxsf", "lustre", "gpfs", "ceph")


class Inotify:
    """Watches folders and files, each under a path of the caller's. Raises where it cannot."""

    def __init__(self, roots: list[Path]) -> None:
        if sys.platform != "linux" or any(map(is_networked, roots)):
            raise OSError("This file system does not report its changes.")
        self._libc = ctypes.CDLL(None, use_errno=True)
        handle = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if handle < 0:
            raise OSError(ctypes.get_errno(), "inotify_init1 failed")
        self._events = open(handle, "rb", 0)  # noqa: SIM115
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        """By a folder's path, its latest watch."""
        self._files: dict[int, set[str]] = {}
        self._most_files = 2048
        with contextlib.suppress(OSError, ValueError):  # The user's editor needs watches too.
            self._most_files = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4

    def close(self) -> None:
        self._events.close()

    def watch_folder(self, place: str, path: str) -> None:
        watch = self._add(place, _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVE_CREATE_DELETE)
        if watch >= 0:
            self._folders[watch] = path
            self._watches[path] = watch
        elif ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
            raise OSError(ctypes.get_errno(), "No more folders can be watched.")

    def watches(self, folder: str) -> bool:
        """Whether a folder's watch still stands. It ends when the folder is deleted."""
        return self._watches.get(folder) in self._folders

    def watch_file(self, place: str, path: str) -> bool:
        """Hear of a change to a file by any of its names. Returns False if there is no room."""
        if len(self._files) >= self._most_files:
            return False
        watch = self._add(place, _MODIFY | _ATTRIB | _CLOSE_WRITE)
        if watch >= 0 and watch not in self._folders:
            self._files.setdefault(watch, set()).add(path)
        return watch >= 0

    def read(self) -> dict[tuple[str, str], bool] | None:
        """The folder and name of each change since the last call. None if some were dropped.

        With each is whether it changed only a folder's own time or permissions.
        """
        found: dict[tuple[str, str], bool] = {}
        is_whole = True
        while data := self._events.read(1 << 16):
            at = 0
            while at < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                is_whole &= not mask & _OVERFLOW
                if length and watch in self._folders:
                    key = self._folders[watch], os.fsdecode(data[at - length : at].rstrip(b"\0"))
                    found[key] = found.get(key, True) and mask == _ATTRIB | _IS_FOLDER
                for path in self._files.get(watch, ()):
                    folder, _, name = path.rpartition("/")
                    found[folder, name] = False
                if mask & _WATCH_ENDED:
                    self._files.pop(watch, None)
                    self._folders.pop(watch, None)
        return found if is_whole else None

    def _add(self, place: str, mask: int) -> int:
        return int(self._libc.inotify_add_watch(self._events.fileno(), os.fsencode(place), mask))


def is_networked(place: Path) -> bool:
    """Whether a folder is on a network's file system, or has one mounted inside it."""
    import psutil

    types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    own = next((each for each in (place, *place.parents) if each in types), place)
    used = (name for each, name in types.items() if each == own or each.is_relative_to(place))
    return any(name.startswith(_NETWORKED) for name in used)
