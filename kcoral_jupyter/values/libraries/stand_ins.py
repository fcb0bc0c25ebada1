"""What a side without torch builds in place of tensors. This module must not import torch."""

from typing import Any

import numpy as np

from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import arrays
from kcoral_jupyter.values.libraries.array_memory import Array


def make_memory(context: Context, nbytes: int, unviewable: bool) -> Array:
    """The array of bytes that stands in for a storage."""
    memory = np.empty(nbytes, np.uint8)
    if unviewable:
        context.unviewable[id(memory)] = memory
    return memory


def make_view(context: Context, narrow: str, owner: Any, offset: int, *layout: Any) -> Any:
    """The array that stands in for a tensor. `narrow` names its dtype, if NumPy lacks that."""
    view = arrays.make_view(owner, offset, np.ndarray, *layout)
    context.stand_ins[id(view)] = view
    return remark_on(context, narrow, view)


def remark_on(context: Context, narrow: str, array: Array) -> Array:
    """Return `array`, with a warning if it was widened from the dtype `narrow`."""
    if narrow:
        context.warnings.append(
            f"torch is not installed here, and NumPy has no {narrow}: such tensors arrive as "
            "float32 arrays."
        )
    return array
