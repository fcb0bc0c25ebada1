"""Pickle torch tensors, optimisers and random number generators.

A tensor is pickled in `TensorCodec.reduce`, as a view of a storage with its autograd state. The
receiver rebuilds it with `_make_tensor` and `_fill`. Its bytes travel apart: see `storages`.
"""

import gc
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.values import instances
from kcoral_jupyter.values.codec import BulkyCodec, Codec, Immovable, Reduction, check_gpu
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import placement, stand_ins, storages, tensor_memory
from kcoral_jupyter.values.libraries.array_memory import Array, address, raw_bytes
from kcoral_jupyter.values.steps import Found, Step

_CROSSED = -1
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Crossed(torch.autograd.Function):
    """An autograd node that marks where a tensor's graph was left behind on the other machine."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise CannotMove(
            "backward() reached a tensor that was computed on the other machine, and autograd "
            "graphs do not cross. Run the forward pass and backward() on the same side, or "
            "detach() that tensor."
        )


class TensorCodec(BulkyCodec):
    """Codec for `torch.Tensor` and its subclasses."""

    may_be_singleton = False

    def parts(self, obj: torch.Tensor, context: Context) -> list[Any]:
        if is_lazy(obj):
            return []
        placement.note_device(obj)
        owner = [tensor_memory.owner_of(obj, context)] if _is_dense(obj) else []
        if not context.peer_has_torch:
            return owner
        return [*owner, _class(obj), _grad(obj), *_hooks(obj), *_extras(obj).values()]

    def reaches(self, obj: torch.Tensor, context: Context) -> list[Any]:
        """The gradient and the leaves of the graph, which `backward()` writes to."""
        if is_lazy(obj):
            return []
        seen = context.scratch.setdefault(TensorCodec, set())
        found = [_grad(obj)]
        nodes = [obj.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                found.append(getattr(node, "variable", None))
                nodes += (following for following, _ in node.next_functions)
        return found

    def reduce(self, obj: torch.Tensor, context: Context) -> Reduction:
        """Pickle a tensor as a view of its storage, or as a copy if it has no plain storage."""
        if is_lazy(obj):
            return Reduction(type(obj), (obj.requires_grad, None, obj.dtype))
        if not _is_dense(obj):
            return _reduce_copy(obj, context)
        if not context.peer_has_torch:
            return _reduce_to_stand_in(obj, context)
        owner = tensor_memory.owner_of(obj, context)
        span = None
        if isinstance(owner, np.ndarray):
            storage = obj.untyped_storage()
            span = storage.data_ptr() - address(owner), storage.nbytes()
        flags = obj.is_conj(), obj.is_neg()
        args = _class(obj), owner, span, obj.dtype, _layout(obj, owner), flags
        is_placed = not obj.is_cpu or placement.home(owner)  # Its storage takes it there.
        device = "" if is_placed else placement.home(obj)
        return Reduction(_make_tensor, args, *_fill_step(obj, device, context))

    def reduce_copy(self, obj: torch.Tensor, context: Context) -> Reduction:
        return _reduce_copy(obj, context)

    def may_change_unseen(self, obj: torch.Tensor) -> bool:
        return False

    def step(self, obj: torch.Tensor, step: Step, context: Context) -> Found | None:
        return super().step(obj, step, context) if context.peer_has_torch else None

    def size(self, obj: torch.Tensor) -> int:
        return 100

    def update_in_place(self, old: torch.Tensor, new: Any) -> bool:
        if is_lazy(old) and not is_lazy(new):
            old.data = new.data.to(old.device)
            old.__class__ = type(new)
            return True
        if not isinstance(new, torch.Tensor) or old.layout != new.layout:
            return False
        placement.remember(old, placement.home(new))
        new = new.detach()
        with torch.no_grad():
            if old.device.type != "cpu":
                new = new.to(old.device)  # The worker's placement survives a local change.
            if type(new) is not torch.Tensor and (old.shape, old.dtype) == (new.shape, new.dtype):
                old.copy_(new)  # A wrapper's content is not where `.data` would put it.
                return True
            try:
                old.data = new
            except RuntimeError:
                return False
        return True


def _fill_attributes(obj: Any, named: dict[str, Any]) -> None:
    """Set a module's or an optimiser's attributes, through torch's own `__setstate__`.

    `torch_modules` uses it too. It keeps the name under which saves hold it.
    """
    vars(obj).clear()
    torchs: Any = next(each for each in type(obj).__mro__ if each.__module__.startswith("torch."))
    torchs.__setstate__(obj, named)


class OptimizerCodec(Codec):
    """Codec for torch's optimisers.

    An optimiser's own pickle leaves out its hooks, and the wrapper that a scheduler adds.
    """

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(object.__new__, (type(obj),), _fill_optimizer, dict(vars(obj)))

    def after_arrival(self, obj: Any) -> None:
        """A scheduler's wrapper may have found `step` before torch added the hooks' call to it."""
        hooked = type(obj).step
        for cell in getattr(vars(obj).get("step"), "__closure__", None) or ():
            if any(each is vars(hooked).get("__wrapped__") for each in gc.get_referents(cell)):
                cell.cell_contents = hooked


def _fill_optimizer(optimizer: Any, named: dict[str, Any]) -> None:
    if "param_groups" not in named:
        # A wrapper, as accelerate has. torch's `__setstate__` would break its class's `step`.
        optimizer.__dict__ = named
        return
    _fill_attributes(optimizer, named)
    # State that a local cell made is on the CPU. It goes where `load_state_dict` would put it.
    for group in named["param_groups"]:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if name != "step" or counts_on_device:
                    state[name] = _moved(value, parameter.device)


def _moved(value: Any, device: torch.device) -> Any:
    """A tensor, or a list of them as L-BFGS keeps, on `device`."""
    if isinstance(value, list):
        value[:] = [_moved(each, device) for each in value]
    return value.to(device) if torch.is_tensor(value) else value


class TorchGeneratorCodec(Codec):
    """Codec for `torch.Generator`. torch crashes if it pickles one whose state cannot be read."""

    def reduce(self, obj: torch.Generator, context: Context) -> Reduction:
        if obj.device.type != "cpu":
            check_gpu(context)
            obj.get_state()
        return super().reduce(obj, context)


def _reduce_copy(tensor: torch.Tensor, context: Context) -> Reduction:
    """Pickle a tensor together with its elements, so that it shares memory with nothing."""
    device = placement.home(tensor) if tensor.is_cpu else ""
    if not (tensor.is_cpu or tensor.is_meta):
        check_gpu(context)
        device = str(tensor.device)
    if not context.peer_has_torch:
        host = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
        narrow = _narrow(host.dtype)
        array = (host.float() if narrow else host.clone()).numpy()
        return Reduction(stand_ins.remark_on, (context, narrow, array))
    if not _is_dense(tensor):
        host = tensor.detach() if tensor.is_meta else tensor.detach().cpu()
        make, args = torch.Tensor.__reduce_ex__(host, 5)  # type: ignore[no-untyped-call]
        exotic = type(tensor), make, args
        return Reduction(_make_exotic, exotic, *_fill_step(tensor, device, context))
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    host.copy_(tensor.detach().cpu())
    content = raw_bytes(host, host.untyped_storage().nbytes())
    args = _class(tensor), content, tensor.dtype, tuple(tensor.shape)
    return Reduction(_make_copy, args, *_fill_step(tensor, device, context))


def _reduce_to_stand_in(tensor: torch.Tensor, context: Context) -> Reduction:
    """Pickle a tensor as a NumPy view, for a peer without torch."""
    if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        return _reduce_copy(tensor, context)
    owner = tensor_memory.owner_of(tensor, context)
    narrow = _narrow(tensor.dtype)
    storages.widen(owner, tensor.dtype if narrow else None)
    dtype = np.dtype("float32" if narrow else _name(tensor.dtype))
    offset, shape, strides = _layout(tensor, owner)
    start = offset * dtype.itemsize
    if isinstance(owner, np.ndarray):
        start = tensor.data_ptr() - address(owner)
    layout = dtype, shape, tuple(stride * dtype.itemsize for stride in strides)
    return Reduction(stand_ins.make_view, (context, narrow, owner, start, *layout))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _narrow(dtype: torch.dtype) -> str:
    """The name of a dtype that travels as float32 because NumPy lacks it, or else ""."""
    if hasattr(np, _name(dtype)) or dtype is torch.bool:
        return ""
    if not dtype.is_floating_point:
        raise Immovable(f"a tensor of {dtype}, which NumPy lacks; torch is needed on both sides")
    return _name(dtype)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor is of a subclass that intercepts operations."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_device_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class is only its device's way of holding it, as in a Python backend."""
    if tensor.device.type != torch._C._get_privateuse1_backend_name():
        return False
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass or not tensor_memory.exposes_storage(tensor)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a plain strided view of memory."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return False
    return not _is_wrapper(tensor) or _is_device_wrapper(tensor)


