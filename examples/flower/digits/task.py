"""The model and the data: scikit-learn's copy of the UCI handwritten digits."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

HELD_OUT = 597


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.norm, self.classify = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.norm(self.hidden(pixels.sqrt())).relu())


@functools.cache
def everything() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels, dtype=torch.float32)[order] / 16, torch.tensor(labels)[order]


def partition(number: int, count: int) -> TensorDataset:
    return TensorDataset(*(tensor[HELD_OUT + number :: count].clone() for tensor in everything()))


def train(model: Net, data: TensorDataset, seed: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    loader = DataLoader(data, batch_size=25, shuffle=True, generator=torch.Generator().manual_seed(seed))
    for _ in range(4):
        for pixels, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels), labels).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(model: Net) -> float:
    pixels, labels = (tensor[:HELD_OUT] for tensor in everything())
    return (model.eval()(pixels).argmax(dim=1) == labels).float().mean().item()
