"""NumPyro: a hierarchical model of eight groups, by NUTS. An iteration is a run of 1,000 more draws."""

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from turns import finish, iterations


def model(errors: jax.Array, effects: jax.Array) -> None:
    mean, spread = numpyro.sample("mean", dist.Normal(0, 5)), numpyro.sample("spread", dist.HalfCauchy(5))
    with numpyro.plate("groups", len(errors)):
        offsets = numpyro.sample("offsets", dist.Normal(0, 1))
        numpyro.sample("effects", dist.Normal(mean + spread * offsets, errors), obs=effects)


keys = jax.random.split(jax.random.key(0), 3)
errors = jax.random.uniform(keys[0], (8,), minval=9, maxval=18)
effects = 8 + errors * jax.random.normal(keys[1], (8,))
sampler = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
sampler.warmup(keys[2], errors, effects)

for _run in iterations(lambda: jax.block_until_ready(sampler.last_state)):
    sampler.run(sampler.post_warmup_state.rng_key, errors, effects)
    sampler.post_warmup_state = sampler.last_state
finish(*sampler.get_samples().values())
