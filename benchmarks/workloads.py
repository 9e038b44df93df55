"""Ordinary training steps, which know nothing of firstfault."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn


def mlp() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, torch.randn(32, 32), torch.randint(10, (32,))


def lenet() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    convolutions = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    model = nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Flatten(), *head)
    return model, torch.randn(32, 1, 28, 28), torch.randint(10, (32,))


def transformer() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000), nn.Flatten(0, 1))
    return model, torch.randint(1000, (8, 64)), torch.randint(1000, (8 * 64,))


MODELS = {"MLP": mlp, "LeNet": lenet, "transformer": transformer}


def make_step(name: str, wrap: Callable[[nn.Module], nn.Module] = lambda model: model) -> Callable[[], float]:
    torch.manual_seed(0)
    model, inputs, labels = MODELS[name]()
    model = wrap(model)
    # A rate this low keeps the work the same throughout: a model that has learnt its batch computes with denormals.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-7)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
