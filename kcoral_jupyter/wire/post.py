"""Carry letters of any size between notebook and worker, in chunks under a credit window.

The window runs from end to end, so the server in between never holds more than that.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from kcoral_jupyter.errors import KCoralError, describe
from kcoral_jupyter.wire.chunks import Reader, cut, framed
from kcoral_jupyter.wire.letters import Envelope, Letter
from kcoral_jupyter.wire.packets import Body, Buffer, Cancel, Chunk, Credit, Frames

WINDOW = 8 << 20


class Enclosure(Protocol):
    @property
    def size(self) -> int: ...

    def pieces(self) -> Iterable[Buffer]: ...


class Aborted(KCoralError):
    """A letter was given up halfway, at the wish of either end."""


class Cancelled(Aborted):
    """A letter's sender was told to stop."""


class Delivery(NamedTuple):
    exchange: int
    letter: Letter
    enclosed: Reader


class Post:
    """One end. `wait` blocks until it may have something to `deliver`, and may raise."""

    def __init__(self, emit: Callable[[Body, Frames], None], wait: Callable[[], None]) -> None:
        self.cancelled: int | None = None
        self.receiving: int | None = None
        self.on_progress: Callable[[str, int, int], None] = lambda verb, done, total: None
        self._emit, self._wait = emit, wait
        self._chunks: deque[tuple[Chunk, Buffer]] = deque()
        self._credit = WINDOW
        self._owed = 0
        self.is_mid_letter = False

    def deliver(self, body: Chunk | Credit | Cancel, payload: Frames) -> None:
        if isinstance(body, Credit):
            self._credit += body.count
        elif isinstance(body, Cancel):
            self.cancelled = body.exchange
        else:
            self._chunks.append((body, payload[0]))

    def send(self, exchange: int, letter: Letter, *enclosures: Enclosure) -> None:
        """Send a letter. The first chunk always goes, and on any error the rest is aborted."""
        if self.is_mid_letter and self.receiving:  # Its sender may be waiting for credit.
            self._emit(Cancel(self.receiving), ())
        total = sum(enclosure.size for enclosure in enclosures)
        pieces = itertools.chain(
            [framed(Envelope(letter, total))], *(enclosure.pieces() for enclosure in enclosures)
        )
        chunks, done = cut(pieces), 0
        try:
            chunk: Buffer | None = next(chunks)
            while chunk is not None:
                following = next(chunks, None)
                self._emit(Chunk(exchange, "end" if following is None else "more"), [chunk])
                self._credit -= len(chunk)
                done += len(chunk)
                while following is not None and self._credit <= 0:
                    self.on_progress("Sending", done - WINDOW, total)
                    if self.cancelled == exchange:
                        raise Cancelled("The transfer was cancelled.")
                    self._wait()
                chunk = following
        except BaseException as error:
            self._emit(Chunk(exchange, "abort"), [describe(error).encode(errors="replace")])
            raise

    def has_letter(self) -> bool:
        """Whether a new letter has begun to arrive. What is unread of the last one is dropped."""
        while self.is_mid_letter and self._chunks:
            self._take()
        return bool(self._chunks)

    def receive(self) -> Delivery:
        """The next letter. What it encloses must be read before the one after is asked for."""
        while not self.has_letter():
            self._wait()
        exchange = self.receiving = self._chunks[0][0].exchange
        total = [0]
        reader = Reader(self._incoming(total))
        envelope = reader.value(Envelope)
        total[0] = envelope.size
        return Delivery(exchange, envelope.letter, reader)

    def _incoming(self, total: list[int]) -> Iterator[Buffer]:
        done = 0
        while True:
            while not self._chunks:
                self._wait()
            head, chunk = self._take()
            if head.then == "abort":
                raise Aborted(str(chunk, "utf-8", "replace"))
            done += len(chunk)
            self.on_progress("Fetching", done, total[0])
            yield chunk
            if head.then == "end":
                return

    def _take(self) -> tuple[Chunk, Buffer]:
        head, chunk = self._chunks.popleft()
        self.is_mid_letter = head.then == "more"
        self._owed += len(chunk)
        if self._owed >= WINDOW // 8:
            self._emit(Credit(self._owed), ())
            self._owed = 0
        return head, chunk
