"""Remember which device a tensor belongs on, its home, while the notebook holds it on the CPU.

A storage remembers the device that it came from. So does a tensor, for when a local cell gives it
other memory, and so does a module's attribute, for when a local cell assigns it another tensor.
`model.double()` does both.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kcoral_jupyter import accelerator
from kcoral_jupyter.values.context import Context

_homes = WeakIdKeyDictionary()
_attribute_homes = WeakIdKeyDictionary()


def home(obj: Any) -> str:
    """Where a storage or tensor that is on the CPU here belongs on the other side, or ""."""
    return str(_homes.get(obj, ""))


def remember(obj: Any, device: str) -> None:
    """Record the home of a storage or tensor."""
    _homes[obj] = device


def note_device(tensor: torch.Tensor) -> None:
    """Note that a tensor is on a device here, if it is.

    If a tensor that is on a device here is ever found on the CPU, the user has moved it.
    """
    if not tensor.is_cpu:
        _homes[tensor] = "cpu"


def inherit_homes(module: torch.nn.Module) -> None:
    """Have a parameter or buffer that was made here belong where the one that it replaced did."""
    by_name = _attribute_homes.setdefault(module, {})
    named = vars(module)
    for name, tensor in (*named.get("_parameters", {}).items(), *named.get("_buffers", {}).items()):
        if not torch.is_tensor(tensor):
            continue
        if tensor in _homes:
            by_name[name] = _homes[tensor]
        elif by_name.get(name) and tensor.is_cpu:
            _homes[tensor] = by_name[name]


def place(make: Callable[[str], torch.Tensor], device: str, context: Context) -> torch.Tensor:
    """Make a tensor on `device`. Failing that, use this side's GPU or its CPU, and warn."""
    if device.partition(":")[0] == context.own_device.partition(":")[0]:
        device = context.own_device
    for candidate in (device, accelerator.available() or "cpu"):
        try:
            tensor = make(candidate)
            break
        except (RuntimeError, AssertionError, ImportError):  # torch has all three for this.
            continue
    else:
        tensor = make("cpu")
    if str(tensor.device) != device:
        context.warnings.append(
            f"{device} is absent or full on the worker, so tensors from it are on {tensor.device}."
        )
    return tensor
