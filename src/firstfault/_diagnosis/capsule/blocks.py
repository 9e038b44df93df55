"""Writes a safetensors file piece by piece. The library's own writer needs all the values in host memory at once."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# For each dtype that is stored as itself: its name in the file, and the bytes in a value.
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "bfloat16": ("BF16", 2),
    **{f"int{8 * size}": (f"I{8 * size}", size) for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (f"F{8 * size}", size) for size in (2, 4, 8)},
}


@dataclass
class Block:
    """One entry of the file. Each of its `pieces` is written before the next is asked for."""

    dtype: str
    shape: Sequence[int]
    pieces: Iterable[Any]


def write_blocks(path: Path, blocks: Mapping[str, Block]) -> None:
    """Write the file, with the widest values first so that each is aligned."""
    header, end = {}, 0
    for name in sorted(blocks, key=lambda name: -DTYPES[blocks[name].dtype][1]):
        (code, size), shape = DTYPES[blocks[name].dtype], list(blocks[name].shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + size * math.prod(shape)]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            file.writelines(blocks[name].pieces)
