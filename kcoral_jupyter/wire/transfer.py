"""Carry RPCs of any size between notebook and worker, in chunks under a credit window.

The window runs from end to end, so the server in between never holds more than that. `Transfer`
takes packets and gives packets, and does no I/O. The two methods that must wait for packets are
given a `Pump` to do so.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kcoral_jupyter.errors import KCoralError, describe
from kcoral_jupyter.wire import compression, dedup
from kcoral_jupyter.wire.chunks import CHUNK, Reader, cut, framed
from kcoral_jupyter.wire.packets import (
    Body,
    Buffer,
    CachedSegments,
    Cancel,
    Chunk,
    Credit,
    Frames,
    TransferPacket,
)
from kcoral_jupyter.wire.rpc import Failed, Rpc, RpcHeader

WINDOW = 12 * CHUNK
_BATCH = 3 * CHUNK  # On a fast link, it is the packets that cost.

Outgoing = tuple[Body, Frames]
Pump = Callable[[bool], None]
"""Does I/O: if its argument is true it waits for a packet, and then it sends what is due."""


@dataclass
class Volume:
    """The bytes of an RPC that have travelled, which excludes any that a cache supplied."""

    plain: int = 0
    on_wire: int = 0
    """After compression."""

    def add(self, plain: int, on_wire: int) -> None:
        self.plain += plain
        self.on_wire += on_wire


class Payload:
    """Bytes that follow an RPC, such as files or a delta. `size` may be approximate."""

    size: int
    is_worth_caching = True
    volume: Volume | None = None
    """Of the RPC that carries it, once that has begun."""

    def pieces(self) -> Iterable[Buffer]:
        raise NotImplementedError

    def preview(self) -> Iterable[Buffer | dedup.Segment]:
        """The same bytes, read ahead of `pieces` for `dedup.plan`."""
        return self.pieces()


class Aborted(KCoralError):
    """An RPC was given up halfway, at the wish of either end."""


class Incoming(NamedTuple):
    """The start of an RPC. One that was aborted before its header arrived is `Failed`."""

    exchange: int
    message: Rpc
    is_aborted: bool = False


class Received(NamedTuple):
    """An RPC, and its payload, which must be read before the next RPC is asked for."""

    exchange: int
    message: Rpc
    payload: Reader
    volume: Volume


class Progress(NamedTuple):
    """How many bytes of the latest RPC have been sent or fetched."""

    verb: str
    done: int
    total: int


class Transfer:
    """One end of the stream of RPCs. It sends one at a time, and receives one at a time.

    An RPC of `dedup_from` bytes or more first asks which segments the receiver's `cache` has.
    """

    def __init__(
        self,
        *,
        cache: dedup.Cache | None = None,
        dedup_from: float = float("inf"),
    ) -> None:
        self.progress = Progress("", 0, 0)
        self.cancelled: int | None = None
        """The last exchange that either end has asked to give up."""
        self.sending: int | None = None
        """The exchange whose RPC is partly sent."""
        self.receiving: int | None = None
        """The exchange whose RPC has partly arrived."""
        self._cache = cache
        self._dedup_from = dedup_from
        self._due: deque[Outgoing] = deque()
        self._unsent: Iterator[Outgoing | None] = iter(())
        self._compressor = compression.Compressor()
        self._cached: CachedSegments | None = None
        self._credit = WINDOW
        self._sent = Volume()
        self._arrived = Volume()
        self._chunks: deque[tuple[Chunk, Frames]] = deque()
        self._credit_owed = 0
        self._header: RpcHeader | None = None
        self._unread: list[Buffer] = []

    def receive(self, packet: TransferPacket, frames: Frames) -> None:
        match packet:
            case Credit(count, pace):
                self._credit += count
                if self.progress.verb == "Sending":
                    done = self._sent.plain + self._credit - WINDOW
                    self.progress = self.progress._replace(done=done)
                if pace is not None:
                    self._compressor.note(pace, time.monotonic())
            case Cancel(exchange):
                self.cancelled = exchange
            case CachedSegments():
                self._cached = packet
            case Chunk():
                self._chunks.append((packet, frames))

    def outgoing(self) -> Iterator[Outgoing]:
        """The packets that may be sent now. If reading a payload raises, its RPC is aborted."""
        while self._due:
            yield self._due.popleft()
        try:
            yield from iter(lambda: next(self._unsent, None), None)
        except BaseException as error:
            self._abort(error)
            raise

    # Sending

    def send(self, exchange: int, message: Rpc, payloads: Iterable[Payload] = ()) -> None:
        """Begin an RPC. `payloads` is not touched until `outgoing` gets that far."""
        if self.receiving:  # Its sender may be waiting for credit.
            self._due.append((Cancel(self.receiving), ()))
        self.sending = exchange
        self._unsent = self._packets(exchange, message, payloads)

    def finish_sending(self, pump: Pump) -> None:
        """Block until the RPC has gone. Its first chunk always goes, and any error aborts it."""
        try:
            pump(False)
            while self.sending is not None:
                pump(True)
        except BaseException as error:
            self._abort(error)
            pump(False)
            raise

    def _abort(self, error: BaseException) -> None:
        """Tell the other end not to wait for the rest."""
        if self.sending is not None:
            reason = describe(error).encode(errors="replace")
            self._due.append((Chunk(self.sending, "abort"), [reason]))
        self.sending = None
        self._unsent = iter(())

    def _packets(
        self, exchange: int, message: Rpc, payloads: Iterable[Payload]
    ) -> Iterator[Outgoing | None]:
        """An RPC's packets, with None wherever it must wait for the receiver."""
        payloads = list(payloads)
        total = sum(payload.size for payload in payloads)
        pieces: Iterable[Buffer] = (piece for each in payloads for piece in each.pieces())
        self._sent = Volume()
        for payload in payloads:
            payload.volume = self._sent
        if total < self._dedup_from or not any(each.is_worth_caching for each in payloads):
            pieces = itertools.chain([framed(RpcHeader(message, total))], pieces)
        else:
            plan = dedup.plan(piece for each in payloads for piece in each.preview())
            self._cached = None
            for chunk in cut([framed(RpcHeader(message, total, plan))]):
                yield self._chunk(exchange, [chunk], is_last=False)
            while not (self._cached and self._cached.exchange == exchange):
                self._check_cancelled(exchange)
                yield None
            pieces = dedup.without(pieces, plan, self._cached.segments)
            total -= sum(each.size for each in itertools.compress(plan, self._cached.segments))
        self.progress = Progress("Sending", 0, total)
        batches = self._batched(cut(pieces))
        batch: list[Buffer] = next(batches, [b""])
        for following in batches:
            yield self._chunk(exchange, batch, is_last=False)
            while self._credit <= 0:
                self._check_cancelled(exchange)
                yield None
            batch = following
        self.sending = None
        yield self._chunk(exchange, batch, is_last=True)

    def _check_cancelled(self, exchange: int) -> None:
        if self.cancelled == exchange:
            raise Aborted("The transfer was cancelled.")

    def _batched(self, chunks: Iterable[Buffer]) -> Iterator[list[Buffer]]:
        batch: list[Buffer] = []
        for chunk in chunks:
            if batch and not (self._compressor.is_idle and sum(map(len, batch)) < _BATCH):
                yield batch
                batch = []
            batch.append(chunk)
        if batch:
            yield batch

    def _chunk(self, exchange: int, batch: Frames, *, is_last: bool) -> Outgoing:
        size = sum(map(len, batch))
        packed = len(batch) == 1 and self._compressor.compressed(
            batch[0], self._sent.plain, time.monotonic()
        )
        self._credit -= size
        self._sent.add(size, len(packed) if packed else size)
        head = Chunk(exchange, "end" if is_last else "more", size, bool(packed))
        return head, [packed] if packed else batch

    # Receiving

    def next_rpc(self) -> Incoming | None:
        """The next RPC whose header has arrived. What is unread of the last one is dropped."""
        while self._chunks:
            if self.receiving is None:
                self._header = None
                self._unread = []
                self._arrived = Volume()
            exchange = self._chunks[0][0].exchange
            try:
                frames = self._take()
            except Aborted as error:
                if not self._header:
                    return Incoming(exchange, Failed(str(error)), is_aborted=True)
                continue
            if not self._header:
                self._unread += frames
                if header := self._read_header():
                    self._header = header
                    return Incoming(exchange, header.message)
        return None

    def open(self, incoming: Incoming, pump: Pump) -> Received:
        """Give the RPC that `next_rpc` has just returned a reader, which waits for its payload."""
        header = self._header or RpcHeader(incoming.message, 0)
        self.progress = Progress("Fetching", sum(map(len, self._unread)), header.size)
        rest = self._rest(pump) if self.receiving else ()
        reader = Reader(itertools.chain(_emptying(self._unread), rest))
        self._unread = []
        if plan := header.plan:
            cached = self._cache.expect(plan) if self._cache else [False] * len(plan)
            self._due.append((CachedSegments(incoming.exchange, cached), ()))
            if self._cache:
                reader = Reader(dedup.restored(reader, plan, cached, self._cache))
        pump(False)
        return Received(incoming.exchange, incoming.message, reader, self._arrived)

    def _read_header(self) -> RpcHeader | None:
        """None until it is whole."""
        arrived = sum(map(len, self._unread))
        is_short = arrived < 8 or arrived < 8 + int.from_bytes(Reader(self._unread).read(8), "big")
        if is_short and self.receiving:
            return None
        reader = Reader(self._unread)
        header = reader.value(RpcHeader)
        self._unread = list(filter(len, reader.rest()))
        return header

    def _rest(self, pump: Pump) -> Iterator[Buffer]:
        """The frames of the RPC that is arriving, as they do."""
        is_first = True  # The wait for the first is no measure of the link.
        while self.receiving:
            began = time.monotonic()
            while not self._chunks:
                pump(True)
            head = self._chunks[0][0]
            shows_pace = not is_first and head.size >= CHUNK and not head.compressed
            frames = self._take((time.monotonic() - began) / head.size if shows_pace else None)
            self.progress = self.progress._replace(done=self.progress.done + head.size)
            is_first = False
            pump(False)
            yield from frames
            if head.then == "end":
                return

    def _take(self, pace: float | None = None) -> Frames:
        """The content of the next chunk, for which the sender then gets credit."""
        head, frames = self._chunks.popleft()
        self.receiving = head.exchange if head.then == "more" else None
        self._arrived.add(head.size, sum(map(len, frames)))
        self._credit_owed += head.size
        if self._credit_owed >= CHUNK:
            self._due.append((Credit(self._credit_owed, pace), ()))
            self._credit_owed = 0
        if head.then == "abort":
            raise Aborted(str(frames[0], "utf-8", "replace"))
        return list(map(compression.expanded, frames)) if head.compressed else frames


def _emptying(frames: list[Buffer]) -> Iterator[Buffer]:
    """Yield frames and keep none. One that is kept in shared memory blocks all that follow it."""
    while frames:
        yield frames.pop(0)
