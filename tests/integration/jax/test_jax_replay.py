"""`firstfault replay` for JAX. Each program runs once, and most replays share this process and its kernels."""

import jax
import pytest
import replaying
import support
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from replaying import replay
from safetensors import safe_open


@pytest.fixture(scope="module", autouse=True)
def _compile_once(tmp_path_factory):
    """Let the runs and the replays share their compiled kernels, which take most of the time."""
    settings = {"jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled"))}
    settings |= {"jax_persistent_cache_min_compile_time_secs": 0, "jax_disable_most_optimizations": True}
    before = {name: jax.config.values[name] for name in settings}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name.upper(), str(value))
            jax.config.update(name, value)
        patch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")  # the XLA of JAX 0.8 logs an error for each kernel that it loads
        reset_cache()
        yield
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


LINEN = """
    import functools

    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax.training import train_state

    EPS = 0.0


    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for shift in (0, 1):
                length = jnp.sqrt(jnp.sum((x + shift) ** 2, -1, keepdims=True) + EPS)
                unit = (x + shift) / length
            return nn.Dropout(0.1, deterministic=False)(nn.Dense(1, param_dtype=jnp.bfloat16)(unit))


    def main():
        open("runs.txt", "a").write("x")
        table = np.random.default_rng(0).random((50_000, 4), np.float32)
        table[21] = -1
        model, rate = Net(), 0.01
        params = {"Dense_0": {"kernel": jnp.ones((4, 1), jnp.bfloat16), "bias": jnp.zeros(1, jnp.bfloat16)}}
        state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(lambda _: rate))

        def loss(params, state, x, key, offset=0):
            return state.apply_fn({"params": params}, x + offset, rngs=key).mean()

        @functools.partial(jax.jit, donate_argnums=0, static_argnames="name")
        def step(state, x, key, name):
            value, grads = jax.value_and_grad(loss)(state.params, state, x, key)
            return state.apply_gradients(grads=grads), {name: value}

        for number in range(5):
            state, _ = step(state, table[number * 8 : number * 8 + 8], jax.random.key(number), name="loss")


    main()
"""
linen = replaying.faulted(LINEN)


def test_the_same_diagnostic_comes_without_the_data_and_the_debugger_has_real_values(linen):
    support.script(LINEN, linen.home)
    commands = "p 'local', shift, float(length.min())\np 'made', int((produced != produced).sum())\nup\np offset\nc\n"
    result = support.firstfault("replay", "out", "--pdb", cwd=linen.home, stdin=commands)
    assert result.status == 3 and result.stderr.startswith(f"{linen.diagnostic}\n\nReproduced.\n"), result.stderr
    assert f"train.py({support.line_of(LINEN, '/ length')})__call__()" in result.stdout
    assert "('local', 1, 0.0)" in result.stdout and "('made', 4)" in result.stdout and "(Pdb) 0\n" in result.stdout
    assert (linen.home / "runs.txt").read_text() == "x"
    assert linen.size < 100_000  # the table has 800,000
    with safe_open(linen.capsule / "tensors.safetensors", "np") as tensors:
        assert tensors.get_tensor("x").shape == (8, 4)


def test_a_constant_cures_it(linen):
    status, said = replay(linen, ("EPS = 0.0", "EPS = 1e-6"))
    assert status == 0 and "healthy after the change to Net.__call__." in said


def test_a_local_function_is_taken_from_the_edited_file(linen):
    status, said = replay(linen, ("offset=0", "offset=0.5"))
    assert status == 0 and "healthy after the change to main.loss." in said
    status, said = replay(linen, ("{name: value}", "{name: value, 'again': value}"), ("import optax", "import optax\n"))
    assert status == 3 and "still there after the change to main.step." in said
    assert f"train.py:{support.line_of(LINEN, '/ length') + 1} " in said


def test_an_edit_that_leaves_a_bad_gradient_is_no_cure(linen):
    status, said = replay(linen, ("rngs=key).mean()", "rngs=key).clip(0, 0).__pow__(0.5).mean()"), ("= 0.0\n", "= 1\n"))
    assert status == 3 and "A different fault appears." in said and "backward pass" in said


def test_edits_that_cannot_be_tried(linen):
    status, said = replay(linen, ("table[21] = -1", "table[21] = 1"))
    assert status == 1 and "A replay cannot try the change to main," in said
    status, said = replay(linen, ("(unit))", "(nn.LayerNorm()(unit)))"))
    assert status == 1 and "Cannot tell: the step now raises ScopeParamNotFoundError" in said


