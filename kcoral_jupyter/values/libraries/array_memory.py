"""Where a NumPy array's memory is, and how to see any host memory as an array of bytes."""

from types import SimpleNamespace
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def address(owner: Any) -> int:
    """Where the memory of an array, or of a torch storage or tensor, starts."""
    is_array = isinstance(owner, np.ndarray)
    return int(as_ndarray(owner).__array_interface__["data"][0] if is_array else owner.data_ptr())


def raw_bytes(owner: Any, nbytes: int, offset: int = 0) -> Array:
    """A writable view of `owner`'s memory, which keeps it alive and leaves it as it is."""
    if not nbytes:
        return np.empty(0, np.uint8)
    start = address(owner) + offset
    interface = {"data": (start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner))


def is_dense(array: Array) -> bool:
    """Whether an array's elements fill one run of memory, in any order of its axes."""
    return bool(in_memory_order(array).flags.c_contiguous)


def as_ndarray(array: Array) -> Array:
    """A view without the subclass, whose methods may be overridden."""
    return array if type(array) is np.ndarray else np.ndarray.view(array, np.ndarray)


def in_memory_order(array: Array) -> Array:
    """A view with the axes sorted by falling stride."""
    return as_ndarray(array).transpose(sorted(range(array.ndim), key=lambda i: -array.strides[i]))
