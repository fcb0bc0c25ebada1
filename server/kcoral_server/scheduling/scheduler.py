"""The queue. This is pure logic, with a clock that is handed to it.

    queued ──▶ active ──▶ released, expired or failed
       └─────▶ cancelled

The order is priority, then arrival. A request that must wait keeps what it needs from those
behind it, so one for several GPUs is never starved, and one for another shape is not held up.
"""

import copy
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.link.admin import DEFAULT_PRIORITY, Status

_REMEMBERED = 200
_FORESEEN = 50
"""How far into the queue waits are estimated, and how far past those that a limit holds back."""


@dataclass(eq=False)
class SlotRequest:
    """A session's request for a slot, from when it is queued until it has ended."""

    owner: str
    workspace: str
    gpus: int
    shape: str = ""
    priority: int = DEFAULT_PRIORITY
    duration: float | None = None
    job: str = ""
    id: str = ""
    name: str = ""
    memory: int = 0
    capability: int = 0
    status: Status = "queued"
    is_ready: bool = True
    """A request that is not ready keeps its place, but cannot start."""
    is_over_quota: bool = False
    is_over_cap: bool = False
    """Whether the owner holds, or is already waiting for, all the slots that one owner may."""
    can_extend: bool = True
    submitted: float = 0
    started: float | None = None

    @property
    def deadline(self) -> float | None:
        return None if self.started is None or not self.duration else self.started + self.duration

    @property
    def charged(self) -> int:
        """The GPUs that count against the quota. A job's do not, as it holds them only briefly."""
        return 0 if self.job else self.gpus

    @property
    def slots(self) -> int:
        return self.gpus or 1

    @property
    def account(self) -> tuple[str, bool]:
        """What the slots count against. Jobs are apart, as a session may be waiting for one."""
        return self.owner, bool(self.job)


class Capacity(Protocol):
    """The slots that a backend has, as the scheduler sees them."""

    def choices(self, request: SlotRequest) -> set[Hashable]:
        """All that a request could ever use, busy or not. Empty if that is too little."""

    def describe(self, in_detail: bool) -> str:
        """Say what there is, for someone who has asked for something else."""

    def take(self, request: SlotRequest, among: set[Hashable]) -> bool:
        """Try to give a request its slots from `among`. Returns whether it can start.

        Asked of each queued request at each step. With nothing to choose from, it must wait.
        """

    def withheld_by(self, request: SlotRequest, among: set[Hashable]) -> set[Hashable]:
        """The part of `among` that the requests behind a waiting one may not take."""

    def release(self, request: SlotRequest) -> None:
        """Free what a request has. This is also called for one that never got anything."""

    def model(self, copies: Mapping[SlotRequest, SlotRequest]) -> "Capacity":
        """A like capacity that starts nothing, where each request's copy holds the same slots."""


