"""The backend that `--ray` chooses."""

import dataclasses
from collections.abc import Callable

import zmq

from kcoral_jupyter import formatting
from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.link.admin import Device
from kcoral_server import session_store
from kcoral_server.backends.base import Allocation
from kcoral_server.ray.api import RayApi
from kcoral_server.ray.capacity import RayCapacity
from kcoral_server.ray.handshake import AgentConfig
from kcoral_server.ray.membership import Membership
from kcoral_server.ray.nodes import Node
from kcoral_server.ray.remote import RemoteAllocation
from kcoral_server.runner.spec_factory import NoSandbox
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.scheduling.slots import CPU
from kcoral_server.session_store import SessionDir
from kcoral_server.settings import Settings

_MAX_PER_GPU = 100  # Ray rounds a share to 1/10,000, so past this one more might fit.


class RayBackend:
    """The `Backend` for a Ray cluster, where each session has an actor and an agent."""

    def __init__(self, settings: Settings) -> None:
        assert settings.ray is not None
        if settings.gpus:
            raise UsageError("--gpus makes no sense with --ray: each node offers what Ray sees.")
        if settings.workers_per_gpu > _MAX_PER_GPU:
            raise UsageError(f"With --ray, --workers-per-gpu can be at most {_MAX_PER_GPU}.")
        self._settings = settings
        public_key, self._secret_key = zmq.curve_keypair()
        config = AgentConfig(public_key, dataclasses.replace(settings, log_dir=None, quotas=()))
        self._api = RayApi(settings.ray, config)
        planned = [Node.planned(*shape) for shape in settings.scale_to]
        self._membership = Membership(self._api, planned, self._on_node_left)
        self.capacity = RayCapacity(self._api, self._membership, settings)
        self._allocations: dict[str, tuple[Node, RemoteAllocation]] = {}

    async def start(self) -> None:
        """Find out what the cluster has. Call this before any other method."""
        await self._membership.start()
        if self._settings.device == "gpu" and self.warning:
            raise UsageError(
                f"{self.warning}. If its autoscaler can add some, name them with --scale-to. To "
                "serve its CPUs, use --device cpu."
            )

    @property
    def warning(self) -> str:
        if self._settings.device == "cpu" or self._membership.fitting(1, ""):
            return ""
        return "No GPU was found: the Ray cluster has none that can be used"

    def summary(self) -> list[str]:
        slots = formatting.counted(self._settings.workers_per_gpu, "slot")
        lines = [f"Ray at {self._settings.ray}"]
        for node in self._membership.alive:
            if node.problem:
                lines.append(f"Warning: {node.host} cannot be used: {node.problem}.")
            else:
                lines += [f"{node.host}: {gpu} ({slots})" for gpu in self._gpus(node)]
                lines += [f"{node.host}: Warning: {text}." for text in node.info.warnings]
                lines.append(f"{node.host}: {node.info.sandbox}")
        lines += [f"On demand: nodes with {node.host}" for node in self._membership.planned]
        if self.warning:
            lines.append(f"{self.warning}, so cells will run on the CPU.")
        return [*lines, f"CPU ({formatting.counted(self._cpu_slots(), 'slot')})"]

    def devices(self) -> list[Device]:
        """List the cluster's devices. Only a card that has a session on it has readings."""
        taken = self.capacity.taken()
        gauges = {
            gpu: gauge
            for _, allocation in self._allocations.values()
            for gpu, gauge in zip(allocation.gpus, allocation.gauges(), strict=True)
        }
        found = [
            gpu.device(node.host, self._settings.workers_per_gpu, taken[gpu], gauges.get(gpu))
            for node in self._membership.usable
            for gpu in self._gpus(node)
        ]
        return found or [Device("Ray", None, CPU, self._cpu_slots(), taken[CPU])]

    def check_sandbox(self, request: SlotRequest) -> None:
        if why := self.capacity.sandbox_problem(request):
            raise NoSandbox(why)

    def new_session_dir(self, owner: str, is_job: bool) -> SessionDir:
        return session_store.new(owner)

    def allocate(
        self, request: SlotRequest, session_dir: SessionDir, on_lost: Callable[[str], None]
    ) -> Allocation:
        reservation = self.capacity.reservation(request)

        def lose(reason: str) -> None:
            self._membership.check(reservation.node, timeout=0)
            on_lost(reason)

        allocation = RemoteAllocation(reservation.node.host, reservation.gpus, session_dir, lose)
        agent = reservation.agent
        allocation.connection.connect(agent.endpoint, self._secret_key, agent.key)
        allocation.open()
        self._allocations[session_dir.id] = reservation.node, allocation
        return allocation

    def forget(self, session_dir: SessionDir) -> None:
        self._allocations.pop(session_dir.id, None)

    def close(self) -> None:
        self._api.close()

    def _on_node_left(self, node: Node) -> None:
        """End the sessions on a node that Ray no longer has. Their agents do not depend on Ray."""
        for its_node, allocation in list(self._allocations.values()):
            if its_node is node:
                allocation.connection.lose("it has left the Ray cluster")

    def _cpu_slots(self) -> int:
        if self._membership.planned:
            return self._settings.num_workers
        cpus = sum(int(node.cpus) for node in self._membership.usable)
        return min(self._settings.num_workers, cpus)

    def _gpus(self, node: Node) -> list[Gpu]:
        return [] if self._settings.device == "cpu" else node.gpus
