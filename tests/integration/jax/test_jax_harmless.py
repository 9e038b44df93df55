"""A healthy run stays exactly what it was, and what is not seen is not called healthy."""

import copy
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import batches, bits, make_step, squared_error, train, unharmed, weights
from planting import survives_our_failures
from verdicts import outcome, table

from firstfault._integrations.jax import checks


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}, {"donate_argnames": "params"}])
def test_same_bits(options):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    unharmed(lambda: train(squared_error(), table(), optimizer, **options))


@pytest.mark.parametrize(
    "features",
    [
        lambda x: jax.nn.softmax(jnp.where(jnp.arange(4) > 0, x, -jnp.inf)),
        lambda x: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 0),
        lambda x: x + jnp.nan_to_num(jnp.log(jax.lax.stop_gradient(x) - 9)),
    ],
)
def test_masks_and_guards(features):
    unharmed(lambda: train(squared_error(features), table(r27=0.0)))


@pytest.mark.parametrize(
    "optimizer", [optax.apply_if_finite(optax.adam(0.01), 3), optax.chain(optax.zero_nans(), optax.sgd(0.01))]
)
def test_optimizers_that_drop_bad_gradients(optimizer):
    unharmed(lambda: train(squared_error(), table(r27=np.nan, r44=np.nan), optimizer))


def test_metrics_and_deliberate_infinities():
    def program():
        def loss(params, x, y):
            value = squared_error()(params, x, y) + jax.nn.softmax(params["logits"])[0]
            return value, {"precision": (y > 9).sum() / (y > 9).sum(), "perplexity": jnp.exp(value + 99)}

        @jax.jit
        def step(params, log, at, x, y):
            (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, x, y)
            log = {"norms": log["norms"].at[at].set(optax.tree.norm(grads)), "last": metrics["precision"]}
            return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), log, metrics, value

        params = weights() | {"logits": jnp.float32([0, 1, -np.inf])}
        log = {"norms": jnp.full(9, np.nan), "last": jnp.float32(0)}
        for at, (x, y) in enumerate(batches(*table())):
            params, log, metrics, _ = step(params, log, at, x, y)
        assert np.isnan(metrics["precision"])
        return params

    unharmed(program)


def test_results_that_the_program_discards(tmp_path):
    def program():
        step, params = jax.jit(make_step(squared_error(), optax.sgd(0.01))), weights()
        opt_state = optax.sgd(0.01).init(params)
        for x, y in batches(*table(r27=np.nan, r44=np.nan)):
            new, _, loss = step(params, opt_state, x, y)
            (tmp_path / "log").write_text(str(loss))
            if np.isfinite(loss):
                params = new
        return params

    unharmed(program)


def test_metrics_beside_a_jitted_gradient():
    def program():
        gradient, params = jax.jit(jax.value_and_grad(squared_error())), weights()
        note, ratios = jax.jit(lambda ratios, loss: ratios + loss / jnp.arange(4)), jnp.zeros(4)
        for x, y in batches(*table()):
            loss, grads = gradient(params, x, y)
            ratios = note(ratios, loss)
            params = jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)
        return params, ratios

    unharmed(program)


def test_threads():
    def program():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda _: train(squared_error(), table(), donate_argnums=0), range(2)))

    unharmed(program, steps=12)


def test_clip_beside_a_learning_rate_of_zero():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(lambda count: 0.01 * (count % 3)))
    unharmed(lambda: train(squared_error(), table(), optimizer))


def test_nothing_is_traced_or_printed_twice(capsys):
    def program():
        def loss(params, x, y):
            print("traced")
            jax.debug.print("ran")
            return squared_error(jnp.sqrt)(params, x, y)

        x, y = table(r27=0.0)
        train(loss, (x[:45], y[:45]))
        jax.effects_barrier()
        return sorted(capsys.readouterr().out.split())

    plain = program()
    watched, report = outcome(program, on_fault="warn")
    assert watched == plain == ["ran"] * 6 + ["traced"] * 2
    assert report["fault"]["op"] == "sqrt"


def test_a_jitted_function_keeps_its_surface():
    def program():
        def scale(x, factor=2, *, power=1):
            """Scales."""
            return (factor * x**power).sum()

        class Model:
            method = jax.jit(lambda self, x: x + 1, static_argnums=0)

        function, x = jax.jit(scale, static_argnums=1, static_argnames="power"), jnp.ones(4)
        function.tag = "mine"
        donated = jnp.ones(4)
        jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
        facts = [function.__name__, function.__doc__, str(inspect.signature(function)), function.tag]
        facts += [isinstance(function, jax.stages.Wrapped), isinstance(function, type(jnp.log)), donated.is_deleted()]
        facts += [function.lower(x, 3).as_text(), str(function.trace(x, 3).jaxpr), function.eval_shape(x, 3)]
        values = [function(x, 3, power=2), jax.grad(function)(x), jax.vmap(function)(x), jax.jit(function)(x)]
        values += [Model().method(x), copy.deepcopy(function)(x), cloudpickle.loads(cloudpickle.dumps(function))(x)]
        facts += [function._cache_size(), function.clear_cache(), function._cache_size()]
        with pytest.raises(ValueError, match="hashable") as caught:
            function(x, [])
        assert weakref.ref(function)() is function
        return facts, bits(values), str(caught.value).splitlines()[0]

    watched, report = outcome(program)
    assert watched == program()
    assert report["coverage"]["unwatched"] == []


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}])
def test_memory_is_flat(options):
    def program():
        step, params = jax.jit(make_step(squared_error(), optax.adam(0.01)), **options), weights()
        opt_state, counts = optax.adam(0.01).init(params), []
        for _ in range(40):
            for x, y in batches(*table()) * 10:
                params, opt_state, _ = step(params, opt_state, x, y)
            counts.append(len(jax.live_arrays()))
        return counts

    counts, _ = outcome(program)
    assert max(counts) - min(counts) < 1200  # half an array for each step; the steps that wait for a check hold a few


def test_what_is_not_seen_is_not_healthy():
    def program():
        x, y = batches(*table())[0]
        loss, params = jax.jit(squared_error()), weights()
        jax.jit(jax.grad(loss))(params, x, y)
        for _ in range(3):
            loss(params, x, y)
            params = jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params, x, y))
        stacked = jax.tree.map(lambda leaf: leaf[None], (params, (optax.EmptyState(),) * 2, x, y))
        jax.pmap(make_step(squared_error(), optax.sgd(0.01)))(*stacked)

    _, report = outcome(program)
    (unwatched,) = report["coverage"]["unwatched"]
    assert report["verdict"] == "unwatched" and "pmap" in unwatched


@pytest.mark.usefixtures("forgiving")
def test_a_failure_of_ours_only_turns_watching_off(monkeypatch):
    monkeypatch.setattr(checks, "symptom_of", lambda *_: 1 / 0)
    result, report = outcome(lambda: train(squared_error(), table(), donate_argnums=0))
    assert bits(result) == bits(train(squared_error(), table()))
    assert "ZeroDivisionError" in report["coverage"]["unwatched"][0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a generator is entered to close it
def test_an_exception_in_any_check_changes_nothing():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    step = make_step(squared_error(), optimizer)

    def program():
        params = weights()
        state, jitted = optimizer.init(params), jax.jit(step, donate_argnums=(0, 1))
        for x, y in batches(*table())[:3]:
            params, state, loss = jitted(params, state, x, y)
        return bits(params), float(loss)

    survives_our_failures(program, "make_watched put __init__ __call__ before after _working", at_least=30)