def _class(tensor: torch.Tensor) -> type:
    if not _is_device_wrapper(tensor):
        return type(tensor)
    return torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor


def _layout(tensor: torch.Tensor, owner: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    if isinstance(owner, tensor_memory.OpaqueStorage):
        tensor = torch.empty(tensor.shape, device="meta")
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _hooks(tensor: torch.Tensor) -> list[Any]:
    return [getattr(tensor, name) if tensor.is_leaf else None for name in _HOOKS]


def _extras(tensor: torch.Tensor) -> dict[str, Any]:
    if _is_device_wrapper(tensor) or _is_wrapper(tensor) or not _is_dense(tensor):
        return {}
    return dict(instances.attributes(tensor) or {})


def _graph(tensor: torch.Tensor) -> int | None:
    """A number that changes when an operation in place gives the tensor another graph."""
    node = tensor.grad_fn
    if node is None:
        return None
    return _CROSSED if type(node).__name__ == "CrossedBackward" else node._sequence_nr()


def _state(tensor: torch.Tensor) -> Any:
    hooks, later_hooks = _hooks(tensor)
    state = tensor.requires_grad, _graph(tensor), _grad(tensor), hooks, _extras(tensor)
    return (*state, later_hooks) if later_hooks is not None else state


def _fill_step(tensor: torch.Tensor, device: str, context: Context) -> tuple[Any, Any]:
    """The function and state that fill a tensor, and move it to `device` if one is named."""
    if device:
        return _fill_on_device, (context, device, _state(tensor))
    return _fill, _state(tensor)


def _as_class(cls: Any, tensor: torch.Tensor) -> Any:
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)


