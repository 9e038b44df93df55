"""Langevin sampling from a Gaussian mixture, with backward() and updates in place. The size is a chain's length."""

import torch
from turns import SIZE, finish, iterations

torch.manual_seed(0)
centres = 2 * torch.randn(8, 2)

for _chain in iterations():
    particles = torch.randn(64, 2, requires_grad=True)
    for _step in range(100 * SIZE):
        distances = (particles[:, None] - centres).pow(2).sum(-1)
        torch.logsumexp(-distances / 2, dim=1).sum().backward()
        with torch.no_grad():
            particles += 0.01 * particles.grad + 0.02**0.5 * torch.randn_like(particles)
        particles.grad.zero_()
finish(particles)
