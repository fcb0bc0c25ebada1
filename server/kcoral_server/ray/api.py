"""Every call to Ray. After the first, they are made in order on one thread, as each may block."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import msgspec
import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from kcoral_jupyter.errors import KCoralError, UsageError
from kcoral_jupyter.version import __version__
from kcoral_server.ray import actor as ray_actor
from kcoral_server.ray.handshake import AgentConfig, AgentEndpoint, NodeInfo
from kcoral_server.ray.nodes import ActorSpec, Node

_SLOW = 5
_NODE = "ray.io/node-id"
_ACCELERATOR = "ray.io/accelerator-type"
_ACCELERATOR_RESOURCE = "accelerator_type:"


class RayApi:
    """A connection to a Ray cluster."""

    def __init__(self, address: str, config: AgentConfig) -> None:
        _connect(address)
        ray.cloudpickle.register_pickle_by_value(ray_actor)
        self._actor_class: Any = ray.remote(ray_actor.SlotActor)
        self._probe: Any = ray.remote(ray_actor.probe)
        self._config = config.encode()
        self._thread = ThreadPoolExecutor(1)

    async def nodes(self) -> list[Node]:
        """List the nodes that are alive."""
        return [_node(each) for each in await self._call(ray.nodes) if each["Alive"]]

    async def probe(self, node: str) -> NodeInfo:
        """Ask a node what it has. Raises `KCoralError` if it cannot run workers."""
        options = {"num_cpus": 0, "max_retries": 0, "scheduling_strategy": _on(node)}
        answer = await self._get(lambda: self._probe.options(**options).remote(self._config))
        line = _answer_line(answer)
        version = msgspec.json.decode(line)["version"]  # The rest may differ by release.
        if version != __version__:
            raise KCoralError(f"it has kcoral-jupyter {version}. Install {__version__} there")
        return msgspec.json.decode(line, type=NodeInfo)

    async def place(self, placement: "Placement") -> AgentEndpoint:
        """Reserve what a placement needs as a placement group, and start an actor in the group.

        The group holds the slot, since Ray kills actors when their node is short of memory,
        whichever process has used it.
        """
        spec = placement.spec
        group = None

        def make_group() -> Any:
            amounts = {"CPU": spec.cpus, "GPU": spec.gpus}
            bundle = {name: amount for name, amount in amounts.items() if amount}
            made = ray.util.placement_group([bundle], bundle_label_selector=[_selector(spec)])
            placement.undo.callback(ray.util.remove_placement_group, made)
            return made

        def open_actor() -> Any:
            actor = self._actor_class.options(**_options(spec, group)).remote()
            placement.undo.callback(ray.kill, actor)
            return actor.open.remote(self._config)

        if spec.cpus or spec.gpus:
            group = await self._call(make_group)
            # The autoscaler would report the actor of a pending group as one that can never run.
            await self._get(group.ready)
            table = await self._call(ray.util.placement_group_table, group)
            placement.node = table["bundles_to_node_id"][0]
        node, placement.gpus, answer = await self._get(open_actor)
        agent = msgspec.json.decode(_answer_line(answer), type=AgentEndpoint)
        placement.node = node
        return agent

    def end(self, placement: "Placement") -> None:
        """End an actor and free its resources, whether they are pending or granted."""
        placement.place.cancel()
        self._thread.submit(placement.undo.close)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        ray.shutdown()

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def _get(self, submit: Callable[[], Any]) -> Any:
        """Make a remote call, and wait for its result without occupying the thread."""
        return await asyncio.wrap_future(await self._call(lambda: submit().future()))


class Placement:
    """An actor that Ray has been asked for, with the resources that are reserved for it."""

    def __init__(self, api: RayApi, spec: ActorSpec) -> None:
        self.spec = spec
        self.node = ""
        """Where Ray has reserved the resources or started the actor, if it has."""
        self.gpus: list[str] = []
        """Ray's names for the actor's GPUs, once `place` is done."""
        self.slow_from = time.monotonic() + _SLOW
        self.undo = contextlib.ExitStack()
        """Only Ray's thread touches this, so an `end` comes after whatever it must undo."""
        self.place = asyncio.create_task(api.place(self))


def _connect(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. The "
            "server must run on one of its nodes, with the same Ray and Python, and with the "
            "cluster's token in ~/.ray/auth_token."
        ) from None


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing listens.

    Ray would try for minutes, or for some addresses start a cluster of its own.
    """
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise UsageError(
            f"--ray {address!r} is neither `auto` nor the head's HOST:PORT, such as 10.0.0.1:6379."
        ) from None
    except OSError as error:
        raise UsageError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Give the address "
            "that `ray start --head` printed."
        ) from None


def _node(listed: dict[str, Any]) -> Node:
    """Read one entry of `ray.nodes()`."""
    is_named = listed["NodeName"] != listed["NodeManagerAddress"]
    host = listed["NodeName" if is_named else "NodeManagerHostname"]
    resources = listed["Resources"]
    types = (name for name in resources if name.startswith(_ACCELERATOR_RESOURCE))
    label = listed["Labels"].get(_ACCELERATOR)
    accelerator = label or next(types, "").removeprefix(_ACCELERATOR_RESOURCE)
    cpus = resources.get("CPU", 0)
    gpus = int(resources.get("GPU", 0))
    return Node(listed["NodeID"], host, cpus, gpus, accelerator)


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _selector(spec: ActorSpec) -> dict[str, str]:
    """The nodes that an actor may run on, as Ray's label selector."""
    selector = {}
    if spec.accelerators:
        selector[_ACCELERATOR] = f"in({','.join(sorted(spec.accelerators))})"
    if spec.not_on:
        selector[_NODE] = f"!in({','.join(sorted(spec.not_on))})"
    return selector


def _options(spec: ActorSpec, group: Any) -> dict[str, Any]:
    """Ray's options for an actor. One that needs no CPU or GPU has no placement group."""
    options: dict[str, Any] = {"num_cpus": spec.cpus, "num_gpus": spec.gpus}
    if group:
        return options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
    strategy = _on(spec.on) if spec.on else "SPREAD"
    return options | {"scheduling_strategy": strategy, "label_selector": _selector(spec)}


def _answer_line(answer: ray_actor.Answer) -> bytes:
    """The line that a node printed. Raises the node's error if there was none."""
    line, error, is_installed = answer
    if not line:
        advice = f"Install kcoral-jupyter {__version__} in the Python that runs Ray there"
        raise KCoralError(error if is_installed else f"{error}. {advice}")
    return line
