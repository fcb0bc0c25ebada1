"""The cluster's capacity: a request that is next in line waits for it in Ray.

Ray has no priorities, so of the requests that want the same nodes only the first is sent to Ray.

The scheduler calls `take` for each queued request, several times a second, and `take` cannot wait.
So each call moves a request at most one step along:

    nothing asked ──▶ Placement ──▶ Reservation
          ▲               │
          └───────────────┘  the actor failed, came up on the wrong node, or the request is no
                             longer first in line
"""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import KCoralError, describe
from kcoral_server import logs
from kcoral_server.ray.api import Placement, RayApi
from kcoral_server.ray.handshake import AgentEndpoint
from kcoral_server.ray.membership import Membership
from kcoral_server.ray.nodes import ActorSpec, Node
from kcoral_server.runner.spec_factory import NoSandbox
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.scheduling.slots import CPU, JOB, Slots, describe_gpus, is_enough
from kcoral_server.settings import Settings
from kcoral_server.tokens import OPERATOR

_ATTEMPTS = 3


@dataclass(eq=False)
class Reservation:
    """A slot whose agent is up. A job may borrow the GPUs of its owner's session, its `lender`."""

    node: Node
    gpus: list[Gpu]
    agent: AgentEndpoint
    end: Callable[[], object]
    lender: "Reservation | None"
    slots: int
    """How many slots the reservation has on each of its GPUs."""
    users: int = 1

    def release(self) -> None:
        """Drop one use of the slot, and give it back to Ray after the last.

        A lender's slot stays until its jobs end, or Ray would give their GPUs to another.
        """
        self.users -= 1
        if not self.users:
            self.end()
            if self.lender:
                self.lender.release()


