"""The figures for an array's card, computed where the array is. Only a sample leaves a device."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Number = int | float | Fraction
PLAIN_UP_TO = 100
_SLAB = 1 << 22
_MOST_ON_HOST = 1 << 28
_SIDE = 128


@dataclass
class Summary:
    """What a card shows of an array. If `is_sampled`, its statistics are of a part only."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    corner: Array
    plane: Array | None
    """A thinned-out slice to draw: rows and columns, and for an image three colours."""
    plane_index: str
    sample: Array
    """Values for the histogram. Like `corner` and `plane`, they are not rounded."""
    is_sampled: bool
    low: Number = math.inf
    high: Number = -math.inf
    mean: Number = math.nan
    nans: int = 0
    infs: int = 0


def summarise(value: Any) -> Summary | None:
    """Summarise a dense array of real numbers. None for anything else, or for a small array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided
        if not is_dense or value.is_complex() or value.is_quantized or value.is_meta:
            return None
        kind = type(value).__name__
        device = str(value.device)
        array = value.detach()
    elif type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf":
        kind = "ndarray"
        device = "cpu"
        array = np.asarray(value)
    else:
        return None
    count = math.prod(array.shape)
    if count <= PLAIN_UP_TO:
        return None
    is_sampled = device == "cpu" and count > _MOST_ON_HOST
    top = array[(0,) * max(array.ndim - 2, 0)]
    summary = Summary(
        kind,
        tuple(array.shape),
        str(array.dtype).removeprefix("torch."),
        device,
        count * array.itemsize,
        _on_host(top[:4, :4] if top.ndim == 2 else top[None, :4]),
        *_plane(array),
        _on_host(_thinned(array, 1 << 17)).ravel(),
        is_sampled,
    )
    with np.errstate(all="ignore"):
        _add_statistics(summary, _thinned(array, _SLAB) if is_sampled else array)
    return summary


def exact(value: Any) -> Fraction:
    """A finite Python or NumPy scalar as a fraction, with no rounding."""
    plain = value.item() if isinstance(value, np.generic) else value
    return Fraction(*plain.as_integer_ratio())


def _on_host(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    array = array.cpu()
    is_narrow_float = array.is_floating_point() and array.itemsize < 4
    host: Array = (array.float() if is_narrow_float else array).numpy()
    return host


def _thinned(array: Any, most: int) -> Any:
    """A view with at most `most` elements, which takes every third along the longest axes."""
    while math.prod(array.shape) > most:
        longest = array.shape.index(max(array.shape))
        array = array[(slice(None),) * longest + (slice(None, None, 3),)]
    return array


def _slabs(array: Any) -> Iterator[Any]:
    """Parts small enough that their temporaries cannot run the device out of memory."""
    rows = _SLAB // math.prod(array.shape[1:])
    for start in range(0, len(array), rows or 1):
        if rows:
            yield array[start : start + rows]
        else:  # Even one row is too large.
            yield from _slabs(array[start])


def _add_statistics(summary: Summary, array: Any) -> None:
    """Fill in the range and mean of the finite values, and the counts of the others."""
    total = Fraction()
    count = 0
    is_integer = summary.sample.dtype.kind != "f"
    figures = _integer_figures if is_integer else _float_figures
    for slab in _slabs(array):
        values = slab if is_integer else _finite_values(summary, slab)
        if size := math.prod(values.shape):
            low, high, subtotal = figures(values)
            summary.low = min(summary.low, low)
            summary.high = max(summary.high, high)
            total += subtotal
            count += size
    summary.mean = total / count if count else math.nan


def _finite_values(summary: Summary, slab: Any) -> Any:
    """A slab's finite values, as floats wide enough to add up. The summary counts the others."""
    if isinstance(slab, np.ndarray):
        slab = slab.astype(np.result_type(slab.dtype, np.float64))
    else:
        slab = slab.double() if slab.itemsize == 8 or summary.device == "cpu" else slab.float()
    is_finite = abs(slab) < math.inf
    if others := math.prod(slab.shape) - int(is_finite.sum()):
        nans = int((slab != slab).sum())
        summary.nans += nans
        summary.infs += others - nans
        return slab[is_finite]
    return slab


def _float_figures(slab: Any) -> tuple[Fraction, Fraction, Fraction]:
    """The minimum, maximum and sum of finite floats."""
    least = slab.min()
    low = exact(least.item())
    high = exact(slab.max().item())
    size = max(-low, high)
    total = Fraction()
    if high - low < size / 2:  # A sum of the values themselves would round their differences away.
        slab = slab - least
        total = low * math.prod(slab.shape)
    if size > 1e30:  # The sum could overflow.
        return low, high, total + exact((slab / (2 * _SLAB)).sum().item()) * 2 * _SLAB
    return low, high, total + exact(slab.sum().item())


def _integer_figures(slab: Any) -> tuple[int, int, int]:
    """The exact minimum, maximum and sum of integers or booleans."""
    is_wide = slab.itemsize == 8
    if isinstance(slab, np.ndarray):
        is_unsigned = slab.dtype.kind == "u"
        slab = slab.astype(np.int64, copy=False)
    else:
        is_unsigned = not slab.dtype.is_signed
        slab = slab.long()
    offset = 0
    if is_wide and is_unsigned:  # torch cannot compare uint64, so shift it into int64's range.
        offset = 1 << 63
        slab = slab ^ -offset
    if is_wide:  # The sum of each half fits in 64 bits.
        total = (int((slab >> 32).sum()) << 32) + int((slab & 0xFFFFFFFF).sum())
    else:
        total = int(slab.sum())
    total += offset * math.prod(slab.shape)
    return int(slab.min()) + offset, int(slab.max()) + offset, total


def _plane(array: Any) -> tuple[Array | None, str]:
    """The first image or matrix in an array, thinned out for drawing, and its index as text."""
    shape = array.shape
    if len(shape) < 2:
        return None, ""
    order: tuple[int, ...]
    is_image = len(shape) > 2
    if is_image and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) >= 8:
        order = (0, 1, 2)
    elif is_image and shape[-3] == 3 and min(shape[-2:]) >= 8:
        order = (1, 2, 0)
    else:
        order = (0, 1)
    index = (0,) * (len(shape) - len(order))
    part = array[index]
    steps = tuple(slice(None, None, -(-length // _SIDE)) for length in part.shape)
    plane = _on_host(part[steps]).transpose(order)
    if plane.ndim == 3:
        plane = plane[..., 0] if plane.shape[2] == 1 else plane[..., :3]
    label = f"[{', '.join(map(str, index))}]" if index else ""
    return (plane, label) if min(plane.shape[:2]) > 1 else (None, "")
