"""Blobs on disk: each user's cache of them, and the payload that takes them to a worker.

A request has a folder of its own, with hard links to cached blobs, so none is lost while it waits.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kcoral_jupyter.link.chunks import framed, of_file
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.transfer import Payload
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
            for piece in _pieces(link):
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


class JsonWithFiles(Payload):
    """The bytes of a `JsonWithBlobs`, with each blob read from a file as it is sent."""

    def __init__(self, text: str, files: Iterable[Path], is_worth_caching: bool) -> None:
        self.is_worth_caching = is_worth_caching
        self._text = text.encode()
        self._files = list(files)
        self._sizes = [len(self._text), *(file.stat().st_size for file in self._files)]
        self.size = sum(self._sizes)

    def pieces(self) -> Iterator[Buffer]:
        yield framed(self._sizes)
        yield self._text
        for file in self._files:
            yield from _pieces(file)


def _pieces(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from of_file(file)
