"""Send and receive an RPC's message on a stream: a header, and then a payload of any size.

A call is one stream. The caller writes the request and ends its direction, and the other end writes
the answer. A large request first lists its segments, so that those in a cache are left out.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kcoral_jupyter.link import dedup
from kcoral_jupyter.link.blocking import BlockingStream, Progress, Volume, Waiter
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.rpc import Rpc, RpcHeader
from kcoral_jupyter.link.streams import Aborted as Aborted


class Payload:
    """Bytes that follow an RPC, such as files or a delta. `size` may be approximate."""

    size: int
    is_worth_caching = True
    volume: Volume | None = None
    """What has travelled of the RPC that carries this payload, once that RPC has begun."""

    def pieces(self) -> Iterable[Buffer]:
        raise NotImplementedError

    def preview(self) -> Iterable[Buffer | dedup.Segment]:
        """The same bytes, read ahead of `pieces` for `dedup.plan`."""
        return self.pieces()


class Received(NamedTuple):
    """An RPC, and its payload, which arrives as it is read."""

    message: Rpc
    payload: Reader
    volume: Volume


def send(
    stream: BlockingStream,
    waiter: Waiter,
    message: Rpc,
    payloads: Iterable[Payload] = (),
    dedup_from: float = float("inf"),
) -> None:
    """Write a message. With payloads of `dedup_from` bytes or more, ask the cache first."""
    with stream.aborting_on_failure():
        payloads = list(payloads)
        total = sum(payload.size for payload in payloads)
        pieces: Iterable[Buffer] = (piece for each in payloads for piece in each.pieces())
        for payload in payloads:
            payload.volume = stream.sent
        if total < dedup_from or not any(each.is_worth_caching for each in payloads):
            pieces = itertools.chain([framed(RpcHeader(message, total))], pieces)
        else:
            plan = dedup.plan(piece for each in payloads for piece in each.preview())
            stream.write([framed(RpcHeader(message, total, plan))], waiter, is_last=False)
            stream.wait(lambda: stream.state.cached is not None, waiter)
            cached = stream.state.cached or []
            pieces = dedup.without(pieces, plan, cached)
            total -= sum(each.size for each in itertools.compress(plan, cached))
        waiter.progress = lambda: Progress("Sending", stream.state.credited, total)
        stream.write(pieces, waiter)


def receive(
    stream: BlockingStream, waiter: Waiter, open_cache: Callable[[], dedup.Cache] | None = None
) -> Received:
    """Wait for a message's header. Raises `Aborted` if the writer gives up before that."""
    reader = Reader(stream.read(waiter))
    header = reader.value(RpcHeader)
    waiter.progress = lambda: Progress("Fetching", stream.arrived.plain, header.size)
    if header.plan:
        assert open_cache, "Only a worker that has a cache is sent a plan."
        cache = open_cache()
        cached = cache.expect(header.plan)
        stream.report_cached(cached)
        reader = Reader(dedup.restored(reader, header.plan, cached, cache))
    return Received(header.message, reader, stream.arrived)
