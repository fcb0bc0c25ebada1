"""Streams that any thread can read and write, and the waiting that this takes.

`streams` has the protocol, and the reasons for it. This module adds threads, but no socket.

Which thread owns what
----------------------
- One I/O thread in each process owns the socket. It gives each packet to `Link.receive`, which
  never blocks and runs no code of the user's. So credit, cancels and new streams take effect
  whatever the other threads are doing.
- Each direction of a stream belongs to one thread at a time, which may be any. That thread does the
  slow work, such as pickling and compression, outside the lock.
- A thread that must wait does so through its `Waiter`. That is the one place where Stop, a lost
  worker or the end of a cell can interrupt it, so no packet is ever half handled.

A link lasts as long as one worker serves one client. After that it is closed, and sends nothing.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kcoral_jupyter.errors import describe
from kcoral_jupyter.link import compression
from kcoral_jupyter.link.chunks import CHUNK, cut
from kcoral_jupyter.link.packets import (
    Body,
    Buffer,
    CachedSegments,
    Chunk,
    Credit,
    Frames,
    StreamPacket,
)
from kcoral_jupyter.link.shared_memory import Rings
from kcoral_jupyter.link.streams import Aborted, Priority, Send, Stream, Streams

_BATCH = 3 * CHUNK  # On a fast link, it is the packets that cost.


@dataclass
class Volume:
    """The bytes of a message that have travelled, which excludes any that a cache supplied."""

    plain: int = 0
    on_wire: int = 0
    """After compression."""

    def add(self, plain: int, on_wire: int) -> None:
        self.plain += plain
        self.on_wire += on_wire


class Progress(NamedTuple):
    """How many bytes of a message have been sent or fetched."""

    verb: str
    done: int
    total: int


class Waiter:
    """How one thread waits. A subclass raises from `check` to end a wait or a long transfer."""

    def __init__(self) -> None:
        self.progress: Callable[[], Progress] = lambda: Progress("", 0, 0)
        """The progress of the thread's latest message."""
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def check(self, link: "Link") -> None:
        """Called before each pause, and between the chunks of a large message."""
        if link.is_closed:
            raise Aborted("The other end has gone away.")

    def pause(self) -> None:
        """Block until a `wake`, or for a short time: on Windows, no signal ends such a wait."""
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=0.1)

    def wake(self) -> None:
        """End a `pause`, from any thread or a signal handler."""
        self._wakes.put(None)


