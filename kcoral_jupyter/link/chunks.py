"""Cut a stream of bytes into chunks, and read it back."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeVar

import msgspec

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.packets import Buffer

CHUNK = 1 << 20
WORTH_A_CHUNK = CHUNK // 8
_T = TypeVar("_T")


def cut(pieces: Iterable[Buffer]) -> Iterator[Buffer]:
    """Make chunks of pieces: small ones are gathered, and large ones sliced without a copy."""
    gathered = bytearray()
    for piece in pieces:
        large = len(piece) >= WORTH_A_CHUNK
        if gathered and (large or len(gathered) + len(piece) > CHUNK):
            yield gathered
            gathered = bytearray()
        if large:
            yield from sliced(piece)
        else:
            gathered += piece
    if gathered:
        yield gathered


def sliced(piece: Buffer) -> Iterator[memoryview]:
    view = memoryview(piece)
    return (view[start : start + CHUNK] for start in range(0, len(view), CHUNK))


def of_file(file: BinaryIO) -> Iterator[bytes]:
    """The rest of an open file, in chunks."""
    return iter(lambda: file.read(CHUNK), b"")


def framed(value: object) -> bytes:
    """A value in the form that `Reader.value` reads."""
    encoded = msgspec.msgpack.encode(value)
    return len(encoded).to_bytes(8, "big") + encoded


class Reader:
    """Reads exact amounts from chunks, which it asks for only as it needs them."""

    def __init__(self, chunks: Iterable[Buffer]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def pieces(self, count: int) -> Iterator[memoryview]:
        while count:
            if not self._rest:
                chunk = next(self._chunks, None)
                if chunk is None:
                    raise ProtocolError("A message ended before its content did.")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:count], self._rest[count:]
            count -= len(piece)
            yield piece

    def has_more(self) -> bool:
        if not self._rest:
            self._rest = memoryview(next(filter(len, self._chunks), b""))
        return bool(self._rest)

    def rest(self) -> Iterator[Buffer]:
        yield self._rest
        yield from self._chunks

    def finish(self) -> None:
        if any(map(len, self.rest())):
            raise ProtocolError("A message was longer than it had said.")

    def read(self, count: int) -> Buffer:
        if count and not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        if count <= len(self._rest):
            piece, self._rest = self._rest[:count], self._rest[count:]
            return piece
        return self.copy(count)

    def copy(self, count: int) -> bytearray:
        """Read into new memory, for what is kept: a view would hold on to all of its chunk."""
        gathered = bytearray()
        for piece in self.pieces(count):
            gathered += piece
        return gathered

    def read_into(self, target: memoryview) -> None:
        start = 0
        for piece in self.pieces(len(target)):
            target[start : start + len(piece)] = piece
            start += len(piece)

    def value(self, kind: type[_T]) -> _T:
        try:
            length = int.from_bytes(self.read(8), "big")
            return msgspec.msgpack.decode(self.read(length), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ProtocolError(f"A message was malformed: {error}") from None
