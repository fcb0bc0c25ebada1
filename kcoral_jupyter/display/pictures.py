"""Small pictures of arrays, as HTML that needs no plotting library."""

import base64
import struct
import zlib
from typing import Any

import numpy as np

from kcoral_jupyter.display.notices import TEAL

Array = np.ndarray[Any, Any]
_HEIGHT = 96
_RISING = np.array([(16, 42, 67), (20, 130, 140), (120, 200, 150), (250, 235, 150)])
_SIGNED = np.array([(30, 100, 190), (242, 242, 242), (215, 75, 45)])
_NOT_FINITE = (255, 0, 255)


def image(plane: Array) -> str:
    """Three colours show as they are. One value shows as a heat map, centred on 0 if signed."""
    is_finite: Any = np.isfinite(plane)
    finite = plane[is_finite] if is_finite.any() else np.zeros(1)
    low, high = float(finite.min()), float(finite.max())
    if plane.ndim == 3 and low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255 if high > 32 else high
    elif plane.ndim == 2 and low < 0 < high:
        low, high = -max(-low, high), max(-low, high)
    share = (np.where(is_finite, plane, low) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    if plane.ndim == 3:
        pixels, is_finite = share * 255, is_finite.all(axis=2)
    else:
        colours = _SIGNED if low < 0 < high else _RISING
        stops = np.linspace(0, 1, len(colours))
        pixels = np.stack([np.interp(share, stops, channel) for channel in colours.T], axis=2)
    pixels[~is_finite] = _NOT_FINITE
    width = min(max(round(_HEIGHT * plane.shape[1] / plane.shape[0]), 48), 192)
    style = (
        f"width:{width}px;height:{_HEIGHT}px;image-rendering:pixelated;border-radius:3px;margin:0"
    )
    data = base64.b64encode(_png(pixels.round().astype(np.uint8))).decode()
    return f'<img alt="the values as a picture" style="{style}" src="data:image/png;base64,{data}">'


def histogram(sample: Array) -> str:
    finite = sample[np.isfinite(sample)]
    if not finite.size or finite.min() == finite.max():
        return ""
    share = (finite / 2 - finite.min() / 2) / (finite.max() / 2 - finite.min() / 2)
    counts = np.histogram(share, 24, (0, 1))[0]
    bars = "".join(
        f'<span style="width:4px;height:{height}px;background:{TEAL}"></span>'
        for height in np.ceil(counts / counts.max() * _HEIGHT).astype(int)
    )
    return f'<div style="display:flex;align-items:flex-end;gap:1px;height:{_HEIGHT}px">{bars}</div>'


def _png(pixels: Array) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack("!I", len(body) - 4) + body + struct.pack("!I", zlib.crc32(body))

    height, width, _ = pixels.shape
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    head = b"IHDR" + struct.pack("!IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (head, b"IDAT" + zlib.compress(rows), b"IEND"))
    )
