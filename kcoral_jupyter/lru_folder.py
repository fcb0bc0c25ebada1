"""A cache's folder, from which the least recently used files are deleted.

Several processes may share the folder, so there is no index: a file's modification time says when
it was last used. Whoever reads a file touches it, and checks its content. Any trouble with the disk
therefore only makes an entry missing, and nothing here raises `OSError`.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

_BLOCK = 4096
_LEAVE_FREE = 2 << 30


def size_on_disk(size: int) -> int:
    """Whole blocks. An empty file counts as one, or any number of those would fit."""
    return max(-(-size // _BLOCK), 1) * _BLOCK


@dataclass(frozen=True)
class LruFolder:
    """Files whose weights add up to at most `capacity`. `weigh` gives the weight for a size."""

    path: Path
    capacity: int
    weigh: Callable[[int], int] = size_on_disk

    def prepare(self) -> int:
        """Create the folder. Returns the bytes that its disk can spare, which may be negative."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            return shutil.disk_usage(self.path).free - _LEAVE_FREE
        except OSError:
            return 0

    def trim(self, pinned: Mapping[str, int] = {}) -> None:
        """Delete the oldest files until the rest fit.

        `pinned` gives the sizes of files that must stay, or that are about to be written, by name.
        """
        others = []
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.name not in pinned:
                        others.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        room = self.capacity - sum(map(self.weigh, pinned.values()))
        for _, size, path in sorted(others, reverse=True):
            room -= self.weigh(size)
            if room < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)
