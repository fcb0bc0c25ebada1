"""Pickle pandas objects. They travel whole, as only pandas knows how their blocks share memory."""

import re
from typing import Any

import numpy as np

from kcoral_jupyter.values import instances
from kcoral_jupyter.values.codec import BulkyCodec
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import arrays


class DataFrameCodec(BulkyCodec):
    """Codec for pandas' frames, series, indexes and extension arrays."""

    opaque = True
    may_be_singleton = False

    def parts(self, obj: Any, context: Context) -> list[Any]:
        """The user's own objects, in columns of dtype `object`."""
        return [type(obj), *(each for block in _blocks(obj) for each in arrays.elements(block))]

    def reaches(self, obj: Any, context: Context) -> list[Any]:
        """The NumPy blocks, since an edit to a frame shows in an array that `.values` gave out."""
        return _blocks(obj)

    def may_change_unseen(self, obj: Any) -> bool:
        """True if another object has its memory, as after `pd.DataFrame(array, copy=False)`."""
        blocks = [getattr(each, "_ndarray", each) for each in _columns(obj)]
        bases = [each.base for each in blocks if getattr(each, "base", None) is not None]
        counts = instances.refcounts(blocks) + instances.refcounts(bases)
        return not blocks or max(counts) > instances.ALONE + 1

    def texts(self, obj: Any, most: int) -> list[Any]:
        columns = (each for each in _columns(obj) if str(each.dtype) in ("str", "string"))
        paths = (each for each in columns if len(each) and re.search("[./]", str(each[0])))
        return [text for each in paths for text in each[:most]]

    def size(self, obj: Any) -> int:
        """The size without the NumPy blocks, which the walk counts when it comes to them."""
        others = (each for each in _columns(obj) if not isinstance(each, np.ndarray))
        return 500 + sum(int(getattr(each, "nbytes", 0)) for each in others)

    def update_in_place(self, old: Any, new: Any) -> bool:
        """True for a frame or a series, whose content is all in its state. False for an index."""
        return type(old) is type(new) and hasattr(old, "_mgr")


def _columns(obj: Any) -> list[Any]:
    return [block.values for block in obj._mgr.blocks] if hasattr(obj, "_mgr") else []


def _blocks(obj: Any) -> list[Any]:
    return [each for each in _columns(obj) if isinstance(each, np.ndarray)]