NNX = """
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax import nnx


    class Net(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.arange(4.0))

        def __call__(self, x):
            return (x * self.weight).mean()


    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x))(model))


    model = Net()
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)), wrt=nnx.Param)
    for size in (1, 1e25, 1):
        step(model, optimizer, np.full((8, 4), size, np.float32))
"""
nnx = replaying.faulted(NNX)


def test_an_overflowing_clip_in_nnx(nnx):
    assert "model.weight" in nnx.fault["cause"]
    assert replay(nnx) == (3, f"{nnx.diagnostic}\n\nReproduced.\n")
    assert replay(nnx, ("(x * self", "(jnp.tanh(x) * self"))[0] == 0


BY_HAND = """
    import dataclasses
    import functools
    import threading

    import jax
    import jax.numpy as jnp
    import numpy as np


    @dataclasses.dataclass
    class Weights:
        w: jax.Array


    jax.tree_util.register_dataclass(Weights, ["w"], [])


    @jax.custom_vjp
    def root(x):
        return jnp.sqrt(x)


    def root_backward(y, gradient):
        return (gradient / (2 * y),)


    root.defvjp(lambda x: (root(x), root(x)), root_backward)


    def predict(weights, row):
        return root(row @ weights.w)


    predict = jax.vmap(predict, (None, 0))


    class Trainer:
        def __init__(self):
            self.table, self.lock = np.ones((50_000, 4)), threading.Lock()
            self.table[13], self.rate = 0, 0.1

        @functools.partial(jax.jit, static_argnums=0)
        def step(self, weights, x):
            grads = jax.grad(lambda weights: predict(weights, x).mean())(weights)
            return Weights(weights.w - self.rate * grads.w)


    trainer, weights = Trainer(), Weights(jnp.ones(4))
    for start in range(0, 32, 8):
        weights = trainer.step(weights, trainer.table[start : start + 8])
"""
by_hand = replaying.faulted(BY_HAND, "--on-fault", "skip")


def test_a_custom_derivative_in_a_method_whose_object_holds_the_data(by_hand):
    assert by_hand.size < 100_000
    assert replay(by_hand) == (3, f"{by_hand.diagnostic}\n\nReproduced.\n")
    status, said = replay(by_hand, ("2 * y", "2 * y + 1e-6"))
    assert status == 0 and "after the change to root_backward." in said


SETTINGS = """
    import dataclasses, functools, json, os

    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from flax import nnx

    import firstfault

    CONFIG = json.load(open("config.json"))
    TOKEN = os.environ.get("TOKEN")


    @dataclasses.dataclass(frozen=True)
    class Options:
        mode: str
        password: str


    def shift():
        return CONFIG["model"]["shift"]


    class Linen(nn.Module):
        options: Options
        token: str

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(jnp.log(x + shift()) if self.options.mode == "log" else x)


    class Plain(nnx.Module):
        def __init__(self, config):
            self.weight, self.config, self.token = nnx.Param(jnp.ones(4)), config, TOKEN

        def __call__(self, x):
            return (jnp.log(x) * self.weight * self.config["unit"]).sum()


    def linen(config):
        model = Linen(Options("log", TOKEN), TOKEN)

        @functools.partial(jax.jit, static_argnames="options")
        def step(params, x, options):
            grads = jax.grad(lambda p: model.apply(p, x).sum() * config["unit"] * len(options.mode))(params)
            return jax.tree.map(lambda p, g: p - g, params, grads)

        params = {"params": {"Dense_0": {"kernel": jnp.ones((4, 1)), "bias": jnp.zeros(1)}}}
        print(TOKEN, CONFIG["db"]["password"])
        for _ in range(2):
            params = step(params, jnp.zeros((2, 4)), options=model.options)


    @nnx.jit
    def update(model, x):
        model.weight[...] -= nnx.grad(lambda model: model(x))(model).weight[...]


    def with_nnx(config):
        model = Plain(config)
        for _ in range(2):
            update(model, jnp.zeros(4))


    for program in (linen, with_nnx):
        try:
            with firstfault.watch("stop", program.__name__):
                program(dict(CONFIG))
        except firstfault.Fault:
            pass
"""


def test_no_secret_is_stored(tmp_path):
    replaying.keeps_secrets(SETTINGS, tmp_path, "linen", "with_nnx")


def test_a_capsule_of_the_first_release_that_holds_our_clip(tmp_path):
    replaying.check_released("jax", tmp_path)
