"""A folder as a series of batches, and back. No link is ever followed.

`tarfile` will not do, as it writes a whole file in one call where we must stop after each batch,
and before Python 3.10.12 has no filter to keep what it extracts inside the folder.
"""

import fnmatch
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.wire.chunks import CHUNK
from kcoral_server.ray.messages import Batch, FolderEntry

_MIN_WEIGHT = 2048


def pack(folder: Path, pattern: str = "*") -> Iterator[Batch]:
    """Read what matches `pattern` in a folder, as batches of about a chunk each."""
    entries = list[FolderEntry]()
    weight = 0
    for entry in _entries(os.fsencode(folder), os.fsencode(pattern)):
        entries.append(entry)
        weight += max(len(entry.data), _MIN_WEIGHT)
        if weight >= CHUNK:
            yield Batch(entries, is_last=False)
            entries = []
            weight = 0
    yield Batch(entries, is_last=True)


def _entries(root: bytes, pattern: bytes) -> Iterator[FolderEntry]:
    """Walk a folder. Sockets and pipes are left out, as they hold nothing."""
    folders = [b""]
    while folders:
        folder = folders.pop()
        names = os.listdir(os.path.join(root, folder))
        for name in names if folder else fnmatch.filter(names, pattern):
            path = os.path.join(folder, name)
            status = os.lstat(source := os.path.join(root, path))
            if stat.S_ISLNK(status.st_mode):
                yield FolderEntry("link", path, os.readlink(source))
            elif stat.S_ISDIR(status.st_mode):
                _allow(source, status, stat.S_IRWXU)
                folders.append(path)
                yield FolderEntry("folder", path)
            elif stat.S_ISREG(status.st_mode):
                _allow(source, status, stat.S_IRUSR)
                with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                    yield FolderEntry(
                        "file", path, file.read(CHUNK), status.st_mode, status.st_mtime_ns
                    )
                    while data := file.read(CHUNK):
                        yield FolderEntry("more", path, data)


def _allow(path: bytes, status: os.stat_result, bits: int) -> None:
    """Give ourselves the permissions in `bits`, which a cell may have taken away."""
    if status.st_mode & bits != bits:
        os.chmod(path, stat.S_IMODE(status.st_mode) | bits)


class Unpacker:
    """Builds a draft beside `folder`, and replaces that only when the last batch is in."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._draft = folder.with_name(f"{folder.name}.incoming")
        self._made: set[bytes] = set()
        self._file: FolderEntry | None = None

    def add(self, batch: Batch) -> None:
        if not self._made:
            self.discard()
            self._draft.mkdir(0o700)
            self._made.add(b"")
        for entry in batch.entries:
            self._write(entry)
        if batch.is_last:
            self._finish_file()
            self._replace()

    def discard(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def _write(self, entry: FolderEntry) -> None:
        target = self._locate(entry.path)
        if entry.kind == "more":
            if not self._file or self._file.path != entry.path:
                raise ProtocolError(f"Part of {os.fsdecode(entry.path)!r} came out of turn.")
            with open(target, "ab") as file:
                file.write(entry.data)
            return
        self._finish_file()
        if entry.kind == "folder":
            os.mkdir(target)
            self._made.add(entry.path)
        elif entry.kind == "link":
            os.symlink(entry.data, target)
        else:
            with open(target, "xb") as file:
                file.write(entry.data)
            self._file = entry

    def _locate(self, path: bytes) -> bytes:
        """Where an entry goes in the draft.

        Its parent must be a folder that we made, so neither `..` nor a link can lead out.
        """
        parent, _, name = path.rpartition(b"/")
        if parent not in self._made or name in (b"", b".", b"..") or os.path.isabs(path):
            raise ProtocolError(f"{os.fsdecode(path)!r} is outside the session's folder.")
        return os.path.join(os.fsencode(self._draft), path)

    def _finish_file(self) -> None:
        """Give the file that was last written its time and mode."""
        if entry := self._file:
            self._file = None
            target = self._locate(entry.path)
            os.utime(target, ns=(entry.modified_ns, entry.modified_ns))
            os.chmod(target, entry.mode & 0o777)

    def _replace(self) -> None:
        """Put the draft in the folder's place."""
        old = self._folder.with_name(f"{self._folder.name}.outgoing")
        shutil.rmtree(old, ignore_errors=True)
        if self._folder.exists():
            self._folder.rename(old)
        self._draft.rename(self._folder)
        shutil.rmtree(old, ignore_errors=True)
