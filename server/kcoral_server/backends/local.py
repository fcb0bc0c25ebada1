"""The backend that runs workers on the server's own machine."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from kcoral_jupyter import devices, formatting
from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.link.admin import Device
from kcoral_jupyter.link.packets import Gauge
from kcoral_server.backends.base import Allocation, Worker
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.pool import WorkerPool
from kcoral_server.runner.spec_factory import SpecFactory
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.scheduling.slots import CPU, Slots
from kcoral_server.session_store import SessionDir
from kcoral_server.settings import Settings

_OTHER_DEVICES = "Unless the session has --gpus 0, cells can use any other device that torch finds"


@dataclass
class _LocalAllocation:
    """An `Allocation` whose workers use the session's folder in place."""

    host: str
    gpus: list[Gpu]
    session_dir: SessionDir
    pool: WorkerPool
    is_job: bool

    def gauges(self) -> list[Gauge]:
        return [gpu.gauge() for gpu in self.gpus]

    def start(self, events: WorkerEvents) -> Worker:
        return self.pool.start(self.session_dir, events, self.is_job)

    def keep_backups(self, then: Callable[[str], None]) -> None:
        then("")

    def release(self, keep: bool, then: Callable[[], None]) -> None:
        then()


class LocalBackend:
    """The `Backend` for this machine's GPUs, or its CPU."""

    def __init__(self, settings: Settings) -> None:
        gpus, self.warning = devices.choose(settings.device, settings.gpus)
        self.capacity = Slots(
            gpus, settings.workers_per_gpu, settings.num_workers, lambda gpu: gpu.gauge().used
        )
        self._host = socket.gethostname()
        # NVML knows only NVIDIA's devices, and hiding those also hides AMD's from torch.
        hides_devices = bool(gpus) or settings.device == "cpu" or not settings.is_private
        if not hides_devices and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            self.warning += f". {_OTHER_DEVICES}"
        self._specs = SpecFactory(settings, hides_devices=hides_devices)
        self._pool = WorkerPool(self._specs, settings.spare_workers)

    def summary(self) -> list[str]:
        slots = self.capacity
        lines = [f"{gpu} ({formatting.counted(slots.per_gpu, 'slot')})" for gpu in slots.gpus]
        if self.warning and slots.gpus:
            lines.append(f"Warning: {self.warning}.")
        elif self.warning:
            lines.append(f"{self.warning}, so cells will run on the CPU.")
        if not slots.gpus:
            lines.append(f"CPU ({formatting.counted(slots.on_cpu, 'slot')})")
        return [*lines, self._specs.summary]

    def devices(self) -> list[Device]:
        slots = self.capacity
        found = [gpu.device(self._host, slots.per_gpu, slots.taken[gpu]) for gpu in slots.gpus]
        return found or [Device(self._host, None, CPU, slots.on_cpu, slots.taken[CPU])]

    def check_sandbox(self, request: SlotRequest) -> None:
        self._specs.check_sandbox(request.owner)

    def new_session_dir(self, owner: str, is_job: bool) -> SessionDir:
        return self._pool.new_session_dir(owner, is_job)

    def allocate(
        self, request: SlotRequest, session_dir: SessionDir, on_lost: Callable[[str], None]
    ) -> Allocation:
        gpus = self.capacity.gpus_of(request)
        return _LocalAllocation(self._host, gpus, session_dir, self._pool, bool(request.job))

    def forget(self, session_dir: SessionDir) -> None:
        self._pool.forget(session_dir)

    def close(self) -> None:
        self._pool.close()
