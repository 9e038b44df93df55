"""Tabular Q-learning on a ring, which writes one value a move. The size is the number of states."""

import random

import torch
from turns import SIZE, finish, iterations

random.seed(0)
STATES, STRIDES = 10_000 * SIZE, (-7, -1, 1, 7)
values = torch.zeros(STATES, len(STRIDES))

for _episode in iterations():
    state = random.randrange(STATES)
    for _move in range(200):
        action = random.randrange(len(STRIDES)) if random.random() < 0.3 else int(values[state].argmax())
        reached = (state + STRIDES[action]) % STATES
        target = float(reached % 10 == 0) + 0.95 * values[reached].max()
        values[state, action] = 0.8 * values[state, action] + 0.2 * target
        state = reached
finish(values)
