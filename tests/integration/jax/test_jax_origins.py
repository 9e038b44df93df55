"""Where a bad value was made, through each of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax import lax
from jax.experimental import io_callback
from jaxing import batches, make_step, squared_error, train, weights
from verdicts import check, fault_of, table


def logarithm(x):
    return jnp.log(x)


def root(x):
    return jnp.sqrt(x)


def in_while(function):
    def features(x):
        _, found = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, function(lax.stop_gradient(x))), (0, x * 0))
        return x + found

    return lambda x: x + features(lax.stop_gradient(x))


TRANSFORMATIONS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda total, row: (total, f(row)), 0.0, x)[1],
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, lambda x: x, x),
    "all": lambda f: jax.jit(lambda x: lax.map(jax.checkpoint(jax.vmap(jax.jit(f))), x)),
}


@pytest.mark.parametrize("transform", [*TRANSFORMATIONS.values(), in_while], ids=[*TRANSFORMATIONS, "while"])
def test_forward(transform):
    data = table(r27=0.0)
    fault = fault_of(lambda: train(squared_error(transform(logarithm)), data))
    check(fault, code="FF0101", kind="inf", step=3, phase="forward", op="log", line="jnp.log(x)", sample=27)
    check(fault, context={"number": 3}, confidence="reproduced")


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_backward(transform):
    data = table(r27=0.0)
    fault = fault_of(lambda: train(squared_error(transform(root)), data))
    check(fault, code="FF0301", step=3, phase="backward", op="sqrt", line="jnp.sqrt(x)", sample=27)


@jax.custom_vjp
def steep(x):
    return 2 * x


steep.defvjp(lambda x: (2 * x, x), lambda x, gradient: (gradient / x,))


@jax.custom_jvp
def sharp(x):
    return 2 * x


sharp.defjvp(lambda primals, tangents: (sharp(primals[0]), tangents[0] * (1 / primals[0])))


def masked_softmax(x):
    scores = jnp.where(x > 0, x, -jnp.inf)
    return jax.nn.softmax(scores) * x


def beside_a_harmless_nan(x):
    gaps = jnp.log(lax.stop_gradient(x) - jnp.float32([9, 0, 0, 0]) + 0.01)
    both = gaps + lax.stop_gradient(x) / lax.stop_gradient(x)
    return x + jnp.where(jnp.arange(4) > 0, both, 0)


@pytest.mark.parametrize(
    ("features", "code", "phase", "op", "line"),
    [
        (lambda x: steep(x), "FF0305", "backward", "steep", "steep(x)"),
        (lambda x: sharp(x), "FF0305", "backward", "sharp", "sharp(x)"),
        (lambda x: jnp.linalg.norm(x, axis=1, keepdims=True), "FF0301", "backward", "norm", "linalg.norm"),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0), "FF0302", "backward", "log", "jnp.log(x)"),
        (lambda x: jnp.where(x > 0, jnp.sqrt(x - 0.01), 0), "FF0302", "forward", "sqrt", "jnp.sqrt"),
        (lambda x: x / x.sum(1, keepdims=True), "FF0107", "forward", "div", "x / x.sum"),
        (lambda x: x + jnp.exp(100 - 2000 * x), "FF0201", "forward", "exp", "jnp.exp"),
        (lambda x: x * jnp.take(jnp.ones(4), (x == 0) * 9), "FF0001", "forward", "take", "jnp.take"),
        (masked_softmax, "FF0203", "forward", "softmax", "jax.nn.softmax"),
        (beside_a_harmless_nan, "FF0107", "forward", "div", "both ="),
    ],
)
def test_causes(features, code, phase, op, line):
    data = table(r27=0.0)
    fault = fault_of(lambda: train(squared_error(features), data))
    check(fault, code=code, step=3, phase=phase, op=op, line=line, sample=27)
    assert "clamp(" not in fault["fix"]


def test_nan_in_the_batch():
    data = table(r44=np.nan)
    fault = fault_of(lambda: train(squared_error(), data, optax.adam(0.01)))
    check(fault, code="FF0501", kind="nan", step=5, phase="input", tensor="x", sample=44, line="= step(")


def test_nan_in_the_weights():
    params = weights() | {"b": jnp.float32([np.nan])}
    fault = fault_of(lambda: train(squared_error(), table(), params=params))
    check(fault, code="FF0503", step=0, phase="state", tensor="params.b", sample=None)


def test_loss_whose_gradients_are_finite():
    data = table(r27=0.0)
    fault = fault_of(lambda: train(lambda p, x, y: squared_error()(p, x, y) + jnp.log(x).mean(), data), on_fault="stop")
    check(fault, code="FF0101", step=3, phase="forward", op="log", sample=27)


def test_bad_loss_comes_before_its_gradient():
    def loss(params, x, y):
        return jnp.mean((x @ params["w"] + params["b"]) / x.sum(1))

    check(fault_of(lambda: train(loss, table(r27=0.0))), code="FF0108", phase="forward", op="div")


def test_schedule():
    optimizer = optax.sgd(lambda count: 0.001 / (4.0 - count))
    fault = fault_of(lambda: train(squared_error(), table(), optimizer))
    check(fault, code="FF0108", step=4, phase="optimizer", op="div", line="4.0 - count", sample=None)


def test_whole_batch_is_to_blame():
    fault = fault_of(lambda: train(squared_error(logarithm), table(**{f"r{row}": 0.0 for row in range(16, 24)})))
    check(fault, step=2, sample=None, sample_test=None)


def test_shuffled_copy_gives_the_index_in_the_original():
    original = table(r27=0.0)
    shuffled = tuple(column[::-1].copy() for column in original)
    fault = fault_of(lambda: train(squared_error(logarithm), shuffled))
    check(fault, step=2, sample=27)
    assert fault["sample_test"].startswith("27 of original[0], which is row 4 of the batch")


def test_divergence():
    data = tuple(np.tile(column, (10, 1)[: column.ndim]) for column in table())
    check(fault_of(lambda: train(squared_error(), data, optax.sgd(0.5))), code="FF0701", kind="divergence")


@pytest.mark.parametrize("row", [3, 27, 44])
def test_donated_arguments(row):
    data = table(**{f"r{row}": 0.0})
    fault = fault_of(lambda: train(squared_error(root), data, optax.adam(0.01), donate_argnums=(0, 1)))
    check(fault, step=row // 8, phase="backward", op="sqrt", sample=row, confidence="reproduced")


def test_reused_batch_buffer():
    def program():
        step, params = jax.jit(make_step(squared_error(logarithm), optax.sgd(0.01))), weights()
        opt_state, buffer = optax.sgd(0.01).init(params), np.empty((8, 4), np.float32)
        for x, y in batches(*table(r27=0.0)):
            buffer[:] = x
            params, opt_state, loss = step(params, opt_state, buffer, y)
            float(loss)

    check(fault_of(program), step=3, op="log")


def test_many_steps_in_one_scan():
    def program():
        step = make_step(squared_error(root), optax.sgd(0.01))

        @jax.jit
        def epoch(params, opt_state, xs, ys):
            return lax.scan(lambda state, batch: (step(*state, *batch)[:2], None), (params, opt_state), (xs, ys))[0]

        x, y = (np.tile(column, (8, 1)[: column.ndim]) for column in table())
        x[163] = 0
        epoch(weights(), optax.sgd(0.01).init(weights()), x.reshape(48, 8, 4), y.reshape(48, 8))

    fault = fault_of(program)
    check(fault, code="FF0301", step=0, phase="backward", op="sqrt")
    assert any("round 20 of a loop" in note for note in fault["notes"])


@pytest.mark.parametrize("compile_update", [jax.jit, lambda f: f], ids=["jitted", "eager"])
def test_gradients_and_update_apart(compile_update):
    def program():
        gradient, params = jax.jit(jax.grad(squared_error(root))), weights()
        update = compile_update(lambda params, grads: jax.tree.map(lambda p, g: p - 0.01 * g, params, grads))
        for x, y in batches(*table(r27=0.0)):
            params = update(params, gradient(params, x, y))

    check(fault_of(program), step=3, phase="backward", op="sqrt")


def test_federation_names_the_client():
    def program():
        step, shared = jax.jit(make_step(squared_error(logarithm), optax.sgd(0.01))), weights()
        opt_state = optax.sgd(0.01).init(shared)
        for round_number in range(2):  # noqa: B007
            models = []
            for client, (x, y) in enumerate(batches(*table(r27=0.0))):  # noqa: B007
                models.append(step(shared, opt_state, x, y)[0])
            shared = jax.tree.map(lambda *parts: sum(parts) / len(parts), *models)

    check(fault_of(program), op="log", context={"round_number": 0, "client": 3})


def test_two_models_take_turns():
    def program():
        step, opt_state = jax.jit(make_step(squared_error(logarithm), optax.sgd(0.01))), optax.sgd(0.01).init(weights())
        models, data = [weights(), weights()], batches(*table(r19=0.0))
        for turn, (x, y) in enumerate(data):
            models[turn % 2] = step(models[turn % 2], opt_state, x, y)[0]

    check(fault_of(program), op="log", step=2, confidence="reproduced")


def test_exception_after_the_fault():
    def program():
        params, _ = train(squared_error(logarithm), table(r44=0.0))
        return int(params["w"][0])

    check(fault_of(program), op="log", step=5)


def test_shard_map_is_one_operation():
    def program():
        step = make_step(squared_error(logarithm), optax.sgd(0.01))
        mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
        step, params = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())), weights()
        for x, y in batches(*table(r27=0.0)):
            params = step(params, optax.sgd(0.01).init(params), x, y)[0]

    check(fault_of(program), op="shard_map", step=3, phase=None)


def test_a_callback_is_not_repeated():
    calls = []

    def noise():
        calls.append(1)
        return np.float32(0)

    def loss(params, x, y):
        return squared_error(logarithm)(params, x + io_callback(noise, jnp.float32(0)), y)

    check(fault_of(lambda: train(loss, table(r44=0.0))), code="FF0002", step=5, confidence="observed")
    assert len(calls) == 6


def test_linen():
    class Scale(linen.Module):
        def __call__(self, x):
            return x / jnp.abs(x).max(1, keepdims=True)

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1, kernel_init=linen.initializers.ones)(Scale(name="scale")(x))[:, 0]

    def program():
        @jax.jit
        def step(state, x, y):
            grads = jax.grad(lambda p: optax.l2_loss(state.apply_fn(p, x), y).mean())(state.params)
            return state.apply_gradients(grads=grads)

        params = {"params": {"Dense_0": {"kernel": jnp.ones((4, 1)), "bias": jnp.zeros(1)}}}
        state = TrainState.create(apply_fn=Net().apply, params=params, tx=optax.adam(0.01))
        for x, y in batches(*table(r27=0.0)):
            state = step(state, x, y)

    check(fault_of(program), code="FF0107", step=3, phase="forward", module="Net.scale", line="x / jnp.abs")
