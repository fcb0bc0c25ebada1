"""Linux's notices of changes in folders and files.

A change is queued by the time the call that made it returns. So, unlike with a library that
gathers events on a thread, what is read before a cell is complete.
"""

import contextlib
import errno
from pathlib import Path

# On these, a change that another machine makes is not reported.
_NETWORKED = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "vboxsf", "lustre", "gpfs", "ceph")


class Inotify:
    """Watches folders and files, each under a path of the caller's. Off Linux, `ImportError`."""

    def __init__(self) -> None:
        from inotify_simple import INotify, flags

        self._events = INotify(nonblocking=True)
        self._flags = flags
        self._writes = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE
        self._renames = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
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
        """Raise only if the system has no watch left. A folder that has just gone needs none."""
        try:
            watch = self._events.add_watch(place, self._writes | self._renames)
        except OSError as error:
            self._watches.pop(path, None)
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise
        else:
            self._folders[watch] = path
            self._watches[path] = watch

    def is_replaced(self, place: str, path: str) -> bool:
        """Whether a folder has gone or come, or is another one, since `watch_folder`.

        A folder that is made again may get the old one's inode, but never its watch.
        """
        try:
            watch = self._events.add_watch(place, self._writes | self._renames)
        except OSError:
            watch = None
        return bool(watch != self._watches.get(path))

    def watch_file(self, place: str, path: str) -> bool:
        """Hear of a change to a file by any of its names. Returns False if there is no room."""
        if len(self._files) < self._most_files:
            with contextlib.suppress(OSError):
                if (watch := self._events.add_watch(place, self._writes)) not in self._folders:
                    self._files.setdefault(watch, set()).add(path)
                return True
        return False

    def read(self) -> dict[tuple[str, str], bool] | None:
        """The folder and name of each change since the last call. None if some were dropped.

        Each maps to whether the change was only to a folder's own time or permissions.
        """
        flags = self._flags
        found: dict[tuple[str, str], bool] = {}
        is_whole = True
        for watch, mask, _, name in self._events.read(timeout=0):  # All that is queued.
            is_whole &= not mask & flags.Q_OVERFLOW
            if name and watch in self._folders:
                key = self._folders[watch], name
                found[key] = found.get(key, True) and mask == flags.ATTRIB | flags.ISDIR
            for path in self._files.get(watch, ()):
                folder, _, file = path.rpartition("/")
                found[folder, file] = False
            if mask & flags.IGNORED:  # The watch has ended.
                self._files.pop(watch, None)
                self._folders.pop(watch, None)
        return found if is_whole else None


def is_networked(place: Path) -> bool:
    """Whether a folder is on a network's file system, or has one mounted inside it."""
    import psutil

    types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    own = next((each for each in (place, *place.parents) if each in types), place)
    used = (name for each, name in types.items() if each == own or each.is_relative_to(place))
    return any(name.startswith(_NETWORKED) for name in used)
