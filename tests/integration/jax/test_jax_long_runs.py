"""In a long run many steps are checked together. A fault must get the diagnosis that it gets in a short one."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from jaxing import batches, bits, make_step, squared_error, unharmed, weights
from verdicts import check, fault_of, outcome, table

import firstfault

STEPS = 120
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.001))
PLAIN = make_step(squared_error(jnp.sqrt), OPTIMIZER)
donation = pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])


def without_loss(params, opt_state, x, y):
    return *PLAIN(params, opt_state, x, y)[:2], None


def stream(bad=None, value=0.0, steps=STEPS):
    """Yields the batches. Row 3 of the one numbered `bad` holds `value`."""
    sound, poisoned = batches(*table()), batches(*table(r3=value))[0]
    for number in range(steps):
        yield poisoned if number == bad else sound[number % len(sound)]


def run(function, donated, data, after=lambda params: None, optimizer=OPTIMIZER, **more_weights):
    step, params = jax.jit(function, donate_argnums=donated), weights() | more_weights
    opt_state = optimizer.init(params)
    for x, y in data:
        params, opt_state, _ = step(params, opt_state, x, y)
        after(params)
    return params, opt_state


@donation
def test_a_healthy_run_is_unchanged(donated):
    unharmed(lambda: run(PLAIN, donated, stream()), steps=STEPS)


def with_a_scalar(params, x, y):
    return squared_error()(params, x, y) + (params["scale"] - 1) ** 2


@donation
@pytest.mark.parametrize("scalar", [False, True], ids=["a clip", "adam on a scalar"])
def test_an_ordinary_step_runs_no_python_of_ours(donated, scalar):
    package, calls = str(Path(firstfault.__file__).parent), []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    def data():
        yield from stream(steps=10)
        sys.setprofile(profile)
        yield from stream()
        sys.setprofile(None)

    adam = optax.adam(0.001)
    function, optimizer = (make_step(with_a_scalar, adam), adam) if scalar else (PLAIN, OPTIMIZER)
    outcome(lambda: run(function, donated, data(), optimizer=optimizer, **{"scale": jnp.float32(0)} if scalar else {}))
    assert calls == []


@donation
@pytest.mark.parametrize("function", [PLAIN, without_loss], ids=["loss", "no loss"])
@pytest.mark.parametrize("bad", [37, 90, STEPS - 1])
def test_the_first_bad_step_is_found(function, donated, bad):
    fault = fault_of(lambda: run(function, donated, stream(bad)))
    check(fault, step=bad, op="sqrt", confidence="reproduced")


@donation
def test_the_last_good_weights_are_those_before_the_fault(donated, tmp_path):
    with pytest.raises(firstfault.Fault), firstfault.watch(out=tmp_path):
        run(without_loss, donated, stream(90))
    (saved,) = tmp_path.rglob("*.npz")
    assert bits(np.load(saved)["params.w"]) == bits(run(without_loss, donated, stream(steps=90))[0]["w"])


@donation
def test_warn_changes_nothing(donated):
    result, report = outcome(lambda: run(PLAIN, donated, stream(90)), on_fault="warn", capsule_limit=0)
    assert bits(result) == bits(run(PLAIN, donated, stream(90)))
    assert (report["fault"]["step"], report["coverage"]["steps"]) == (90, STEPS)


@donation
def test_a_checkpoint_keeps_its_last_good_contents(donated, tmp_path):
    numbers = iter(range(STEPS))

    def save(params):
        if next(numbers) % 25 == 24:
            with open(tmp_path / "weights", "wb") as file:
                pickle.dump(jax.tree.map(np.array, params), file)

    check(fault_of(lambda: run(without_loss, donated, stream(97), save)), step=97)
    assert bits(pickle.loads((tmp_path / "weights").read_bytes())) == bits(run(PLAIN, (), stream(steps=75))[0])


@donation
def test_one_step_whose_clip_overflows(donated):
    function = make_step(lambda params, x, y: jnp.mean(x * params["w"]) + jnp.mean(params["b"] * y), OPTIMIZER)
    check(fault_of(lambda: run(function, donated, stream(90, 3.2e21))), code="FF0601", step=90)


@donation
def test_a_bad_weight_that_the_next_step_hides(donated):
    def hiding(params, opt_state, x, y):
        return *make_step(squared_error(jnp.sqrt), sgd)(jax.tree.map(jnp.nan_to_num, params), opt_state, x, y)[:2], None

    sgd = optax.sgd(0.001)
    check(fault_of(lambda: run(hiding, donated, stream(90), optimizer=sgd)), step=90, op="sqrt")


@donation
def test_a_batch_that_is_refilled_in_place(donated):
    def refilled():
        buffer = np.empty((8, 4), np.float32)
        for x, y in stream(90):
            buffer[:] = x
            yield buffer, y

    check(fault_of(lambda: run(without_loss, donated, refilled(), jax.block_until_ready)), step=90, op="sqrt")


def test_batches_that_are_donated_too():
    def on_device():
        return ((jnp.array(x), jnp.array(y)) for x, y in stream(90))

    def function(params, opt_state, x, y):
        return *PLAIN(params, opt_state, x, y)[:2], (x + 1, y + 1)

    check(fault_of(lambda: run(function, (0, 1, 2, 3), on_device())), step=90, op="sqrt")


@donation
def test_a_program_that_deletes_its_batches(donated):
    def deleted(bad):
        for x, y in stream(bad):
            yield (batch := jnp.array(x)), y
            batch.delete()

    unharmed(lambda: run(without_loss, donated, deleted(None)), steps=STEPS)
    check(fault_of(lambda: run(without_loss, donated, deleted(90))), step=90)


@donation
def test_a_print_is_not_repeated(donated):
    calls = []

    def printing(params, opt_state, x, y):
        jax.debug.callback(lambda: calls.append(1))
        return without_loss(params, opt_state, x, y)

    outcome(lambda: run(printing, donated, stream(90)), on_fault="warn", capsule_limit=0)
    jax.effects_barrier()
    assert len(calls) == STEPS


@donation
def test_another_function_donates_the_weights_between_steps(donated):
    def program(bad=None):
        step, params = jax.jit(without_loss, donate_argnums=donated), weights()
        shrink = jax.jit(lambda params: jax.tree.map(lambda weight: weight * 0.999, params), donate_argnums=0)
        opt_state = OPTIMIZER.init(params)
        for number, (x, y) in enumerate(stream(bad)):
            params, opt_state, _ = step(params, opt_state, x, y)
            params = shrink(params) if number % 20 == 19 else params
        return params

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(90)), step=90, op="sqrt")


@donation
def test_two_models_in_turn(donated):
    def program(bad=None):
        step = jax.jit(without_loss, donate_argnums=donated)
        states = [(params, OPTIMIZER.init(params)) for params in (weights(), weights())]
        for number, (x, y) in enumerate(stream(bad)):
            states[number % 2] = step(*states[number % 2], x, y)[:2]
        return states

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(91)), step=91, op="sqrt")


@donation
def test_gradients_and_their_update_in_two_functions(donated):
    def apply(params, opt_state, grads):
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def program(bad=None):
        gradient, update = jax.jit(jax.grad(squared_error(jnp.sqrt))), jax.jit(apply, donate_argnums=donated)
        state = weights(), OPTIMIZER.init(weights())
        for x, y in stream(bad):
            state = update(*state, gradient(state[0], x, y))
        return state

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(90)), step=90, op="sqrt")


@donation
def test_calls_that_jax_refuses(donated):
    def program(bad=None):
        step, state = jax.jit(without_loss, donate_argnums=donated), (weights(), OPTIMIZER.init(weights()))
        for number, (x, y) in enumerate(stream(bad)):
            if number % 30 == 25:
                with pytest.raises(TypeError):
                    step(*state, x, "no array")
            state = step(*state, x, y)[:2]
        return state

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(90)), step=90, op="sqrt")


@donation
def test_an_exception_after_the_fault(donated):
    def data():
        yield from stream(90, steps=93)
        raise KeyError("the program's own")

    check(fault_of(lambda: run(without_loss, donated, data())), step=90, op="sqrt")


@jax.tree_util.register_pytree_node_class
class State:
    """Has no useful equality, and takes no placeholders for its leaves."""

    def __init__(self, params, opt_state):
        assert params["w"].shape == (4,)
        self.params, self.opt_state = params, opt_state

    def tree_flatten(self):
        return (self.params, self.opt_state), "state"

    @classmethod
    def tree_unflatten(cls, _, children):
        state = object.__new__(cls)
        state.params, state.opt_state = children
        return state


@pytest.mark.parametrize("donated", [(), "state"], ids=["kept", "donated"])
def test_a_custom_node_by_keyword_with_a_static_flag_and_a_nested_jit(donated):
    def function(*, x, state, y, trains):
        return State(*jax.jit(PLAIN)(state.params, state.opt_state, x, y)[:2]) if trains else state

    def program(bad=None):
        step = jax.jit(function, donate_argnames=donated, static_argnames="trains")
        state = State(weights(), OPTIMIZER.init(weights()))
        for number, (x, y) in enumerate(stream(bad)):
            state = step(x=x, y=y, state=state, trains=True)
            state = step(x=x, y=y, state=state, trains=False) if number % 40 == 39 else state
        return state

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(90)), step=90, op="sqrt")


@donation
def test_threads_with_a_model_each(donated):
    def program(bad=None):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda bad: run(PLAIN, donated, stream(bad)), [None, bad, None]))

    unharmed(program, steps=3 * STEPS)
    check(fault_of(lambda: program(90), on_fault="stop"), op="sqrt", confidence="reproduced")


@donation
def test_a_model_that_moves_between_threads(donated):
    def program(bad=None):
        step, state = jax.jit(without_loss, donate_argnums=donated), (weights(), OPTIMIZER.init(weights()))
        with ThreadPoolExecutor(1) as pool:
            for number, (x, y) in enumerate(stream(bad)):
                state = (pool.submit(step, *state, x, y).result() if number // 40 % 2 else step(*state, x, y))[:2]
        return state

    unharmed(program, steps=STEPS)
    for bad in (38, 79):
        check(fault_of(lambda: program(bad)), step=bad, op="sqrt")  # noqa: B023


@donation
def test_the_collector_may_run_at_any_time(donated):
    thresholds = gc.get_threshold()
    run(without_loss, donated, stream(steps=2))
    gc.set_threshold(1, 10, 10_000)
    try:
        unharmed(lambda: run(without_loss, donated, stream()), steps=STEPS)
    finally:
        gc.set_threshold(*thresholds)


@donation
def test_few_large_batches_are_kept(donated):
    alive, counts = weakref.WeakValueDictionary(), []

    def data():
        for number, (x, y) in enumerate(stream(steps=60)):
            alive[number] = large = jnp.tile(x, (1 << 15, 1))  # 4 MiB
            yield large, y
            counts.append(len(alive))

    outcome(lambda: run(lambda params, opt_state, x, y: PLAIN(params, opt_state, x[:8], y), donated, data()))
    assert max(counts) <= 6


def test_a_function_and_its_closure_are_freed():
    def program():
        held = np.float32([1, 2, 3, 4])
        run(make_step(squared_error(lambda x: x * held), OPTIMIZER), (0, 1), stream())
        return weakref.ref(held)

    held, _ = outcome(program)
    jax.clear_caches()
    gc.collect()
    assert held() is None


def test_arrays_over_several_devices(tmp_path):
    source = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        @jax.jit(donate_argnums=0)
        def step(w, x):
            return w - 0.001 * jax.grad(lambda w: jnp.sqrt(w * x).sum())(w)

        w, spread = jnp.ones(4), NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
        for number in range(120):
            w = jax.device_put(w, spread) if number == 50 else w
            w = step(w, np.float32([1, 1, 1, number != 90]))
    """
    result = support.run(source, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    assert (result.status, result.report["coverage"]["unwatched"]) == (3, [])
    assert (result.fault["step"], result.fault["op"], result.fault["context"]) == (90, "sqrt", {"number": 90})
