"""The pipe that carries a worker's output to the server.

Output takes this way, and not ipykernel's iopub socket, because a write to a pipe is done when it
returns: a crash does not lose it, and code that holds the GIL does not delay it. Records are cut
into pieces small enough to be atomic, so threads and forked children need no lock, and an
interrupt cannot tear one.

What C code writes goes to two more pipes. Order holds across all three because a writer waits
until those two are empty, and the server empties this one before it reads either of those.
"""

import os
import select
import struct
import threading
import time
from collections.abc import Iterator

import msgspec

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.packets import Frames

_HEAD = struct.Struct("=QHB")
_MAX_PIECE = select.PIPE_BUF - _HEAD.size
_FIRST = 1
_LAST = 2
_MAX_RECORD = 1 << 30
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[bytes]).decode


class PipeWriter:
    """The worker's end of the pipe."""

    def __init__(self, pipe: int, raw_pipes: list[int]) -> None:
        self._pipe = pipe
        self._raw_pipes = raw_pipes

    def send(self, frames: Frames) -> None:
        """Write one record.

        Three frames are a stream's name, parent header and text. More are a Jupyter message.
        """
        tries = 200  # A child that never stops writing must not stop us.
        while tries and select.select(self._raw_pipes, [], [], 0)[0]:
            tries -= 1
            time.sleep(0.0005)
        record = _encode(frames)
        writer = threading.get_native_id()
        for start in range(0, len(record), _MAX_PIECE):
            piece = record[start : start + _MAX_PIECE]
            flags = 0 if start else _FIRST
            if start + _MAX_PIECE >= len(record):
                flags |= _LAST
            os.write(self._pipe, _HEAD.pack(writer, len(piece), flags) + piece)


class PipeReader:
    """The server's end of the pipe, which puts each writer's pieces together again."""

    def __init__(self) -> None:
        self._unread = b""
        self._partial: dict[int, bytearray] = {}

    def decode(self, data: bytes) -> Iterator[list[bytes]]:
        """Take the next bytes from the pipe, and yield the records that they complete."""
        data = self._unread + data
        at = 0
        while at + _HEAD.size <= len(data):
            writer, length, flags = _HEAD.unpack_from(data, at)
            end = at + _HEAD.size + length
            if end > len(data):
                break
            record: bytes | bytearray = data[end - length : end]
            at = end
            if flags != _FIRST | _LAST:
                if flags & _FIRST:
                    self._partial[writer] = bytearray()
                self._partial.setdefault(writer, bytearray()).extend(record)
                if len(self._partial[writer]) > _MAX_RECORD:
                    raise ProtocolError("it showed a single output of over 1 GiB")
                if not flags & _LAST:
                    continue
                record = self._partial.pop(writer)
            try:
                yield _decode(record)
            except msgspec.DecodeError:
                raise ProtocolError("something wrote garbage to its output pipe") from None
        self._unread = data[at:]
