"""The cluster's nodes as the server knows them, and what it can ask of Ray. This is pure logic."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import KCoralError
from kcoral_server.ray.handshake import NodeInfo
from kcoral_server.scheduling.slots import matches_shape

_NOT_PROBED = NodeInfo("", [], "no answer yet")


@dataclass(eq=False)
class Node:
    """A node that is alive, or if `is_planned`, a kind that the autoscaler may start."""

    id: str
    host: str
    cpus: float
    gpu_count: int
    accelerator: str
    is_planned: bool = False
    gpus: list[Gpu] = field(default_factory=list)
    info: NodeInfo = _NOT_PROBED
    """The latest answer to a probe."""
    problem: str = ""
    """Why the node cannot run a worker."""
    answer_due: float = math.inf
    """The node is avoided from this time until it has answered."""

    def __post_init__(self) -> None:
        self.gpus = [self._declared(index) for index in range(self.gpu_count)]

    @classmethod
    def planned(cls, accelerator: str, gpu_count: int) -> "Node":
        """The kind of node that one `--scale-to` declares. Such a node is taken to have CPUs."""
        name = f"{gpu_count} x {accelerator}" if gpu_count else "no GPU"
        return cls(name, name, 1, gpu_count, accelerator, is_planned=True)

    @property
    def is_probed(self) -> bool:
        return self.info is not _NOT_PROBED

    def update(self, info: NodeInfo) -> None:
        """Take in a probe's answer."""
        self.info = info
        self.problem = ""
        # Ray may have been told of more cards than the driver lists. Those stay as declared, unless
        # the driver's list is irregular, so that Ray's numbers cannot be trusted.
        if len(info.gpus) >= self.gpu_count or any(not g or g.needs_uuid for g in info.gpus):
            known_to_ray = info.gpus[: self.gpu_count]
            self.gpus = [replace(gpu, node=self.id) for gpu in known_to_ray if gpu]

    def fits(self, count: int, shape: str) -> bool:
        """Whether the node could give a session `count` GPUs of this shape.

        Ray chooses among a node's cards, so each of them must do.
        """
        if self.problem or len(self.gpus) < count:
            return False
        if count > 1 and any(gpu.parent for gpu in self.gpus):
            return False  # A process that uses a MIG slice can use no other device.
        if not count:
            return self.cpus >= 1
        names = {gpu.name for gpu in self.gpus}
        return matches_shape(shape, self.accelerator) or all(
            matches_shape(shape, name) for name in names
        )

    def slots_to_free(self, count: int, may_stay: int, taken: Counter[Hashable]) -> int:
        """How many of the `taken` slots must be given up before a session can have `count` GPUs.

        On each of the session's cards, `may_stay` slots can remain taken.
        """
        return sum(sorted(max(taken[gpu] - may_stay, 0) for gpu in self.gpus)[:count])

    def gpu(self, name: str) -> Gpu:
        """Find a GPU by Ray's name for it, which is as in `CUDA_VISIBLE_DEVICES`."""
        name = self.info.aliases.get(name, name)
        for gpu in self.gpus:
            if gpu.is_named(name):
                return gpu
        if not name.isdecimal() or self.info.warnings or any(g.needs_uuid for g in self.gpus):
            raise KCoralError(
                f"the driver on {self.host} cannot use the device {name}. Start Ray there with "
                "the UUIDs of the others in CUDA_VISIBLE_DEVICES"
            )
        return self._declared(int(name))

    def _declared(self, index: int) -> Gpu:
        """A card that Ray was told of, and the driver has not described."""
        return Gpu(index, "", self.accelerator or "GPU", 0, node=self.id)


@dataclass(frozen=True)
class ActorSpec:
    """What an actor needs. An empty `on` or `accelerators` is any."""

    cpus: int = 0
    gpus: float = 0
    accelerators: frozenset[str] = frozenset()
    not_on: frozenset[str] = frozenset()
    on: str = ""
