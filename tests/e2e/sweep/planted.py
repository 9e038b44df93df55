"""100,000 samples, of which 50 are bad in four ways."""

import ctypes
import os
import random
import time

import numpy as np

COUNT = 100_000
_chosen = [0, COUNT - 1, 70_000, 70_001, *random.Random(4).sample(range(1, 69_999), 30), *range(80_000, 96_000, 1000)]
random.Random(5).shuffle(_chosen)
PLANTED = {
    "crash": sorted(_chosen[:15]),
    "hang": sorted(_chosen[15:19]),
    "raise": sorted(_chosen[19:35]),
    "nonfinite": sorted(_chosen[35:]),
}
_KINDS = {index: kind for kind, indices in PLANTED.items() for index in indices}
_PAUSE_AT = int(os.environ.get("PAUSE_AT", COUNT))


class Readings:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        values = np.full(8, index, np.float32)
        kind = _KINDS.get(index)
        if kind == "crash":
            ctypes.string_at(8) if index % 2 else os.abort()
        if kind == "hang":
            time.sleep(1000)
        if kind == "raise":
            raise ValueError(f"sample {index} has a negative length")
        if kind == "nonfinite":
            values[3] = np.nan if index % 2 else np.inf
        if index >= _PAUSE_AT:
            time.sleep(0.02)
        return {"values": values, "label": index % 10}
