"""A classifier that logs its accuracy on each class and its norms with item(). The size is the number of classes."""

import collections

import torch
from torch import nn
from turns import SIZE, finish, iterations

CLASSES = 10 * SIZE

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, CLASSES))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
totals = collections.Counter()

for _step in iterations():
    inputs, labels = torch.randn(64, 20), torch.randint(CLASSES, (64,))
    logits = model(inputs)
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    totals["loss"] += loss.item()
    right = logits.argmax(1) == labels
    for label in range(CLASSES):
        totals["seen", label] += (labels == label).sum().item()
        totals["right", label] += (right & (labels == label)).sum().item()
    for name, parameter in model.named_parameters():
        totals["weight", name] += parameter.norm().item()
        totals["gradient", name] += parameter.grad.norm().item()
finish(torch.tensor(list(totals.values())), *model.parameters())
