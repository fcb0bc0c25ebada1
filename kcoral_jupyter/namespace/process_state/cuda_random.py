"""Read and set the state of torch's CUDA generators, without starting CUDA.

Until CUDA starts, as on a laptop it never does, torch only queues the calls that seed it. That
queue is then the state. The other side's state waits in it too, so that a later seed replaces it,
and so that a new worker goes on where the last one stopped.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

States = dict[int | None, tuple[Any, int]]
"""The seed and offset for each device. None stands for the current device."""


@dataclass
class _Seeding:
    """One queued call. It travels as its seed, but equals no other call with the same seed."""

    call: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (inspect.getclosurevars(self.call).nonlocals["seed"],)


@dataclass
class _Restore:
    """A call for torch's queue, which seeds all devices and then sets some to exact states."""

    cuda: Any
    seed: Any
    states: States

    def __call__(self) -> None:
        generators = self.cuda.default_generators
        if self.seed is not None:
            for generator in generators:
                generator.manual_seed(self.seed)
        for index, (seed, offset) in self.states.items():
            if index is None or index < len(generators):
                generator = generators[self.cuda.current_device() if index is None else index]
                generator.manual_seed(seed).set_offset(offset)


def read(cuda: Any) -> dict[str, Any]:
    """`seed` is the last seed for all devices, and `cuda` adds what has happened since."""
    seed, states = _from_generators(cuda) if cuda.is_initialized() else _from_queue(cuda)
    values = {} if seed is None else {"seed": seed}
    return values | {"cuda": (seed, states)} if states else values


def write(cuda: Any, seed: int | None, states: States) -> None:
    """Set what `read` gave under `cuda` on the other side, which may have fewer devices."""
    if cuda.is_initialized():
        was_just_seeded = set(states.values()) == {(seed, 0)} and None not in states
        _Restore(cuda, seed if was_just_seeded else None, states)()
    else:
        cuda._lazy_seed_tracker.queue_seed_all(_Restore(cuda, seed, states), [])


def _from_generators(cuda: Any) -> tuple[int | None, States]:
    try:
        states = [(each.initial_seed(), each.get_offset()) for each in cuda.default_generators]
    except RuntimeError:  # The context is broken.
        return None, {}
    return states[0][0], dict(enumerate(states))


def _from_queue(cuda: Any) -> tuple[Any, States]:
    tracker = cuda._lazy_seed_tracker
    seed: Any = None
    states: States = {}
    for queued in filter(None, tracker.get_calls()):
        call = queued[0]
        if isinstance(call, _Restore):
            seed = call.seed
            states = call.states
        elif queued is tracker.manual_seed_all_cb:
            seed = _Seeding(call)
            states = {}
        else:
            states = states | {None: (_Seeding(call), 0)}
    return seed, states
