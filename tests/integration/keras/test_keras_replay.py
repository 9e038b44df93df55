"""`firstfault replay` for Keras, on the backend of this process."""

import sys

import keras
import numpy as np
import pytest
import replaying
import support

TRAIN = """
    import threading

    import firstfault
    import keras
    import numpy as np
    from keras import layers, ops


    class Distance(layers.Layer):
        def __init__(self, axis, floor=0.0):
            super().__init__()
            self.axis, self.floor, self.lock = axis, floor, threading.Lock()

        def call(self, left, right):
            squared = ops.sum(ops.square(left - right), self.axis, keepdims=True)
            return ops.sqrt(squared + self.floor)


    def pairs():
        left, right = np.random.default_rng(0).random((2, 50_000, 4), np.float32)
        right[21] = left[21]
        tower = keras.Sequential([layers.Lambda(lambda x: 2 * x), layers.Dense(3, name="embed")])
        inputs = [keras.Input((4,)), keras.Input((4,))]
        model = keras.Model(inputs, layers.Dropout(1e-4, seed=1)(Distance(1)(*map(tower, inputs))))
        model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
        model.fit([left, right], np.ones(50_000), batch_size=8, shuffle=False, verbose=0)


    class Regression(keras.Model):
        def __init__(self, table):
            super().__init__()
            self.table, self._self_head = table, layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            return self._self_head(x)  # named as TensorFlow's own attributes are


    def prices():
        def relative_error(price, guess):
            return ops.abs(guess - price) / price

        model = Regression(np.ones((50_000, 4), np.float32))
        model.compile("sgd", relative_error)
        model.train_on_batch(model.table[:8], np.arange(8.0)[:, None])


    def loop():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1), layers.Lambda(ops.abs), layers.Lambda(ops.log)])
        x = np.zeros((8, 4), np.float32)
        if keras.backend.backend() == "torch":
            model(x).mean().backward()
            keras.optimizers.SGD().apply([weight.value.grad for weight in model.weights], model.weights)
        elif keras.backend.backend() == "jax":
            import jax

            step = jax.jit(jax.grad(lambda weights, x: model.stateless_call(weights, [], x)[0].mean()))
            return step([weight.value for weight in model.weights], x)


    for program in (pairs, prices, loop):
        try:
            with firstfault.watch("stop", program.__name__):
                kept = program()
        except firstfault.Fault:
            pass
"""
SETTINGS = """
    import contextlib, json, os

    import firstfault
    import keras
    import numpy as np

    CONFIG = json.load(open("config.json"))


    class Compress(keras.layers.Layer):
        def __init__(self, config, token, floor=0.0):
            super().__init__()
            self.config, self.token, self.floor = config, token, floor

        def call(self, x):
            return keras.ops.log(x * CONFIG["unit"] + self.config["model"]["shift"] + self.floor)


    model = keras.Sequential([keras.Input((4,)), Compress(CONFIG, os.environ.get("TOKEN")), keras.layers.Dense(1)])
    model.password = os.environ.get("TOKEN")
    model.compile("sgd", "mse")
    with contextlib.suppress(firstfault.Fault), firstfault.watch("stop", "out"):
        model.train_on_batch(np.zeros((2, 4), "float32"), np.ones((2, 1)))
"""


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    replaying.run_here(TRAIN, home := tmp_path_factory.mktemp("run"))
    return replaying.Faulted(TRAIN, home, None)


@pytest.mark.parametrize("folder", ["pairs", "prices"])
def test_it_does_not_hold_the_dataset(faulted, folder):
    assert len(replaying.bytes_in(faulted.home / folder)) < 300_000


def test_it_takes_the_backend_of_the_run_and_stops_in_the_users_frame(faulted):
    faulted.edit()
    commands = "p 'local', float(ops.min(squared)), tuple(operands[next(iter(operands))].shape)\nc\n"
    other = {"KERAS_BACKEND": "numpy"}
    if keras.backend.backend() == "jax":  # reuse the kernels that this process has compiled
        other["JAX_COMPILATION_CACHE_DIR"] = sys.modules["jax"].config.jax_compilation_cache_dir or ""
    result = support.firstfault("replay", "pairs", "--pdb", cwd=faulted.home, stdin=commands, env=other)
    assert result.status == 3 and "\nReproduced.\n" in result.stderr, result.stderr
    fault = support.read_report(faulted.home / "pairs")["fault"]
    assert fault["op"] == "sqrt" and fault["cause"] in result.stderr
    assert f"train.py({support.line_of(TRAIN, 'ops.sqrt')})call()" in result.stdout
    assert "('local', 0.0, (8, 1))" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("folder", "edit", "expected", "words"),
    [
        ("pairs", ("floor=0.0", "floor=1e-6"), 0, "healthy after the change to Distance.__init__."),
        ("prices", ("/ price", "/ (price + 1)"), 0, "healthy after the change to prices.relative_error."),
        ("prices", ("_head(x)", "_head(2 * x)"), 3, "still there after the change to Regression.call."),
        ("prices", ("arange(8.0)", "ones(8)"), 1, "A replay cannot try the change to prices,"),
    ],
)
def test_an_edit(faulted, folder, edit, expected, words):
    status, said = replaying.replay(faulted, edit, folder=folder)
    assert status == expected and words in said, said


@pytest.mark.backend("torch", "jax")
def test_a_loop_of_the_programs_own(faulted):
    status, said = replaying.replay(faulted, folder="loop")
    assert status == 3 and "\nReproduced.\n" in said, said


def test_no_secret_is_stored(tmp_path):
    replaying.keeps_secrets(SETTINGS, tmp_path, "out")
    status, said = replaying.replay(replaying.Faulted(SETTINGS, tmp_path, None), ("floor=0.0", "floor=0.5"))
    assert status == 0 and "after the change to Compress.__init__" in said, said


def test_a_capsule_of_the_first_release_that_holds_our_clip(tmp_path):
    replaying.check_released(f"keras-{keras.backend.backend()}", tmp_path)


def test_the_weights_and_the_clipped_model_of_the_first_release_load(tmp_path):
    class Compress(keras.layers.Layer):
        def call(self, x):
            return keras.ops.log(x)

    model = keras.saving.load_model(replaying.released("clipped.keras", tmp_path), {"Compress": Compress})
    assert model.optimizer.global_clipnorm == 1
    model.set_weights([np.full_like(weight, np.nan) for weight in model.get_weights()])
    model.load_weights(tmp_path / "last-good.weights.h5")
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
