"""Many streams of bytes over one ordered run of packets. This module has no I/O, thread or clock.

The problem
-----------
A notebook and its worker share one connection, and need it for several things at once: a cell's
values, a checkpoint on its way to the laptop, the pages of a forwarded TensorBoard.

Sending each message whole, in turn, fails twice. A reader that is slow or busy makes the sender's
bytes pile up in the server, which relays them. And a large message holds up all that follow it,
even when it is cut into chunks: the chunks that were sent already are ahead in every queue on the
way, and 12 MiB of them take three seconds on home broadband.

The mechanism
-------------
A stream is two runs of chunks, one each way, under one number. Its first chunk names the service
that it is for. Each direction ends by itself, with an "end" or an "abort" chunk.

A writer may have only a *window* of bytes that the reader has not taken. The reader returns credit
as it takes the chunks. So a stalled stream holds up no other, and its memory is bounded.

Priority needs no scheduler, because nothing queues here: a chunk is made only when it may be sent.
What matters is how much is queued further on. An urgent stream has a large window, for speed. A
bulk stream's window is what the link has just delivered in little more than a round trip. That is
enough to fill the link, and leaves next to nothing queued for an urgent chunk to wait behind.

    notebook                                worker
    Chunk(1, "end", opens="call")    ──▶               a request that fits in one chunk
                                     ◀──    Chunk(-1, "more", opens="call")   a file begins
                                     ◀──    Chunk(1, "end")     the answer overtakes the file
    Credit(-1, 32768)                ──▶
                                     ◀──    Chunk(-1, "end")

The invariants
--------------
- Packets arrive once and in order. `replay` sees to that below us, across reconnects.
- The client numbers its streams 1, 2, 3… and the other end -1, -2, -3…, so numbers never collide.
- A stream is forgotten only when both directions have ended. So a packet with an unknown number
  either opens a stream, or is merely late.
- `Cancel` is a request, and not an end: a writer aborts if it has more than a window to send. A
  short message, such as an interrupted cell's results, therefore arrives whole.
- A chunk that more will follow earns credit, even if it is discarded. So no writer waits for a
  reader that has left.

`blocking` adds the lock and the waiting, and says which thread owns what.
"""

import enum
import itertools
import math
from collections import deque
from collections.abc import Callable

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.packets import (
    Body,
    CachedSegments,
    Cancel,
    Chunk,
    Credit,
    Frames,
    StreamPacket,
    Then,
)

WINDOW = 12 * CHUNK
_LEAST_BULK_WINDOW = 128 << 10
_BULK_QUEUE_SECONDS = 0.05

Send = Callable[[Body, Frames], None]


class Aborted(KCoralError):
    """A stream was given up halfway, at the wish of either end."""


class Priority(enum.Enum):
    """How a writer shares the link."""

    URGENT = enum.auto()
    """For bytes that a user is waiting for."""
    BULK = enum.auto()
    """For bytes that must not delay the others."""


