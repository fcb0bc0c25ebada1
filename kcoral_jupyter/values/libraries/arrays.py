"""Pickle NumPy arrays. One that owns its memory carries it, and a view refers to its owner."""

import pickle
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kcoral_jupyter.accelerator import is_tensor
from kcoral_jupyter.values import instances
from kcoral_jupyter.values.codec import BulkyCodec, Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries.array_memory import (
    Array,
    address,
    as_ndarray,
    in_memory_order,
    is_dense,
    raw_bytes,
)
from kcoral_jupyter.values.memory import Memory

_SMALL = 1 << 10


class ArrayCodec(BulkyCodec):
    """Codec for `numpy.ndarray` and its subclasses."""

    def reference(self, obj: Array, context: Context) -> Reduction | None:
        return None if type(obj) is np.ndarray else super().reference(obj, context)

    def is_leaf(self, obj: Array, context: Context) -> bool:
        return obj.base is None and _is_small(obj)

    def parts(self, obj: Array, context: Context) -> list[Any]:
        owner = _usable_owner(obj, context)
        # An owner is listed twice, so that it does not pass for a leaf.
        inside = [owner, owner] if owner is not None and owner is not obj else elements(obj)
        return [*inside, type(obj), *_extras(obj).values()]

    def reaches(self, obj: Array, context: Context) -> list[Any]:
        return [] if _usable_owner(obj, context) is not None else [owner_of(obj, context)]

    def may_change_unseen(self, obj: Array) -> bool:
        """True if its memory is that of another kind of object, such as a `bytearray`."""
        return not (isinstance(obj.base, np.ndarray | bytes | None) or is_tensor(obj.base))

    def texts(self, obj: Array, most: int) -> list[Any]:
        return list(as_ndarray(obj).flat[:most].tolist()) if obj.dtype.kind in "UT" else []

    def caveat(self, obj: Array) -> str:
        if not isinstance(obj, np.memmap) or vars(obj).get("_mmap") is not None:
            return ""
        if obj.mode not in ("r+", "w+"):
            return ""
        return (
            f"holds a memory map of {obj.filename}, and here that is a copy in memory. A change to "
            "it reaches the file only once a cell on the side that opened the file reads it."
        )

    def reduce(self, obj: Array, context: Context) -> Reduction:
        owner = _usable_owner(obj, context)
        if owner is None:
            return self._reduce_with_content(obj)
        bare = as_ndarray(obj)
        layout = type(obj), bare.dtype, bare.shape, bare.strides
        state = obj.flags.writeable, _extras(obj), None
        if owner is obj:
            context.owning_arrays[id(obj)] = obj
            return Reduction(_make_owner, layout, _fill, state)
        offset = address(obj) - address(owner)
        return Reduction(make_view, (owner, offset, *layout), _fill, state)

    def reduce_copy(self, obj: Array, context: Context) -> Reduction:
        if _is_small(obj):
            return Reduction(_make_small, (obj.dtype.str, obj.shape, obj.tobytes()))
        return self._reduce_with_content(obj)

    def _reduce_with_content(self, obj: Array) -> Reduction:
        bare = as_ndarray(obj)
        order: Any = "F" if bare.flags.fnc else "C"
        content: Any = bare.ravel(order)
        if obj.dtype.hasobject:
            content = content.tolist()
        else:
            content = pickle.PickleBuffer(raw_bytes(content, content.nbytes).data)
        state = obj.flags.writeable, _extras(obj), (order, content)
        return Reduction(_make_copy, (type(obj), obj.dtype, obj.shape, order), _fill, state)

    def memory(self, obj: Array, context: Context) -> Memory | None:
        if _usable_owner(obj, context) is not obj or obj.dtype.hasobject:
            return None
        locked = not (obj.flags.writeable or obj.flags.owndata)
        return Memory(raw_bytes(obj, obj.nbytes).data, locked=locked)

    def size(self, obj: Array) -> int:
        return 100 + (0 if isinstance(obj.base, np.ndarray) or is_tensor(obj.base) else obj.nbytes)

    def update_in_place(self, old: Array, new: Any) -> bool:
        """Reshape `old` if that suffices. An array cannot be pointed at other memory."""
        if type(old) is not type(new) or old.dtype != new.dtype or old.size != new.size:
            return False
        if (old.base is not None or new.base is not None) and address(old) != address(new):
            return False
        if old.shape != new.shape and old.flags.c_contiguous:
            np.ndarray.resize(old, new.shape, refcheck=False)
        return bool(old.shape == new.shape and old.strides == new.strides)


