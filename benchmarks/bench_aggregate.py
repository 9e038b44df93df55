"""`firstfault.aggregate`, with every check, against Flower's own functions, which make none."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from timing import Targets, alternate

import firstfault
from firstfault import _native
from firstfault.aggregation import FedAdam, Outcome, RunningMean

Update = dict[str, np.ndarray]
CLIENTS, STREAMED, TRIM, MALICIOUS = 16, 1000, 0.2, 3


def resnet18(random: np.random.Generator) -> Update:
    """102 float32 tensors with 11.2M values."""
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width in (64, 128, 256, 512):
        convolutions += [(width, inputs, 3, 3), *[(width, width, 3, 3)] * 3]
        convolutions += [(width, inputs, 1, 1)] if width != inputs else []
        inputs = width
    shapes: dict[str, tuple[int, ...]] = {}
    for index, shape in enumerate(convolutions):
        shapes[f"conv{index}.weight"] = shape
        shapes.update({f"bn{index}.{part}": shape[:1] for part in ("weight", "bias", "running_mean", "running_var")})
    shapes.update({"fc.weight": (10, 512), "fc.bias": (10,)})
    return {name: random.standard_normal(shape, "float32") * 0.05 + ("var" in name) for name, shape in shapes.items()}


def resident(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_growth(work: Callable[[], object]) -> int:
    """The most memory that the process held during the work, over what it held before."""
    ctypes.CDLL(None).malloc_trim(0)  # or the work could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def compare(
    targets: Targets, method: str, ours: Callable[..., Outcome], theirs: Callable[[], list[np.ndarray]]
) -> None:
    sides = {"all": ours, "one": lambda: ours(threads=1), "flower": theirs}
    target, rounds = (3, 9) if method == "mean" else (10, 3)
    times = alternate(sides, rounds=rounds)
    every, one, base = (times.median(side) * 1e3 for side in sides)
    targets.show(method, f"{every:.0f} ms; on one thread {one:.0f} ms; Flower {base:.0f} ms")
    targets.at_least(f"{method}, against Flower", times.ratio("flower", "all"), target)
    targets.at_least(f"{method}, against Flower, on one thread", times.ratio("flower", "one"), target)
    wanted = theirs()
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours().result.values(), wanted, strict=True))
    # Flower sums in float32, so its own result is a few roundings from the true one.
    targets.at_most(f"{method}, greatest difference from Flower", error / np.finfo("float32").eps, 4, " epsilons")
    size = sum(array.nbytes for array in wanted)
    targets.at_most(f"{method}, extra memory, with the result", peak_growth(ours) / size, 1.2, " models")


def compare_methods(targets: Targets, updates: list[Update], weights: list[int]) -> None:
    from flwr.server.strategy import aggregate as flower

    results = [(list(update.values()), weight) for update, weight in zip(updates, weights, strict=True)]
    for method, options, theirs in (
        ("mean", {}, partial(flower.aggregate, results)),
        ("median", {}, partial(flower.aggregate_median, results)),
        ("trimmed_mean", {"trim": TRIM}, partial(flower.aggregate_trimmed_avg, results, TRIM)),
        ("krum", {"malicious": MALICIOUS}, partial(flower.aggregate_krum, results, MALICIOUS, 0)),
    ):
        compare(targets, method, partial(firstfault.aggregate, updates, weights, method, **options), theirs)


def compare_with_a_read(targets: Targets, updates: list[Update], weights: list[int]) -> None:
    """On one thread. A read is the faster of NumPy's search for the greatest value and firstfault's own scan."""
    arrays = [array for update in updates for array in update.values()]
    words = [array.reshape(-1).view("uint32") for array in arrays]
    reads = {
        "max": lambda: [array.max() for array in words],
        "scan": lambda: [firstfault.scan(array, threads=1) for array in arrays if array.size > 4096],
    }
    times = alternate(
        reads | {"mean": lambda: firstfault.aggregate(updates, weights, threads=1)}, clock=time.thread_time
    )
    read = min(reads, key=times.median)
    targets.show(f"one read of the updates ({read})", f"{times.median(read) * 1e3:.0f} ms")
    targets.at_most(f"mean ({times.median('mean') * 1e3:.0f} ms), against one read", times.ratio("mean", read), 1.5)


def show_message_api(targets: Targets, updates: list[Update], weights: list[int]) -> None:
    """Flower's newer strategies have a mean and a Krum of their own, whose times include decoding the arrays."""
    from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy.multikrum import select_multikrum
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    records = [
        RecordDict({"a": ArrayRecord({k: Array(v) for k, v in update.items()}), "m": MetricRecord({"n": weight})})
        for update, weight in zip(updates, weights, strict=True)
    ]
    for method, theirs in (
        ("mean", partial(aggregate_arrayrecords, records, "n")),
        ("krum", partial(select_multikrum, records, 0, 1)),
    ):
        times = alternate({"ours": partial(firstfault.aggregate, updates, weights, method), "flower": theirs}, rounds=3)
        figure = f"{times.ratio('flower', 'ours'):.1f}x; Flower {times.median('flower') * 1e3:.0f} ms"
        targets.show(f"{method}, against Flower's Message API", figure)


