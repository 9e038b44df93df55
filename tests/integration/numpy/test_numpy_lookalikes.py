"""Healthy NumPy programs that end with NaN or Inf in something like a model, and the faults that resemble them."""

import textwrap

import pytest
from support import line_of, run

PRELUDE = """
import numpy as np
X = np.random.default_rng(0).normal(size=(60, 4))
y = X.sum(1)
def train(lr, w=0.0, epochs=400):
    w = w + np.zeros(4)
    for epoch in range(epochs):
        w -= lr * X.T @ (X @ w - y) / 60  # step
    return w
"""
FEDERATE = """
def federate(lr, empty=None):
    w = np.zeros(4)
    for rnd in range(5):
        sizes = np.ones(2) * (rnd != empty)
        w = sizes @ [train(lr, w, 20) for client in range(2)] / sizes.sum()  # mean
    return w
"""
HEALTHY = {
    "a loop over rates": """
        for lr in (0.1, 100):
            w = np.zeros(4)
            for epoch in range(400):
                w -= lr * X.T @ (X @ w - y) / 60
    """,
    "other attempts": """
        def by_library():
            min([100, 0.1], key=loss)
        def loss(lr):
            return train(lr).sum()
        def twice():
            print(train(100), train(0.1))
        def recovering():
            try:
                assert np.isfinite(train(100)).all()
            except AssertionError:
                print("diverged")
        def test_divergence():
            assert not np.isfinite(train(100)).all()
        by_library(), twice(), recovering(), test_divergence()
    """,
    "the best is kept": """
        w, lr, least = np.zeros(4), 0.01, np.inf
        for epoch in range(300):
            w, lr = w - lr * X.T @ (X @ w - y) / 60, lr * 1.2
            if (loss := np.abs(X @ w - y).sum()) < least:
                least, best = loss, w
    """,
    "a search over federations": FEDERATE
    + "weights = {}\nfor lr in (0.1, 1e9):\n    weights[lr] = federate(lr)\nnp.save('all', weights[1e9])",
    "a masked action": """
        theta = np.log([0.5, 0.5, 0])
        for t in range(5):
            theta -= 0.1 * np.exp(theta)
        np.save("theta", theta)
    """,
    "a simulation and a table of fits": """
        z, coefs = np.linspace(-2, 2, 9), np.zeros((20, 4))
        for i in range(20):
            square = z * z
            z = square + 0.2
            coefs[i] = train(0.1, epochs=1) * i / np.float64(i)
    """,
    "a model's other attributes": """
        class Model:
            w = np.zeros(4)
            def update(self):
                self.w = self.w - 0.001 * X.T @ (X @ self.w - y)
                self.f1 = np.arange(2) / np.arange(2)
        model = Model()
        for epoch in range(3):
            model.update()
    """,
    "a server's bookkeeping": """
        w, weights, prototypes = np.zeros(4), np.ones(3), {}
        for rnd in range(3):
            weights = np.sqrt(2 / np.arange(3))
            prototypes[rnd] = X[:0].mean(0)
            w = np.mean([train(0.1, w, 2) for client in np.argsort(-weights)[:2]], 0)
    """,
    "other keys of its state": """
        state = {"w": np.zeros(4)}
        for rnd in range(3):
            state["w"] = np.mean([train(0.1, state["w"], 2) for client in range(2)], 0)
            state["per_class"] = np.arange(3) / np.arange(3)
    """,
    "the finite values are picked": """
        w = np.arange(-1.0, 2)
        for i in range(5):
            w -= (w**2 - 1) / (2 * w)
        print(w[np.isfinite(w)])
    """,
}
FAULTY = {
    "the only attempt": ("print(train(100))", "# step", "FF0204"),
    "a loop over seeds": ("for seed in range(2):\n    train(100)", "# step", "FF0204"),
    "0 / 0 in a search": (FEDERATE + "for lr in (0.1, 0.2):\n    federate(lr, empty=3)", "# mean", "FF0107"),
    "an overflow and its NaN in one product": (
        "w = np.ones(4)\nfor i in range(2):\n    w -= np.full((4, 60), 1e200) @ (X @ w * 1e200) / 60  # here",
        "# here",
        "FF0204",
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_it_is_no_fault(tmp_path, name):
    result = run(PRELUDE + textwrap.dedent(HEALTHY[name]), cwd=tmp_path)
    assert "RuntimeWarning" in result.stderr
    assert (result.status, result.report["fault"], result.report["coverage"]["unwatched"]) == (0, None, [])


@pytest.mark.parametrize("name", FAULTY)
def test_it_is_still_a_fault(tmp_path, name):
    program, line, code = FAULTY[name]
    fault = run(PRELUDE + program, cwd=tmp_path).fault
    assert (fault["location"]["line"], fault["code"]) == (line_of(PRELUDE + program, line), code)
