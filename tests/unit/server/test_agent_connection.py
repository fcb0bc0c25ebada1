import asyncio
import contextlib
import os

import pytest
import zmq

from kcoral_jupyter.link.streams import Aborted
from kcoral_server.ray import folders, messages
from kcoral_server.ray.agent import Agent
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import GetFolder
from kcoral_server.runner.spec_factory import SpecFactory
from kcoral_server.settings import Settings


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

        def note(event):
            if event != messages.Heartbeat():
                events.put_nowait(event)

        with (
            contextlib.closing(AgentConnection(60, note, note)) as listener,
            contextlib.closing(AgentConnection(60, note, note)) as connection,
        ):
            endpoint = listener.listen("127.0.0.1", agent[1], server[0])
            connection.connect(endpoint, secret_key, expected_key)
            connection.send(messages.Open("ann", []))
            return await events.get()

    expected = "the connection to it broke" if wrong_key else messages.Open("ann", [])
    assert asyncio.run(first_event()) == expected


def test_the_agent_notices_when_the_server_hangs_up():
    server, agent = (zmq.curve_keypair() for _ in range(2))

    async def hang_up():
        lost = asyncio.Future()
        connection = AgentConnection(60, print, print)
        listener = AgentConnection(60, lambda _: connection.close(), lost.set_result)
        connection.connect(listener.listen("127.0.0.1", agent[1], server[0]), server[1], agent[0])
        connection.send(messages.Open("ann", []))
        assert not listener.has_met_peer
        assert await lost == "the connection to it broke"
        assert listener.has_met_peer

    asyncio.run(hang_up())


@contextlib.asynccontextmanager
async def connected_to_an_agent():
    server_keys, agent_keys = (zmq.curve_keypair() for _ in range(2))
    agent = Agent(SpecFactory(Settings()))
    endpoint = agent.connection.listen("127.0.0.1", agent_keys[1], server_keys[0])
    serving = asyncio.create_task(agent.run())
    with contextlib.closing(AgentConnection(60, lambda _: None, print)) as connection:
        connection.connect(endpoint, server_keys[1], agent_keys[0])
        yield connection, agent
    agent.connection.close()
    await serving


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder that is larger than any window."""
    monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "source").mkdir()
    (folder / "large").write_bytes(os.urandom(30 << 20))
    (folder / "values.kept").write_text("saved")
    return folder


def test_a_folder_goes_and_comes_back_and_a_failed_copy_spoils_no_other(source, tmp_path):
    async def copy():
        async with connected_to_an_agent() as (connection, _):
            await folders.put(connection, "session", source)
            with pytest.raises(Aborted, match="FileNotFoundError"):
                await folders.get(connection, GetFolder("project"), tmp_path / "missing")
            with pytest.raises(FileNotFoundError):
                await folders.get(connection, GetFolder("session"), tmp_path / "no/parent")
            await folders.get(connection, GetFolder("session"), tmp_path / "all")
            await folders.get(connection, GetFolder("session", "values*"), tmp_path / "some")
            await connection.until(lambda: not connection.streams.by_number)

    asyncio.run(copy())
    assert (tmp_path / "all/large").read_bytes() == (source / "large").read_bytes()
    assert os.listdir(tmp_path / "some") == ["values.kept"]
    assert sorted(os.listdir(tmp_path)) == ["all", "home", "some", "source"]
    assert not os.listdir(tmp_path / "home/seats")


def test_a_folder_stays_as_it_was_if_the_agent_is_lost_halfway(source, tmp_path):
    (target := tmp_path / "target").mkdir()
    (target / "values").write_text("old")

    async def copy():
        async with connected_to_an_agent() as (connection, agent):
            await folders.put(connection, "session", source)
            getting = asyncio.create_task(folders.get(connection, GetFolder("session"), target))
            await connection.until((tmp_path / "target.incoming/large").exists)
            agent.connection.close()
            with pytest.raises(Aborted):
                await getting

    asyncio.run(copy())
    assert os.listdir(target) == ["values"] and not (tmp_path / "target.incoming").exists()


def test_a_sender_hears_why_the_agent_could_not_write(source, monkeypatch):
    def full(reader, root):
        reader.has_more()
        raise OSError("the disk is full")

    monkeypatch.setattr(folders, "_write", full)

    async def copy():
        async with connected_to_an_agent() as (connection, _):
            with pytest.raises(Aborted, match="the disk is full"):
                await folders.put(connection, "session", source)

    asyncio.run(copy())
