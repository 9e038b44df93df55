"""REINFORCE, with a distribution for each move and one update for each episode. The size is the episode's length."""

import torch
from torch import nn
from torch.distributions import Categorical
from turns import SIZE, finish, iterations

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3))
optimizer = torch.optim.Adam(actor.parameters(), lr=1e-4)

for _episode in iterations():
    state, log_probs, rewards = torch.zeros(6), [], []
    for _move in range(80 * SIZE):
        moves = Categorical(logits=actor(state))
        move = moves.sample()
        log_probs.append(moves.log_prob(move))
        rewards.append(float(move.item() == 1))
        state = 0.9 * state + 0.1 * torch.randn(6)
    returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    loss = -(torch.stack(log_probs) * (returns - returns.mean()) / (returns.std() + 1e-8)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
finish(*actor.parameters())
