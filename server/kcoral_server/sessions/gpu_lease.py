"""Connects a session to the GPU leases, where it has at most one claim."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.packets import Body, GpuUse
from kcoral_server.scheduling.leases import Claim, Leases
from kcoral_server.scheduling.scheduler import SlotRequest


@dataclass
class SessionLease:
    """One session's claim on its GPUs. The worker and the client are told what becomes of it.

    A job may have more `gpus` than it asked for, until its first lease chooses among them.
    """

    gpus: list[Gpu]
    _host: str
    _request: SlotRequest
    _leases: Leases
    _send_to_worker: Callable[[Body], None]
    _send_to_client: Callable[[Body], None]
    _claim: Claim | None = None
    _worker_waits: bool = False
    _client_waits: bool = False

    @property
    def visible_devices(self) -> str:
        """The worker's `CUDA_VISIBLE_DEVICES`, which is empty until its GPUs are chosen."""
        chosen = self.gpus if len(self.gpus) == self._request.gpus else []
        return ",".join(gpu.cuda_name for gpu in chosen)

    def request_use(self, use: GpuUse, *, worker_waits: bool = False) -> None:
        """Replace the claim with one for `use`.

        A cell that finds its GPU free costs no message at all.
        """
        if self._claim:
            self._leases.remove(self._claim)
        self._claim = None
        self._worker_waits |= worker_waits
        self._report_wait("")
        if use == "none":
            self._resume_worker()
        else:
            # With no GPU, jobs run side by side, and only a cell that asks has the CPU alone.
            alone = use == "exclusive" and bool(self.gpus or not self._request.job)
            what = self._request.job or ("an --exclusive cell" if alone else "a cell")
            choices: list[Hashable] = [*self.gpus] or [self._host]
            count = max(self._request.gpus, 1)
            self._claim = Claim(what, choices, count, alone, time.monotonic(), self._on_change)
            self._leases.add(self._claim)
        self._leases.step(time.monotonic())

    def _on_change(self, claim: Claim) -> None:
        """Resume the worker if the claim is granted. Otherwise hold it, and tell the client why."""
        if claim.granted:
            self.gpus = [gpu for gpu in self.gpus if gpu in claim.granted]
            self._resume_worker()
        else:
            self._worker_waits = True
            self._send_to_worker(packets.Lease(False, ""))
        if other := claim.blocker:
            device = "GPU" if self.gpus else "CPU"
            verb = "is running" if other.granted else "is next"
            self._report_wait(f"Waiting for the {device}: {other.what} of another session {verb}.")
        else:
            self._report_wait("")

    def _resume_worker(self) -> None:
        if self._worker_waits:
            self._worker_waits = False
            self._send_to_worker(packets.Lease(True, self.visible_devices))

    def _report_wait(self, reason: str) -> None:
        """Tell the client why it waits. An empty reason ends the wait."""
        if reason or self._client_waits:
            self._client_waits = bool(reason)
            self._send_to_client(packets.Waiting(reason))
