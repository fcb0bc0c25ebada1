"""Memory that two processes of one machine share, through which large frames pass in order."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections import deque
from typing import Any, TypeVar

import msgspec

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import CHUNK, WORTH_A_CHUNK
from kcoral_jupyter.link.packets import Body, Buffer, Chunk, Frames

_B = TypeVar("_B", bound=Body)
_CAPACITY = 24 * CHUNK
_HALF = _CAPACITY + mmap.PAGESIZE
_RingMemory = ctypes.c_ubyte * _CAPACITY
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2


def create() -> int:
    """A descriptor for new rings. On Linux they take no room in `/dev/shm`, or on a disk."""
    # Some builds of Python, such as conda's, lack `os.memfd_create` and the names of its flags.
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(2 * _HALF)
            return os.dup(file.fileno())
    import fcntl

    handle: int = libc.memfd_create(b"kcoral", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if handle < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    os.ftruncate(handle, 2 * _HALF)
    fcntl.fcntl(handle, _F_ADD_SEALS, _F_SEAL_SHRINK)  # Or one end could crash the other.
    return handle


class Rings:
    """Two ring buffers, one for each direction.

    Offsets only grow, and the reader marks how far it is done. It reads in place, so it is done
    with a chunk only when no view of that is left alive.
    """

    def __init__(self, handle: int, *, is_worker: bool) -> None:
        both = memoryview(mmap.mmap(handle, 2 * _HALF))
        up, down = both[:_HALF], both[_HALF:]
        self._out, self._in = (down, up) if is_worker else (up, down)
        self._their_mark, self._our_mark = (
            each[_CAPACITY:].cast("Q") for each in (self._out, self._in)
        )
        self._next = 0
        self._in_use: deque[tuple[weakref.ref[Any], int]] = deque()

    def put(self, head: _B, payload: Frames) -> tuple[_B, Frames]:
        """Put a chunk's payload in the ring, if it is large and there is room."""
        self._mark()
        if not isinstance(head, Chunk):
            return head, payload
        sizes = list(map(len, payload))
        total = sum(sizes)
        offset = self._next
        if offset % _CAPACITY + total > _CAPACITY:
            offset += -offset % _CAPACITY
        if total < WORTH_A_CHUNK or offset + total - self._their_mark[0] > _CAPACITY:
            return head, payload
        self._next = offset + total
        at = offset % _CAPACITY
        for frame in payload:
            self._out[at : (at := at + len(frame))] = frame
        return msgspec.structs.replace(head, shared_at=(offset, sizes)), ()

    def get(self, head: _B, payload: Frames) -> tuple[_B, Frames]:
        self._mark()
        if not isinstance(head, Chunk) or not head.shared_at:
            return head, payload
        offset, sizes = head.shared_at
        at = offset % _CAPACITY
        frames: list[Buffer] = []
        if at + sum(sizes) > _CAPACITY:
            raise ProtocolError("A chunk was said to be beyond the end of shared memory.")
        memory = _RingMemory.from_buffer(self._in)
        self._in_use.append((weakref.ref(memory), offset + sum(sizes)))
        view = memoryview(memory).cast("B")
        for size in sizes:
            frames.append(view[at : (at := at + size)])
        return msgspec.structs.replace(head, shared_at=None), frames

    def _mark(self) -> None:
        while self._in_use and self._in_use[0][0]() is None:
            self._our_mark[0] = self._in_use.popleft()[1]
