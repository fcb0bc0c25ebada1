"""Load uploaded TVM-FFI libraries, and look their functions up."""

import contextlib
import ctypes
import functools
import importlib
import tempfile
from typing import Any

from kcoral_jupyter.jobs.worker.faults import InstructionError


class Library:
    """A shared object that exports TVM-FFI functions. It stays loaded until the process ends."""

    def __init__(self, id: str, content: bytearray) -> None:
        self._id = id
        tvm_ffi = _import_runtime()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(content)
            file.flush()
            try:
                self._module = tvm_ffi.load_module(file.name)
            except Exception as error:
                reason = str(error).rpartition(f"{file.name}: ")[2].strip()
                raise InstructionError(
                    "compile", f"The library {id!r} does not load on the worker: {reason}"
                ) from None

    def function(self, name: str) -> Any:
        if not self._module.implements_function(name):
            raise InstructionError(
                "compile",
                f"The library {self._id!r} exports no function {name!r}. In C++, export one with "
                "TVM_FFI_DLL_EXPORT_TYPED_FUNC.",
            )
        return self._module.get_function(name)


@functools.cache
def _import_runtime() -> Any:
    """Import `tvm_ffi`. Also load the runtimes of TVM and CuTe DSL, which their libraries need."""
    try:
        tvm_ffi = importlib.import_module("tvm_ffi")
    except ImportError as error:
        raise InstructionError(
            "unavailable",
            f"A library needs TVM-FFI on the worker: `pip install apache-tvm-ffi` there. {error}",
        ) from None
    with contextlib.suppress(Exception):
        importlib.import_module("tvm")
    with contextlib.suppress(Exception):
        cute = importlib.import_module("cutlass.runtime")
        for path in cute.find_runtime_libraries(enable_tvm_ffi=False):
            ctypes.CDLL(path)  # The dynamic loader would not find it by name.
    return tvm_ffi
