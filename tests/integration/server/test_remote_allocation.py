"""A real agent and worker, joined to the server's end of them on loopback. No Ray runs here."""

import asyncio
import contextlib

import pytest
import zmq

from kcoral_jupyter.link import packets
from kcoral_jupyter.link.jupyter import Message
from kcoral_server import session_store
from kcoral_server.ray.agent import Agent
from kcoral_server.ray.remote import RemoteAllocation
from kcoral_server.runner.spec_factory import SpecFactory
from kcoral_server.settings import Settings

LINES = 3000
FLOOD = f"""
open("result", "w").close()
for _ in range({LINES}):
    print("x" * 9999)
"""


class Events:
    def __init__(self):
        self.printed = 0
        self.is_ready = False
        self.exit = asyncio.Future()

    def on_text(self, name, parent, text):
        self.printed += text.count("x")

    def on_message(self, body, payload):
        self.is_ready |= isinstance(body, packets.Ready)

    def on_exit(self, reason, stack):
        self.exit.set_result(reason)


@pytest.fixture
def session_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("KCORAL_HOME", str(tmp_path))
    context = zmq.Context()  # A context has one address for ZAP, which each test's agent binds.
    monkeypatch.setattr(zmq.Context, "instance", lambda: context)
    (made := session_store.new("ann")).open()
    yield made
    context.destroy(0)


@contextlib.asynccontextmanager
async def allocated(session_dir, on_lost=pytest.fail):
    server_keys, agent_keys = (zmq.curve_keypair() for _ in range(2))
    agent = Agent(SpecFactory(Settings()))
    endpoint = agent.connection.listen("127.0.0.1", agent_keys[1], server_keys[0])
    serving = asyncio.create_task(agent.run())
    allocation = RemoteAllocation("box", [], session_dir, on_lost)
    allocation.connection.connect(endpoint, server_keys[1], agent_keys[0])
    allocation.open()
    yield allocation, agent
    released = asyncio.Event()
    allocation.release(True, released.set)
    await released.wait()
    await serving


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def started(allocation):
    worker = allocation.start(events := Events())
    worker.send(packets.Assign("", True), ())
    await until(lambda: events.is_ready)
    return worker, events


async def flood_while_paused(worker, agent):
    worker.pause_output(True)
    cell = Message.new("execute_request", {"code": FLOOD, "silent": False})
    worker.send(packets.Jupyter("shell"), cell.frames())
    await until(lambda: any(not s.has_room for s in agent.connection.streams.by_number.values()))


def test_paused_output_waits_on_the_node_and_none_is_lost(session_dir):
    async def test():
        async with allocated(session_dir) as (allocation, agent):
            worker, events = await started(allocation)
            await flood_while_paused(worker, agent)
            assert events.printed == 0
            worker.pause_output(False)
            await until(lambda: events.printed == LINES * 9999)
            worker.kill("was stopped")
            await events.exit

    asyncio.run(test())


def test_a_paused_worker_can_be_killed_and_its_files_come_back(session_dir):
    async def test():
        async with allocated(session_dir) as (allocation, agent):
            worker, events = await started(allocation)
            await flood_while_paused(worker, agent)
            worker.kill("was tired")
            assert await events.exit == "was tired"
            assert events.printed < LINES * 9999

    asyncio.run(test())
    assert (session_dir.files / "result").exists()


def test_a_worker_that_is_killed_before_the_folder_arrives_can_be_replaced(session_dir):
    async def test():
        async with allocated(session_dir) as (allocation, _):
            allocation.start(events := Events()).kill("was not needed")
            assert await events.exit == "was not needed"
            worker, events = await started(allocation)
            worker.kill("has run")
            assert await events.exit == "has run"

    asyncio.run(test())


def test_a_lost_node_leaves_the_final_save_as_a_backup(session_dir):
    (session_dir.worker_dir / "values").write_bytes(b"")
    losses = []

    async def test():
        async with allocated(session_dir, losses.append) as (allocation, agent):
            _, events = await started(allocation)
            agent.connection.close()
            assert await events.exit == "was lost with the node box"

    asyncio.run(test())
    assert losses == ["The node box was lost: the connection to it broke."]
    assert not session_dir.has_values and session_dir.backup_age is not None
