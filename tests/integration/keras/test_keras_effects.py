"""A step that is taken again repeats none of its effects."""

import contextlib
import io
import tempfile

import keras
import numpy as np
from keras_models import BACKEND, Log, fitted, network, outcome, table


def calling(function):
    """A layer that calls `function` each time that it runs, compiled or not."""

    class Calling(keras.Layer):
        def call(self, x):
            if BACKEND == "jax":
                import jax

                jax.debug.callback(function)
            elif BACKEND == "tensorflow":
                import tensorflow as tf

                tf.numpy_function(function, [], tf.float32)
            else:
                function()
            return x

        def compute_output_shape(self, shape):
            return shape

    return Calling()


def test_a_layer_that_logs_writes_each_line_once():
    def program():
        with tempfile.TemporaryFile("w+") as log:
            fitted(network(calling(lambda: np.float32(log.write("step\n"))), Log), table(r29=-1.0))
            return log.tell()

    size, report = outcome(program, on_fault="warn")
    assert (size, report["fault"]["step"]) == (program(), 3)


def test_a_layer_that_counts_and_prints_keeps_its_diagnosis():
    def program():
        calls = []

        def count():
            calls.append(1)
            print("step")
            return np.float32(0)

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            fitted(network(calling(count), Log), table(r29=-1.0))
        return len(calls), printed.getvalue()

    effects, report = outcome(program, on_fault="warn")
    assert (effects, report["fault"]["op"], report["fault"]["sample"]) == (program(), "log", 29)
