"""The default policy in TensorFlow: a run stops only where going on is useless."""

import math

import numpy as np
import tensorflow as tf
from tf_programs import MODES, batches, bits, by_hand, eager_and_traced, make_step, squared_error, train, weights
from verdicts import check, fault_of, findings_of, table

import firstfault

ROOT = squared_error(tf.sqrt)


@eager_and_traced
def test_one_trial_of_a_grid_may_fail(mode):
    (finding,) = findings_of(bits, lambda: [train(ROOT, data, mode) for data in (table(), table(r27=-1.0))])
    check(finding, op="sqrt", step=9)


def rolling_back(mode, restores):
    params = weights()
    step, saved = MODES[mode](make_step(ROOT, params)), [param.numpy() for param in params]
    for data in (table(r11=-1.0), table()):
        losses = [step(*batch) for batch in batches(*data)]
        if math.isnan(losses[-1]) and restores:
            for variable, value in zip(params, saved, strict=True):
                variable.assign(value)
    return [param.numpy() for param in params]


@eager_and_traced
def test_a_rollback_goes_on_with_the_last_good_weights_saved(mode, tmp_path):
    with firstfault.watch(out=tmp_path) as watched:
        result = rolling_back(mode, restores=True)
    assert (watched.report["verdict"], bits(result)) == ("suspect", bits(rolling_back(mode, restores=True)))
    (saved,) = [file for file in watched.report["saved"] if file["kind"] == "checkpoint"]
    good = np.load(saved["path"])
    assert bits([good["w"], good["b"]]) == bits(train(ROOT, [column[:8] for column in table()], mode))


@eager_and_traced
def test_damage_that_is_left_is_a_fault(mode):
    check(fault_of(lambda: rolling_back(mode, restores=False)), op="sqrt", step=1)


def test_a_program_that_gives_up_is_a_fault():
    def program():
        params = weights()
        for x, y in batches(*table(r27=-1.0)):
            with tf.GradientTape() as tape:
                loss = ROOT(params, x, y)
            if math.isnan(loss):
                break
            by_hand(zip(tape.gradient(loss, params), params, strict=True))

    check(fault_of(program), op="sqrt", step=3)