def _make_tensor(cls: Any, owner: Any, span: Any, dtype: Any, layout: Any, flags: Any) -> Any:
    """Rebuild a tensor as a view of `owner`: a storage, or with `span` a part of an array."""
    storage = tensor_memory.storage_over(owner, *span) if span else owner
    tensor = tensor_memory.view(storage, dtype, *layout)
    conjugated, negated = flags
    if conjugated:
        torch._C._set_conj(tensor, True)
    if negated:
        torch._C._set_neg(tensor, True)
    tensor = _as_class(cls, tensor)
    placement.remember(tensor, placement.home(owner))
    return tensor


def _make_copy(cls: Any, content: Array, dtype: torch.dtype, shape: Any) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw_bytes(tensor, len(content))[:] = content
    return _as_class(cls, tensor)


def _make_exotic(cls: Any, make: Any, args: Any) -> Any:
    """Rebuild a sparse, quantized or other tensor that is not dense, from torch's own pickle."""
    tensor = make(*args)
    return _as_class(cls, tensor) if cls is torch.nn.Parameter else tensor


def _fill_on_device(tensor: Any, placed_state: tuple[Context, str, Any]) -> None:
    def move(where: str) -> Any:
        tensor.data = tensor.data.to(where)
        return tensor

    context, device, state = placed_state
    if device != "cpu" and not context.keep_devices:
        placement.remember(tensor, device)
    elif str(tensor.device) != device:
        placement.place(move, device, context)
    _fill(tensor, state)


def _fill(tensor: Any, state: Any) -> None:
    """Set a tensor's autograd state, gradient, hooks and attributes."""
    requires_grad, graph, grad, hooks, extras, *later_hooks = state
    if graph is None:
        if tensor.grad_fn is not None:
            tensor.detach_()
        tensor.requires_grad = requires_grad
    elif tensor.grad_fn is None or graph != _CROSSED:
        with torch.enable_grad():
            Crossed.apply(tensor, torch.zeros((), device="cpu", requires_grad=True))  # type: ignore[no-untyped-call]
    if grad is not None and grad.device != tensor.device:
        grad = grad.to(tensor.device)
    if grad is not None and not tensor.is_leaf:
        tensor.retain_grad()
    if grad is not _grad(tensor):
        tensor.grad = grad
    for name, new, old in zip(_HOOKS, [hooks, *later_hooks], _hooks(tensor), strict=False):
        if new is not old:
            setattr(tensor, name, new)
    if _is_dense(tensor) and not _is_device_wrapper(tensor):
        tensor.__dict__ = extras