@dataclass
class Scheduler:
    """Decides which queued requests start, by priority, arrival and their workspaces' quotas.

    Each owner may have up to `max_queued` requests waiting, and hold up to `max_slots` slots.
    """

    capacity: Capacity
    clock: Callable[[], float]
    quotas: Mapping[str, int]
    max_queued: float = math.inf
    max_slots: float = math.inf
    queued: list[SlotRequest] = field(default_factory=list)
    active: list[SlotRequest] = field(default_factory=list)
    """A request that has just ended stays here until its session is saved."""
    ended: deque[SlotRequest] = field(default_factory=lambda: deque(maxlen=_REMEMBERED), init=False)

    def check(self, request: SlotRequest) -> None:
        """Refuse what no wait could bring."""
        wanted = formatting.counted(request.gpus, "GPU")
        if request.shape:
            wanted += f" like {request.shape!r}"
        needs = [f"{request.memory / 1e9:.4g} GB"] if request.memory else []
        if request.capability:
            needs.append(f"compute capability {request.capability / 10}")
        if needs:
            wanted += f" with {formatting.listed(needs)}"
        if not self.capacity.choices(request):
            raise ConnectError(
                f"{wanted} asked for, but the server has {self.capacity.describe(bool(needs))}."
            )
        if request.charged > (quota := self._quota(request)):
            raise ConnectError(
                f"{wanted} asked for, but the workspace {request.workspace} has a quota of {quota}."
            )
        if request.slots > self.max_slots:
            raise ConnectError(f"{wanted} asked for, but one owner may hold {self.max_slots}.")

    def submit(self, request: SlotRequest) -> None:
        """Queue a request, unless its owner has too many waiting."""
        if sum(each.owner == request.owner for each in self.queued) >= self.max_queued:
            raise ConnectError(
                f"You have {self.max_queued} in the queue already, which is this server's limit. "
                "Wait for one to start, or cancel one with `kcoral-jupyter release ID`."
            )
        request.submitted = self.clock()
        self.queued.append(request)
        self.queued.sort(key=lambda each: -each.priority)

    def set_priority(self, request: SlotRequest, priority: int) -> None:
        request.priority = priority
        self.queued.sort(key=lambda each: (-each.priority, each.submitted))

    def step(self) -> list[SlotRequest]:
        """Activate the queued requests that can start, and return them."""
        started = []
        blocked = set[Hashable]()
        used = Counter[str]()
        held = Counter[tuple[str, bool]]()
        for request in self.active:
            used[request.workspace] += request.charged
            held[request.account] += request.slots
        for request in list(self.queued):
            # A request counts whether it starts or waits, so no later one can use up its limits.
            held[request.account] += request.slots
            request.is_over_cap = held[request.account] > self.max_slots
            if not request.is_over_cap:
                used[request.workspace] += request.charged
            is_over = used[request.workspace] > self._quota(request)
            request.is_over_quota = is_over and request.charged > 0
            may_start = request.is_ready and not (request.is_over_quota or request.is_over_cap)
            among = self.capacity.choices(request) - blocked if may_start else set()
            if not self.capacity.take(request, among):
                blocked |= self.capacity.withheld_by(request, among)
                continue
            self.queued.remove(request)
            self.active.append(request)
            request.status = "active"
            request.started = self.clock()
            started.append(request)
        return started

    def places(self) -> dict[SlotRequest, int]:
        """Each queued request's place, from 1, among those that want the same things."""
        ahead = Counter[frozenset[Hashable]]()
        found = {}
        for request in self.queued:
            ahead[choices := frozenset(self.capacity.choices(request))] += 1
            found[request] = sum(n for other, n in ahead.items() if other & choices) or 1
        return found

    def starts(self) -> dict[SlotRequest, float]:
        """When queued requests start, if every session uses all of its duration.

        A request that would wait for a session with no duration is left out.
        """
        if not any(request.duration for request in self.active):
            return {}
        now = self.clock()
        model, originals = self._model(lambda: now)
        found = {}
        while model.queued:
            found.update({originals[each]: now for each in model.step()})
            ends = {each: each.deadline for each in model.active if each.deadline is not None}
            if not ends:
                break
            first = min(ends, key=ends.__getitem__)
            now = max(now, ends[first])
            model.finish(first)
        return found

    def to_evict(self, idle: Sequence[SlotRequest]) -> list[SlotRequest]:
        """The first few of the `idle` requests whose slots would let a waiting request start.

        Each one returned is needed for that. The list is empty if a wait is about to end anyway.
        """

        def starting_without(leaving: Sequence[SlotRequest]) -> int:
            model, originals = self._model(self.clock)
            for each in [each for each in model.active if originals[each] in leaving]:
                model.finish(each)
            return len(model.step())

        anyway = starting_without(())
        if starting_without(idle) <= anyway:
            return []
        count = next(n for n in range(1, len(idle) + 1) if starting_without(idle[:n]) > anyway)
        chosen = list(idle[:count])
        for request in reversed(idle[: count - 1]):  # The last is needed, but others may not be.
            rest = [each for each in chosen if each is not request]
            if starting_without(rest) > anyway:
                chosen = rest
        return chosen

    def _model(
        self, clock: Callable[[], float]
    ) -> tuple["Scheduler", dict[SlotRequest, SlotRequest]]:
        """A copy of the scheduler to try things on, and the original of each request in it.

        Sessions that are ending are left out, as their slots are as good as free.
        """
        active = {each: copy.copy(each) for each in self.active if each.status == "active"}
        allowed = [each for each in self.queued if not (each.is_over_quota or each.is_over_cap)]
        foreseen = {*self.queued[:_FORESEEN], *allowed[:_FORESEEN]}
        queued = {each: copy.copy(each) for each in self.queued if each in foreseen}
        model = replace(self, capacity=self.capacity.model(active), clock=clock)
        model.active = list(active.values())
        model.queued = list(queued.values())
        return model, {twin: original for original, twin in (active | queued).items()}

    def time_left(self, request: SlotRequest) -> float | None:
        deadline = request.deadline
        return None if deadline is None else max(deadline - self.clock(), 0)

    def extend(self, request: SlotRequest, seconds: float) -> None:
        """Have a request end this long from now, or from its start if that is still to come."""
        elapsed = 0 if request.started is None else self.clock() - request.started
        if request.can_extend:
            request.duration = elapsed + seconds

    def finish(self, request: SlotRequest) -> None:
        """Remove a request and free its slots. Its status must already say how it ended."""
        (self.queued if request.started is None else self.active).remove(request)
        self.capacity.release(request)
        if not request.job:
            self.ended.appendleft(request)

    def all_requests(self) -> list[SlotRequest]:
        """The active, queued and recently ended requests.

        A session that was rejoined is listed once, as it is now.
        """
        found: dict[str, SlotRequest] = {}
        for request in itertools.chain(self.active, self.queued, self.ended):
            if request.id not in found or request.status == "queued":
                found[request.id] = request
        return list(found.values())

    def _quota(self, request: SlotRequest) -> float:
        return self.quotas.get(request.workspace, math.inf)
