"""DQN that stores four transitions in a replay buffer of tensors for each update. The size is the buffer's capacity."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

CAPACITY = 100_000 * SIZE

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(network.parameters(), lr=1e-4)
states, successors = torch.empty(CAPACITY, 16), torch.empty(CAPACITY, 16)
actions, rewards = torch.empty(CAPACITY, 1, dtype=torch.long), torch.empty(CAPACITY)
state, stored = torch.randn(16), 0

for _step in iterations():
    for _move in range(4):
        with torch.no_grad():
            action = network(state).argmax().item()
        successor, slot = 0.5 * state + torch.randn(16), stored % CAPACITY
        states[slot], actions[slot], rewards[slot], successors[slot] = state, action, successor[action], successor
        state, stored = successor, stored + 1
    rows = torch.randint(min(stored, CAPACITY), (64,))
    with torch.no_grad():
        target = rewards[rows] + 0.9 * network(successors[rows]).max(1).values
    loss = nn.functional.smooth_l1_loss(network(states[rows]).gather(1, actions[rows]).squeeze(1), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
finish(*network.parameters())
