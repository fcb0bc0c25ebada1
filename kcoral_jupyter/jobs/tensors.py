"""Tensors as a dtype, a shape and little-endian bytes. torch is imported only to make one."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kcoral_jupyter import accelerator
from kcoral_jupyter.link.packets import Buffer

_NUMPY_DTYPES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float16": 2, "float32": 4, "float64": 8,
}  # fmt: skip
_ML_DTYPES = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
_WIDTHS = _NUMPY_DTYPES | _ML_DTYPES


class Tensor(NamedTuple):
    """A tensor as it travels in a program or its results."""

    dtype: str
    shape: list[int]
    data: Buffer

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        """A copy of a torch tensor, or of any kind of array."""
        if accelerator.is_tensor(value):
            return cls._of_torch(value)
        array = _as_array(value)
        _check_dtype(array.dtype.name)
        if array.dtype.byteorder == ">":
            array = array.astype(array.dtype.newbyteorder("<"))
        return cls(array.dtype.name, list(array.shape), array.tobytes())

    @classmethod
    def of_bytes(cls, dtype: str, shape: Sequence[int], data: bytes) -> "Tensor":
        """A tensor over raw bytes. Raises if they do not fit the dtype and the shape."""
        _check_dtype(dtype)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
            raise ValueError(f"A tensor's shape is a list of non-negative integers, not {shape}.")
        lengths = list(map(int, shape))
        if (size := math.prod(lengths) * _WIDTHS[dtype]) != len(data):
            raise ValueError(f"A {dtype} tensor of {lengths} takes {size} bytes, not {len(data)}.")
        return cls(dtype, lengths, data)

    @classmethod
    def _of_torch(cls, value: Any) -> "Tensor":
        dtype = str(value.dtype).removeprefix("torch.")
        _check_dtype(dtype)
        copy = cls(dtype, list(value.shape), bytearray(value.numel() * _WIDTHS[dtype]))
        copy.as_torch().copy_(value.detach())
        return copy

    def as_numpy(self) -> Any:
        """An array over `data`."""
        if self.dtype in _ML_DTYPES:
            import ml_dtypes

            dtype = np.dtype(getattr(ml_dtypes, self.dtype))
        else:
            dtype = np.dtype(self.dtype).newbyteorder("<" if sys.byteorder == "big" else "=")
        return np.frombuffer(self.data, dtype).reshape(self.shape)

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


def _check_dtype(dtype: str) -> None:
    if dtype not in _WIDTHS:
        raise ValueError(f"The tensor dtype {dtype!r} is unsupported. Use {', '.join(_WIDTHS)}.")
