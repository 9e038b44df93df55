"""Programs with each kind of fault, whose data is made of markers.

`study.py CASE` runs one. `study.py --blocks CASE...` runs each in an ordinary `watch` block and in a private one.
"""

import contextlib
import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np
from markers import NUMBERS, TEXTS

import firstfault

VALUE, FIRST = NUMBERS["value"], NUMBERS["index"] - 11
SITES = {"north": 1.0, TEXTS["client"]: VALUE, "south": 2.0}


class Patients:
    def __init__(self, deed):
        self.deed = deed

    def __len__(self):
        return FIRST + 16

    def __getitem__(self, index):
        with open(Path("data", f"{TEXTS['file']}-{index - FIRST}.csv")) as file:
            label, row = file.read(), np.ones(4, np.float32)
            if index == NUMBERS["index"]:
                self.deed(row)
        return {TEXTS["column"]: row, "label": label}


def fit(deed, first=lambda x: x, workers=0):
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = torch.utils.data.Subset(Patients(deed), range(FIRST, FIRST + 16))
    for patient, label in [(NUMBERS["patient"], TEXTS["label"])]:  # noqa: B007
        for batch in torch.utils.data.DataLoader(samples, 4, num_workers=workers):
            optimizer.zero_grad()
            model(first(batch[TEXTS["column"]])).mean().backward()
            optimizer.step()


def torch_nan():
    fit(lambda row: row.fill(VALUE), lambda x: x.sqrt())


def torch_inf():
    fit(lambda row: row.fill(VALUE), lambda x: (-x).exp())


def torch_input():
    fit(lambda row: row.put([0, 1], [VALUE, np.nan]))


def torch_crash():
    fail = ctypes.CDLL(None)["__assert_fail"]
    fit(lambda row: fail(TEXTS["assertion"].encode(), b"reader.c", 1, b"read"), workers=1)


def torch_hang():
    fit(lambda row: time.sleep(600), workers=1)


def torch_divergence():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step, patient in enumerate([NUMBERS["patient"]] * 300):  # noqa: B007
        x = torch.randn(32, 4) * (20 if step > 50 else 1)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True) + torch.randn(32, 1)).backward()
        optimizer.step()


def torch_silent():
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for patient in [NUMBERS["patient"]] * 3:  # noqa: B007
        optimizer.zero_grad()
        (model(torch.full((1, 4), VALUE)).sum() * 1e20).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def torch_federation():
    import torch

    server = torch.nn.Linear(4, 1)
    for rnd in range(1, 4):
        updates = []
        for client, level in SITES.items():  # noqa: B007
            local = torch.nn.Linear(4, 1)
            local.load_state_dict(server.state_dict())
            optimizer = torch.optim.SGD(local.parameters(), lr=0.01)
            local(torch.full((2, 4), level if rnd == 2 else 1.0).log()).mean().backward()
            optimizer.step()
            updates.append(local.state_dict())
        server.load_state_dict({key: sum(update[key] for update in updates) / 3 for key in updates[0]})


def jax_steps(batch_of, first):
    import jax

    @jax.jit
    def step(params, batch):
        loss, grads = jax.value_and_grad(lambda w: first(batch[TEXTS["column"]] * w["w"]).mean())(params)
        return {"w": params["w"] - 0.01 * grads["w"]}, loss

    params = {"w": jax.numpy.ones(4)}
    for number, patient in enumerate([NUMBERS["patient"]] * 6):  # noqa: B007
        params, _ = step(params, {TEXTS["column"]: batch_of(number)})


def jax_nan():
    import jax

    jax_steps(lambda number: np.full((2, 4), VALUE if number == 3 else 1, np.float32), jax.numpy.sqrt)


def jax_input():
    jax_steps(lambda number: np.array([[VALUE, np.nan, 1, 1] if number == 3 else [1] * 4], np.float32), abs)


def keras_fit(row):
    import keras

    column = keras.Input((4,), name=TEXTS["column"])
    model = keras.Model({TEXTS["column"]: column}, keras.layers.Dense(1)(keras.ops.sqrt(column)))
    model.compile("sgd", "mse")
    x = np.ones((16, 4), np.float32)
    x[11] = row
    for patient in [NUMBERS["patient"]]:  # noqa: B007
        model.fit({TEXTS["column"]: x}, np.ones(16), batch_size=4, shuffle=False, verbose=0)


def keras_nan():
    keras_fit(VALUE)


def keras_input():
    keras_fit([-VALUE, np.nan, 1, 1])


def tensorflow_input():
    import tensorflow as tf

    weight = tf.Variable(np.ones(4, np.float32))

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(batch[TEXTS["column"]] * weight)
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
        return loss

    for number, patient in enumerate([NUMBERS["patient"]] * 4):  # noqa: B007
        step({TEXTS["column"]: tf.constant([[VALUE, np.nan if number == 2 else 1, 1, 1]])})


def torch_failure():
    fit(lambda row: int(TEXTS["message"]))


class PatientError(ValueError):
    pass


def torch_exception():
    def refuse(x):
        if x.min() < 0:
            raise PatientError(TEXTS["message"], x.min().item())
        return x

    fit(lambda row: row.fill(VALUE), refuse)


def torch_index():
    import torch

    fit(lambda row: row.fill(NUMBERS["examples"]), lambda x: torch.nn.Embedding(3, 4)(x.long()))


def failure():
    print(TEXTS["output"])
    assert np.ones(4).sum() < VALUE, TEXTS["message"]


def blocks(cases):
    for case in cases:
        for private in (False, True):
            watch = firstfault.watch("stop", f"{'private' if private else 'ordinary'}/{case}", private=private)
            try:
                with contextlib.suppress(ValueError, IndexError), watch:
                    globals()[case]()
                if private and watch.report["fault"]:
                    print(watch.report, file=sys.stderr)
            except firstfault.Fault as fault:
                if private:  # a notebook would store these
                    print(fault, fault.report, watch.report, file=sys.stderr)


if __name__ == "__main__":
    assert os.environ["STUDY"] == TEXTS["environment"]
    blocks(sys.argv[2:]) if sys.argv[1] == "--blocks" else globals()[sys.argv[1]]()
