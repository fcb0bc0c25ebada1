"""Have "mps" mean the worker's own device, in a cell that uses a `device` that was made on a Mac.

The name may be at any depth of a value, and goes home again with it, so the value cannot be
changed. Torch is told what the name means instead, which costs each operation a few microseconds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kcoral_jupyter import accelerator, patches
from kcoral_jupyter.patches import Patch


def here(device: Any) -> Any:
    """This side's best device in place of "mps". Anything else is returned as it is."""
    if not (isinstance(device, str | torch.device) and str(device) in ("mps", "mps:0")):
        return device
    # Unlike `available`, torch's own test raises if the session's GPU is unusable.
    return "cuda" if torch.cuda.is_available() else accelerator.available() or "cpu"


class AsOwnDevice(TorchFunctionMode):
    """Translates the device in each call of torch's, on the thread that enters it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": here(kwargs["device"])}
        if func is torch.Tensor.to or func is torch._C._nn._parse_to:  # The latter is a module's.
            args = tuple(map(here, args))
        return func(*args, **kwargs or {})


def _load_storage(storage: Any, location: str) -> Any:
    """Serve `torch.load` for a file that was saved from "mps", or is mapped to it."""
    is_mps = here(location) != location
    return torch.serialization.default_restore_location(storage, here(location)) if is_mps else None


def _stop_loading() -> None:
    registry = torch.serialization._package_registry
    registry[:] = [entry for entry in registry if entry[-1] is not _load_storage]


torch.serialization.register_package(0, lambda storage: None, _load_storage)
patches.of_process.add(Patch.TORCH_LOAD_MPS, _stop_loading)
