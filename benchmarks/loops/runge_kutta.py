"""Fitting a damped pendulum through a Runge-Kutta solver. The size is the number of the solver's steps."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

STEPS = 30 * SIZE
DT = 2 / STEPS

torch.manual_seed(0)
gravity, damping = nn.Parameter(torch.tensor(5.0)), nn.Parameter(torch.tensor(0.5))
optimizer = torch.optim.Adam([gravity, damping], lr=1e-3)


def slope(state: torch.Tensor) -> torch.Tensor:
    angle, speed = state.unbind()
    return torch.stack([speed, -gravity * angle.sin() - damping * speed])


for _fit in iterations():
    state = start = torch.randn(2, 16)
    for _step in range(STEPS):
        k1 = slope(state)
        k2 = slope(state + DT / 2 * k1)
        k3 = slope(state + DT / 2 * k2)
        k4 = slope(state + DT * k3)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    optimizer.zero_grad()
    (state - start / 2).abs().mean().backward()
    optimizer.step()
finish(gravity, damping)
