"""A client that misbehaves is refused, and other sessions go on."""

import contextlib
import uuid

import pytest
import zmq

from kcoral_jupyter.link import jupyter, packets
from kcoral_jupyter.link.packets import Packet, encode
from kcoral_jupyter.link.tokens import Token
from tests.support.server import raw_client


def hello():
    return [encode(Packet(packets.Hello(uuid.uuid4().hex)))]


def unread_by_the_worker():
    """The cell keeps the GIL, so the worker's I/O thread cannot run."""
    busy = jupyter.Message.new(
        "execute_request", {"code": "import ctypes; ctypes.PyDLL(None).sleep(600)"}
    )
    yield [encode(Packet(packets.Jupyter("shell"), 1)), *busy.frames()]
    for number in range(2, 400):
        yield [encode(Packet(packets.Chunk(1, "more"), number)), bytes(1 << 20)]


CASES = {
    "not a kcoral-jupyter packet": lambda: [[b"GET /"]],
    "has kcoral-jupyter protocol 9": lambda: [[b"kcoral\x09"]],
    "must begin with Hello": lambda: [[encode(Packet(packets.Close()))]],
    "payload frames": lambda: [hello(), [encode(Packet(packets.Jupyter("shell"), 1))]],
    "Jupyter message was malformed": lambda: [
        hello(),
        [encode(Packet(packets.Jupyter("shell"), 1)), *[b"["] * 4],
    ],
    "out of order": lambda: [hello(), [encode(Packet(packets.GetUsage(), 5))]],
    "may not send Died": lambda: [hello(), [encode(Packet(packets.Died("x"), 1))]],
    "waiting for the worker": lambda: [hello(), *unread_by_the_worker()],
}


def test_refusals(start_server, open_notebook):
    server = start_server()
    notebook, token = open_notebook(server), Token.parse(server.token, "")
    notebook.remote("import os\npid = os.getpid()")
    for reason, messages in CASES.items():
        with raw_client(server, token) as (dealer, _):
            for frames in messages():
                dealer.send_multipart(frames)
            body = None
            while not isinstance(body, packets.Refused):
                assert dealer.poll(60_000), reason
                head, *payload = dealer.recv_multipart()
                own = b"kcoral" + bytes([packets.PROTOCOL]) + head[7:]
                body = packets.decode([own, *payload])[0].body
            assert reason in body.reason
    with raw_client(server, token) as (dealer, monitor):
        dealer.send(bytes(packets.MAX_FRAME + 1))
        assert monitor.poll(60_000)
    assert notebook.remote("pid == os.getpid()").result == "True"


@pytest.mark.parametrize("knows_the_servers_key", [False, True])
def test_nobody_gets_in_without_a_token(server, knows_the_servers_key):
    guess = Token(Token.parse(server.token, "").server_key, zmq.curve_keypair()[1])
    with raw_client(server, guess if knows_the_servers_key else None) as (dealer, monitor):
        with contextlib.suppress(zmq.Again):
            dealer.send_multipart(hello(), zmq.NOBLOCK)
        assert monitor.poll(60_000) and not dealer.poll(0)
