"""Two real ends of the streams' protocol, joined in memory."""

import contextlib
import heapq
import itertools
import random
from collections import deque

import pytest

from kcoral_jupyter.link import streams
from kcoral_jupyter.link.blocking import Link, Waiter
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.packets import Chunk
from kcoral_jupyter.link.streams import Aborted, Priority, Streams


class End:
    """One end, with what it has written to and read from each stream."""

    def __init__(self, is_client):
        self.outgoing = deque()
        self.streams = Streams(lambda *packet: self.outgoing.append(packet), is_client=is_client)
        self.known, self.written, self.read, self.ended_well = {}, {}, {}, set()

    def take_from(self, other):
        if other.outgoing and (stream := self.streams.receive(*other.outgoing.popleft(), 0)):
            self.known[stream.number] = stream

    def write(self, stream, data, is_last):
        if stream.has_room and not stream.has_sent_all:
            stream.write([data], 0, is_last)
            self.written[stream.number] = self.written.get(stream.number, b"") + data

    def read_some(self, stream):
        with contextlib.suppress(Aborted):
            if head := stream.next_chunk:
                data = b"".join(stream.read())
                self.read[stream.number] = self.read.get(stream.number, b"") + data
                if head.then == "end":
                    self.ended_well.add(stream.number)


@pytest.mark.parametrize("seed", range(30))
def test_bytes_arrive_whole_or_are_known_not_to_and_nothing_is_left(seed, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW", 30)
    rng = random.Random(seed)
    ends = End(is_client=True), End(is_client=False)
    for _ in range(3000):
        end, other = rng.sample(ends, 2)
        if not end.known or rng.random() < 0.02:
            stream = end.streams.open("test")
            end.known[stream.number] = stream
        stream = rng.choice(list(end.known.values())[-6:])
        (action,) = rng.choices(
            ["write", "read", "deliver", "cancel", "close"], [30, 30, 60, 0.3, 0.5]
        )
        if action == "write":
            end.write(stream, rng.randbytes(rng.randrange(10)), is_last=rng.random() < 0.08)
        elif action == "read":
            end.read_some(stream)
        elif action == "deliver":
            end.take_from(other)
        else:
            getattr(stream, action)()
        unread = sum(head.size for head, _ in stream._unread)
        assert unread < streams.WINDOW + 10

    for end, other in itertools.permutations(ends):
        assert all(other.written.get(n, b"").startswith(data) for n, data in end.read.items())
        assert all(other.written[number] == end.read[number] for number in end.ended_well)
        assert end.ended_well
    for end, other in list(itertools.permutations(ends)) * 3:
        while other.outgoing:
            end.take_from(other)
        for stream in end.known.values():
            stream.close()
    assert [end.streams.by_number for end in ends] == [{}, {}]


def test_a_writer_never_waits_for_a_reader_that_has_left():
    writer, reader = End(is_client=True), End(is_client=False)
    stream = writer.streams.open("test")
    while stream.has_room:
        stream.write([bytes(CHUNK)], 0)
    reader.take_from(writer)
    reader.known[stream.number].stop_reading()
    for end, other in ((reader, writer), (writer, reader)):
        while other.outgoing:
            end.take_from(other)
    assert stream.is_cancelled and stream.credited == streams.WINDOW


def flood(priority, rate, round_trip, seconds=20):
    """Fill a simulated link. Returns the share of it that is used, and its longest later queue."""
    events, order = [], itertools.count()
    now = free_at = longest_wait = delivered = 0

    def send_data(body, frames):
        nonlocal free_at
        free_at = max(free_at, now) + body.size / rate
        heapq.heappush(events, (free_at + round_trip / 2, next(order), reader, body))

    def send_credit(body, frames):
        heapq.heappush(events, (now + round_trip / 2, next(order), writer, body))

    writer, reader = Streams(send_data, is_client=True), Streams(send_credit, is_client=False)
    stream = writer.open("test")
    stream.priority = priority
    while now < seconds:
        while stream.has_room:
            stream.write([range(stream.chunk_size)], now)
        longest_wait = max(longest_wait, free_at - now)
        now, _, end, body = heapq.heappop(events)
        arrived = end.receive(body, (), now)
        if isinstance(body, Chunk):
            arrived.read()
            delivered += body.size
    return delivered / (rate * now), longest_wait


@pytest.mark.parametrize(
    ("megabits", "round_trip"), [(10, 0.02), (30, 0.04), (100, 0.15), (1000, 0.001)]
)
def test_a_bulk_stream_fills_the_link_and_leaves_a_short_queue(megabits, round_trip):
    used, wait = flood(Priority.BULK, megabits * 1e6 / 8, round_trip)
    assert used > 0.9
    assert wait < 0.15 + round_trip


def test_an_urgent_stream_would_leave_a_long_one():
    assert flood(Priority.URGENT, 30e6 / 8, 0.04)[1] > 3


def test_a_write_after_an_abort_does_not_wait_for_room():
    """A worker whose answer was cut off goes on to send its error, with nobody reading."""

    class Impatient(Waiter):
        def pause(self):
            raise TimeoutError

    stream = Link(lambda *packet: None, print, is_client=True).open("test")
    with pytest.raises(TimeoutError):
        stream.write([random.randbytes(CHUNK)] * 20, Impatient())
    with pytest.raises(Aborted):
        stream.write([b"why"], Impatient())
