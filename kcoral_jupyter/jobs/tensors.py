"""Tensors as a dtype, a shape and little-endian bytes. torch is imported only to make one."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kcoral_jupyter import accelerator
from kcoral_jupyter.link.packets import Buffer

_NUMPY_DTYPES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
_ML_DTYPES = "bfloat16", "float8_e4m3fn", "float8_e5m2"


class Tensor(NamedTuple):
    """A tensor as it travels in a program or its results."""

    dtype: str
    shape: list[int]
    data: Buffer

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        """A copy of a torch tensor, or of any kind of array."""
        if accelerator.is_tensor(value):
            dtype = str(value.dtype).removeprefix("torch.")
            copy = cls(dtype, list(value.shape), bytearray(size_of(dtype, value.shape)))
            copy.as_torch().copy_(value.detach())
            return copy
        array = _as_array(value)
        data = array.astype(_numpy_dtype(array.dtype.name), copy=False).tobytes()
        return cls(array.dtype.name, list(array.shape), data)

    @classmethod
    def of_bytes(cls, dtype: str, shape: Sequence[int], data: bytes) -> "Tensor":
        """A tensor over raw bytes. Raises if they do not fit the dtype and the shape."""
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
            raise ValueError(f"A tensor's shape is a list of non-negative integers, not {shape}.")
        lengths = list(map(int, shape))
        if (size := size_of(dtype, lengths)) != len(data):
            raise ValueError(f"A {dtype} tensor of {lengths} takes {size} bytes, not {len(data)}.")
        return cls(dtype, lengths, data)

    def as_numpy(self) -> Any:
        """An array over `data`."""
        return np.frombuffer(self.data, _numpy_dtype(self.dtype)).reshape(self.shape)

    def as_torch(self) -> Any:
        """A CPU tensor over `data`, which must be writable."""
        import torch

        dtype = getattr(torch, self.dtype)
        if not self.data:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self.data, dtype=dtype).reshape(self.shape)


def is_tensor(value: object) -> bool:
    """Whether a value is a NumPy array, or any array that supports DLPack."""
    return isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")


def size_of(dtype: str, shape: Sequence[int]) -> int:
    """The bytes that a tensor takes. Raises ValueError if its dtype is unsupported."""
    return math.prod(shape) * int(_numpy_dtype(dtype).itemsize)


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Use its `filled()`.")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):  # It is on a device, or NumPy lacks its dtype.
            pass
    if not all(hasattr(value, name) for name in ("dtype", "shape", "tobytes")):
        raise TypeError(
            f"A {type(value).__name__} is not a tensor. Give a NumPy array, a torch tensor, or "
            "bytes with `dtype` and `shape`."
        )
    return Tensor.of_bytes(str(value.dtype), value.shape, value.tobytes()).as_numpy()


def _numpy_dtype(name: str) -> Any:
    """The little-endian dtype of this name. Raises ValueError if it is unsupported."""
    if name in _ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    if name not in _NUMPY_DTYPES:
        supported = ", ".join(_NUMPY_DTYPES + _ML_DTYPES)
        raise ValueError(f"The tensor dtype {name!r} is unsupported. Use {supported}.")
    return np.dtype(name).newbyteorder("<" if sys.byteorder == "big" else "=")
