"""`firstfault replay` for Keras. A process has one backend, so each gets one for its runs and one for replays."""

import json
import sys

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
            self.table, self.head = table, layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            return self.head(x)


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
            keras.optimizers.SGD().apply([each.value.grad for each in model.weights], model.weights)
        elif keras.backend.backend() == "jax":
            import jax

            step = jax.jit(jax.grad(lambda weights, x: model.stateless_call(weights, [], x)[0].mean()))
            return step([each.value for each in model.weights], x)


    for program in (pairs, prices, loop):
        try:
            with firstfault.watch("stop", program.__name__):
                kept = program()
        except firstfault.Fault:
            pass
"""
# The run, an edit, the options, and the status and words that it must give.
REPLAYS = [
    ("pairs", None, ["--pdb"], 3, "\nReproduced.\n"),
    ("pairs", ("floor=0.0", "floor=1e-6"), [], 0, "healthy after the change to Distance.__init__."),
    ("prices", ("/ price", "/ (price + 1)"), [], 0, "healthy after the change to prices.relative_error."),
    ("prices", ("self.head(x)", "self.head(2 * x)"), [], 3, "still there after the change to Regression.call."),
    ("prices", ("arange(8.0)", "ones(8)"), [], 1, "A replay cannot try the change to prices,"),
]
REPLAYER = """
import contextlib, io, json, pathlib, sys
from firstfault._cli import main as cli

script, answers = pathlib.Path("train.py"), []
source = script.read_text()
for run, edit, options in json.loads(sys.argv[1]):
    script.write_text(source.replace(*edit) if edit else source)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        answers.append((cli.main(["replay", run, *options]), said.getvalue()))
pathlib.Path("answers.json").write_text(json.dumps(answers))
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_replays(backend, tmp_path):
    run = support.plain(TRAIN, cwd=tmp_path, env={"KERAS_BACKEND": backend}, timeout=600)
    assert run.status == 0, run.stderr
    for name in ("pairs", "prices"):
        report = support.read_report(tmp_path / name)
        assert replaying.Faulted(TRAIN, tmp_path, support.Result(0, "", "", report)).size < 300_000, report["warnings"]
    commands = "p 'local', float(ops.min(squared)), tuple(operands[next(iter(operands))].shape)\nc\n"
    replays = REPLAYS + [("loop", None, [], 3, "\nReproduced.\n")] * (backend != "tensorflow")
    command = [sys.executable, "-c", REPLAYER, json.dumps([each[:3] for each in replays])]
    result = support.execute(command, cwd=tmp_path, stdin=commands, timeout=600)
    assert result.status == 0, result.stderr
    answers = json.loads((tmp_path / "answers.json").read_text())
    wrong = [
        (edit, said)
        for (_, edit, _, expected, words), (status, said) in zip(replays, answers, strict=True)
        if status != expected or words not in said
    ]
    assert not wrong
    fault = support.read_report(tmp_path / "pairs")["fault"]
    assert fault["op"] == "sqrt" and fault["cause"] in answers[0][1]
    assert f"train.py({support.line_of(TRAIN, 'ops.sqrt')})call()" in result.stdout
    assert "('local', 0.0, (8, 1))" in result.stdout, result.stdout
