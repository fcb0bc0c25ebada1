import random
import weakref

import pytest

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link import compression, dedup, shared_memory
from kcoral_jupyter.link.blocking import Link, Waiter
from kcoral_jupyter.link.chunks import CHUNK, Reader, framed
from kcoral_jupyter.link.packets import Chunk
from kcoral_jupyter.link.rpc import RpcHeader, Sync
from kcoral_jupyter.link.transfer import receive
from kcoral_jupyter.link.upload_cache import DiskCache

TEXT = (b"the quick brown fox " * CHUNK)[:CHUNK]


def through(cache, pieces):
    """What arrives, and how many bytes travel for it."""
    plan = dedup.plan(pieces)
    held = cache.expect(plan)
    sent = [bytes(piece) for piece in dedup.without(pieces, plan, held)]
    arrived = b"".join(dedup.restored(Reader(sent), plan, held, cache))
    assert arrived == b"".join(pieces)
    return sum(map(len, sent))


def test_only_what_the_cache_lacks_travels(tmp_path):
    rng, cache = random.Random(0), DiskCache(tmp_path, 1 << 30)
    pieces = [rng.randbytes(rng.choice([0, 9, 3000, 20_000])) for _ in range(500)]
    pieces[200] = rng.randbytes(3 * CHUNK + 5)
    assert through(cache, pieces) == sum(map(len, pieces))
    assert through(cache, pieces) == 0
    pieces.insert(40, b"a new file")
    assert 0 < through(cache, pieces) < 150_000


def test_a_damaged_entry_is_sent_again(tmp_path):
    pieces, cache = [random.randbytes(3 * CHUNK)], DiskCache(tmp_path, 1 << 30)
    through(cache, pieces)
    flipped, cut, _ = tmp_path.iterdir()
    flipped.write_bytes(flipped.read_bytes()[::-1])
    cut.write_bytes(b"")
    assert [through(cache, pieces), through(cache, pieces)] == [2 * CHUNK, 0]


def test_the_cache_keeps_what_was_used_last_within_its_capacity(tmp_path):
    from tests.support.server import eventually

    cache = DiskCache(tmp_path, 5 * CHUNK)
    a, b, c = ([random.randbytes(2 * CHUNK)] for _ in range(3))
    for pieces in (a, b, a, c):
        through(cache, pieces)
    eventually(lambda: len(list(tmp_path.iterdir())) == 5)
    assert through(cache, a) == through(cache, c) == 0
    huge = [random.randbytes(8 * CHUNK)]
    assert [through(cache, huge), through(cache, huge)] == [8 * CHUNK, 3 * CHUNK]


def test_compression_is_for_slow_links_and_data_that_shrinks():
    compressor = compression.Compressor()
    assert compression.expanded(compressor.compressed(TEXT, 0, 0)) == TEXT
    assert compressor.compressed(random.randbytes(CHUNK), 0, 0) is None
    assert compressor.compressed(TEXT, 4 * CHUNK, 0) is None  # To learn the link's pace.
    assert compressor.compressed(TEXT, 5 * CHUNK, 0)
    compressor.note(1 / 12e6, 1)
    assert compressor.compressed(TEXT, 9 * CHUNK, 2)
    for _ in range(20):
        compressor.note(1 / 900e6, 3)
    assert compressor.compressed(TEXT, 9 * CHUNK, 3) is None


def test_a_chunk_may_not_expand_past_its_size():
    with pytest.raises(ProtocolError, match="too long"):
        compression.expanded(compression.zstandard.compress(bytes(CHUNK + 1)))


@pytest.mark.parametrize("seed", range(5))
def test_a_ring_never_overwrites_what_is_still_in_use(seed):
    rng, handle = random.Random(seed), shared_memory.create()
    near, far = (
        shared_memory.Rings(handle, is_worker=False),
        shared_memory.Rings(handle, is_worker=True),
    )
    wire, kept, shared_at = [], [], []
    for count in range(200):
        content = bytes([count]) * rng.randrange(3 * CHUNK)
        wire.append((content, *near.put(Chunk(1, "more"), [content])))
        shared_at.append(bool(wire[-1][1].shared_at))
        while wire and rng.random() < 0.55:
            expected, *packet = wire.pop(0)
            kept.append((expected, far.get(*packet)[1][0]))
        while kept and rng.random() < 0.55:
            assert bytes(kept[0][1]) == kept.pop(0)[0]
    assert any(shared_at[100:]) and not all(shared_at)


def test_a_reader_keeps_no_frame_that_it_has_passed():
    """In shared memory, one that was kept would send all later chunks through the socket."""

    class Frame(bytearray):
        pass

    streams = []
    link = Link(print, streams.append, is_client=False)
    frames = [Frame(framed(RpcHeader(Sync(), 20))), Frame(10), Frame(10)]
    first = weakref.ref(frames[1])
    link.receive(Chunk(1, "end", 20, opens="call"), frames)
    del frames
    reader = receive(streams[0], Waiter()).payload
    reader.copy(15)
    assert first() is None
