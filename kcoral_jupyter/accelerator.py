"""Find torch's accelerator without importing torch, and without starting the device."""

import os
import sys
from typing import Any

from kcoral_jupyter.errors import KCoralError


class GpuUnusable(KCoralError):
    """The session was given a GPU, and the worker's torch or JAX cannot use it."""


def available() -> str:
    """The type of device that the imported torch can use, such as "cuda", or "" for none."""
    torch: Any = sys.modules.get("torch")
    try:
        is_usable = hasattr(torch, "accelerator") and torch.accelerator.is_available()
    except GpuUnusable:  # That is for the user's code. Values must still arrive, and be saved.
        return ""
    return str(torch.accelerator.current_accelerator().type) if is_usable else ""


def in_use() -> Any:
    """The accelerator's module, such as `torch.cuda`, if the user's code has used one."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "accelerator"):  # It is absent, or half imported.
        return None
    for name in (torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mtia"):
        if getattr(getattr(torch, name, None), "is_initialized", bool)():
            return getattr(torch, name)
    # Apple's MPS does not say whether it has started.
    return torch.mps if torch.mps.is_available() and torch.mps.current_allocated_memory() else None


def wait(gpu: Any) -> None:
    """Wait for all queued work, on every device in use. `gpu` is what `in_use` returned."""
    if hasattr(gpu, "memory_reserved"):
        for index in started_devices(gpu):
            gpu.synchronize(index)
    elif hasattr(gpu, "synchronize"):
        gpu.synchronize()
    if driver := cuda_driver():
        driver.synchronize()


def late_error() -> Exception | None:
    """Wait for the devices, and return the error that their queued work raised, if any."""
    try:
        wait(in_use())
    except Exception as error:
        return error.with_traceback(None)
    return None


def started_devices(gpu: Any) -> list[int]:
    """The devices that have been used, the current one first.

    To touch any other would open a context on it, which takes memory from whoever works there.
    """
    torch: Any = sys.modules["torch"]
    current = gpu.current_device()
    if gpu is torch.cuda:
        found = list(filter(torch._C._cuda_hasPrimaryContext, range(gpu.device_count())))
    else:
        found = list({current, *devices_with_memory(gpu)})
    return sorted(found, key=lambda index: index != current)


def devices_with_memory(gpu: Any) -> list[int]:
    """The devices on which torch holds memory."""
    count = gpu.device_count() if hasattr(gpu, "memory_reserved") else 0
    return [index for index in range(count) if gpu.memory_reserved(index)]


def cuda_driver() -> Any:
    """Our `cuda.driver`, if there can be a GPU. It sees CuPy's and Numba's work, and torch's."""
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    from kcoral_jupyter.cuda import driver

    return driver


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def with_arch_suffix(arch: str) -> str:
    """`with_arch_suffix("sm_90") == "sm_90a"`, but `"sm_80"` stays as it is.

    From Hopper on, an `a` lets a compiler use what only that architecture has.
    """
    return f"{arch}a" if int(arch.removeprefix("sm_")) >= 90 else arch
