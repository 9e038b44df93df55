"""Draws an array as a small PNG image, with its bad pixels marked."""

from __future__ import annotations

import base64
import struct
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from firstfault._report.model import SampleImage

_SIDE = 256
_LEAST_SIDE = 5  # more than the most channels, so that the layout is never in doubt
_CHANNELS = (1, 3, 4)
_MARK, _WHITE = (255, 0, 255), (255, 255, 255)
_MARGIN = 4


def image_of(array: Any, mask: Any, is_image: bool) -> SampleImage | None:
    """Return the picture of an array that is an image, or has the shape of one. `mask` is true at its bad values."""
    if (layout := _layout(array.shape, is_image)) is None or array.dtype.kind == "c":
        return None
    pixels = _channels_last(array, layout)
    bad = np.zeros(pixels.shape[:2], bool) if mask is None else _channels_last(mask, layout).any(axis=2)
    stride = -(-max(bad.shape) // _SIDE)
    for axis in (0, 1):  # a bad pixel must not fall between those that are kept
        bad = np.logical_or.reduceat(bad, np.arange(0, bad.shape[axis], stride), axis)
    colours, low, high = _as_bytes(pixels[::stride, ::stride, :3], bad)
    colours = np.array(np.broadcast_to(colours, (*bad.shape, 3)))
    colours[bad] = _MARK
    zoom = _SIDE // max(bad.shape)
    colours, bad = (part.repeat(zoom, 0).repeat(zoom, 1) for part in (colours, bad))
    if bad.any():  # a single pixel is hard to see, and one colour may be the image's own
        _frame(colours, bad, _MARGIN + 1, _WHITE)
        _frame(colours, bad, _MARGIN, _MARK)
    png = base64.b64encode(_png(colours)).decode()
    return {"png": png, "layout": layout, "black": f"{low:.4g}", "white": f"{high:.4g}", "is_marked": bool(bad.any())}


def _layout(shape: tuple[int, ...], is_image: bool) -> str | None:
    least = 1 if is_image else _LEAST_SIDE
    if len(shape) == 2 and min(shape) >= least:
        return "HW"
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= least:
        return "HWC"
    return "CHW" if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= least else None


def _channels_last(array: Any, layout: str) -> Any:
    return array[..., None] if layout == "HW" else np.moveaxis(array, 0, 2) if layout == "CHW" else array


def _as_bytes(pixels: Any, bad: Any) -> tuple[Any, float, float]:
    """Return the pixels as uint8, and the values that became black and white. Normalised ones are stretched."""
    if pixels.dtype == np.uint8 and pixels[~bad].max(initial=0) >= 32:  # a smaller range is a mask of classes
        return pixels, 0, 255
    with np.errstate(all="ignore"):
        values = pixels.astype(np.float64)
        good = values[~bad][np.isfinite(values[~bad])]
        low, high = (float(good.min()), float(good.max())) if good.size else (0.0, 1.0)
        if low >= 0 and high <= 1:
            low, high = 0, 1
        elif low == high:
            low, high = min(low, 0), max(high, 0)
        return (np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255).round().astype(np.uint8), low, high


def _frame(colours: Any, bad: Any, margin: int, colour: tuple[int, int, int]) -> None:
    """Draw a box around the bad pixels."""
    spans = [np.flatnonzero(bad.any(axis=1 - axis)) for axis in (0, 1)]
    top, left = (max(span[0] - margin, 0) for span in spans)
    bottom, right = (min(span[-1] + margin, size - 1) for span, size in zip(spans, bad.shape, strict=True))
    colours[[top, bottom], left : right + 1] = colour
    colours[top : bottom + 1, [left, right]] = colour


def _png(colours: Any) -> bytes:
    def chunk(name: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    height, width, _ = colours.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits for each of R, G and B
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in colours))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
