"""Find torch's accelerator without importing torch, and without starting the device."""

import sys
from typing import Any


def in_use() -> Any:
    """The accelerator's module, such as `torch.cuda`, if the user's code has used one."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "accelerator"):
        return None
    device = torch.accelerator.current_accelerator()
    modules = [torch.get_device_module(device)] if device else []
    started = (each for each in (*modules, torch.cuda) if getattr(each, "is_initialized", bool)())
    return next(started, None)


def busy_devices(backend: Any) -> list[int]:
    """Those that hold memory. Any other is best left alone: a wait would open a context on it."""
    if not hasattr(backend, "memory_reserved"):
        return []
    return [index for index in range(backend.device_count()) if backend.memory_reserved(index)]


def wait(backend: Any) -> None:
    """Wait for all the work that is queued, on every device in use."""
    if hasattr(backend, "synchronize"):
        backend.synchronize()
        for index in busy_devices(backend):
            backend.synchronize(index)
