"""Critics that each have a target network, which follows one parameter at a time. The size is the number of critics."""

import copy

import torch
from torch import nn
from turns import SIZE, finish, iterations

TAU = 0.005

torch.manual_seed(0)
critics = nn.ModuleList(
    nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)) for _ in range(2 * SIZE)
)
targets = copy.deepcopy(critics).requires_grad_(False)
optimizer = torch.optim.Adam(critics.parameters(), lr=3e-4)

for _step in iterations():
    state, successor, reward = torch.randn(64, 8), torch.randn(64, 8), torch.rand(64, 1)
    expected = reward + 0.9 * torch.stack([target(successor) for target in targets]).amin(0)
    loss = sum(nn.functional.mse_loss(critic(state), expected) for critic in critics)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for leader, follower in zip(critics.parameters(), targets.parameters(), strict=True):
        follower.data.copy_(TAU * leader.data + (1 - TAU) * follower.data)
finish(*targets.parameters())
