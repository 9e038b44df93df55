"""Hamiltonian Monte Carlo for a logistic regression. The size is the number of leapfrog steps in a trajectory."""

import torch
from torch.distributions import Bernoulli, Normal
from turns import SIZE, finish, iterations

torch.manual_seed(0)
features = torch.randn(100, 3)
outcomes = Bernoulli(logits=features.sum(1)).sample()
STEP = 0.02


def potential(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights = weights.detach().requires_grad_()
    value = -Normal(0.0, 1.0).log_prob(weights).sum() - Bernoulli(logits=features @ weights).log_prob(outcomes).sum()
    return value.detach(), torch.autograd.grad(value, weights)[0]


current = torch.zeros(3)
for _draw in iterations():
    proposal, velocity = current, torch.randn(3)
    height, force = potential(proposal)
    before = height + velocity.dot(velocity) / 2
    for _leap in range(50 * SIZE):
        velocity = velocity - STEP / 2 * force
        proposal = proposal + STEP * velocity
        height, force = potential(proposal)
        velocity = velocity - STEP / 2 * force
    if torch.rand(()) < (before - height - velocity.dot(velocity) / 2).exp():
        current = proposal
finish(current)
