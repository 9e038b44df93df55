"""torchdiffeq: a neural ODE that learns a spiral with dopri5, from batches of 20 stretches of 10 points."""

import torch
from torch import nn
from torchdiffeq import odeint
from turns import finish, iterations


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, _time: torch.Tensor, point: torch.Tensor) -> torch.Tensor:
        return self.network(point)


torch.manual_seed(0)
times = torch.linspace(0, 25, 1000)
spiral = 2 * torch.exp(-0.1 * times)[:, None] * torch.stack([torch.cos(2 * times), torch.sin(2 * times)], dim=1)
field = Field()
optimizer = torch.optim.RMSprop(field.parameters(), lr=1e-3)

for _step in iterations():
    stretches = spiral[torch.arange(10)[:, None] + torch.randint(990, (20,))]
    optimizer.zero_grad()
    (odeint(field, stretches[0], times[:10]) - stretches).abs().mean().backward()
    optimizer.step()
finish(*field.parameters())
