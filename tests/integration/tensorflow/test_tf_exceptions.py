"""Short runs with a loss scaler, and exceptions that a bad value may or may not have caused."""

import pytest
import tensorflow as tf
from tf_programs import eager_and_traced, in_half, scaled, squared_error, train
from verdicts import check, fault_of, outcome, table


@eager_and_traced
def test_a_short_run_that_no_scale_would_cure_is_a_fault(mode):
    x, y = (column[:16] for column in table())
    x[:, 0] = 0
    check(fault_of(lambda: scaled(mode, tf.sqrt, (x, y), epochs=1)), code="FF0605", step=0, op="sqrt")


@eager_and_traced
def test_a_run_that_ends_while_the_scale_is_being_found_gets_a_warning(mode):
    _, report = outcome(lambda: scaled(mode, in_half, table(), epochs=1, scale=2.0**30))
    assert (report["fault"], [warning["code"] for warning in report["warnings"]]) == (None, ["FF0605"])


def looked_up(offset):
    def features(x):
        index = tf.cast(tf.sigmoid(tf.math.log(x)), tf.int32) + offset
        return x + tf.gather(tf.constant([0.0, 1.0]), index)

    return squared_error(features)


@eager_and_traced
def test_an_exception_that_does_not_name_its_nan_is_traced(mode):
    check(fault_of(lambda: train(looked_up(0), table(r13=-1.0), mode)), step=1, op="log")


@eager_and_traced
def test_a_nan_that_the_exception_does_not_depend_on_is_not_blamed(mode):
    with pytest.raises(tf.errors.InvalidArgumentError):
        outcome(lambda: train(looked_up(5), table(r3=-1.0), mode))


def asserted(limit):
    def features(x):
        logarithm = tf.math.log(x)
        tf.debugging.assert_less(logarithm, limit, "NaN or too large", summarize=0)
        return logarithm

    return squared_error(features)


@eager_and_traced
def test_an_assertion_is_a_fault_only_if_the_nan_fails_it(mode):
    fault = fault_of(lambda: train(asserted(10.0), table(r13=-1.0), mode))
    check(fault, step=1, op="log")
    assert "row 5 of the batch" in fault["sample_test"]
    with pytest.raises(tf.errors.InvalidArgumentError):
        outcome(lambda: train(asserted(-10.0), table(r3=-1.0), mode))


def test_the_programs_own_raise_is_traced_and_another_error_is_not():
    def refusing(x):
        if not tf.reduce_all(tf.math.log(x) < 10):
            raise ValueError("out of range")
        return x

    def mistaken(x):
        if tf.reduce_any(tf.math.is_nan(tf.math.log(x))):
            print("bad")
        return {}["missing"]

    check(fault_of(lambda: train(squared_error(refusing), table(r13=-1.0), "eager")), step=1, op="log")
    with pytest.raises(KeyError):
        outcome(lambda: train(squared_error(mistaken), table(r3=-1.0), "eager"))
