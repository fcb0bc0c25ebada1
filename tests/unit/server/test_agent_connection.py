import asyncio
import contextlib

import pytest
import zmq

from kcoral_server.ray import messages
from kcoral_server.ray.connection import AgentConnection


@pytest.fixture(autouse=True)
def own_context(monkeypatch):
    """A context has one address for ZAP, which each test's listener binds."""
    with zmq.Context() as context:
        monkeypatch.setattr(zmq.Context, "instance", lambda: context)
        yield


@pytest.mark.parametrize("wrong_key", [None, "the server's", "the agent's"])
def test_each_end_must_be_who_the_other_expects(wrong_key):
    server, agent, other = (zmq.curve_keypair() for _ in range(3))
    secret_key = (other if wrong_key == "the server's" else server)[1]
    expected_key = (other if wrong_key == "the agent's" else agent)[0]

    async def first_event():
        events = asyncio.Queue()

        def note(event, *_):
            events.put_nowait(event)

        with (
            contextlib.closing(AgentConnection(60, note, note)) as listener,
            contextlib.closing(AgentConnection(60, note, note)) as connection,
        ):
            endpoint = listener.listen("127.0.0.1", agent[1], server[0])
            connection.connect(endpoint, secret_key, expected_key)
            connection.send(messages.StartWorker())
            return await events.get()

    expected = "the connection to it broke" if wrong_key else messages.StartWorker()
    assert asyncio.run(first_event()) == expected


def test_the_agent_notices_when_the_server_hangs_up():
    server, agent = (zmq.curve_keypair() for _ in range(2))

    async def hang_up():
        lost = asyncio.Future()
        connection = AgentConnection(60, print, print)
        listener = AgentConnection(60, lambda *_: connection.close(), lost.set_result)
        connection.connect(listener.listen("127.0.0.1", agent[1], server[0]), server[1], agent[0])
        connection.send(messages.StartWorker())
        assert not listener.has_met_peer
        assert await lost == "the connection to it broke"
        assert listener.has_met_peer

    asyncio.run(hang_up())