class RayCapacity:
    """The `Capacity` of a Ray cluster."""

    def __init__(self, api: RayApi, membership: Membership, settings: Settings) -> None:
        self.reservations: dict[SlotRequest, Reservation] = {}
        self._api = api
        self._membership = membership
        self._settings = settings
        self._pending: dict[SlotRequest, Placement] = {}
        self._failures: dict[SlotRequest, list[str]] = {}

    def choices(self, request: SlotRequest) -> set[Hashable]:
        if lender := self._lender(request):
            return {lender}
        allowed = self._allowed(request)
        if allowed and not request.gpus:  # These are counted for the cluster, not for each node.
            return {JOB if request.job else CPU}
        return {*allowed}

    def sandbox_problem(self, request: SlotRequest) -> str:
        """Why a request may use none of the live nodes that fit it, or "".

        The autoscaler is not waited for then, as it would only add more nodes like those.
        """
        alive = {node for node in self._fitting(request) if not node.is_planned}
        if not alive or alive & self._allowed(request):
            return ""
        node = min(alive, key=lambda each: each.host)
        return f"on the node {node.host}, {node.info.sandbox_problem}"

    def withheld_by(self, request: SlotRequest, among: set[Hashable]) -> set[Hashable]:
        """A request for whole cards keeps, of the nodes with no room, only the nearest to it.

        That node gets no new session, so the request is not starved, and the others stay in use.
        """
        if request.gpus < 2 or not among:
            return among
        full = {node: n for node, n in self._full_nodes(request).items() if node in among}
        is_overdue = self._membership.is_overdue
        nearest_first = sorted(full, key=lambda node: (is_overdue(node), full[node]))
        return among.difference(nearest_first[1:])

    def describe(self, in_detail: bool) -> str:
        nodes = self._membership.nodes.values()
        has_gpus = self._settings.device != "cpu"
        usable = [node for node in nodes if has_gpus and node.gpus and not node.problem]
        text = describe_gpus((gpu for node in usable for gpu in node.gpus), in_detail)
        if len(usable) > 1:
            text += f", with at most {max(node.gpu_count for node in usable)} on one node"
        if any(gpu.parent for node in usable for gpu in node.gpus):
            text += ". A node with MIG slices gives a session only one device"
        broken = [node for node in self._membership.alive if node.problem][:3]
        return text + "".join(f". {node.host} cannot be used: {node.problem}" for node in broken)

    def take(self, request: SlotRequest, among: set[Hashable]) -> bool:
        """Start, replace or collect a request's actor. Returns whether the request can start.

        That is also true of a request that has failed for good, so that `reservation` can say why.
        """
        if request.is_ready and self.sandbox_problem(request):
            return True
        failures = self._failures.get(request)
        if failures and (len(failures) >= _ATTEMPTS or not self.choices(request)):
            return True
        spec = self._spec_for(request, among) if among else None
        pending = self._pending.get(request)
        if spec and pending and pending.place.done():
            try:
                return self._reserve(request, pending, spec)
            except KCoralError as error:
                self._on_failure(request, str(error))
                return False
        if pending and not self._still_fits(pending, spec):
            self._api.end(self._pending.pop(request))
        elif pending and time.monotonic() > pending.slow_from:
            pending.slow_from = float("inf")
            self._check_idle_nodes(request)
        if spec and request not in self._pending:
            self._pending[request] = Placement(self._api, spec)
        return False

    def release(self, request: SlotRequest) -> None:
        self._failures.pop(request, None)
        if pending := self._pending.pop(request, None):
            self._api.end(pending)
        if reservation := self.reservations.pop(request, None):
            reservation.release()

    def reservation(self, request: SlotRequest) -> Reservation:
        """The actor of a request that was taken. Raises if Ray could not place it."""
        if request not in self.reservations:
            if why := self.sandbox_problem(request):
                raise NoSandbox(why)
            raise KCoralError(f"Ray could not place it: {self._failures[request][-1]}.")
        return self.reservations[request]

    def taken(self) -> Counter[Hashable]:
        """The slots in use on each GPU and on `CPU`. A request for several GPUs has them whole."""
        taken = Counter[Hashable]()
        for request, reservation in self.reservations.items():
            if not request.gpus:
                taken[JOB if request.job else CPU] += 1
            elif not reservation.lender:
                taken.update(dict.fromkeys(reservation.gpus, reservation.slots))
        return taken

    def model(self, copies: Mapping[SlotRequest, SlotRequest]) -> Slots:
        """The cluster as if it were one machine, which is near enough for an estimate."""
        gpus = [gpu for node in self._membership.usable for gpu in node.gpus]
        model = Slots(gpus, self._settings.workers_per_gpu, self._settings.num_workers)
        for original, twin in copies.items():
            held = self.reservations.get(original)
            places: list[Hashable] = [*held.gpus] * held.slots if held else []
            model.hold(twin, places or [JOB if twin.job else CPU])
        return model

    def _allowed(self, request: SlotRequest) -> set[Node]:
        """The nodes that fit a request, and may run its owner's code."""
        is_trusted = request.owner == OPERATOR
        return {n for n in self._fitting(request) if is_trusted or not n.info.sandbox_problem}

    def _fitting(self, request: SlotRequest) -> set[Node]:
        """The nodes that could ever take a request. Ray chooses the card, so each must do."""
        if request.gpus and self._settings.device == "cpu":
            return set()
        nodes = self._membership.fitting(request.gpus, request.shape)
        if not (request.memory or request.capability):
            return nodes
        return {node for node in nodes if all(is_enough(gpu, request) for gpu in node.gpus)}

    def _slots_each(self, request: SlotRequest) -> int:
        """The slots that a request takes on each GPU. Ray knows no memory, only such shares."""
        per_gpu = self._settings.workers_per_gpu
        if request.gpus > 1:
            return per_gpu
        if not request.memory:
            return 1
        sizes = (gpu.memory for node in self._fitting(request) for gpu in node.gpus)
        return math.ceil(per_gpu * request.memory / min(sizes, default=request.memory))

    def _lender(self, request: SlotRequest) -> Reservation | None:
        """The reservation whose GPUs a job can borrow, if its owner has one that fits.

        A job that waited for a slot might wait for ever on the notebook that runs it.
        """
        if not (request.job and request.gpus):
            return None
        for other, reservation in self.reservations.items():
            is_own = other.owner == request.owner and not other.job and other.status == "active"
            if is_own and other.gpus >= request.gpus and reservation.node.fits(1, request.shape):
                return reservation
        return None

    def _full_nodes(self, request: SlotRequest) -> dict[Node, int]:
        """The nodes where our sessions leave a request no room, with the slots that are in its way.

        Ray and its autoscaler see only a node's sum of free GPU, which may be parts of cards.
        """
        taken = self.taken()
        may_stay = self._settings.workers_per_gpu - self._slots_each(request)
        return {
            node: slots
            for node in self._membership.alive
            if (slots := node.slots_to_free(request.gpus, may_stay, taken))
        }

    def _still_fits(self, pending: Placement, spec: ActorSpec | None) -> bool:
        """Whether an actor is still what `spec` asks for, or is starting on a node that will do."""
        if spec is None or spec.on or pending.node not in self._membership.nodes:
            return spec == pending.spec
        return pending.node not in spec.not_on

    def _spec_for(self, request: SlotRequest, among: set[Hashable]) -> ActorSpec | None:
        """What to ask of Ray for a request, or None while it must wait for a limit of ours."""
        membership = self._membership
        settings = self._settings
        if lender := self._lender(request):
            has_room = lender.users <= settings.workers_per_gpu
            return ActorSpec(on=lender.node.id) if has_room else None
        # A program with no GPU asks Ray for nothing, but must still keep off a node with no CPUs.
        allowed = among if request.gpus else self._allowed(request)
        full = self._full_nodes(request)
        not_on = frozenset(
            node.id
            for node in membership.alive
            if node.gpu_count >= request.gpus
            and (node not in allowed or node in full or membership.is_overdue(node))
        )
        if not request.gpus:
            is_free = self.taken()[JOB if request.job else CPU] < settings.num_workers
            # The autoscaler adds no node for an actor that asks for nothing.
            needs_cpu = not request.job or allowed.isdisjoint(membership.alive)
            return ActorSpec(cpus=int(needs_cpu), not_on=not_on) if is_free else None
        # By type, and not by node, so that the autoscaler can tell what to add.
        types = frozenset(node.accelerator for node in among if isinstance(node, Node))
        share = self._slots_each(request) / settings.workers_per_gpu
        is_particular = request.shape or request.memory or request.capability
        return ActorSpec(
            gpus=request.gpus if request.gpus > 1 else share,
            accelerators=types if is_particular and all(types) else frozenset(),
            not_on=not_on,
        )

    def _reserve(self, request: SlotRequest, pending: Placement, spec: ActorSpec) -> bool:
        """Make a reservation of an actor that has come up. Returns whether that was done.

        An actor on the wrong node is cancelled, and one on a node that is not yet probed waits.
        """
        if error := pending.place.exception():
            raise KCoralError(describe(error).partition("\n")[0].rstrip("."))
        node = self._membership.nodes.get(pending.node)
        if node is None or node.id in spec.not_on or spec.on != pending.spec.on:
            self._api.end(self._pending.pop(request))
            return False
        if not node.is_probed:
            return False
        if lender := self._lender(request):
            lender.users += 1
        gpus = lender.gpus[: request.gpus] if lender else list(map(node.gpu, pending.gpus))
        slots = round(min(pending.spec.gpus, 1) * self._settings.workers_per_gpu)
        agent = pending.place.result()
        end = functools.partial(self._api.end, pending)
        self.reservations[request] = Reservation(node, gpus, agent, end, lender, slots)
        del self._pending[request]
        return True

    def _on_failure(self, request: SlotRequest, reason: str) -> None:
        """Give up a request's actor, and avoid its node until a probe can run there."""
        logs.event("Ray could not start a session", session=request.id, reason=reason)
        self._failures.setdefault(request, []).append(reason)
        pending = self._pending.pop(request)
        self._api.end(pending)
        if node := self._membership.nodes.get(pending.node):
            self._membership.check(node, timeout=0)
        self._check_idle_nodes(request)

    def _check_idle_nodes(self, request: SlotRequest) -> None:
        """Probe the nodes that could take a request, and have no session.

        Ray may have sent the actor to a frozen node, where no heartbeat of ours would tell.
        """
        in_use = {reservation.node for reservation in self.reservations.values()}
        for node in self._membership.fitting(request.gpus, request.shape) - in_use:
            self._membership.check(node)
