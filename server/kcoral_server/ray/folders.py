"""Copy a folder between server and agent, whole or not at all. No link is ever followed.

`tarfile` will not do. It rounds times, by which a copy's record tells whether a file has changed.
It opens a file that a running cell may have just swapped for a link. And before Python 3.10.12 it
has no filter to keep what it extracts inside the folder.

The disk is read and written on threads, so a slow one holds up no other session.
"""

import asyncio
import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import Reader, cut, framed, of_file
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.streams import Stream
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import Done, FolderEntry, FolderName, GetFolder, Part, PutFolder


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
    chunks = cut(pack(os.fsencode(folder), os.fsencode(pattern)))
    while chunk := await asyncio.to_thread(next, chunks, None):
        await connection.until(lambda: stream.has_room or stream.next_chunk)
        if stream.next_chunk:  # The receiver speaks early only to abort, and `read` raises that.
            break
        connection.write(stream, Part(), [chunk])
    else:
        connection.write(stream, Done(), is_last=True)
    await connection.read(stream)


async def receive(connection: AgentConnection, stream: Stream, folder: Path) -> None:
    loop = asyncio.get_running_loop()

    def chunks() -> Iterator[Buffer]:
        """This runs on the unpacking thread. Only the loop's thread may touch the stream."""
        while True:
            head, frames = asyncio.run_coroutine_threadsafe(connection.read(stream), loop).result()
            if isinstance(head, Done):
                return
            yield from frames

    await asyncio.to_thread(unpack, Reader(chunks()), folder)
    connection.write(stream, Done(), is_last=True)


def pack(root: bytes, pattern: bytes) -> Iterator[Buffer]:
    """What matches `pattern` in a folder: each entry, framed, and after a file's its content.

    Sockets and pipes are left out, as they hold nothing.
    """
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
                yield framed(FolderEntry("link", path, os.readlink(source)))
            elif stat.S_ISDIR(status.st_mode):
                _allow(source, status, stat.S_IRWXU)
                folders.append(path)
                yield framed(FolderEntry("folder", path))
            elif stat.S_ISREG(status.st_mode):
                _allow(source, status, stat.S_IRUSR)
                with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                    status = os.fstat(file.fileno())  # A backup may just have been replaced.
                    about = status.st_size, status.st_mode, status.st_mtime_ns
                    yield framed(FolderEntry("file", path, b"", *about))
                    yield from Reader(of_file(file)).pieces(status.st_size)


def _allow(path: bytes, status: os.stat_result, bits: int) -> None:
    """Give ourselves the permissions in `bits`, which a cell may have taken away."""
    if status.st_mode & bits != bits:
        os.chmod(path, stat.S_IMODE(status.st_mode) | bits)


def unpack(reader: Reader, folder: Path) -> None:
    """Build a draft beside `folder`, which takes its place only once all of it is read."""
    draft = folder.with_name(f"{folder.name}.incoming")
    old = folder.with_name(f"{folder.name}.outgoing")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(0o700)
        _write(reader, os.fsencode(draft))
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(reader: Reader, root: bytes) -> None:
    made = {b""}
    while reader.has_more():
        entry = reader.value(FolderEntry)
        # The parent must be a folder that we made, so that neither `..` nor a link can lead out.
        parent, _, name = entry.path.rpartition(b"/")
        if parent not in made or name in (b"", b".", b"..") or os.path.isabs(entry.path):
            raise ProtocolError(f"{os.fsdecode(entry.path)!r} is outside the session's folder.")
        place = os.path.join(root, entry.path)
        if entry.kind == "folder":
            os.mkdir(place)
            made.add(entry.path)
        elif entry.kind == "link":
            os.symlink(entry.target, place)
        else:
            with open(place, "xb") as file:
                file.writelines(reader.pieces(entry.size))
            os.utime(place, ns=(entry.modified_ns, entry.modified_ns))
            os.chmod(place, entry.mode & 0o777)
