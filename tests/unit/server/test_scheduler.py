from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import ConnectError
from kcoral_server.scheduling.scheduler import Scheduler, SlotRequest
from kcoral_server.scheduling.slots import Slots

NAMES = ["NVIDIA H100 80GB", "NVIDIA H100 80GB", "Tesla P100-PCIE-16GB"]
MEMORY, ARCH = [80, 80, 16], ["sm_90a", "sm_90a", "sm_60"]
GPUS = [
    Gpu(index, f"GPU-{index}", name, MEMORY[index], ARCH[index]) for index, name in enumerate(NAMES)
]
FITS = {"": {0, 1, 2}, "h100": {0, 1}, "TESLA-p100-pcie-16gb": {2}, "A100": set()}
PER_GPU, ON_CPU, QUOTA = 2, 1, 2


def wanted(request):
    too_small = {2} if request.memory > 16 or request.capability > 60 else set()
    return FITS[request.shape] - too_small if request.gpus else {"cpu"}


class Lab(RuleBasedStateMachine):
    """Checked against a ledger of its own, which shares no code with the scheduler."""

    def __init__(self):
        super().__init__()
        self.now, self.slots = 0, Slots(GPUS, PER_GPU, ON_CPU)
        self.scheduler = Scheduler(self.slots, lambda: self.now, {"small": QUOTA})
        self.waiting, self.held = [], {}

    def in_quota(self):
        return sum(each.gpus for each in self.held if each.workspace == "small")

    def step(self):
        for request in self.scheduler.step():
            got = {gpu.index for gpu in self.slots.gpus_of(request)} or {"cpu"}
            assert got <= wanted(request) and len(got) == max(request.gpus, 1)
            quota = self.in_quota()
            for other in self.waiting[: self.waiting.index(request) + 1]:
                quota += other.gpus * (other.workspace == "small")
                is_over = other.workspace == "small" and other.gpus and quota > QUOTA
                in_order = not is_over if other is request else is_over or not got & wanted(other)
                assert in_order
            assert (request.status, request.started) == ("active", self.now)
            self.waiting.remove(request)
            self.held[request] = got

    @rule(
        workspace=st.sampled_from(["small", "large"]),
        gpus=st.integers(0, 4),
        shape=st.sampled_from(list(FITS)),
        priority=st.sampled_from([1, 101, 300]),
        duration=st.sampled_from([None, 100, 1000, 5000]),
        memory=st.sampled_from([0, 10, 50]),
        capability=st.sampled_from([0, 60, 80]),
    )
    def submit(self, workspace, gpus, shape, priority, duration, memory, capability):
        needs = {"memory": memory, "capability": capability} if gpus else {}
        request = SlotRequest("owner", workspace, gpus, shape, priority, duration, **needs)
        if gpus > len(wanted(request)) or (workspace == "small" and gpus > QUOTA):
            with pytest.raises(ConnectError):
                self.scheduler.check(request)
            return
        self.scheduler.check(request)
        self.scheduler.submit(request)
        self.waiting.insert(sum(each.priority >= priority for each in self.waiting), request)
        self.now += 1
        self.step()

    @precondition(lambda self: self.waiting)
    @rule(data=st.data(), priority=st.sampled_from([1, 101, 300]))
    def prioritise(self, data, priority):
        self.scheduler.set_priority(data.draw(st.sampled_from(self.waiting)), priority)
        self.waiting.sort(key=lambda each: (-each.priority, each.submitted))
        self.step()

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def evict(self, data):
        """Nobody starts until the last has gone, and then somebody does."""
        idle = data.draw(st.lists(st.sampled_from(list(self.held)), unique=True))
        chosen = self.scheduler.to_evict(idle)
        assert set(chosen) <= set(idle)
        before = list(self.waiting)
        for request in chosen:
            assert self.waiting == before
            self.end(request)
        assert (self.waiting != before) == bool(chosen)

    @rule()
    def let_time_run_out(self):
        """Exactly those that were foreseen start, each at its time."""
        foreseen, waiting = self.scheduler.starts(), list(self.waiting)
        while timed := [each for each in self.held if each.duration]:
            first = min(timed, key=lambda each: each.deadline)
            self.now = max(self.now, first.deadline) - 1
            self.end(first)
        assert foreseen == {each: each.started for each in waiting if each.started is not None}

    @precondition(lambda self: self.waiting or self.held)
    @rule(data=st.data())
    def finish(self, data):
        self.end(data.draw(st.sampled_from([*self.held, *self.waiting])))

    def end(self, request):
        self.now += 1
        self.scheduler.finish(request)
        if not self.held.pop(request, None):
            self.waiting.remove(request)
        self.step()

    @invariant()
    def never_over_capacity(self):
        used = Counter(place for places in self.held.values() for place in places)
        assert used.pop("cpu", 0) <= ON_CPU and max(used.values(), default=0) <= PER_GPU
        assert self.in_quota() <= QUOTA
        for gpu, size in enumerate(MEMORY):
            assert sum(each.memory for each, held in self.held.items() if gpu in held) <= size

    @invariant()
    def nothing_is_lost(self):
        assert (self.scheduler.queued, self.scheduler.active) == (self.waiting, list(self.held))

    def teardown(self):
        """Everyone is served in the end."""
        while self.held:
            self.end(next(iter(self.held)))
        assert not self.waiting and not +self.slots.taken


TestLab = Lab.TestCase
TestLab.settings = settings(max_examples=300, deadline=None, database=None, derandomize=True)


def submitted(scheduler, *args, **fields):
    scheduler.submit(request := SlotRequest("owner", "lab", *args, **fields))
    scheduler.step()
    return request


def test_sessions_spread_out_and_a_wait_for_one_shape_holds_up_no_other():
    scheduler = Scheduler(slots := Slots(GPUS, 1, 1), lambda: 0, {})
    first, second, third = (submitted(scheduler, 1, "H100") for _ in range(3))
    assert [slots.gpus_of(each) for each in (first, second)] == [GPUS[:1], GPUS[1:2]]
    assert scheduler.places() == {third: 1}
    assert slots.gpus_of(submitted(scheduler, 1)) == GPUS[2:]
    with pytest.raises(ConnectError, match="2 x NVIDIA H100 80GB and 1 x Tesla P100"):
        scheduler.check(SlotRequest("owner", "lab", 1, "A100"))


def test_a_duration_counts_from_activation():
    now = [0]
    scheduler = Scheduler(Slots([], 1, 1), lambda: now[0], {})
    first, second = submitted(scheduler, 0), submitted(scheduler, 0, duration=90)
    now[0] = 1000
    scheduler.finish(first)
    scheduler.step()
    now[0] = 1060
    assert scheduler.time_left(second) == 30
    scheduler.extend(second, 600)
    assert second.deadline == 1660


def test_a_long_queue_that_a_quota_holds_does_not_hide_who_waits():
    scheduler = Scheduler(Slots(GPUS, 1, 1), lambda: 0, {"lab": 1})
    for _ in range(100):
        submitted(scheduler, 1)
    idle, _ = submitted(scheduler, 0), submitted(scheduler, 0)
    assert scheduler.to_evict([idle]) == [idle]
