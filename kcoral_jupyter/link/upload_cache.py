"""One user's uploads, kept on disk a segment to a file, so that none need travel twice.

The thread that receives an upload owns the `DiskCache`. Two more threads write the files, each from
a buffer that is lent to it, and another deletes old ones.

Files bypass the page cache. They are seldom read again, and would push out what the machine does
use; finding fresh pages for them also takes longer than the disk does.
"""

import contextlib
import errno
import mmap
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.dedup import Segment
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.lru_folder import LruFolder, size_on_disk

_WRITES_BEHIND = 8


class DiskCache:
    """A folder of segments, shared by a user's workers. The least recently used goes first."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = LruFolder(folder, capacity)
        self._aligned = memoryview(mmap.mmap(-1, CHUNK))
        self._direct = getattr(os, "O_DIRECT", 0)
        self._to_store: set[Segment] = set()
        self._writer = ThreadPoolExecutor(2, "kcoral upload cache")
        self._writing: deque[tuple[Future[None], mmap.mmap]] = deque()

    def expect(self, plan: list[Segment]) -> list[bool]:
        """Return, for each segment of an upload, whether the cache holds it.

        Evict old entries to make room for as many of the missing segments as fit.
        """
        unique = dict.fromkeys(plan)
        cached = {segment for segment in unique if self._read(segment) is not None}
        self._to_store.clear()
        room = self._folder.capacity - sum(size_on_disk(each.size) for each in cached)
        room = min(room, self._folder.prepare())
        for segment in unique:
            if segment not in cached and (room := room - size_on_disk(segment.size)) >= 0:
                self._to_store.add(segment)
        if self._to_store:  # Listing a large cache takes long, so the upload does not wait for it.
            pinned = {each.digest.hex(): each.size for each in cached | self._to_store}
            threading.Thread(target=self._folder.trim, args=[pinned]).start()
        return [segment in cached for segment in plan]

    def get(self, segment: Segment) -> bytes:
        if (content := self._read(segment)) is None:
            raise CannotMove("Part of an upload left the server's cache just now. Try again.")
        return bytes(content)

    def put(self, segment: Segment, content: Buffer) -> None:
        """Begin to store a segment, if `expect` made room. The upload goes on meanwhile."""
        if segment not in self._to_store:
            return
        self._to_store.remove(segment)
        if len(self._writing) < _WRITES_BEHIND:
            buffer = mmap.mmap(-1, CHUNK)
        else:
            oldest, buffer = self._writing.popleft()
            oldest.result()
        buffer[: segment.size] = content
        self._writing.append((self._writer.submit(self._write, segment, buffer), buffer))

    def flush(self) -> None:
        while self._writing:
            self._writing.popleft()[0].result()

    def _write(self, segment: Segment, buffer: mmap.mmap) -> None:
        """Store a segment. If the disk is full, a later upload merely sends the segment again."""
        with (
            contextlib.suppress(OSError),
            open(self._open(self._path(segment), os.O_WRONLY | os.O_CREAT), "wb", 0) as file,
        ):
            file.write(memoryview(buffer)[: size_on_disk(segment.size)])

    def _read(self, segment: Segment) -> memoryview | None:
        """A segment's content, valid until the next read or write, or None if it is missing.

        The content is checked against its name, so a damaged or half-written file is just missing.
        """
        try:
            with open(self._open(self._path(segment), os.O_RDONLY), "rb", 0) as file:
                count = file.readinto(self._aligned)
                os.utime(file.fileno())
        except OSError:
            return None
        content = self._aligned[: min(segment.size, count or 0)]
        return content if Segment.of(content) == segment else None

    def _path(self, segment: Segment) -> Path:
        return self._folder.path / segment.digest.hex()

    def _open(self, path: Path, flags: int) -> int:
        """Open a file for direct I/O, where the file system has that."""
        try:
            return os.open(path, flags | self._direct, 0o600)
        except OSError as error:
            if error.errno != errno.EINVAL or not self._direct:
                raise
        self._direct = 0  # This file system has no such mode.
        return self._open(path, flags)
