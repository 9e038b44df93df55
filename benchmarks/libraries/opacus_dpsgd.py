"""Opacus: DP-SGD on a small convolutional network, with Poisson batches of about 64 images of MNIST's size."""

import itertools

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import finish, iterations

torch.manual_seed(0)
first = [nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)]
second = [nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)]
model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10))
model, optimizer, loader = opacus.PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(TensorDataset(torch.randn(6400, 1, 28, 28), torch.randint(10, (6400,))), batch_size=64),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)

for _step, (images, labels) in zip(iterations(), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
finish(*model.parameters())
