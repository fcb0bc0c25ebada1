"""Detect that a `cpu_only` function has used the GPU.

Two things are seen: a torch operation on a GPU tensor in the calling thread, and the start of a
device's primary context by any library. Neither is blocked.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from kcoral_jupyter import accelerator
from kcoral_jupyter.cuda import driver
from kcoral_jupyter.jobs.worker.faults import UPLOADED, GpuAccessError


@contextlib.contextmanager
def forbidden(function: object) -> Iterator[None]:
    """Wrap a call of `function`, and raise `GpuAccessError` after it if it used the GPU.

    That error replaces any that the function raised.
    """
    seen: list[GpuAccessError] = []

    def note(call: str) -> None:
        if not seen:
            stack = [each for each in traceback.extract_stack() if UPLOADED in each.filename]
            seen.append(GpuAccessError(call, stack or _definition(function)))

    contexts = driver.started()
    try:
        with _torch_watch(note) if accelerator.available() else contextlib.nullcontext():
            yield
    finally:
        if not seen and set(driver.started()).difference(contexts):
            note("cuDevicePrimaryCtxRetain")
        if seen:
            raise seen[0]


def _definition(function: object) -> list[traceback.FrameSummary]:
    """The first line of a Python function, for when the line at fault is not known."""
    code = getattr(function, "__code__", None)
    if code is None:
        return []
    return [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]


def _torch_watch(note: Callable[[str], None]) -> Any:
    """A dispatch mode that calls `note` with each operation that reads or makes a GPU tensor."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    def check(operation: Any, values: object) -> None:
        name = operation.name()
        # A view moves no data. But `torch.tensor` shows only as the view `lift_fresh`.
        if getattr(operation, "is_view", False) and name != "aten::lift_fresh":
            return
        for each in filter(accelerator.is_tensor, tree_leaves(values)):
            if each.is_cuda and not isinstance(each, FakeTensor):
                note(name)

    class Watch(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or `torch.compile` would compile nothing.

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            check(func, (args, kwargs))
            result = func(*args, **kwargs or {})
            check(func, result)
            return result

    return Watch()  # type: ignore[no-untyped-call]
