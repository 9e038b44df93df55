"""A save on any thread waits for the steps so far to be checked. A log does not."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxing import bits, unharmed
from verdicts import check, fault_of, outcome

import firstfault
from firstfault._integrations.jax import threads
from firstfault._integrations.jax.diagnoser import Diagnoser
from firstfault._integrations.jax.watcher import Watcher

STEPS = 120
donation = pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])


def update(w, x):
    return w - 0.001 * jax.grad(lambda w: jnp.sqrt(w * x).sum())(w)


def run(donated, after=lambda number, w: None, bad=None, steps=STEPS, function=update):
    step, w = jax.jit(function, donate_argnums=donated), jnp.ones(4)
    for number in range(steps):
        w = step(w, np.float32([1, 1, 1, number != bad]))
        after(number, w)
    return w


def on_a_thread(function, *args):
    """Waits for the function, and drops what it raises."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args)


@donation
def test_a_checkpoint_that_another_thread_writes_keeps_its_last_good_contents(donated, tmp_path):
    def save(number, w):
        if number in (50, 97):
            on_a_thread(np.save, tmp_path / "w.npy", np.array(w))

    check(fault_of(lambda: run(donated, save, bad=97)), step=97, op="sqrt", confidence="reproduced")
    assert bits(np.load(tmp_path / "w.npy")) == bits(run((), steps=51))


def test_a_save_waits_for_a_diagnosis_that_is_under_way(tmp_path, monkeypatch):
    report, saves = Diagnoser.report, []

    def report_during_a_save(*args, **kwargs):
        saves.append(pool.submit(np.save, tmp_path / "w.npy", np.nan))
        assert is_waiting.wait(60)
        return report(*args, **kwargs)

    is_waiting, borrowed = threading.Event(), threads.ThreadState.borrowed
    monkeypatch.setattr(threads.ThreadState, "borrowed", lambda self: is_waiting.set() or borrowed(self))
    monkeypatch.setattr(Diagnoser, "report", report_during_a_save)
    with ThreadPoolExecutor(1) as pool:
        check(fault_of(lambda: run((0,), bad=40)), step=40, op="sqrt")
    assert isinstance(saves[0].exception(), firstfault.Fault)
    assert list(tmp_path.iterdir()) == []


@donation
def test_threads_that_save_all_the_time(donated, tmp_path):
    def program(bad=None):
        done = threading.Event()

        def save(name):
            while not done.wait(0.0002):
                (tmp_path / name).write_bytes(b"")

        with ThreadPoolExecutor(2) as pool:
            saves = [pool.submit(save, name) for name in "ab"]
            try:
                w = run(donated, bad=bad, steps=1000)
            finally:
                done.set()
        assert [save.result() for save in saves] == [None, None]
        return w

    unharmed(program, steps=1000)
    check(fault_of(lambda: program(700)), step=700, op="sqrt", confidence="reproduced")


@pytest.mark.parametrize("is_direct", [True, False], ids=["itself", "through a thread"])
def test_a_step_that_waits_for_a_save(is_direct, tmp_path, monkeypatch):
    def save():
        np.save(tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", 0)

    def saving(w, x):
        jax.debug.callback(save if is_direct else lambda: on_a_thread(save))
        return update(w, x)

    monkeypatch.setattr(threads, "_LONGEST_WAIT", 0.05)
    unharmed(lambda: jax.block_until_ready(run((), function=saving, steps=10)), steps=10)
    jax.effects_barrier()
    assert len(list(tmp_path.iterdir())) == 20


def test_warn_lets_another_thread_save(tmp_path):
    def save(number, w):
        if number == 97:
            on_a_thread(np.save, tmp_path / "w.npy", np.array(w))

    result, report = outcome(lambda: run((0,), save, bad=97), on_fault="warn", capsule_limit=0)
    assert (report["fault"]["step"], bits(result)) == (97, bits(run((), bad=97)))
    assert np.isnan(np.load(tmp_path / "w.npy")).any()


@pytest.mark.parametrize(("name", "mode"), [("losses.csv", "a"), ("losses.bin", "ab"), ("train.log", "w")])
def test_a_log_does_not_end_the_window(name, mode, tmp_path, monkeypatch):
    checks = []
    monkeypatch.setattr(Watcher, "before_save", lambda self: checks.append(1))
    unharmed(lambda: run((0,), lambda number, w: open(tmp_path / name, mode).close()), steps=STEPS)
    assert checks == []


def test_weights_that_are_saved_as_text_keep_their_last_good_values(tmp_path):
    def save(number, w):
        if number in (50, 97):
            (tmp_path / "w.json").write_text(json.dumps(w.tolist()))

    check(fault_of(lambda: run((0,), save, bad=97)), step=97)
    assert json.loads((tmp_path / "w.json").read_text()) == run((), steps=51).tolist()
