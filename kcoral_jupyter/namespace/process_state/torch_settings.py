"""Read and set torch's global state: random numbers, defaults, and the flags of its backends."""

import contextlib
import operator
from typing import Any

from kcoral_jupyter.namespace.process_state import cuda_random

_ATTRIBUTES = """
    cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 cuda.matmul.allow_tf32
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation
    cuda.matmul.allow_bf16_reduced_precision_reduction mkldnn.enabled mkldnn.deterministic
    fp32_precision cuda.matmul.fp32_precision cudnn.fp32_precision cudnn.conv.fp32_precision
    cudnn.rnn.fp32_precision
""".split()  # noqa: SIM905
"""Of `torch.backends`, in the order in which they are set. Libraries set these too."""
_CALLS = {
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "is_warn_always_enabled": "set_warn_always",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    **{
        f"backends.cuda.{kind}_sdp_enabled": f"backends.cuda.enable_{kind}_sdp"
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}
"""The function that reads each setting, and the one that sets it."""
_GETTERS = {name: operator.attrgetter(name) for name in _CALLS} | {
    name: operator.attrgetter(f"backends.{name}") for name in _ATTRIBUTES
}
_absent_default: dict[str, str | None] = {}
"""The other side's default device if this side lacks it, which a new worker must still get."""


def read(torch: Any) -> dict[str, Any]:
    return {
        **cuda_random.read(torch.cuda),
        "state": torch.get_rng_state().numpy().tobytes(),
        "dtype": torch.get_default_dtype(),
        "device": _read_default_device(torch),
        "grad": torch.is_grad_enabled(),
        # Hooks are keyed by this counter, so two sides that each counted would overwrite them.
        "hooks": torch.utils.hooks.RemovableHandle.next_id,
        "print": dict(vars(torch._tensor_str.PRINT_OPTS)),
        **{name: _read_flag(torch, name) for name in _GETTERS},
    }


def write(torch: Any, values: dict[str, Any]) -> None:
    if "seed" in values:
        state = torch.get_rng_state()
        torch.manual_seed(values["seed"])  # This reaches the GPUs too, without starting CUDA.
        torch.set_rng_state(state)
    if "cuda" in values:
        cuda_random.write(torch.cuda, *values["cuda"])
    if "state" in values:
        torch.set_rng_state(torch.frombuffer(bytearray(values["state"]), dtype=torch.uint8))
    if "dtype" in values:
        torch.set_default_dtype(values["dtype"])
    if "device" in values:
        _write_default_device(torch, values["device"])
    if "grad" in values:
        torch.set_grad_enabled(values["grad"])
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, values.get("hooks", 0))
    vars(torch._tensor_str.PRINT_OPTS).update(values.get("print", {}))
    for name in _GETTERS:
        if values.get(name) is not None and _read_flag(torch, name) != values[name]:
            _write_flag(torch, name, values[name])


def _read_default_device(torch: Any) -> str | None:
    """What `set_default_device` was given. `get_default_device` would start CUDA to answer."""
    mode = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(mode.device) if mode else _absent_default.get("device")


def _write_default_device(torch: Any, device: str | None) -> None:
    """Where that device is missing, as on a laptop, new tensors are made on the CPU."""
    backend: Any = getattr(torch, (device or "cpu").partition(":")[0], None)
    is_absent = hasattr(backend, "is_available") and not backend.is_available()
    _absent_default["device"] = device if is_absent else None
    torch.set_default_device(None if is_absent else device)


def _read_flag(torch: Any, name: str) -> Any:
    """None if this torch lacks it, or refuses an old name for what was set under a new one."""
    try:
        found = _GETTERS[name](torch)
        return found() if name in _CALLS else found
    except (AttributeError, RuntimeError):
        return None


def _write_flag(torch: Any, name: str, value: Any) -> None:
    with contextlib.suppress(AttributeError):
        if name in _CALLS:
            operator.attrgetter(_CALLS[name])(torch)(value)
        else:
            owner, _, attribute = f"backends.{name}".rpartition(".")
            setattr(operator.attrgetter(owner)(torch), attribute, value)
