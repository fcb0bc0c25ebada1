"""Merge what the ranks write: rank 0's text as it comes, and the others' in labelled lines."""

import codecs
import math
import os
from collections.abc import Callable
from typing import IO

_LONGEST_HOLD = 0.5
"""How long labelled lines wait for rank 0 to end its line. A progress bar may never do so."""


class MergedStream:
    """The cell's stdout or stderr. A labelled line never starts inside one of rank 0's."""

    def __init__(self, write: Callable[[str], object], clock: Callable[[], float]) -> None:
        self._write = write
        self._clock = clock
        self._unfinished: dict[int, str] = {}
        """The last line so far of each rank but 0."""
        self._is_inside_line = False
        self._held: list[str] = []
        self._held_until = math.inf

    def add(self, rank: int, text: str) -> None:
        if rank:
            *lines, rest = (self._unfinished.get(rank, "") + text).split("\n")
            self._unfinished[rank] = _last_drawn(rest)
            if rest.endswith("\r"):  # The next text is drawn over this.
                self._unfinished[rank] += "\r"
            self._held += (f"[rank {rank}] {_last_drawn(line)}\n" for line in lines)
        elif text:
            self._write(text)
            self._is_inside_line = not text.endswith("\n")
        self.step()

    def step(self) -> None:
        """Write the labelled lines, if rank 0 is between lines or they have waited long enough."""
        if self._held:
            self._held_until = min(self._held_until, self._clock() + _LONGEST_HOLD)
            if not self._is_inside_line or self._clock() >= self._held_until:
                self._release()

    def close(self) -> None:
        for rank in [rank for rank, text in self._unfinished.items() if text]:
            self.add(rank, "\n")
        if self._held:
            self._release()

    def _release(self) -> None:
        if self._is_inside_line:
            self._held.insert(0, "\n")
        self._write("".join(self._held))
        self._held.clear()
        self._held_until = math.inf
        self._is_inside_line = False


class RankPipe:
    """One rank's stdout or stderr, read without blocking."""

    def __init__(self, file: IO[bytes], rank: int, stream: MergedStream) -> None:
        self.file = file
        self._rank = rank
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        os.set_blocking(file.fileno(), False)

    def pass_on(self) -> bool:
        """Give the stream what has been written. Returns False once no more can come."""
        try:
            data = os.read(self.file.fileno(), 1 << 20)
        except BlockingIOError:
            return True
        self._stream.add(self._rank, self._decode(data))
        return bool(data)

    def close(self) -> None:
        self.file.close()


def _last_drawn(line: str) -> str:
    """What is left of a line that was drawn again and again, as a progress bar is."""
    return line.rstrip("\r").rpartition("\r")[2]
