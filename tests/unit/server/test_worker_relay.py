from unittest.mock import MagicMock

from kcoral_jupyter.link.packets import Chunk, Start
from kcoral_server.scheduling.leases import Leases
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.sessions.outbox import Outbox
from kcoral_server.sessions.worker_relay import WorkerRelay


def test_a_new_client_gets_no_chunk_of_an_earlier_ones_message():
    """The worker goes on sending until it reads `Start`, and two clients may come before that."""
    heard = []
    outbox = Outbox(lambda _, payload: heard.extend(payload), MagicMock(), False)
    relay = WorkerRelay(SlotRequest("ann", "lab", 0), MagicMock(gpus=[]), outbox, Leases(), print)
    relay.start_worker(is_proxy_kernel=False)
    relay.change_client([])
    relay.change_client([])
    for whose in (b"first", b"second"):
        relay.on_message(Chunk(1, "more"), [whose])
        relay.on_message(Start(), [])
    relay.on_message(Chunk(1, "end"), [b"third"])
    assert heard == [b"third"]
