"""Files as the payload of an RPC: a list of entries, then the content of each."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash
from msgspec.structs import replace

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import paths
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.messages import FileEntry, Origin, Writing
from kcoral_jupyter.files.writer import FileWriter
from kcoral_jupyter.link.chunks import CHUNK, Reader, framed
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.transfer import Payload

_READ_AHEAD = 64 << 20


class FilePayload(Payload):
    """Files to send. Once they have gone, `entries` has the digests of just what went.

    Small files are read at once, so that one which is being rewritten cannot fail the transfer.
    One that cannot be read is an error, unless there is a dict of `unreadable` for the reason.
    """

    def __init__(
        self, folder: Folder, entries: Iterable[FileEntry], unreadable: dict[str, str] | None = None
    ) -> None:
        self.entries: list[FileEntry] = []
        self.size = 0
        self._folder = folder
        self._contents: dict[str, bytes] = {}
        for entry in entries:
            try:
                self.entries.append(self._prepare(entry))
            except OSError as error:
                if unreadable is None:
                    raise CannotMove(f"Cannot read {entry.path}: {error.strerror}.") from None
                unreadable[entry.path] = f"it cannot be read ({error.strerror})"

    def pieces(self) -> Iterator[Buffer]:
        yield framed(self.entries)
        for index, entry in enumerate(self.entries):
            if entry.path in self._contents:
                yield self._contents[entry.path]
            elif entry.is_file:
                hasher = xxhash.xxh3_128()
                for chunk in self._read(entry):
                    hasher.update(chunk)
                    yield chunk
                self.entries[index] = replace(entry, digest=hasher.hexdigest())

    def pieces_or_files(self, smallest: int) -> Iterator[Buffer | tuple[str, int]]:
        """The payload for a disk. A file from `smallest` bytes on is given as a place to link."""
        yield framed(self.entries)
        for entry in (each for each in self.entries if each.is_file):
            if entry.path in self._contents:
                yield self._contents[entry.path]
            elif (size := entry.size or 0) < smallest:
                yield from self._read(entry)
            else:
                yield self._folder.place(entry.path), size

    def preview(self) -> Iterator[Buffer]:
        entries = list(self.entries)
        yield from self.pieces()
        self.entries[:] = entries  # So that the list is sent as it was previewed.

    def _prepare(self, entry: FileEntry) -> FileEntry:
        if entry.is_file:
            with open(self._folder.place(entry.path), "rb", 0) as file:
                inode = os.fstat(file.fileno()).st_ino
                if self._folder.inodes.get(entry.path) == inode:
                    entry = replace(entry, is_edited_in_place=True)
                self._folder.inodes[entry.path] = inode
                if (entry.size or 0) <= CHUNK and self.size < _READ_AHEAD:
                    entry = self._read_ahead(entry, file.read())
        self.size += entry.size or 0
        return entry

    def _read_ahead(self, entry: FileEntry, content: bytes) -> FileEntry:
        self._contents[entry.path] = content
        digest = xxhash.xxh3_128_hexdigest(content)
        # What differs from the scan's version is being written, and must not pass for finished.
        has_changed = len(content) != entry.size or entry.digest not in ("", digest)
        writing = Writing.OPEN if has_changed else entry.writing
        return replace(entry, size=len(content), digest=digest, writing=writing)

    def _read(self, entry: FileEntry) -> Iterator[bytes]:
        # With no digest to check, the receiver would take a torn result for a whole one.
        must_rest = entry.origin is Origin.CELL and entry.is_finished
        left = entry.size or 0
        try:
            with open(self._folder.place(entry.path), "rb") as file:
                while left and (chunk := file.read(min(left, CHUNK))):
                    left -= len(chunk)
                    has_changed = os.fstat(file.fileno()).st_mtime_ns != entry.modified_ns
                    if must_rest and has_changed and not entry.digest:
                        raise CannotMove(f"{entry.path} changed while it was being sent.")
                    yield chunk
        except OSError as error:
            raise CannotMove(f"Cannot read {entry.path}: {error.strerror}.") from None
        if left:
            raise CannotMove(f"{entry.path} shrank while it was being sent. Try again.")


def pack_tree(
    root: Path, path: str = "", skip: str = "", left_out: list[str] | None = None
) -> FilePayload:
    """A file or a folder under `root`, or all of `root`, as a tool's input or output.

    `skip` and `left_out` are as for `paths.walk`.
    """
    folder = Folder(root)
    found = [path]
    if not path or paths.locate(folder.root, path).is_dir():
        found += sorted(paths.join(path, each) for each in paths.walk(root / path, skip, left_out))
    return FilePayload(folder, [folder.entry(each, with_digest=False) for each in found if each])


def unpack_files(folder: Folder, reader: Reader) -> list[FileEntry]:
    """Write a payload's files, and raise if any cannot be written."""
    writer = FileWriter(folder)
    writer.read(reader)
    for path, reason in writer.failures.items():
        raise CannotMove(f"Cannot write {folder.root / path}: {reason.rstrip('.')}.")
    return writer.written
