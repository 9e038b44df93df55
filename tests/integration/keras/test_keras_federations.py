"""A Keras federation whose server adds up the clients' models."""

import importlib.util

import pytest
from support import line_of, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs Keras")

PROGRAM = """
import keras
import numpy as np
keras.utils.set_random_seed(0)
x = np.random.normal(size=(3, 32, 6)).astype("float32")
dense = keras.layers.Dense
model = keras.Sequential([keras.Input((6,)), dense(16, "relu"), dense(16, "relu"), dense(1)])
model.compile(keras.optimizers.SGD(0.02), "mse")
shared = model.get_weights()
for rnd in range(20):
    updates = []
    for client in range(3):
        model.set_weights(shared)
        model.fit(x[client], np.sin(x[client].sum(1)), batch_size=4, verbose=0)
        updates.append(model.get_weights())
    shared = [sum(layers) for layers in zip(*updates)]  # here
"""


def test_a_sum_in_place_of_a_mean(tmp_path):
    fault = run(PROGRAM, "--capsule-limit", "0", cwd=tmp_path, env={"KERAS_BACKEND": "torch"}).fault
    assert (fault["code"], fault["phase"], fault["round"], fault["client"]) == ("FF1111", "aggregate", 0, None)
    assert fault["location"]["line"] == line_of(PROGRAM, "# here")
