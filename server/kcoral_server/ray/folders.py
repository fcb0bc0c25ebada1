"""Copy a folder between server and agent, whole or not at all. No link is ever followed.

`tarfile` will not do. It rounds times, by which a copy's record tells whether a file has changed.
It opens a file that a running cell may have just swapped for a link. And before Python 3.10.12 it
has no filter to keep what it extracts inside the folder.

The disk is read and written on threads, so a slow one holds up no other session.
"""

import asyncio
import contextlib
import fnmatch
import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.streams import Stream
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import Done, Entries, FolderEntry, FolderName, GetFolder, PutFolder

_MIN_WEIGHT = 2048


async def put(connection: AgentConnection, name: FolderName, folder: Path) -> None:
    """Replace one of the agent's folders with the server's `folder`."""
    with contextlib.closing(connection.request(PutFolder(name))) as stream:
        await send(connection, stream, folder)


async def get(connection: AgentConnection, request: GetFolder, folder: Path) -> None:
    """Replace the server's `folder` with one of the agent's."""
    with contextlib.closing(connection.request(request)) as stream:
        await receive(connection, stream, folder)


async def send(
    connection: AgentConnection, stream: Stream, folder: Path, pattern: str = "*"
) -> None:
    """Send what matches `pattern` in a folder, and wait until the other end has it in place."""
    batches = pack(folder, pattern)
    while entries := await asyncio.to_thread(next, batches, None):
        await connection.until(lambda: stream.has_room or stream.next_chunk)
        if stream.next_chunk:  # The receiver speaks early only to abort, and `read` raises that.
            break
        connection.write(stream, Entries(entries))
    else:
        connection.write(stream, Done(), is_last=True)
    await connection.read(stream)


async def receive(connection: AgentConnection, stream: Stream, folder: Path) -> None:
    loop = asyncio.get_running_loop()

    def entries() -> Iterator[FolderEntry]:
        """This runs on the unpacking thread. Only the loop's thread may touch the stream."""
        while True:
            message, _ = asyncio.run_coroutine_threadsafe(connection.read(stream), loop).result()
            if isinstance(message, Done):
                return
            assert isinstance(message, Entries)
            yield from message.entries

    await asyncio.to_thread(unpack, entries(), folder)
    connection.write(stream, Done(), is_last=True)


def pack(folder: Path, pattern: str = "*") -> Iterator[list[FolderEntry]]:
    """Read what matches `pattern` in a folder, in batches of about a chunk each."""
    batch = []
    weight = 0
    for entry in _entries(os.fsencode(folder), os.fsencode(pattern)):
        batch.append(entry)
        weight += max(len(entry.data), _MIN_WEIGHT)
        if weight >= CHUNK:
            yield batch
            batch = []
            weight = 0
    if batch:
        yield batch


def _entries(root: bytes, pattern: bytes) -> Iterator[FolderEntry]:
    """Walk a folder. Sockets and pipes are left out, as they hold nothing."""
    folders = [b""]
    while folders:
        folder = folders.pop()
        names = os.listdir(os.path.join(root, folder))
        if not folder:
            names = fnmatch.filter(names, pattern)
        for name in names:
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


def unpack(entries: Iterable[FolderEntry], folder: Path) -> None:
    """Build a draft beside `folder`, which takes its place only once all `entries` are in."""
    draft = folder.with_name(f"{folder.name}.incoming")
    old = folder.with_name(f"{folder.name}.outgoing")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(0o700)
        _write(entries, os.fsencode(draft))
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(entries: Iterable[FolderEntry], root: bytes) -> None:
    made = {b""}
    for path, parts in itertools.groupby(entries, lambda entry: entry.path):
        # The parent must be a folder that we made, so that neither `..` nor a link can lead out.
        parent, _, name = path.rpartition(b"/")
        if parent not in made or name in (b"", b".", b"..") or os.path.isabs(path):
            raise ProtocolError(f"{os.fsdecode(path)!r} is outside the session's folder.")
        target = os.path.join(root, path)
        for entry in parts:
            if entry.kind == "folder":
                os.mkdir(target)
                made.add(path)
            elif entry.kind == "link":
                os.symlink(entry.data, target)
            elif entry.kind == "file":
                with open(target, "xb") as file:
                    file.write(entry.data)
                    file.writelines(more.data for more in parts)
                os.utime(target, ns=(entry.modified_ns, entry.modified_ns))
                os.chmod(target, entry.mode & 0o777)
            else:
                raise ProtocolError(f"Part of {os.fsdecode(path)!r} came out of turn.")
