"""One machine's capacity: some slots on each GPU, and some with none. This is pure logic."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from kcoral_jupyter import formatting
from kcoral_jupyter.devices import Gpu
from kcoral_server.scheduling.scheduler import SlotRequest

CPU = "CPU"
JOB = "job"


def matches_shape(shape: str, name: str) -> bool:
    """Whether a GPU's name fits a `--gpu-shape`, as "Tesla P100-PCIE-16GB" fits "tesla-p100"."""
    shape, name = (re.sub(r"[\s_-]+", "-", each.strip().casefold()) for each in (shape, name))
    return shape in name


def is_enough(gpu: Gpu, request: SlotRequest) -> bool:
    """Whether a GPU has the memory and the compute capability that a request asks for."""
    return gpu.memory >= request.memory and _capability(gpu) >= request.capability


def _capability(gpu: Gpu) -> int:
    return int(re.sub(r"\D", "", gpu.arch or "") or 0)


def describe_gpus(gpus: Iterable[Gpu], in_detail: bool) -> str:
    """Count GPUs by name, as in "2 x NVIDIA H100 and 1 x Tesla P100"."""

    def described(gpu: Gpu) -> str:
        if not in_detail:
            return gpu.name
        if not gpu.memory:
            return f"{gpu.name} (not yet seen)"
        return f"{gpu.name} ({gpu.memory // 10**8 / 10} GB, capability {_capability(gpu) / 10})"

    counts = Counter(map(described, gpus)).items()
    return formatting.listed(f"{count} x {name}" for name, count in counts) or "none"


@dataclass
class Slots:
    """The `Capacity` of one machine.

    Jobs have as many slots again, so that a notebook can run a program on a full server. A job is
    bound to no GPU here, since it is the lease that gives it one. `memory_used` reads how
    much of a GPU's memory is in use now, by anyone.
    """

    gpus: list[Gpu]
    per_gpu: int
    on_cpu: int
    memory_used: Callable[[Gpu], int] = lambda gpu: 0
    taken: Counter[Hashable] = field(default_factory=Counter)
    _declared: Counter[Hashable] = field(default_factory=Counter)
    """The memory that the requests in each place have asked for."""
    _held: dict[SlotRequest, list[Hashable]] = field(default_factory=dict)

    def choices(self, request: SlotRequest) -> set[Hashable]:
        fitting = self._fitting(request)
        if len(fitting) < request.gpus:
            return set()
        if request.job:
            return {JOB}
        return {*fitting} or {CPU}

    def describe(self, in_detail: bool) -> str:
        has_slices = any(gpu.parent for gpu in self.gpus)
        note = ". A MIG slice can only be used alone" if has_slices else ""
        return describe_gpus(self.gpus, in_detail) + note

    def take(self, request: SlotRequest, among: set[Hashable]) -> bool:
        every: list[Hashable] = [*self._fitting(request), CPU, JOB]
        free = [each for each in every if each in among and self.taken[each] < self._size(each)]
        free = [each for each in free if self._has_memory(each, request)]
        count = 1 if request.job else max(request.gpus, 1)
        if len(free) < count:
            return False
        if gpus := [each for each in free if isinstance(each, Gpu)]:
            free = [*self._best_first(gpus)]
        self.hold(request, free[:count])
        return True

    def hold(self, request: SlotRequest, places: list[Hashable]) -> None:
        """Give a request a slot in each of these places, and its memory there."""
        self._held[request] = places
        self.taken.update(places)
        self._declared.update(dict.fromkeys(places, request.memory))

    def model(self, copies: Mapping[SlotRequest, SlotRequest]) -> "Slots":
        model = Slots(self.gpus, self.per_gpu, self.on_cpu)
        for original, twin in copies.items():
            model.hold(twin, self._held[original])
        return model

    def withheld_by(self, request: SlotRequest, among: set[Hashable]) -> set[Hashable]:
        return among

    def release(self, request: SlotRequest) -> None:
        self.taken.subtract(places := self._held.pop(request, []))
        self._declared.subtract(dict.fromkeys(places, request.memory))

    def gpus_of(self, request: SlotRequest) -> list[Gpu]:
        """The GPUs of an active request. For a job, all that its lease may choose from."""
        if request.job:
            return self._best_first(self._fitting(request))
        return [gpu for gpu in self.gpus if gpu in self._held[request]]

    def _fitting(self, request: SlotRequest) -> list[Gpu]:
        """The GPUs that a request could use.

        A process that uses a MIG slice can use no other device.
        """
        usable = (gpu for gpu in self.gpus if request.gpus == 1 or not gpu.parent)
        fitting = (gpu for gpu in usable if request.gpus and matches_shape(request.shape, gpu.name))
        return [gpu for gpu in fitting if is_enough(gpu, request)]

    def _best_first(self, gpus: list[Gpu]) -> list[Gpu]:
        """Order GPUs by the free memory that a newcomer could expect.

        The sessions on a GPU may not have taken their memory yet, so each counts for a share.
        """

        def rank(gpu: Gpu) -> tuple[float, int]:
            free = gpu.memory - self.memory_used(gpu)
            return -free / (self.taken[gpu] + 1), self.taken[gpu]

        return sorted(gpus, key=rank)

    def _has_memory(self, place: Hashable, request: SlotRequest) -> bool:
        return not isinstance(place, Gpu) or self._declared[place] + request.memory <= place.memory

    def _size(self, place: Hashable) -> int:
        """How many slots a GPU, `CPU` or `JOB` has."""
        if place == JOB:
            return self.per_gpu * len(self.gpus) or self.on_cpu
        return self.on_cpu if place == CPU else self.per_gpu
