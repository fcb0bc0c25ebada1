"""Faults of the device, charged to the cell that caused them. Nothing here starts CUDA."""

from kcoral_jupyter import backend, wording
from kcoral_jupyter.wire.letters import Holding

POISONED = (
    "This error has broken the GPU's context: all further work on it in this process will fail, "
    "and tensors on it cannot be read. Run %kcoral_restart for a fresh worker."
)


def synchronize() -> Exception | None:
    """Wait for the device, and return the error that was still on its way, if any."""
    try:
        backend.wait(backend.in_use())
    except Exception as error:
        return error.with_traceback(None)
    return None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | RuntimeError) and (
        "OutOfMemory" in type(error).__name__ or "out of memory" in str(error)
    )


def largest(holdings: list[Holding]) -> str:
    on_device = sorted((each for each in holdings if each.device), key=lambda each: -each.size)
    if not on_device:
        return (
            "No variable holds GPU memory. What this cell took is freed when the next one starts."
        )
    listed = wording.listed((f"`{h.name}` ({wording.size(h.size)})" for h in on_device[:5]), 5)
    return f"The largest on the GPU: {listed}. Free one with `del`, or use a smaller batch."


def give_back_memory() -> None:
    """Let other sessions on the same GPU have what torch has cached."""
    gpu = backend.in_use()
    if hasattr(gpu, "empty_cache") and synchronize() is None:
        gpu.empty_cache()
