"""The files that hold a session's saved values, in the folder that its workers write.

    values           the final save: the session ended with it, and the next worker restores it
    values.kept*     backups: saves that the session has gone on from, restored only on request

A sandboxed worker can put anything in that folder, so no link in it is followed.
"""

import contextlib
import os
import time
from pathlib import Path

FINAL = "values"
BACKUPS = "values.kept*"
_MOST_BACKUPS = 3


def backups(folder: Path) -> list[Path]:
    """The backups, newest first."""
    ages = {}
    for path in folder.glob(BACKUPS):
        with contextlib.suppress(OSError):  # The worker may have just replaced it.
            ages[path] = age(path)
    return sorted(ages, key=ages.__getitem__)


def age(path: Path) -> float:
    return max(time.time() - path.lstat().st_mtime, 0)


def new_backup(folder: Path) -> Path:
    """A path for a backup that does not exist yet."""
    return folder / BACKUPS.replace("*", f".{time.time_ns()}")


def demote(folder: Path) -> Path | None:
    """Make the final save a backup, as the session goes on. Returns its new path, if any."""
    with contextlib.suppress(FileNotFoundError):
        return (folder / FINAL).rename(new_backup(folder))
    return None


def remove_surplus(folder: Path) -> None:
    for path in backups(folder)[_MOST_BACKUPS:]:
        path.unlink()


def replace_backups(folder: Path, arrived: Path) -> None:
    """Give `folder` the backups that are in `arrived`, in place of its own."""
    flush_all(arrived)
    outdated = backups(folder)
    moved = [path.rename(folder / path.name) for path in backups(arrived)]
    flush(folder)
    for path in set(outdated) - set(moved):
        path.unlink()


def flush_all(folder: Path) -> None:
    """Have every save in a folder outlast a power cut."""
    for path in (*folder.glob(f"{FINAL}*"), folder):
        flush(path)


def flush(path: Path) -> None:
    """Have a file's content, or a folder's list of names, outlast a power cut."""
    handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
