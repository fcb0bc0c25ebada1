"""What Ray's actor runs on a node. It reads an `AgentConfig`, and prints one line of answer."""

import asyncio
import os
import signal
import sys

import msgspec
import zmq

from kcoral_jupyter import devices
from kcoral_jupyter.version import __version__
from kcoral_server import tasks
from kcoral_server.ray.agent import Agent
from kcoral_server.ray.handshake import AgentConfig, AgentEndpoint, NodeInfo
from kcoral_server.runner.spec_factory import SpecFactory


def probe(config: AgentConfig) -> None:
    """Print what this node has.

    Ray counts a MIG card as one GPU, its first slice, unless it was given the slices' UUIDs.
    """
    found = devices.discover()
    names = found.names()
    gpus = [next(iter(found.named(name)), None) for name in names]
    specs = SpecFactory(config.settings)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    aliases = dict(zip(listed, names, strict=True)) if len(listed) == len(names) else {}
    warnings = found.problems(names)
    _answer(NodeInfo(__version__, gpus, specs.summary, warnings, aliases, specs.sandbox_problem))


def serve(config: AgentConfig, address: str) -> None:
    """Print where an agent listens, and run it until the server hangs up.

    Standard input closes when the actor ends. That stops only an agent that the server has not
    reached, since Ray also ends actors when some other process has filled the node's memory.
    """
    if os.fork():  # Ray kills an actor's own children outright, and they could not tidy up.
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Or workers inherit Ray's block on SIGINT.
    devices.discover()  # Starts NVML, for the gauges.
    _run_agent(config, address)


@tasks.entry_point
async def _run_agent(config: AgentConfig, address: str) -> None:
    loop = asyncio.get_running_loop()
    public_key, secret_key = zmq.curve_keypair()
    agent = Agent(SpecFactory(config.settings))

    def on_actor_end() -> None:
        loop.remove_reader(sys.stdin.fileno())
        if not agent.connection.has_met_peer:
            agent.connection.close()

    loop.add_reader(sys.stdin.fileno(), on_actor_end)
    endpoint = agent.connection.listen(address, secret_key, config.server_key)
    try:
        _answer(AgentEndpoint(endpoint, public_key))
    except BrokenPipeError:
        on_actor_end()
    await agent.run()


def _answer(answer: NodeInfo | AgentEndpoint) -> None:
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.write(msgspec.json.encode(answer) + b"\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["survey"]:  # A server of any release reads `version` in the answer.
            probe(AgentConfig.decode(sys.stdin.buffer.readline()))
        case ["serve", address]:
            serve(AgentConfig.decode(sys.stdin.buffer.readline()), address)
