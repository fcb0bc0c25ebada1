"""Compress chunks when that saves time. This is pure logic, and is told the time."""

import zstandard

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.packets import Buffer

_FAST = 1 / 250e6  # Seconds a byte. Past this, the compressor would be what holds the link up.
_SMALLEST = 16 << 10
_SAMPLE = 4 << 10
_WORTHWHILE = 0.92


class Compressor:
    """Compresses chunks while the link is slow.

    Only a plain chunk shows the link's pace, so now and then one goes plain regardless.
    """

    def __init__(self) -> None:
        self._pace: float | None = None
        self._measured = -float("inf")

    @property
    def is_idle(self) -> bool:
        """Whether the link is known to be fast."""
        return self._pace is not None and self._pace < _FAST

    def note(self, pace: float, now: float) -> None:
        """The receiver had to wait `pace` seconds for each byte of a plain chunk."""
        self._pace = pace if self._pace is None else (3 * self._pace + pace) / 4
        self._measured = now

    def compressed(self, chunk: Buffer, sent: int, now: float) -> bytes | None:
        """None if `chunk`, which follows `sent` bytes of its RPC, should go as it is."""
        if len(chunk) < _SMALLEST or self.is_idle:
            return None
        is_due = now - self._measured > 20 * CHUNK * (self._pace or 1)
        if is_due and sent >= 4 * CHUNK and len(chunk) == CHUNK:
            self._measured = now
            return None
        zstd = zstandard.ZstdCompressor(level=1)  # Threads cannot share one.
        view = memoryview(chunk)
        step = len(chunk) // 3
        sample = b"".join(
            view[at : at + _SAMPLE] for at in (step // 2, step * 3 // 2, -_SAMPLE - 1)
        )
        if len(zstd.compress(sample)) > _WORTHWHILE * len(sample):
            return None
        packed = zstd.compress(chunk)
        return packed if len(packed) < _WORTHWHILE * len(chunk) else None


def expanded(packed: Buffer) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= CHUNK:
            raise zstandard.ZstdError("it is too long")
        return zstandard.decompress(packed)
    except zstandard.ZstdError as error:
        raise ProtocolError(f"A compressed chunk was malformed: {error}") from None
