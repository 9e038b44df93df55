"""NumPyro: a Bayesian linear regression on 170 rows, by SVI, with one jitted update for each step."""

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from turns import finish, iterations


def model(features: jax.Array, outcomes: jax.Array) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0, 10))
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand([3]).to_event(1))
    noise = numpyro.sample("noise", dist.Exponential(1))
    with numpyro.plate("rows", len(features)):
        numpyro.sample("outcomes", dist.Normal(intercept + features @ slopes, noise), obs=outcomes)


keys = jax.random.split(jax.random.key(0), 3)
features = jax.random.normal(keys[0], (170, 3))
outcomes = 2 + features.sum(1) + jax.random.normal(keys[1], (170,))
svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
state, update = svi.init(keys[2], features, outcomes), jax.jit(svi.update)
steps = iterations(lambda: jax.block_until_ready(state))

for _step in steps:
    state, loss = update(state, features, outcomes)
finish(*svi.get_params(state).values())
