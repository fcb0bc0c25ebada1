"""Pickle JAX's arrays. One of 64 bits stays so, whatever `jax_enable_x64` says as it arrives."""

import importlib
from collections.abc import Callable
from typing import Any

from kcoral_jupyter.values.codec import Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries.device_arrays import DeviceArrayCodec

_WIDE = ("float64", "int64", "uint64", "complex128")


class JaxArrayCodec(DeviceArrayCodec):
    """Codec for `jax.Array`."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return _keep_width(obj, super().reduce(obj, context))

    def reduce_copy(self, obj: Any, context: Context) -> Reduction:
        return _keep_width(obj, super().reduce_copy(obj, context))


def _keep_width(array: Any, reduction: Reduction) -> Reduction:
    is_jaxs_own = reduction.make.__module__.startswith("jax.")
    if is_jaxs_own and str(array.dtype) in _WIDE:
        return reduction._replace(make=_make_wide, args=(reduction.make, reduction.args))
    return reduction


def _make_wide(make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with importlib.import_module("jax._src.config").enable_x64(True):
        return make(*args)