def elements(array: Array) -> list[Any]:
    """The Python objects that an array holds."""
    if array.dtype.names:
        return [each for name in array.dtype.names for each in elements(as_ndarray(array)[name])]
    return list(as_ndarray(array).flat) if array.dtype.kind == "O" else []


def owner_of(array: Array, context: Context) -> Any:
    """The array or torch storage whose memory `array` uses."""
    while True:
        base: Any = array.base
        if isinstance(base, memoryview):
            base = base.obj
        elif hasattr(base, "__array_interface__") and not isinstance(base, np.ndarray):
            base = getattr(base, "base", base)  # As `as_strided` leaves it.
        if is_tensor(base):
            from kcoral_jupyter.values.libraries import tensor_memory  # It imports torch.

            return tensor_memory.owner_of(base, context)
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _usable_owner(array: Array, context: Context) -> Any:
    """The owner in terms of which the other side can rebuild `array`, or None to send a copy."""
    owner = owner_of(array, context)
    if isinstance(owner, np.ndarray) and not is_dense(owner):
        return None
    if array.dtype.hasobject or (isinstance(owner, np.ndarray) and owner.dtype.hasobject):
        is_plain_view = owner is not array and array.dtype == owner.dtype == object
        return owner if is_plain_view and array.size and owner.flags.c_contiguous else None
    if owner is array:
        return owner
    if not array.size or (id(owner) in context.unviewable and id(array) not in context.stand_ins):
        return None
    return owner


def _is_small(array: Array) -> bool:
    """Whether an array is plain, and no larger than the records that identity would take."""
    if type(array) is not np.ndarray or array.nbytes > _SMALL or array.dtype.kind not in "biufc":
        return False
    flags = array.flags
    is_named_exactly = array.dtype.char not in "qQ" and array.dtype.metadata is None  # By `.str`.
    return flags.c_contiguous and flags.writeable and is_named_exactly


def _extras(array: Array) -> dict[str, Any]:
    """The attributes of a subclass, such as a mask. A memory map arrives as ordinary memory."""
    named = instances.attributes(array) or {}
    return {**named, "_mmap": None} if "_mmap" in named else dict(named)


def _make_owner(cls: Any, dtype: Any, shape: Any, strides: Any) -> Any:
    return np.ndarray.__new__(cls, shape, dtype, strides=None if 0 in shape else strides)


def _make_small(dtype: str, shape: Any, content: bytes) -> Any:
    return np.ndarray(shape, dtype, content).copy()


def _make_copy(cls: Any, dtype: Any, shape: Any, order: Any) -> Any:
    return np.ndarray.__new__(cls, shape, dtype, order=order)


def make_view(owner: Any, offset: int, cls: Any, dtype: Any, shape: Any, strides: Any) -> Any:
    """Rebuild an array as a view of another array or a torch storage, `offset` bytes in."""
    if not isinstance(owner, np.ndarray):
        from kcoral_jupyter.values.libraries import tensor_memory  # It imports torch.

        owner = tensor_memory.flat(owner).numpy()
    if np.dtype(dtype).hasobject:
        first = as_ndarray(owner).reshape(-1)[offset // owner.itemsize :]
        return as_strided(first, shape, strides).view(cls)
    memory = in_memory_order(owner)
    return np.ndarray.__new__(cls, shape, dtype, buffer=memory, offset=offset, strides=strides)


def _fill(array: Any, state: Any) -> None:
    if not isinstance(array, np.ndarray):
        return  # The sender has no torch, and `state` is that of its stand-in for this tensor.
    writeable, extras, content = state
    if content is not None and array.nbytes:
        array.flags.writeable = True
        _set_content(as_ndarray(array), *content)
    if (named := instances.attributes(array)) is not None:
        named.update(extras | {"_mmap": named["_mmap"]} if "_mmap" in named else extras)
    if array.flags.writeable != writeable:
        array.flags.writeable = writeable


def _set_content(array: Array, order: Any, content: Any) -> None:
    if array.dtype.hasobject:
        flat = np.empty(array.size, array.dtype)
        for index, item in enumerate(content):
            flat[index] = item
    else:
        flat = np.frombuffer(content, array.dtype)
    array[...] = flat.reshape(array.shape, order=order)
