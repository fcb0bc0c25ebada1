"""GPU arrays of other libraries than torch: whatever has `__cuda_array_interface__`.

As with tensors, their memory is read only when the other side asks. The arrays of CuPy, Numba,
PyCUDA and JAX arrive as NumPy arrays where their library is missing or has no GPU, and changes to
those are copied back. Any other class may hold more than its elements, so it takes its own pickle.
"""

import functools
import math
import weakref
from typing import Any

import numpy as np

from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.values import library
from kcoral_jupyter.values.codec import BulkyCodec, Reduction, check_gpu
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import stand_ins
from kcoral_jupyter.values.libraries.array_memory import Array, raw_bytes
from kcoral_jupyter.values.library import Location
from kcoral_jupyter.values.memory import Memory

# By the package of an array's class, what copies a NumPy array to the GPU.
_UPLOADERS = {
    "cupy": ("cupy", "asarray"),
    "jaxlib": ("jax", "device_put"),
    "numba": ("numba.cuda", "to_device"),
    "pycuda": ("pycuda.gpuarray", "to_gpu"),
}
_seen_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_bases: dict[int, Any] = {}
"""By id, for the views that were rebuilt here, which do not name their base."""


class DeviceArrayCodec(BulkyCodec):
    """Codec for classes that have `__cuda_array_interface__`.

    An object of such a class that is on the host, as JAX's may be, is an ordinary instance.
    """

    def parts(self, obj: Any, context: Context) -> list[Any]:
        if _interface(obj) and type(obj).__weakrefoffset__:
            _seen_arrays[id(obj)] = obj
        return [_base(obj)] if _travels_as_array(obj, context) else super().parts(obj, context)

    def reaches(self, obj: Any, context: Context) -> list[Any]:
        """The arrays whose memory overlaps. Not every view names its base."""
        if not _interface(obj):
            return []
        if DeviceArrayCodec not in context.scratch:
            seen = [each for each in _seen_arrays.values() if _interface(each)]
            spans = np.array(list(map(_span, seen)), np.uint64).reshape(-1, 2)
            context.scratch[DeviceArrayCodec] = list(map(id, seen)), spans
        addresses, spans = context.scratch[DeviceArrayCodec]
        start, stop = _span(obj)
        overlapping = np.flatnonzero((spans[:, 0] < stop) & (start < spans[:, 1]))
        return [_seen_arrays.get(addresses[index]) for index in overlapping]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if not _travels_as_array(obj, context):
            return super().reduce(obj, context)
        check_gpu(context)
        if _is_immutable(obj):
            return self.reduce_copy(obj, context)
        if (base := _base(obj)) is None:
            return Reduction(_make, (context, _uploader(obj), obj.dtype, tuple(obj.shape)))
        offset = _interface(obj)["data"][0] - _interface(base)["data"][0]
        return Reduction(_make_view, (context, base, offset, obj.dtype, obj.shape, obj.strides))

    def reduce_copy(self, obj: Any, context: Context) -> Reduction:
        if not _travels_as_array(obj, context):
            return super().reduce(obj, context)
        writeable = not _is_immutable(obj)
        return Reduction(_make_copy, (context, _uploader(obj), _to_host(obj), writeable))

    def memory(self, obj: Any, context: Context) -> Memory | None:
        owns_it = _travels_as_array(obj, context) and not _is_immutable(obj) and _base(obj) is None
        return _HostCopy(obj) if owns_it else None

    def size(self, obj: Any) -> int:
        return _nbytes(obj) if _interface(obj) and _base(obj) is None else super().size(obj)

    def device(self, obj: Any) -> str:
        return "cuda" if _interface(obj) else ""

    def update_in_place(self, old: Any, new: Any) -> bool:
        if not (_interface(old) and _package(old) in _UPLOADERS):
            return super().update_in_place(old, new)
        return not _is_immutable(old) and (old.shape, old.dtype) == (new.shape, new.dtype)


class _HostCopy(Memory):
    """An array's elements in C order, seen through a whole copy on the host."""

    def __init__(self, array: Any) -> None:
        self.nbytes = _nbytes(array)
        self._array = array

    @functools.cached_property
    def _host(self) -> Array:
        return np.array(_to_host(self._array), order="C", copy=True)

    def read(self, start: int, stop: int) -> memoryview:
        return raw_bytes(self._host, self.nbytes).data[start:stop]

    def write(self, start: int, data: Buffer) -> None:
        self.read(start, start + len(data))[:] = data

    def flush(self) -> None:
        self._array[...] = library.resolve(*_uploader(self._array))(self._host)


def _interface(obj: Any) -> dict[str, Any]:
    """An object's `__cuda_array_interface__`. Empty for an array that is on the host."""
    try:
        return dict(obj.__cuda_array_interface__)
    except Exception:  # Libraries differ in what they raise.
        return {}


def _is_immutable(array: Any) -> bool:
    return bool(_interface(array)["data"][1])


def _nbytes(array: Any) -> int:
    interface = _interface(array)
    return int(math.prod(interface["shape"]) * np.dtype(interface["typestr"]).itemsize)


def _span(array: Any) -> tuple[int, int]:
    """The lowest address of an array's memory, and one past the highest."""
    interface = _interface(array)
    start = int(interface["data"][0] or 0)
    if not (interface.get("strides") and _nbytes(array)):
        return start, start + _nbytes(array)
    axes = zip(interface["shape"], interface["strides"], strict=True)
    steps = [(length - 1) * stride for length, stride in axes]
    first = start + sum(step for step in steps if step < 0)
    return first, first + sum(map(abs, steps)) + np.dtype(interface["typestr"]).itemsize


def _base(array: Any) -> Any:
    """The CuPy array in C order that `array` is a view of, or None."""
    base: Any = _bases.get(id(array), getattr(array, "base", None))
    is_view = _package(array) == "cupy" and type(base) is type(array) and array.size
    return base if is_view and base.flags.c_contiguous else None


def _package(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _uploader(array: Any) -> Location:
    return _UPLOADERS[_package(array)]


def _travels_as_array(obj: Any, context: Context) -> bool:
    """Whether an object is sent as its elements.

    If not, it takes its own pickle, which keeps all that JAX knows of an array.
    """
    if not (_package(obj) in _UPLOADERS and _interface(obj)):
        return False
    return not (_is_immutable(obj) and _uploader(obj)[0] in context.peer.packages)


def _to_host(array: Any) -> Array:
    download = getattr(array, "get", None) or getattr(array, "copy_to_host", None)
    return np.asarray(download() if download else array)


def _make_copy(context: Context, uploader: Location, host: Array, writeable: bool) -> Any:
    try:
        return library.resolve(*uploader)(host)
    except Exception as error:
        why = "is not installed" if isinstance(error, ImportError) else "cannot use a GPU"
    where = "on the worker" if context.keep_devices else "here"
    context.warnings.append(f"{uploader[0]} {why} {where}, so its arrays arrive as NumPy arrays.")
    host.flags.writeable = writeable
    context.unviewable[id(host)] = context.stand_ins[id(host)] = host
    return host


def _make(context: Context, uploader: Location, dtype: Any, shape: Any) -> Any:
    return _make_copy(context, uploader, np.empty(shape, dtype), True)


def _make_view(
    context: Context, base: Any, offset: int, dtype: Any, shape: Any, strides: Any
) -> Any:
    if isinstance(base, np.ndarray):
        return stand_ins.make_view(context, "", base, offset, dtype, shape, strides)
    view = type(base)(shape, dtype, base.data + offset, strides)
    _bases[id(view)] = base
    weakref.finalize(view, _bases.pop, id(view))
    return view