class Link:
    """One end of the streams between a client and a worker.

    `on_message` gets, on the I/O thread, each stream whose other end has just begun to write: a
    request, or the answer to one. With `rings`, large chunks go through shared memory.
    """

    def __init__(
        self,
        send: Send,
        on_message: Callable[["BlockingStream"], None],
        *,
        is_client: bool,
        rings: Rings | None = None,
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.is_closed = False
        self.lock = lock or threading.RLock()
        self.compressor = compression.Compressor()
        self._send = send
        self._on_message = on_message
        self._rings = rings
        self._streams = Streams(self.send, is_client=is_client)
        self._awaited: dict[int, BlockingStream] = {}
        """The streams that this end has opened, until their answers begin."""
        self._waiters: list[tuple[Stream | None, Waiter]] = []

    @classmethod
    def closed(cls) -> "Link":
        """A link to nobody."""
        link = cls(lambda *_: None, lambda _: None, is_client=False)
        link.close()
        return link

    def open(self, service: str) -> "BlockingStream":
        with self.lock:
            stream = BlockingStream(self, self._streams.open(service))
            self._awaited[stream.number] = stream
        return stream

    def accept(self, number: int, service: str) -> "BlockingStream":
        """The other end's stream of this number. Earlier ones for that service are given up."""
        with self.lock:
            for other in list(self._streams.by_number.values()):
                if other.service == service and other.number < number:
                    other.close()
            return BlockingStream(self, self._streams.accept(number, service))

    def receive(self, packet: StreamPacket, frames: Frames) -> None:
        """Take in a packet, on the I/O thread."""
        now = time.monotonic()
        with self.lock:
            if self._rings:
                packet, frames = self._rings.get(packet, frames)
            state = self._streams.receive(packet, frames, now)
            if not state:
                return
            if isinstance(packet, Credit) and packet.pace is not None:
                self.compressor.note(packet.pace, now)
            elif isinstance(packet, Chunk) and packet.opens:
                self._on_message(BlockingStream(self, state))
            elif isinstance(packet, Chunk) and packet.stream in self._awaited:
                self._on_message(self._awaited.pop(packet.stream))
            self.wake(state)

    def send(self, body: Body, frames: Frames = ()) -> None:
        with self.lock:
            if self.is_closed:
                return
            if self._rings:
                body, frames = self._rings.put(body, frames)
            self._send(body, frames)

    def wait(self, is_over: Callable[[], object], waiter: Waiter, on: Stream | None = None) -> None:
        """Block until `is_over`. Only packets of the stream `on` wake it, or with None, all do."""
        if is_over():
            return
        with self.lock:
            self._waiters.append((on, waiter))
        try:
            while not is_over():
                waiter.check(self)
                waiter.pause()
        finally:
            with self.lock:
                self._waiters.remove((on, waiter))

    def wake(self, stream: Stream | None = None) -> None:
        """Wake the threads that wait on a stream, or with None, all that wait."""
        with self.lock:
            for awaited, waiter in self._waiters:
                if stream is None or awaited in (stream, None):
                    waiter.wake()

    def close(self) -> None:
        """End all waits. What has arrived can still be read."""
        self.is_closed = True
        self.wake()


class BlockingStream:
    """A stream whose reads and writes wait. `state` is for looking at, and changes under lock."""

    def __init__(self, link: Link, state: Stream) -> None:
        self.link = link
        self.state = state
        self.number = state.number
        self.sent = Volume()
        self.arrived = Volume()

    def wait(self, is_over: Callable[[], object], waiter: Waiter) -> None:
        """Block until `is_over`, or raise `Aborted` if the stream is cancelled first."""
        self.link.wait(lambda: is_over() or self.state.is_cancelled, waiter, self.state)
        if self.state.is_cancelled and not is_over():
            raise Aborted("The transfer was cancelled.")

    def write(self, pieces: Iterable[Buffer], waiter: Waiter, is_last: bool = True) -> None:
        """Send bytes. Any error aborts this direction."""
        state = self.state

        def may_write() -> bool:
            # A direction that has been aborted gets no more room, and writing to it raises.
            return state.has_sent_all or (state.has_room and not state.is_cancelled)

        with self.aborting_on_failure():
            batches = self._batched(pieces)
            batch: Frames = next(batches, [b""])
            while batch:
                following = next(batches, ())
                if self.sent.plain >= state.window:
                    waiter.check(self.link)
                    self.wait(may_write, waiter)
                self._write_chunk(batch, is_last and not following)
                batch = following

    def read(self, waiter: Waiter) -> Iterator[Buffer]:
        """The other end's bytes, as they arrive. Raises `Aborted` if that end gives up."""
        state = self.state
        while True:
            began = time.monotonic()
            self.link.wait(lambda: state.next_chunk, waiter, state)
            with self.link.lock:
                head = state.next_chunk
                assert head
                # Only a whole plain chunk shows the link's pace, and the first may have been late.
                shows_pace = self.arrived.plain and head.size >= CHUNK and not head.compressed
                pace = (time.monotonic() - began) / head.size if shows_pace else None
                frames = list(state.read(pace))
            self.arrived.add(head.size, sum(map(len, frames)))
            # Keep no frame: in shared memory, one that is kept blocks all that follow it.
            while frames:
                yield compression.expanded(frames.pop(0)) if head.compressed else frames.pop(0)
            if head.then == "end":
                return
            if not state.has_received_all:
                waiter.check(self.link)

    def report_cached(self, segments: list[bool]) -> None:
        """Tell the writer which segments of its plan need not be sent."""
        self.link.send(CachedSegments(self.number, segments))

    def cancel(self) -> None:
        """Have both ends give up a message that is longer than a window."""
        with self.link.lock:
            self.state.is_cancelled = True
            self.state.cancel()
            self.link.wake(self.state)

    def stop_reading(self) -> None:
        with self.link.lock:
            self.state.stop_reading()

    def close(self) -> None:
        """Give up whatever is unfinished, from any thread."""
        with self.link.lock:
            self.state.close()
            self.link.wake(self.state)

    @contextlib.contextmanager
    def aborting_on_failure(self) -> Iterator[None]:
        """Around the making of this end's bytes, for which the other end is waiting."""
        try:
            yield
        except BaseException as error:
            with self.link.lock:
                self.state.abort(describe(error))
            raise

    def _batched(self, pieces: Iterable[Buffer]) -> Iterator[list[Buffer]]:
        """Each chunk's frames. There are several only where none will be compressed."""
        batch: list[Buffer] = []
        for piece in cut(pieces):
            rest = memoryview(piece)
            while rest:
                may_gather = self.link.compressor.is_idle and self.state.priority is Priority.URGENT
                if batch and not (may_gather and sum(map(len, batch)) < _BATCH):
                    yield batch
                    batch = []
                size = self.state.chunk_size
                batch.append(rest[:size])
                rest = rest[size:]
        if batch:
            yield batch

    def _write_chunk(self, batch: Frames, is_last: bool) -> None:
        size = sum(map(len, batch))
        packed = None
        if len(batch) == 1:
            packed = self.link.compressor.compressed(batch[0], self.sent.plain, time.monotonic())
        self.sent.add(size, len(packed) if packed else size)
        with self.link.lock:
            if packed:
                self.state.write([packed], time.monotonic(), is_last, plain_size=size)
            else:
                self.state.write(batch, time.monotonic(), is_last)
