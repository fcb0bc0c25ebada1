"""The figures for an array's card, computed where the array is. Only a sample leaves a device."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
PLAIN_UP_TO = 100
_SLAB = 1 << 22
_MOST_ON_HOST = 1 << 28
_SIDE = 128


@dataclass
class Summary:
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
    is_sampled: bool
    low: float = math.inf
    high: float = -math.inf
    mean: float = math.nan
    nans: int = 0
    infs: int = 0


def summarise(value: Any) -> Summary | None:
    """None for what is not a dense array of real numbers, or is small enough to read as it is."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if (
            value.layout != torch.strided
            or value.is_complex()
            or value.is_quantized
            or value.is_meta
        ):
            return None
        kind, device, array = type(value).__name__, str(value.device), value.detach()
    elif type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf":
        kind, device, array = "ndarray", "cpu", np.asarray(value)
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
        _on_host(_thinned(array, 1 << 17)).ravel().astype(np.float64),
        is_sampled,
    )
    with np.errstate(all="ignore"):
        _add_statistics(summary, _thinned(array, _SLAB) if is_sampled else array)
    return summary


def _on_host(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    array = array.cpu()
    host: Array = (
        array.float() if array.is_floating_point() and array.itemsize < 4 else array
    ).numpy()
    return host


def _thinned(array: Any, most: int) -> Any:
    while math.prod(array.shape) > most:
        longest = array.shape.index(max(array.shape))
        array = array[(slice(None),) * longest + (slice(None, None, 3),)]
    return array


def _slabs(array: Any) -> Iterator[Any]:
    """Parts small enough that their temporaries cannot run the device out of memory."""
    rows = _SLAB // math.prod(array.shape[1:])
    for start in range(0, len(array), rows or 1):
        yield from [array[start : start + rows]] if rows else _slabs(array[start])


def _add_statistics(summary: Summary, array: Any) -> None:
    total, count = 0.0, 0
    for slab in _slabs(array):
        if isinstance(slab, np.ndarray):
            slab = slab.astype(np.float64)
        else:
            slab = slab.double() if slab.itemsize == 8 or summary.device == "cpu" else slab.float()
        is_finite, size = abs(slab) < math.inf, math.prod(slab.shape)
        if (finite := int(is_finite.sum())) < size:
            nans = int((slab != slab).sum())
            summary.nans += nans
            summary.infs += size - finite - nans
            slab = slab[is_finite]
        if finite:
            summary.low = min(summary.low, float(slab.min()))
            summary.high = max(summary.high, float(slab.max()))
            total, count = total + float(slab.sum()), count + finite
    summary.mean = total / count if count else math.nan


def _plane(array: Any) -> tuple[Array | None, str]:
    shape = array.shape
    if len(shape) < 2:
        return None, ""
    order: tuple[int, ...]
    is_image = len(shape) > 2
    if is_image and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) >= 8:
        index, order = (0,) * (len(shape) - 3), (0, 1, 2)
    elif is_image and shape[-3] == 3 and min(shape[-2:]) >= 8:
        index, order = (0,) * (len(shape) - 3), (1, 2, 0)
    else:
        index, order = (0,) * (len(shape) - 2), (0, 1)
    part = array[index]
    steps = tuple(slice(None, None, -(-length // _SIDE)) for length in part.shape)
    plane = _on_host(part[steps]).transpose(order).astype(np.float64)
    if plane.ndim == 3:
        plane = plane[..., 0] if plane.shape[2] == 1 else plane[..., :3]
    label = f"[{', '.join(map(str, index))}]" if index else ""
    return (plane, label) if min(plane.shape[:2]) > 1 else (None, "")
