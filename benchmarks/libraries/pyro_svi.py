"""Pyro: a Bayesian linear regression on 170 rows, by SVI with a mean-field guide."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from turns import finish, iterations


def model(features: torch.Tensor, outcomes: torch.Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    noise = pyro.sample("noise", dist.Uniform(0.0, 10.0))
    with pyro.plate("rows", len(features)):
        pyro.sample("outcomes", dist.Normal(intercept + features @ slopes, noise), obs=outcomes)


pyro.set_rng_seed(0)
features = torch.randn(170, 3)
outcomes = 2 + features.sum(1) + torch.randn(170)
guide = AutoNormal(model)
svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())

for _step in iterations():
    svi.step(features, outcomes)
finish(*guide.parameters())
