"""Find what owns a tensor's memory, and make tensors that view such an owner."""

import gc
import weakref
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries.array_memory import Array, address, is_dense, raw_bytes

_SEARCH_LIMIT = 200_000

_backing_arrays: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
opaque_storages = WeakIdKeyDictionary()


class OpaqueStorage:
    """Stands for the storage of a tensor whose device exposes none, as with lazy tensors."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()
        self.device = tensor.device

    def nbytes(self) -> int:
        return self.tensor.numel() * self.tensor.element_size()

    def to_host(self) -> Any:
        """A copy of the elements, as a CPU storage."""
        host = torch.empty(self.tensor.shape, dtype=self.tensor.dtype, device="cpu")
        return host.copy_(self.tensor.cpu()).untyped_storage()


def flat(storage: Any) -> torch.Tensor:
    """All of a storage, as a tensor of bytes."""
    return view(storage, torch.uint8, 0, (storage.nbytes(),), (1,))


def view(storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """A tensor over a storage. Of an `OpaqueStorage`, it can only be a copy."""
    if isinstance(storage, OpaqueStorage):
        return view(storage.to_host(), dtype, offset, shape, strides).to(storage.device)
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=dtype, device=storage.device)
        return empty.set_(storage, offset, shape, strides)


def owner_of(tensor: torch.Tensor, context: Context) -> Any:
    """What owns a dense tensor's memory: its storage, a NumPy array, or an `OpaqueStorage`."""
    if tensor.device.type != "cpu" and not exposes_storage(tensor):
        fresh = OpaqueStorage(tensor)
        known = opaque_storages.get(tensor)
        if known is None or known.nbytes() != fresh.nbytes():
            known = opaque_storages[tensor] = fresh
        known.tensor = fresh.tensor
        return known
    storage = tensor.untyped_storage()
    if storage.device.type != "cpu" or storage.resizable() or not storage.nbytes():
        return storage
    if storage not in _backing_arrays:
        _backing_arrays[storage] = _find_backing_array(storage, context)
    backing = _backing_arrays[storage] and _backing_arrays[storage]()
    return storage if backing is None else backing


def storage_over(backing: Array, start: int, nbytes: int) -> Any:
    """A storage over part of an array, as `torch.from_numpy` makes."""
    storage = torch.from_numpy(raw_bytes(backing, nbytes, start)).untyped_storage()
    _backing_arrays[storage] = weakref.ref(backing)
    return storage


def exposes_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a real storage, with an address."""
    try:
        return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and bool(
            tensor.untyped_storage().data_ptr() or not tensor.numel()
        )
    except RuntimeError:
        return False


def _find_backing_array(storage: Any, context: Context) -> "weakref.ref[Any] | None":
    """The array whose memory a storage uses, if any.

    Python cannot see which array `from_numpy` was given, so go by address.
    """
    if _find_backing_array not in context.scratch:
        context.scratch[_find_backing_array] = _owning_arrays(context)
    start = storage.data_ptr()
    for first, last, ref in context.scratch[_find_backing_array]:
        if first <= start and start + storage.nbytes() <= last:
            return ref  # type: ignore[no-any-return]
    return None


def _owning_arrays(context: Context) -> list[tuple[int, int, Any]]:
    """The start, end and weak reference of each array in reach that owns its memory."""
    found = []
    seen = set()
    budget = _SEARCH_LIMIT
    level = [value for name, value in context.namespace.items() if not name.startswith("__")]
    level += context.owning_arrays.values()
    while level and budget > 0:
        inner = []
        for obj in level[:budget]:
            cls = type(obj)
            if cls in ATOMS or id(obj) in seen or issubclass(cls, ModuleType | type | FunctionType):
                continue
            seen.add(id(obj))
            if not issubclass(cls, np.ndarray):
                inner += gc.get_referents(obj)[:budget]
            elif obj.base is not None and not isinstance(obj.base, bytes):
                inner += [obj.base] if isinstance(obj.base, np.ndarray) else []
            elif is_dense(obj):
                found.append((address(obj), address(obj) + obj.nbytes, weakref.ref(obj)))
        budget -= len(level)
        level = inner
    return found
