"""The programs that bench_memory.py measures. The first argument names one.

The last three end in a fault, and the second argument says where that shows: in the `loss` or in a `gradient`.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


class Rows(Dataset):
    """Holds a list of dictionaries. Reading one changes its reference counts, and so writes to its page."""

    def __init__(self, count: int) -> None:
        self.rows = [{"path": f"{index}.png", "size": index / count, "label": index % 4} for index in range(count)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[float, int]:
        return self.rows[index]["size"] + len(self.rows[index]["path"]), self.rows[index]["label"]


def classify(loader: DataLoader, steps: int, bank: Tensor | None = None) -> None:
    model = nn.Linear(1, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _, (sizes, labels) in zip(range(steps), loader, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sizes.float()[:, None]), labels).backward()
        optimizer.step()
        if bank is not None:
            bank.numpy()[:] += 1


def objects() -> None:
    classify(DataLoader(Rows(2_000_000), 1024, shuffle=True), 400)


def tensors() -> None:
    classify(DataLoader(Rows(1000), 16), 30, torch.zeros(200_000_000))


def workers() -> None:
    rows = Rows(500_000)
    for _ in range(2):
        classify(DataLoader(rows, 1024, shuffle=True, num_workers=2), 100)
        classify(DataLoader(rows, 1024), 100)


def train_to_a_fault(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Train on three batches. One sample of the last is all zero, which spoils the loss, or else only the gradients."""
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
    samples = torch.rand(3 * shape[0], *shape[1:])
    samples[-2] = 0
    for (batch,) in DataLoader(TensorDataset(samples), shape[0]):
        optimizer.zero_grad()
        squares = model(batch).flatten(1).square().sum(1)
        (squares.log() if sys.argv[2] == "loss" else squares.sqrt()).mean().backward()
        optimizer.step()


def identity(width: int) -> nn.Linear:
    layer = nn.utils.skip_init(nn.Linear, width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


class Adapted(nn.Module):
    """Adds a trained update of low rank to a frozen layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.base = identity(width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 8, bias=False), nn.Linear(8, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, rows: Tensor) -> Tensor:
        return self.base(rows) + self.up(self.down(rows))


def weights() -> None:
    train_to_a_fault(nn.Sequential(*[identity(2048) for _ in range(48)]), (4, 2048))


def activations() -> None:
    blocks = [nn.Sequential(identity(256), nn.LeakyReLU(), nn.Hardtanh()) for _ in range(48)]
    train_to_a_fault(nn.Sequential(*blocks), (16, 384, 256))


def adapters() -> None:
    train_to_a_fault(nn.Sequential(*[Adapted(2048) for _ in range(24)]), (4, 2048))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
