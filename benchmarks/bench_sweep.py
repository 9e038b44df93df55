"""A healthy sweep against a DataLoader with the same workers, from the first fork to the last sample."""

from __future__ import annotations

import contextlib
import os
import tempfile
import zlib

import numpy as np
import torch
from timing import Targets, alternate
from torch.utils.data import DataLoader, Dataset

from firstfault._cli import main as cli

BATCH = 64


class Rows(Dataset):
    """Rows of a table in memory: all that is measured is the cost of each sample."""

    def __init__(self) -> None:
        self.table = torch.randn(1000, 32)

    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.table[index % 1000], index % 10


class Images(Dataset):
    """Decoding takes nearly all the time, so the sweep gains little from not collating."""

    def __init__(self) -> None:
        self.packed = zlib.compress(np.random.default_rng(0).integers(0, 32, 3 * 224 * 224, np.uint8).tobytes())

    def __len__(self) -> int:
        return 4000

    def __getitem__(self, index: int) -> dict[str, object]:
        pixels = np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(3, 224, 224)
        return {"image": torch.from_numpy(pixels[:, ::4, ::4].astype(np.float32)) / 255, "label": index % 10}


def load(kind: type[Dataset], workers: int) -> None:
    for _ in DataLoader(kind(), batch_size=BATCH, num_workers=workers):
        pass


def sweep(kind: type[Dataset], workers: int) -> None:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        out = os.path.join(folder, "quarantine.txt")
        status = cli.main(["sweep", f"__main__:{kind.__name__}", "--workers", str(workers), "--out", out])
    assert status == 0


def main() -> None:
    workers = min(len(os.sched_getaffinity(0)), 8)
    print(f"sweep, with {workers} workers")
    targets = Targets()
    for kind in (Rows, Images):
        sides = {"loader": lambda kind=kind: load(kind, workers), "sweep": lambda kind=kind: sweep(kind, workers)}
        times = alternate(sides, rounds=5)
        rates = [f"{len(kind()) / times.median(side):,.0f}" for side in ("sweep", "loader")]
        targets.show(f"{kind.__name__}: samples a second, sweep and DataLoader", " and ".join(rates))
        targets.at_least(f"{kind.__name__}: throughput against a DataLoader's", times.ratio("loader", "sweep"), 0.9)
    targets.finish()


if __name__ == "__main__":
    main()