class Stream:
    """One end of a stream. `priority` is that of this end's writes."""

    def __init__(
        self, number: int, service: str, send: Send, forget: Callable[[int], object], is_ours: bool
    ) -> None:
        self.number = number
        self.service = service
        self.priority = Priority.URGENT
        self.is_cancelled = False
        """Whether this end has been asked to give up."""
        self.has_sent_all = False
        self.has_received_all = False
        self.credited = 0
        """How many of this end's bytes the other end has taken."""
        self.cached: list[bool] | None = None
        """The other end's answer to a plan of segments. See `dedup`."""
        self._send = send
        self._forget = forget
        self._is_known_there = not is_ours
        self._is_discarding = False
        self._written = 0
        self._unread: deque[tuple[Chunk, Frames]] = deque()
        self._write_times: deque[float] = deque()
        self._recent_credit: deque[tuple[float, int]] = deque()
        self._recently_delivered = 0
        """The sum of `_recent_credit`."""
        self._round_trip = math.inf

    # Writing

    @property
    def window(self) -> int:
        if self.priority is Priority.URGENT:
            return WINDOW
        return min(max(self._recently_delivered, _LEAST_BULK_WINDOW), WINDOW)

    @property
    def has_room(self) -> bool:
        """Whether another chunk may be written."""
        return self._written - self.credited < self.window

    @property
    def chunk_size(self) -> int:
        """The most bytes for the next frame. Several must fit in the window, to keep it full."""
        return min(self.window // 4, CHUNK) if self.priority is Priority.BULK else CHUNK

    def write(self, frames: Frames, now: float, is_last: bool = False, plain_size: int = 0) -> None:
        """Send a chunk. With `plain_size`, its one frame is that many bytes, compressed."""
        if self.has_sent_all:
            raise Aborted("The stream was closed.")
        size = plain_size or sum(map(len, frames))
        self._written += size
        self._write_times.append(now)
        self._send_chunk("end" if is_last else "more", frames, size, bool(plain_size))

    def abort(self, reason: str) -> None:
        """Tell the reader not to wait for the rest, if there is any."""
        if not self.has_sent_all:
            self._send_chunk("abort", [reason.encode(errors="replace")], 0, False)

    def _send_chunk(self, then: Then, frames: Frames, size: int, compressed: bool) -> None:
        opens = "" if self._is_known_there else self.service
        self._is_known_there = True
        self.has_sent_all = then != "more"
        self._send(Chunk(self.number, then, size, compressed, opens), frames)
        self._forget_if_ended()

    def _take_credit(self, count: int, now: float) -> None:
        """Note that the oldest chunk was taken, and fit the bulk window to the link's rate."""
        self.credited += count
        if self._write_times:
            self._round_trip = min(self._round_trip, now - self._write_times.popleft())
        recent = self._recent_credit
        recent.append((now, count))
        self._recently_delivered += count
        # The span exceeds a round trip, so a window that is too small grows.
        while recent[0][0] < now - 1.5 * self._round_trip - _BULK_QUEUE_SECONDS:
            self._recently_delivered -= recent.popleft()[1]

    # Reading

    @property
    def next_chunk(self) -> Chunk | None:
        """The head of the chunk that `read` would give, if one has arrived."""
        return self._unread[0][0] if self._unread else None

    def read(self, pace: float | None = None) -> Frames:
        """Take the next chunk, and credit its writer. `pace` is as in `Credit`."""
        head, frames = self._unread.popleft()
        if head.then == "abort":
            raise Aborted(str(frames[0], "utf-8", "replace"))
        self._credit(head, pace)
        return frames

    def _credit(self, head: Chunk, pace: float | None = None) -> None:
        # Credit for a last chunk serves only the writer's progress bar.
        if head.then == "more" or head.size >= CHUNK:
            self._send(Credit(self.number, head.size, pace), ())

    def cancel(self) -> None:
        """Ask the other end to give up."""
        if self._is_known_there and not self.has_received_all:
            self._send(Cancel(self.number), ())

    def stop_reading(self) -> None:
        """Cancel and discard a direction that has not ended. One that has can still be read."""
        if not (self.has_received_all or self._is_discarding):
            self.cancel()
            self._is_discarding = True
            while self._unread:
                self.read()
            self._unread.append((Chunk(self.number, "abort"), [b"The stream was closed."]))

    def close(self, reason: str = "The other end gave up.") -> None:
        """Give up whatever is unfinished, in both directions."""
        self.abort(reason)
        self.stop_reading()

    def receive(self, packet: StreamPacket, frames: Frames, now: float) -> None:
        match packet:
            case Credit():
                self._take_credit(packet.count, now)
            case Cancel():
                self.is_cancelled = True
            case CachedSegments():
                self.cached = packet.segments
            case Chunk():
                self.has_received_all = packet.then != "more"
                if self._is_discarding:
                    self._credit(packet)
                else:
                    self._unread.append((packet, frames))
                self._forget_if_ended()

    def _forget_if_ended(self) -> None:
        if self.has_sent_all and self.has_received_all:
            self._forget(self.number)


class Streams:
    """One end's streams. `send` takes each packet for the other end, and must not block."""

    def __init__(self, send: Send, *, is_client: bool) -> None:
        self.by_number: dict[int, Stream] = {}
        """The streams that have a direction which has not ended."""
        self._send = send
        self._numbers = itertools.count(1, 1) if is_client else itertools.count(-1, -1)

    def open(self, service: str) -> Stream:
        """A new stream. The other end learns of it from its first chunk."""
        return self._add(next(self._numbers), service, is_ours=True)

    def accept(self, number: int, service: str) -> Stream:
        """The other end's stream of this number, whether or not its first chunk has arrived."""
        return self.by_number.get(number) or self._add(number, service, is_ours=False)

    def receive(self, packet: StreamPacket, frames: Frames, now: float) -> Stream | None:
        """Take in a packet, and return its stream, or None if that has been forgotten.

        The stream is new if the packet is a chunk that `opens` a service.
        """
        if isinstance(packet, Chunk) and packet.opens:
            self.accept(packet.stream, packet.opens)
        if stream := self.by_number.get(packet.stream):
            stream.receive(packet, frames, now)
        return stream

    def _add(self, number: int, service: str, is_ours: bool) -> Stream:
        self.by_number[number] = Stream(number, service, self._send, self.by_number.pop, is_ours)
        return self.by_number[number]
