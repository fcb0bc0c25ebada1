"""Find a full or unusable disk on the host before a download does."""

import contextlib
import errno
import os
import re
import shutil
import subprocess
from pathlib import Path

from kcoral_jupyter.hosts.bootstrap.messages import HostError

# This advice has to fit whether or not the user has given a `--home` already.
OTHER_HOME = "Choose a folder on another disk with `--home PATH`."
MAKE_ROOM = "Free some room there, or choose a folder on another disk with `--home PATH`."
# Both commands print a disk's name, and then the KiB used, the soft limit and the hard limit.
_QUOTA_COMMANDS = (["quota", "-w", "-f"], ["lfs", "quota", "-q", "-u", str(os.getuid())])
_QUOTA_ROW = re.compile(r"^\s*\S*/\S*\s+(\d+)\*?\s+(\d+)\s+(\d+)", re.MULTILINE)


def require_room(folder: Path, size: int, what: str) -> None:
    """Raise unless `what`, of `size` bytes, fits in `folder`. The folder need not exist."""
    free = free_bytes(folder)
    if free < size:
        raise HostError(
            f"The host has no room for {what}: it needs about {size / 1e9:.2f} GB, and you have "
            f"{free / 1e9:.2f} GB left in {folder}. {MAKE_ROOM}"
        )


def free_bytes(folder: Path) -> int:
    """The bytes that the user may still write in `folder`, by its disk and by their quota."""
    folder = Path(folder).resolve()
    places = [each for each in (folder, *folder.parents) if os.path.exists(each)]
    free = shutil.disk_usage(places[0]).free
    mount = next(filter(os.path.ismount, places))
    for command in _QUOTA_COMMANDS:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                [*command, str(mount)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=3
            )
            for used, soft, hard in _QUOTA_ROW.findall(done.stdout.decode(errors="replace")):
                limit = int(hard) or int(soft)
                if limit:
                    free = min(free, max(limit - int(used), 0) * 1024)
    return free


def require_runnable(folder: Path) -> None:
    """Create `folder`, and raise if its disk does not let programs run."""
    folder.mkdir(parents=True, exist_ok=True)
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise HostError(f"No program can run from {folder}, whose disk is noexec. {OTHER_HOME}")


def advice_for(error: OSError) -> str:
    """What to do about a failure to use a folder, or "" if another folder would not help."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return MAKE_ROOM
    if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return "Choose a folder that you can write in with `--home PATH`."
    return ""
