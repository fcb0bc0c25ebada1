"""Every call to Ray. After the first, they are made on one thread, so the loop never waits."""

import contextlib
import logging
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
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
from kcoral_server.ray.nodes import ActorPlace, ActorSpec, Node, Placement

_T = TypeVar("_T")
_NODE = "ray.io/node-id"
_ACCELERATOR = "ray.io/accelerator-type"
_ACCELERATOR_RESOURCE = "accelerator_type:"


class RayApi:
    """A connection to a Ray cluster, whose methods return futures."""

    def __init__(self, address: str, config: AgentConfig) -> None:
        _connect(address)
        ray.cloudpickle.register_pickle_by_value(ray_actor)
        self._actor_class: Any = ray.remote(ray_actor.SlotActor)
        self._probe: Any = ray.remote(ray_actor.probe)
        self._config = config.encode()
        self._thread = ThreadPoolExecutor(1)

    def nodes(self) -> Future[list[Node]]:
        """List the nodes that are alive."""
        return self._thread.submit(lambda: [_node(each) for each in ray.nodes() if each["Alive"]])

    def probe(self, node: str) -> Future[NodeInfo]:
        """Ask a node what it has. This fails with `KCoralError` if it cannot run workers."""

        def submit() -> Any:
            task = self._probe.options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node))
            return task.remote(self._config)

        return self._call(submit, _read_node_info)

    def start(self, spec: ActorSpec) -> Placement:
        """Reserve what `spec` needs as a placement group, and start an actor in it.

        The group holds the slot, since Ray kills actors when their node is short of memory,
        whichever process has used it.
        """
        group = self._thread.submit(_make_group, spec) if spec.cpus or spec.gpus else None
        node = self._call(lambda: group.result().ready(), _read_group_node) if group else Future()
        actors: list[Any] = []

        def open_actor() -> Any:
            options = _options(spec, group and group.result())
            actors.append(self._actor_class.options(**options).remote())
            return actors[0].open.remote(self._config)

        def end() -> None:
            for actor in actors:
                ray.kill(actor)
            if group:
                ray.util.remove_placement_group(group.result())

        # The autoscaler would report the actor of a pending group as one that can never run.
        place = self._call(open_actor, _read_place, after=node if group else None)
        return Placement(node, place, lambda: self._thread.submit(end))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        ray.shutdown()

    def _call(
        self, submit: Callable[[], Any], read: Callable[[Any], _T], after: Future[Any] | None = None
    ) -> Future[_T]:
        """Run `submit`, and then `read` on its remote call's result, on the thread for Ray.

        It begins once `after` has succeeded.
        """
        outcome: Future[_T] = Future()

        def finish(answer: Future[Any]) -> None:
            try:
                outcome.set_result(read(answer.result()))
            except Exception as error:
                outcome.set_exception(error)

        def begin() -> None:
            try:
                if after:
                    after.result()
                submit().future().add_done_callback(lambda answer: self._run(finish, answer))
            except Exception as error:
                outcome.set_exception(error)

        if after:
            after.add_done_callback(lambda _: self._run(begin))
        else:
            self._run(begin)
        return outcome

    def _run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function on the thread for Ray, unless the connection has been closed."""
        with contextlib.suppress(RuntimeError):
            self._thread.submit(function, *arguments)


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


def _make_group(spec: ActorSpec) -> Any:
    bundle = {name: amount for name, amount in [("CPU", spec.cpus), ("GPU", spec.gpus)] if amount}
    return ray.util.placement_group([bundle], bundle_label_selector=[_selector(spec)])


def _options(spec: ActorSpec, group: Any) -> dict[str, Any]:
    """Ray's options for an actor. One that needs no CPU or GPU has no placement group."""
    options: dict[str, Any] = {"num_cpus": spec.cpus, "num_gpus": spec.gpus}
    if group:
        return options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
    strategy = _on(spec.on) if spec.on else "SPREAD"
    return options | {"scheduling_strategy": strategy, "label_selector": _selector(spec)}


def _read_group_node(group: Any) -> str:
    return str(ray.util.placement_group_table(group)["bundles_to_node_id"][0])


def _answer_line(answer: ray_actor.Answer) -> bytes:
    """The line that a node printed. Raises its error if there was none."""
    line, error = answer
    if not line:
        advice = "Install kcoral-jupyter in the Python that runs Ray there"
        raise KCoralError(f"{error}. {advice}" if "No module named" in error else error)
    return line


def _read_node_info(answer: ray_actor.Answer) -> NodeInfo:
    """Decode a probe's answer. The version is read first, as the rest may differ by release."""
    version = msgspec.json.decode(line := _answer_line(answer))["version"]
    if version != __version__:
        raise KCoralError(f"it has kcoral-jupyter {version}. Install {__version__} there")
    return msgspec.json.decode(line, type=NodeInfo)


def _read_place(opened: tuple[str, list[str], ray_actor.Answer]) -> ActorPlace:
    node, gpus, answer = opened
    return ActorPlace(node, gpus, msgspec.json.decode(_answer_line(answer), type=AgentEndpoint))
