"""Pyro: a hierarchical model of eight groups, by NUTS. An iteration is one draw after the warm-up."""

import contextlib

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from turns import finish, iterations


class Enough(Exception):
    """Ends the sampler, which has no other way to stop early."""


def model(errors: torch.Tensor, effects: torch.Tensor) -> None:
    mean, spread = pyro.sample("mean", dist.Normal(0.0, 10.0)), pyro.sample("spread", dist.HalfCauchy(10.0))
    with pyro.plate("groups", len(errors)):
        offsets = pyro.sample("offsets", dist.Normal(0.0, 1.0))
        pyro.sample("effects", dist.Normal(mean + spread * offsets, errors), obs=effects)


def after_draw(_kernel: NUTS, draw: dict[str, torch.Tensor], stage: str, _index: int) -> None:
    if stage == "Sample" and next(draws, None) is None:
        finish(*draw.values())
        raise Enough


pyro.set_rng_seed(0)
errors, draws = 9 + 9 * torch.rand(8), iterations()
sampler = MCMC(NUTS(model), num_samples=100_000, warmup_steps=50, hook_fn=after_draw, disable_progbar=True)
with contextlib.suppress(Enough):
    sampler.run(errors, 8 + errors * torch.randn(8))
