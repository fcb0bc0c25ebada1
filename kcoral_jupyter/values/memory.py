"""Memory that is read, compared and patched in chunks."""

from collections.abc import Iterator

import xxhash

from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.packets import Buffer

digest = xxhash.xxh3_128_intdigest


class Memory:
    """An object's bytes on the host. Subclasses stand for bytes that must be copied to be seen."""

    def __init__(self, view: memoryview, *, locked: bool = False) -> None:
        self.nbytes = len(view)
        self._view = view
        self._locked = locked

    def read(self, start: int, stop: int) -> memoryview:
        return self._view[start:stop]

    def write(self, start: int, data: Buffer) -> None:
        if self._locked:
            raise ValueError("its memory is read-only here")
        self._view[start : start + len(data)] = data

    def flush(self) -> None:
        """Finish what `write` began."""

    def chunk(self, index: int) -> memoryview:
        return self.read(*span(index, self.nbytes))

    def hashes(self) -> Iterator[int]:
        """The digest of each chunk."""
        return (digest(self.chunk(index)) for index in indices(self.nbytes))


def indices(nbytes: int) -> range:
    """The indices of the chunks of so many bytes."""
    return range(-(-nbytes // CHUNK))


def span(index: int, nbytes: int) -> tuple[int, int]:
    """Where a chunk starts and stops."""
    return index * CHUNK, min((index + 1) * CHUNK, nbytes)
