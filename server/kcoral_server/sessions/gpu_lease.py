"""Connects sessions to the GPU leases. Each session has at most one claim."""

import time
from collections.abc import Callable, Hashable

from kcoral_jupyter.link import packets
from kcoral_jupyter.link.packets import Body, GpuUse
from kcoral_server.backends.base import Allocation
from kcoral_server.scheduling.leases import Claim, Leases
from kcoral_server.scheduling.scheduler import SlotRequest


class LeaseManager:
    """Keeps a server's `Leases`, and tells each session what becomes of its claim."""

    def __init__(self) -> None:
        self._leases = Leases()
        self._claimants: dict[Claim, SessionLease] = {}

    def add(self, claim: Claim, claimant: "SessionLease") -> None:
        self._leases.add(claim)
        self._claimants[claim] = claimant

    def remove(self, claim: Claim) -> None:
        self._leases.remove(claim)
        del self._claimants[claim]

    def step(self) -> None:
        """Grant what can be granted now."""
        for claim in self._leases.step(time.monotonic()):
            self._claimants[claim].on_change(claim)


class SessionLease:
    """One session's claim on its GPUs. The worker and the client are told what becomes of it.

    A job may have more `gpus` than it asked for, until its first lease chooses among them.
    """

    def __init__(
        self,
        lease_manager: LeaseManager,
        allocation: Allocation,
        request: SlotRequest,
        send_to_worker: Callable[[Body], None],
        send_to_client: Callable[[Body], None],
    ) -> None:
        self.gpus = allocation.gpus
        self._host = allocation.host
        self._request = request
        self._lease_manager = lease_manager
        self._send_to_worker = send_to_worker
        self._send_to_client = send_to_client
        self._claim: Claim | None = None
        self._worker_waits = False
        self._client_waits = False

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
            self._lease_manager.remove(self._claim)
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
            self._claim = Claim(what, choices, max(self._request.gpus, 1), alone, time.monotonic())
            self._lease_manager.add(self._claim, self)
        self._lease_manager.step()

    def on_change(self, claim: Claim) -> None:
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
