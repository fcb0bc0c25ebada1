"""Follow the cluster's membership, and find out which nodes can be used.

Each node is probed when it joins. Ray takes a frozen node for alive for a minute, so one that
is in doubt is probed again, and avoided until it answers.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from kcoral_jupyter.errors import KCoralError, describe
from kcoral_server import logs, tasks
from kcoral_server.ray.api import RayApi
from kcoral_server.ray.nodes import Node

_TIMEOUT = 10
_FIRST_TIMEOUT = 30
_RETRY = 30


class Membership:
    """The cluster's nodes, which are listed again every second, and the `planned` kinds."""

    def __init__(
        self, api: RayApi, planned: Iterable[Node], on_left: Callable[[Node], None]
    ) -> None:
        self.nodes = {node.id: node for node in planned}
        self._on_left = on_left
        self._api = api
        self._probes: dict[Node, asyncio.Task[None]] = {}
        self._fitting: dict[tuple[int, str], set[Node]] = {}

    async def start(self) -> None:
        """List and probe the nodes that there are, and from then on follow the changes."""
        await self._update()
        if self._probes:
            await asyncio.wait(self._probes.values(), timeout=_FIRST_TIMEOUT)
        tasks.spawn(self._follow())

    @property
    def alive(self) -> list[Node]:
        return [node for node in self.nodes.values() if not node.is_planned]

    @property
    def planned(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_planned]

    @property
    def usable(self) -> list[Node]:
        return [node for node in self.alive if not node.problem]

    def fitting(self, count: int, shape: str) -> set[Node]:
        """The nodes that could give a session `count` GPUs of this shape."""
        if (count, shape) not in self._fitting:
            self._fitting[count, shape] = {n for n in self.nodes.values() if n.fits(count, shape)}
        return self._fitting[count, shape]

    def is_overdue(self, node: Node) -> bool:
        """Whether a node is late in answering a probe."""
        return time.monotonic() >= node.answer_due

    def check(self, node: Node, timeout: float = _TIMEOUT) -> None:
        """Probe a node. If it has not answered after `timeout`, it is avoided until it does."""
        if node.is_planned or self.nodes.get(node.id) is not node:
            return
        node.answer_due = min(node.answer_due, time.monotonic() + timeout)
        if node not in self._probes:
            self._probes[node] = tasks.spawn(self._probe(node))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await self._update()
            except Exception:
                logs.internal_error()

    async def _update(self) -> None:
        """Take in Ray's list of nodes."""
        try:
            listed = {node.id: node for node in await self._api.nodes()}
        except Exception as error:
            logs.event("could not list Ray's nodes", error=describe(error))
            return
        self._fitting.clear()
        for node in self.alive:
            if node.id not in listed:
                del self.nodes[node.id]
                logs.event("node left", host=node.host)
                self._on_left(node)
        for node in listed.values():
            if node.id not in self.nodes:
                self._add(node)

    def _add(self, node: Node) -> None:
        if any(node.host == other.host for other in self.alive):
            node.host += f"-{node.id[:6]}"
        self.nodes[node.id] = node
        self.check(node, _FIRST_TIMEOUT)

    async def _probe(self, node: Node) -> None:
        """Record a node's answer to a probe, or plan another probe if there was none."""
        try:
            info = await self._api.probe(node.id)
        except KCoralError as error:
            if node.problem != str(error):
                logs.event("node cannot be used", host=node.host, reason=str(error))
            node.problem = str(error)
            tasks.later(_RETRY, self.check, node)
        except Exception:  # Ray could not run the probe, as happens on a node that is dying.
            tasks.later(2, self.check, node)
        else:
            if not node.is_probed:
                logs.event("node joined", host=node.host, gpus=node.gpu_count, sandbox=info.sandbox)
            node.update(info)
            node.answer_due = math.inf
        del self._probes[node]
        self._fitting.clear()