def show_other_rounds(targets: Targets, updates: list[Update], weights: list[int]) -> None:
    first = updates[0]
    broken = [{**first, "fc.bias": first["fc.bias"] * np.nan}, *updates[1:]]
    far = [{**first, "fc.bias": first["fc.bias"] * 1e6}, *updates[1:]]
    server = FedAdam(first)
    sides = {
        "mean, with a NaN update to reject": lambda: firstfault.aggregate(broken, weights),
        "mean, with an outlier to name": lambda: firstfault.aggregate(far, weights),
        "similarity": lambda: firstfault.aggregate(updates, weights, "similarity"),
        "a step of FedAdam": lambda: server.step(updates, weights),
    }
    times = alternate(sides, rounds=3)
    for name in sides:
        targets.show(name, f"{times.median(name) * 1e3:.0f} ms")


def stream(targets: Targets, updates: list[Update], size: int) -> None:
    mean, peaks = RunningMean(), []

    def run() -> None:
        before = resident("VmRSS")
        for client in range(STREAMED):
            # New arrays each time, as from a network: any that were kept would show.
            mean.add({name: array.copy() for name, array in updates[client % CLIENTS].items()}, 1 + client % 7)
            peaks.append(resident("VmHWM") - before)
        mean.finish()

    start = time.perf_counter()
    most = peak_growth(run)
    each = (time.perf_counter() - start) / STREAMED
    targets.show(f"{STREAMED:,} clients streamed", f"{each * 1e3:.0f} ms each, with its copy; {most / size:.2f} models")
    targets.at_most(f"peak memory after {STREAMED:,} clients over that after 10", peaks[-1] / peaks[9], 1.05)


def main() -> None:
    random = np.random.default_rng(0)
    model = resnet18(random)
    updates = [
        {name: array + random.standard_normal(array.shape, "float32") * drift for name, array in model.items()}
        for drift in random.uniform(0.005, 0.015, CLIENTS).tolist()
    ]
    weights = random.integers(100, 1000, CLIENTS).tolist()
    size = sum(array.nbytes for array in model.values())
    processors = len(os.sched_getaffinity(0))
    print(f"aggregate, {CLIENTS} updates of {size / 4e6:.1f}M values, {processors} processors, {_native.active_isa()}")
    targets = Targets()
    compare_with_a_read(targets, updates, weights)
    compare_methods(targets, updates, weights)
    show_message_api(targets, updates, weights)
    show_other_rounds(targets, updates, weights)
    stream(targets, updates, size)
    targets.finish()


if __name__ == "__main__":
    if sys.argv[1:] == ["--offline"]:
        main()
    else:
        # Flower is imported only where it can reach nothing.
        sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
        import offline

        if not offline.is_available():
            sys.exit("aggregate: not run, as it needs `unshare` and a network namespace for Flower")
        command = offline.wrapped([sys.executable, __file__, "--offline"])
        sys.exit(subprocess.run(command, env={**os.environ, "FLWR_TELEMETRY_ENABLED": "0"}).returncode)
