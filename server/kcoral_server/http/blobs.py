"""Each user's cache of blobs, on disk.

A request has a folder of its own, with hard links to cached blobs, so none is lost while it waits.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from kcoral_jupyter.link.chunks import of_file
from kcoral_jupyter.lru_folder import LruFolder


class BlobCache(LruFolder):
    """One user's blobs, in files named by their SHA-256. The least recently used goes first.

    Any trouble with the disk makes a blob missing, and the client then sends it.
    """

    def link(self, digest: str, request_folder: Path) -> bool:
        """Link a blob into a request's folder. Returns whether it was cached, and undamaged."""
        if not self.capacity:
            return False
        link = request_folder / digest
        with contextlib.suppress(OSError):
            os.link(self.path / digest, link)
            found = hashlib.sha256()
            with open(link, "rb") as file:
                for piece in of_file(file):
                    found.update(piece)
            if found.hexdigest() == digest:
                os.utime(link)
                return True
            (self.path / digest).unlink()
        return False

    def keep(self, files: list[Path]) -> None:
        """Add each of a request's blobs that fits, and drop others to make room."""
        if not (files and self.capacity):
            return
        if self.prepare() > 0:
            for file in files:
                with contextlib.suppress(OSError):
                    if self.weigh(file.stat().st_size) <= self.capacity:
                        os.link(file, self.path / file.name)
        self.trim()
