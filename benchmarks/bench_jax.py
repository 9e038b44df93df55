"""A watched, jitted transformer step against an unwatched one, on one processor, beside jax_debug_nans.

Each side is a process of its own, so the unwatched one has never loaded firstfault. The figure is processor time, of
all threads together.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from serving import STEADY_HEAP, served
from timing import Targets, alternate_measured

LAYERS, WIDTH, HEADS, LENGTH, BATCH, WORDS = 2, 128, 4, 64, 16, 256
STEPS, ROUNDS, TARGET = 3, 15, 1.03
SIDES = ("unwatched", "watched", "unwatched again")


def make_steps(donate: bool) -> Callable[[int], None]:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax

    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return jnp.asarray(random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32))

    def loss(params: Any, tokens: Any) -> Any:
        x = params["embedding"][tokens[:, :-1]]
        for layer in params["layers"]:
            heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(BATCH, LENGTH, 3 * HEADS, -1)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += attended.reshape(x.shape) @ layer["out"]
            x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], tokens[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1) if donate else ())
    def step(params: Any, opt_state: Any, tokens: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
    params = {"embedding": matrix(WORDS, WIDTH), "layers": layers, "head": matrix(WIDTH, WORDS)}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    state = [params, optimizer.init(params)]

    def steps(count: int) -> None:
        for _ in range(count):
            state[:] = step(*state, random.integers(0, WORDS, (BATCH, LENGTH + 1), np.int32))[:2]
        jax.block_until_ready(state)

    return steps


def serve() -> None:
    """Answer each line of stdin with the time of a step."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    import jax

    steps = {"kept": make_steps(False), "donated": make_steps(True)}
    for line in sys.stdin:
        name, mode = line.split()
        with jax.debug_nans(mode == "debug_nans"):
            steps[name](1)  # the other side has had the caches
            start = time.process_time()
            steps[name](STEPS)
            print((time.process_time() - start) / STEPS, flush=True)


def ask(server: subprocess.Popen[str], name: str, mode: str = "plain") -> float:
    print(name, mode, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    print("Jitted JAX transformer")
    targets, environment = Targets(), os.environ | STEADY_HEAP | {"JAX_PLATFORMS": "cpu"}
    with served(__file__, SIDES, environment) as servers:
        for name in ("kept", "donated"):
            sides = {side: partial(ask, servers[side], name) for side in SIDES}
            if name == "kept":
                sides["debug_nans"] = partial(ask, servers["unwatched"], name, "debug_nans")
            times = alternate_measured(sides, rounds=ROUNDS)
            targets.show(f"arguments {name}, unwatched", f"{times.median('unwatched') * 1000:.1f} ms")
            targets.at_most(f"arguments {name}, watched", times.ratio("watched", "unwatched"), TARGET)
            noise = times.ratio("unwatched again", "unwatched")
            targets.show(f"arguments {name}, unwatched again (the noise)", f"{noise:.3f}x")
            if "debug_nans" in sides:
                targets.show(f"arguments {name}, jax_debug_nans", f"{times.ratio('debug_nans', 'unwatched'):.3f}x")
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
