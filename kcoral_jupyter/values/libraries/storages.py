"""Send the memory under torch tensors, on the host or on any device."""

import functools
import weakref
from typing import Any

import numpy as np
import torch

from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.values.codec import BulkyCodec, Immovable, Reduction, check_gpu
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import placement, stand_ins, tensor_memory
from kcoral_jupyter.values.libraries.array_memory import raw_bytes
from kcoral_jupyter.values.libraries.tensor_memory import OpaqueStorage
from kcoral_jupyter.values.memory import Memory

_widened: weakref.WeakKeyDictionary[Any, torch.dtype | None] = weakref.WeakKeyDictionary()


class StorageCodec(BulkyCodec):
    """Codec for a tensor's storage. Its pickle has the size and device, and `memory` the bytes."""

    may_be_singleton = False

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return []

    def reaches(self, obj: Any, context: Context) -> list[Any]:
        """For an opaque storage, all the others, since nothing tells which of them overlap."""
        if not isinstance(obj, OpaqueStorage) or OpaqueStorage in context.scratch:
            return []
        context.scratch[OpaqueStorage] = True
        return list(tensor_memory.opaque_storages.values())

    def reduce(self, obj: Any, context: Context) -> Reduction:
        nbytes = self.memory(obj, context).nbytes
        device = self.device(obj)
        if device:
            check_gpu(context)
        if context.peer_has_torch:
            return Reduction(_make_storage, (context, nbytes, device or placement.home(obj)))
        is_unviewable = bool(device or _widened.get(obj))
        return Reduction(stand_ins.make_memory, (context, nbytes, is_unviewable))

    def reduce_copy(self, obj: Any, context: Context) -> Reduction:
        return Reduction(torch.Tensor.untyped_storage, (tensor_memory.flat(obj),))

    def memory(self, obj: Any, context: Context) -> Memory:
        narrow = None if context.peer_has_torch else _widened.get(obj)
        if isinstance(obj, OpaqueStorage):
            return _WholeCopy(obj, narrow)
        if narrow or self.device(obj):
            return _ChunkwiseCopy(obj, narrow)
        # `.numpy()` would make the user's storage unresizable for good.
        return Memory(raw_bytes(obj, obj.nbytes()).data)

    def may_change_unseen(self, obj: Any) -> bool:
        return not isinstance(obj, OpaqueStorage) and obj.device.type == "cpu" and obj.is_shared()

    def size(self, obj: Any) -> int:
        return int(obj.nbytes())

    def device(self, obj: Any) -> str:
        return "" if obj.device.type == "cpu" else str(obj.device)

    def update_in_place(self, old: Any, new: Any) -> bool:
        if isinstance(new, np.ndarray):
            return True
        if old.nbytes() != new.nbytes() and not isinstance(old, OpaqueStorage) and old.resizable():
            old.resize_(new.nbytes())
        return bool(old.nbytes() == new.nbytes())


class _ChunkwiseCopy(Memory):
    """A storage that is copied to the host a chunk at a time. A `narrow` dtype shows as float32."""

    def __init__(self, storage: Any, narrow: torch.dtype | None) -> None:
        self._storage = storage
        self._held = narrow or torch.uint8
        self._shown = torch.float32 if narrow else torch.uint8
        self.nbytes = storage.nbytes() // self._held.itemsize * self._shown.itemsize

    @functools.cached_property
    def _data(self) -> torch.Tensor:
        length = self.nbytes // self._shown.itemsize
        return tensor_memory.view(self._host(), self._held, 0, (length,), (1,))

    def _host(self) -> Any:
        return self._storage

    def _part(self, start: int, stop: int) -> torch.Tensor:
        return self._data[start // self._shown.itemsize : stop // self._shown.itemsize]

    def read(self, start: int, stop: int) -> memoryview:
        part = self._part(start, stop)
        host = _staging(part).copy_(part).to(self._shown)
        return raw_bytes(host, stop - start).data

    def write(self, start: int, data: Buffer) -> None:
        part = self._part(start, start + len(data))
        host = _staging(part, self._shown)
        raw_bytes(host, len(data)).data[:] = data
        part.copy_(host.to(self._held))


def _staging(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Host memory for one chunk. torch keeps pinned blocks, and reuses each once it has been sent.

    So a transfer pins about a window's worth, and copies one chunk while others are on the wire.
    """
    pinned = like.is_cuda  # On Apple's MPS, pinned memory is the device's, and unsafe to share.
    return torch.empty(len(like), dtype=dtype or like.dtype, device="cpu", pin_memory=pinned)


class _WholeCopy(_ChunkwiseCopy):
    """An `OpaqueStorage`, seen through a whole copy on the host."""

    def _host(self) -> Any:
        return self._storage.to_host()

    def flush(self) -> None:
        tensor = self._storage.tensor
        with torch.no_grad():
            tensor.copy_(self._data.view(tensor.dtype).reshape(tensor.shape))


def widen(owner: Any, dtype: torch.dtype | None) -> None:
    """Have a peer without torch see `owner` as float32 made from `dtype`, or with None as it is."""
    if isinstance(owner, np.ndarray) and dtype is None:
        return
    if isinstance(owner, np.ndarray) or _widened.setdefault(owner, dtype) != dtype:
        raise Immovable("a tensor that shares memory with another dtype, which NumPy lacks")


def _make_storage(context: Context, nbytes: int, device: str) -> Any:
    def make(where: str) -> torch.Tensor:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=where)
        if not (tensor.is_cpu or tensor_memory.exposes_storage(tensor)):
            raise RuntimeError(f"{where} has no storages")
        return tensor

    if device and context.keep_devices:
        return placement.place(make, device, context).untyped_storage()
    storage = make("cpu").untyped_storage()
    if device:
        context.unviewable[id(storage)] = storage
        placement.remember(storage, device)
    return storage
