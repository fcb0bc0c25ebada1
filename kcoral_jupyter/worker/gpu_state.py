"""The GPU's state in a worker: its errors, its cached memory and its random generators."""

import contextlib

from kcoral_jupyter import accelerator, formatting
from kcoral_jupyter.link.rpc import VariableInfo

_WORTH_GIVING_BACK = 16 << 20
POISONED = (
    "This error has broken the GPU's context: all further work on it in this process will fail, "
    "and tensors on it cannot be read. Run %kcoral_restart for a fresh worker."
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | RuntimeError) and (
        "OutOfMemory" in type(error).__name__ or "out of memory" in str(error)
    )


def largest(variables: list[VariableInfo]) -> str:
    """Advice after an out-of-memory error, which names the largest variables on the GPU."""
    on_device = sorted((each for each in variables if each.device), key=lambda each: -each.size)
    if not on_device:
        return (
            "No variable holds GPU memory. What this cell took is freed when the next one starts."
        )
    listed = formatting.listed(f"`{v.name}` ({formatting.size(v.size)})" for v in on_device[:5])
    return f"The largest on the GPU: {listed}. Free one with `del`, or use a smaller batch."


def give_back_memory() -> None:
    """Let other sessions on the same GPU have what torch has cached."""
    gpu = accelerator.in_use()
    if hasattr(gpu, "empty_cache") and accelerator.late_error() is None:
        gpu.empty_cache()


class MemoryWatch:
    """Empties torch's cache once the user has freed memory, and leaves it alone otherwise."""

    def __init__(self) -> None:
        self._allocated = 0

    def after_turn(self, deleted: bool) -> None:
        """Give memory back if much was freed, or if a name was `deleted`.

        A deleted name may have been bound in the same cell, and then the totals do not show it.
        """
        gpu = accelerator.in_use()
        if hasattr(gpu, "memory_allocated"):
            before = self._allocated
            self._allocated = sum(map(gpu.memory_allocated, range(gpu.device_count())))
            if deleted or before - self._allocated > _WORTH_GIVING_BACK:
                give_back_memory()


def generators() -> list[bytes]:
    """The random state of each device, without which a restored seed would repeat its numbers."""
    with contextlib.suppress(AttributeError, RuntimeError):  # There is none, or it is broken.
        return [state.numpy().tobytes() for state in accelerator.in_use().get_rng_state_all()]
    return []


def set_generators(states: list[bytes]) -> None:
    """Restore the random states that `generators` gave.

    This starts the device, as the saved session had. Until it starts, torch defers a seed, which
    would then overwrite these states.
    """
    if states:
        import torch

        gpu = torch.get_device_module()
        with contextlib.suppress(AttributeError, RuntimeError):  # This worker has no GPU.
            gpu.init()
            for index, state in enumerate(states[: gpu.device_count()]):
                gpu.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), index)
