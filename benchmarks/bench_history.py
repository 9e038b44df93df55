"""What the divergence history adds to a step, called from Python as an integration calls it."""

import random
import time
from array import array
from collections.abc import Callable

from timing import Targets, alternate

from firstfault import _native

STEPS = 20_000


def steps_with(tensors: int) -> Callable[[], None]:
    history = _native.History()
    norms = array("d", (random.random() for _ in range(tensors))).tobytes()
    losses = [random.lognormvariate(0, 1) for _ in range(STEPS)]

    def run() -> None:
        for step, loss in enumerate(losses):
            history.add(step, loss, 0.01, 1.0, (64, 784), norms)

    return run


def main() -> None:
    sides = {"50": steps_with(50), "500": steps_with(500)}
    times = alternate(sides, clock=time.thread_time)
    targets = Targets()
    targets.at_most("history: one step, 50 parameter tensors", times.median("50") / STEPS * 1e6, 1, " us")
    targets.show("history: one step, 500 parameter tensors", f"{times.median('500') / STEPS * 1e6:.3f} us")
    targets.finish()


if __name__ == "__main__":
    main()
