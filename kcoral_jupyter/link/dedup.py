"""Leave out of a stream what its receiver has kept from an earlier one.

The sender lists the stream's segments by hash, the receiver says which it has, and only the others
travel. A cache belongs to one user, so the hash need not be a cryptographic one.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

import xxhash
from msgspec import Struct

from kcoral_jupyter.link.chunks import WORTH_A_CHUNK, Reader, sliced
from kcoral_jupyter.link.packets import Buffer

_SHORTEST = 16 << 10


class Segment(Struct, array_like=True, frozen=True, gc=False):
    """A stretch of a stream, by its size and hash."""

    size: int
    digest: bytes

    @classmethod
    def of(cls, content: Buffer) -> "Segment":
        return cls(len(content), xxhash.xxh3_128_digest(content))


class Cache(Protocol):
    """Where a receiver keeps segments from one stream to the next."""

    def expect(self, plan: list[Segment]) -> list[bool]:
        """Return, for each segment, whether the cache holds it, and make room for the rest."""

    def get(self, segment: Segment) -> Buffer: ...

    def put(self, segment: Segment, content: Buffer) -> None: ...

    def flush(self) -> None:
        """Wait until all that was `put` is kept."""


def plan(pieces: Iterable[Buffer | Segment]) -> list[Segment]:
    """Cut a stream into segments, at places that its content sets, so that an edit moves few.

    A whole chunk whose hash is known already may be given as its segment.
    """
    found = []
    run = bytearray()

    def end_run() -> None:
        if run:
            found.append(Segment.of(run))
            run.clear()

    for piece in pieces:
        if isinstance(piece, Segment):
            end_run()
            found.append(piece)
        elif len(piece) >= WORTH_A_CHUNK:
            end_run()
            found += map(Segment.of, sliced(piece))
        else:
            run += piece
            may_end = len(run) >= _SHORTEST and xxhash.xxh3_64_intdigest(piece) % 2
            if may_end or len(run) >= WORTH_A_CHUNK:
                end_run()
    end_run()
    return found


def without(pieces: Iterable[Buffer], plan: list[Segment], held: list[bool]) -> Iterator[Buffer]:
    """The stream, less the segments that the receiver holds."""
    reader = Reader(pieces)
    for segment, is_held in zip(plan, held, strict=True):
        yield from (piece for piece in reader.pieces(segment.size) if not is_held)
    reader.finish()


def restored(
    reader: Reader, plan: list[Segment], held: list[bool], cache: Cache
) -> Iterator[Buffer]:
    """The whole stream again, from what arrives and from the cache."""
    for count, (segment, is_held) in enumerate(zip(plan, held, strict=True), 1):
        if is_held:
            content = cache.get(segment)
        else:
            cache.put(segment, content := reader.read(segment.size))
        if count == len(plan):  # Nobody will ask for more, and the RPC must be seen to end.
            reader.finish()
            cache.flush()
        yield content
