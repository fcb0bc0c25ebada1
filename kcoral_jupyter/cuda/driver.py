"""Load a cubin and launch from it, with the driver's own library, so that no extra is needed."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple

from kcoral_jupyter.errors import KCoralError

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_NO_BINARY_FOR_GPU = 209

_shared_limits: dict[int | None, int] = {}

_DRIVER = "libcuda.so.1"
_RUNTIMES = ("libcudart.so.13", "libcudart.so.12")


class Geometry(NamedTuple):
    """A launch's grid, its block, and its bytes of dynamic shared memory."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int


class DriverError(RuntimeError):
    """A call to the driver failed.

    It is a RuntimeError, as torch's are, so that the worker checks whether the context is broken.
    """


def launch(
    cubin: bytes,
    symbol: str,
    device: int,
    stream: int,
    geometry: Geometry,
    arguments: Sequence[bytes],
) -> None:
    """Queue a kernel on a stream, in its device's primary context."""
    # The driver copies the arguments before it returns.
    pointers = (c_char_p * len(arguments))(*arguments)
    sizes = map(c_uint, (*geometry.grid, *geometry.block, geometry.shared))
    with _made_current(device):
        function = _function(cubin, symbol, device)
        if geometry.shared > _shared_limits.get(function.value, 0):  # Past 48 KiB one must ask.
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, geometry.shared)
            _shared_limits[function.value] = geometry.shared
        _call("cuLaunchKernel", function, *sizes, c_void_p(stream), pointers, None)


def synchronize() -> None:
    """Wait on each device that any library has started, and start none."""
    for device in started():
        with _made_current(device):
            _call("cuCtxSynchronize")


def failed_launch() -> str:
    """The CUDA runtime's last error, or "". A `<<<…>>>` that could not start shows only there."""
    if not started():
        return ""
    for runtime in filter(None, map(_if_loaded, _RUNTIMES)):
        if status := runtime.cudaGetLastError():
            runtime.cudaGetErrorString.restype = c_char_p
            return str(runtime.cudaGetErrorString(status).decode())
    return ""


def started() -> list[int]:
    """The devices whose primary context is active, whichever library started it."""
    count, flags, is_active = c_int(), c_uint(), c_int()
    found = []
    if (driver := _if_loaded(_DRIVER)) and not driver.cuDeviceGetCount(byref(count)):
        for device in range(count.value):
            _call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
            if is_active:
                found.append(device)
    return found


def _if_loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


@contextlib.contextmanager
def _made_current(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        _library().cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def _context(device: int) -> c_void_p:
    """The device's primary context, which is the one that torch uses."""
    handle, context = c_int(), c_void_p()
    if not started():
        _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@functools.cache
def _module(cubin: bytes, device: int) -> c_void_p:
    """Load a cubin once for each device, so that its kernels share `__device__` variables."""
    module = c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    return module


@functools.cache
def _function(cubin: bytes, symbol: str, device: int) -> c_void_p:
    function = c_void_p()
    _call("cuModuleGetFunction", byref(function), _module(cubin, device), symbol.encode())
    return function


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise KCoralError(f"A launch needs NVIDIA's driver, which is not here: {error}") from None


def _call(name: str, *args: Any) -> None:
    """Call a function of the driver, and raise `DriverError` if it fails."""
    if status := getattr(_library(), name)(*args):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        reason = text.value.decode() if text.value else f"error {status}"
        if status == _NO_BINARY_FOR_GPU:
            reason += ". Run its cell again on this worker, without --arch"
        raise DriverError(f"{name} says: {reason}")
