"""What stop, warn and skip do, and the faults that leave the weights finite."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from installed import is_before
from jaxing import batches, bits, make_step, squared_error, train, unharmed, weights
from verdicts import check, fault_of, outcome, table

from firstfault._integrations.jax import arrays
from firstfault.optax import clip_by_global_norm


def linear(params, x, y):
    return jnp.mean(x * params["w"]) + jnp.mean((params["b"] - y) ** 2)


def test_warn_changes_nothing():
    def program():
        return train(squared_error(jnp.sqrt), table(r27=0.0), donate_argnums=0)

    result, report = outcome(program, on_fault="warn")
    assert bits(result) == bits(program())
    assert (report["fault"]["step"], report["coverage"]["steps"], report["stopped"]) == (3, 6, False)


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}])
def test_skip_is_as_if_the_batch_had_never_come(options):
    def program(**more):
        return train(squared_error(jnp.sqrt), table(r3=0.0, r27=0.0), optax.adamw(0.01), **options, **more)

    result, report = outcome(program, on_fault="skip")
    assert bits(result) == bits(program(without=(0, 3)))
    assert ([skip["step"] for skip in report["skips"]], report["coverage"]["steps"]) == ([0, 2], 4)
    check(fault_of(program, on_fault="skip", max_skips=1), step=0)


def test_skip_stops_where_the_step_returns_no_weights():
    def program():
        optimizer, params = optax.adamw(0.01), weights()
        step = jax.jit(lambda p, s, x, y: optimizer.update(jax.grad(squared_error(jnp.sqrt))(p, x, y), s, p))
        opt_state = optimizer.init(params)
        for x, y in batches(*table(r27=0.0)):
            updates, opt_state = step(params, opt_state, x, y)
            params = optax.apply_updates(params, updates)

    check(fault_of(program, on_fault="skip"), step=3, op="sqrt")


def test_skip_with_weights_that_are_projected():
    def program(without=()):
        step = jax.jit(lambda w, x: jnp.tanh(w - 0.01 * jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w)))
        w = weights()["w"]
        for number, (x, _) in enumerate(batches(*table(r27=np.nan))):
            w = w if number in without else step(w, x)
        return w

    assert bits(outcome(program, on_fault="skip")[0]) == bits(program(without=[3]))


def test_a_guard_that_drops_every_step():
    x, y = table(**{f"r{row}": 0.0 for row in range(0, 48, 8)})
    data = np.tile(x, (9, 1)), np.tile(y, 9)
    _, report = outcome(lambda: train(squared_error(jnp.sqrt), data, optax.apply_if_finite(optax.sgd(0.01), 1000)))
    (warning,) = report["warnings"]
    assert (report["fault"], warning["code"], warning["step"]) == (None, "FF0301", 49)


@pytest.mark.parametrize(("dropped", "warned_at"), [(1, []), (40, []), (49, []), (50, [149]), (90, [149])])
def test_a_guard_that_begins_to_drop_steps_later(dropped, warned_at):
    x, y = (part[:8] for part in table())
    spoiled = table(r0=0.0)[0][:8]
    data = np.concatenate([x] * 100 + [spoiled] * dropped + [x] * 20), np.tile(y, 120 + dropped)
    _, report = outcome(lambda: train(squared_error(jnp.sqrt), data, optax.apply_if_finite(optax.sgd(0.01), 1000)))
    assert [warning["step"] for warning in report["warnings"]] == warned_at


def test_ignored_fault():
    _, report = outcome(lambda: train(squared_error(jnp.sqrt), table(r27=0.0)), ignore="FF0301")
    assert (report["fault"], report["ignored"]["count"]) == (None, 1)
    assert report["coverage"]["unwatched"] == ["jax after step 3 (an ignored fault reached the weights)"]


def test_the_last_good_checkpoint_survives(tmp_path):
    def program():
        step, params = jax.jit(make_step(squared_error(jnp.sqrt), optax.sgd(0.01))), weights()
        opt_state = optax.sgd(0.01).init(params)
        for x, y in batches(*table(r27=0.0)):
            params, opt_state, _ = step(params, opt_state, x, y)
            with open(tmp_path / "weights", "wb") as file:
                pickle.dump(params, file)

    check(fault_of(program), step=3)
    saved = pickle.loads((tmp_path / "weights").read_bytes())
    assert bits(saved) == bits(train(squared_error(jnp.sqrt), table(), without=(3, 4, 5))[0])


def test_orbax_saves_no_bad_step(tmp_path):
    import orbax.checkpoint as orbax

    def program():
        step, params = jax.jit(make_step(squared_error(jnp.sqrt), optax.sgd(0.01))), weights()
        opt_state = optax.sgd(0.01).init(params)
        with orbax.CheckpointManager(tmp_path) as manager:
            for number, (x, y) in enumerate(batches(*table(r11=0.0))):
                params, opt_state, _ = step(params, opt_state, x, y)
                manager.save(number, args=orbax.args.StandardSave(params))

    check(fault_of(program), step=1)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_donation_with_no_room_for_a_copy(monkeypatch):
    monkeypatch.setattr(arrays.linux, "available_bytes", lambda: 0)
    unharmed(lambda: train(squared_error(), table(), donate_argnums=0))
    fault = fault_of(lambda: train(squared_error(jnp.sqrt), table(r27=0.0), donate_argnums=0))
    check(fault, code="FF0002", step=3, confidence="observed")
    assert "no room for a copy" in fault["notes"][0]


def clip_by_hand(grads, state, params):
    norm = jnp.sqrt(sum(jnp.sum(grad**2) for grad in jax.tree.leaves(grads)))
    return jax.tree.map(lambda grad: grad * jnp.minimum(1, 1 / (norm + 1e-6)), grads), state


@pytest.mark.parametrize(
    ("clip", "optimizer", "line"),
    [
        (optax.clip_by_global_norm(1.0), optax.adamw(0.01), "optimizer.update"),
        (optax.clip_by_global_norm(1.0), optax.sgd(0.01, momentum=0.9), "optimizer.update"),
        (optax.GradientTransformation(lambda params: (), clip_by_hand), optax.sgd(0.01), "norm = jnp.sqrt"),
    ],
)
def test_overflowing_clip(clip, optimizer, line):
    data = table(r27=3.2e21)
    fault = fault_of(lambda: train(linear, data, optax.chain(clip, optimizer)))
    check(fault, code="FF0601", kind="silent", step=3, phase="clip", line=line, sample=27)
    assert "2e20" in fault["cause"]
    assert "params.w" in fault["cause"]
    assert "firstfault.optax.clip_by_global_norm" in fault["fix"]


def test_safe_clip_cures_it():
    unharmed(lambda: train(linear, table(r27=3.2e21), optax.chain(clip_by_global_norm(1.0), optax.adam(0.01))))


def test_frozen_parameter():
    fault = fault_of(lambda: train(linear, table(r27=3.2e21), optax.adam(0.01)))
    check(fault, code="FF0602", kind="silent", step=3, phase="optimizer", tensor="opt_state.0.nu.w")


@pytest.mark.parametrize(("start", "poison", "code", "step"), [(1.0, 1e21, "FF0603", 3), (-5.0, 1.0, "FF0604", 0)])
def test_running_variance(start, poison, code, step):
    def loss(params, batch_stats, x, y):
        return squared_error(jnp.tanh)(params, x, y), {"var": 0.9 * batch_stats["var"] + 0.1 * x.var(0)}

    def program():
        @jax.jit
        def update(params, batch_stats, x, y):
            grads, batch_stats = jax.grad(loss, has_aux=True)(params, batch_stats, x, y)
            return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), batch_stats

        state = weights(), {"var": jnp.full(4, start)}
        for x, y in batches(*table(r27=poison)):
            state = update(*state, x, y)

    check(fault_of(program), code=code, kind="silent", step=step, tensor="batch_stats.var")


@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float32", [0, 1e-30, 0.1, 3, 1e19, 3e38]), ("bfloat16", [3, 3e38]), ("float16", [3, 6e4])]
)
def test_safe_clip(dtype, sizes):
    # Its rounding matters here, so it is compiled as a user's is.
    usual = {"xla_cpu_use_fusion_emitters": True} if is_before("jax", 0, 11) else {}
    clip = jax.jit(lambda grads: clip_by_global_norm(1.0).update(grads, ())[0], compiler_options=usual)
    for size in sizes:
        grads = [jnp.asarray(np.float32([1, -0.5, 0.25]) * size, dtype), jnp.asarray(np.float32([size]), dtype)]
        exact = np.concatenate([np.asarray(grad, np.float64) for grad in grads])
        clipped, norm = clip([*grads, jnp.int32(7)]), np.linalg.norm(exact)
        assert [str(grad.dtype) for grad in clipped] == [dtype, dtype, "int32"]
        assert norm > 1 or bits(clipped[:2]) == bits(grads)
        found = np.concatenate([np.asarray(grad, np.float64) for grad in clipped[:2]])
        np.testing.assert_allclose(found, exact / max(norm, 1), rtol=4 * float(jnp.finfo(dtype).eps))


def test_safe_clip_spreads_no_nan_and_refuses_a_bad_limit():
    grads = [jnp.float32([np.nan, 5]), jnp.float32([7])]
    assert bits(jax.jit(clip_by_global_norm(1.0).update)(grads, ())[0]) == bits(grads)
    with pytest.raises(ValueError, match="max_norm"):
        clip_by_global_norm(-1)


def test_run_on_sharded_arrays_with_a_fault_in_the_last_step(tmp_path):
    source = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        @jax.jit(donate_argnums=0)
        def step(w, x):
            return w - 0.1 * jax.grad(lambda w: jnp.sqrt(w * x).sum())(w)

        spread = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
        w = jax.device_put(np.ones(4, np.float32), spread)
        for scale in (2.0, 1.0, 0.0):
            w = step(w, scale)
    """
    result = support.run(source, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    assert (result.status, result.report["coverage"]["unwatched"]) == (3, [])
    assert (result.fault["step"], result.fault["op"], result.fault["context"]) == (2, "sqrt", {"scale": 0.0})
    assert result.fault["location"]["line"] == support.line_of(source, "jnp.sqrt")
