"""Small pictures of arrays, as HTML that needs no plotting library."""

import base64
import struct
import zlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from kcoral_jupyter.display.notices import FAINT, TEAL
from kcoral_jupyter.display.summary import Array, exact

_HEIGHT = 96
_BARS = 24
_GREYS = np.array([(0, 0, 0), (255, 255, 255)])
_RISING = np.array([(16, 42, 67), (20, 130, 140), (120, 200, 150), (250, 235, 150)])
_SIGNED = np.array([(30, 100, 190), (242, 242, 242), (215, 75, 45)])
_NOT_FINITE = (255, 0, 255)


@dataclass(frozen=True)
class Picture:
    """A picture's HTML, which ends in an axis or colour bar, and the range that this covers."""

    html: str
    ends: tuple[Fraction, Fraction] | None
    """The values at the left and the right. None if no value is finite."""


def image(plane: Array) -> Picture:
    """An image of three colour channels, or a heat map of one, centred on 0 if it is signed."""
    is_finite: Any = np.isfinite(plane)
    if not is_finite.any():
        return Picture(_img(np.full((*plane.shape[:2], 3), _NOT_FINITE)), None)
    share = np.zeros(plane.shape)
    finite = _widened(plane[is_finite])
    low = exact(finite.min())
    high = exact(finite.max())
    colours = _GREYS if plane.ndim == 3 else _RISING
    if plane.ndim == 3 and low >= 0 and high <= 255:
        low = Fraction(0)
        if high <= 1:
            high = Fraction(1)
        elif high > 32:  # Bytes, though none of them need be the brightest.
            high = Fraction(255)
        share[is_finite] = finite / float(high)
    elif plane.ndim == 2 and low < 0 < high:
        colours = _SIGNED
        high = max(-low, high)
        low = -high
        signed = finite.astype(np.result_type(finite.dtype, np.float64))
        share[is_finite] = signed / abs(signed).max() / 2 + 0.5
    elif low < high:
        offsets = _offsets(finite)
        share[is_finite] = offsets / offsets.max()
    else:
        colours = colours[[0, 0]]
    if plane.ndim == 3:
        pixels = share * 255
        is_finite = is_finite.all(axis=2)
    else:
        stops = np.linspace(0, 1, len(colours))
        pixels = np.stack([np.interp(share, stops, channel) for channel in colours.T], axis=2)
    pixels[~is_finite] = _NOT_FINITE
    gradient = ",".join(f"rgb({red},{green},{blue})" for red, green, blue in colours)
    bar = (
        f'<div style="height:6px;margin-top:3px;box-shadow:0 0 0 1px {FAINT};'
        f'background:linear-gradient(to right,{gradient})"></div>'
    )
    return Picture(_img(pixels) + bar, (low, high))


def histogram(sample: Array) -> Picture | None:
    """The distribution of the finite values as bars, or None if they do not vary."""
    finite = _widened(sample[np.isfinite(sample)])
    if not finite.size or finite.min() == finite.max():
        return None
    density = _density(_offsets(finite))
    bars = "".join(
        f'<span style="flex:0 1 {1 / _BARS:.1%};height:{height}px;background:{TEAL}"></span>'
        for height in np.ceil(density / density.max() * _HEIGHT).astype(int)
    )
    layout = "display:flex;align-items:flex-end;justify-content:space-between;gap:1px"
    size = f"min-width:{_BARS * 5}px;height:{_HEIGHT + 8}px;border-bottom:1px solid {FAINT}"
    html = f'<div style="{layout};{size}">{bars}</div>'
    return Picture(html, (exact(finite.min()), exact(finite.max())))


def _widened(values: Array) -> Array:
    """The same values in at least 64 bits. Integers stay integers, which floats would round."""
    kind = values.dtype.kind
    return values.astype(np.result_type(values.dtype, {"f": "f8", "i": "i8"}.get(kind, "u8")))


def _offsets(values: Array) -> Array:
    """Each value's distance from the least, or half of it where that would overflow."""
    is_float = values.dtype.kind == "f"
    if is_float and exact(values.max()) - exact(values.min()) > exact(np.finfo(values.dtype).max):
        values = values / 2
    offsets: Array = values - values.min()
    return offsets if is_float else offsets.astype(np.uint64)  # The cast undoes a wrap-around.


def _density(offsets: Array) -> Array:
    """The relative heights of a histogram's bars.

    Integers, and floats in a narrow range, lie on a grid. Equal bins would hold unequal numbers of
    its points, and show peaks and gaps that the data lacks. So a bin's count is divided by its
    number of points, and a short grid has one bin for each.
    """
    steps = _grid_steps(offsets)
    if steps is None:
        return np.histogram((offsets / offsets.max()).astype(np.float64), _BARS, (0, 1))[0]
    points = int(steps.max()) + 1
    bins = min(points, _BARS)
    edges = [-(-index * points // bins) for index in range(bins + 1)]
    places = np.searchsorted(np.array(edges[1:-1], np.uint64), steps, side="right")
    widths = [float(edges[index + 1] - edges[index]) for index in range(bins)]
    density: Array = np.bincount(places, minlength=bins) / np.array(widths)
    return density


def _grid_steps(offsets: Array) -> Array | None:
    """The offsets as whole multiples of one step, or None if they are not."""
    if offsets.dtype.kind != "f":
        steps: Array = offsets // np.gcd.reduce(offsets)
        return steps
    step = np.diff(np.unique(offsets)).min()
    if exact(offsets.max()) > exact(step) * 2**32:
        return None
    steps = offsets / step
    whole = steps.round()
    return whole.astype(np.uint64) if abs(steps - whole).max() < 1e-3 else None


def _img(pixels: Array) -> str:
    width = min(max(round(_HEIGHT * pixels.shape[1] / pixels.shape[0]), 48), 192)
    size = f"width:{width}px;height:{_HEIGHT}px"
    style = f"{size};image-rendering:pixelated;border-radius:3px;margin:0 auto;display:block"
    data = base64.b64encode(_png(pixels.round().astype(np.uint8))).decode()
    return f'<img alt="the values as a picture" style="{style}" src="data:image/png;base64,{data}">'


def _png(pixels: Array) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack("!I", len(body) - 4) + body + struct.pack("!I", zlib.crc32(body))

    height, width, _ = pixels.shape
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    head = b"IHDR" + struct.pack("!IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = map(chunk, (head, b"IDAT" + zlib.compress(rows), b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
