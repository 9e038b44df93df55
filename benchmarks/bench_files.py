"""`firstfault scan` on a cached 2 GB safetensors file, against loading it and calling isfinite.

The command is timed whole, start-up included. The other side is timed after its imports. Then the command reads CSV
and JSON Lines files, timed in processor seconds.
"""

import json
import os
import random
import subprocess
import sys
import tempfile

from timing import Targets, alternate

TENSORS, SHAPE = 32, (4096, 4096)

# A child's peak memory starts from its parent's, so the parent is a small process, not this one.
PEAK_BYTES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def write(path: str) -> None:
    import numpy
    from safetensors.numpy import save_file

    values = numpy.random.default_rng(0).standard_normal(SHAPE, dtype="float32")
    save_file({f"layers.{number}.weight": values for number in range(TENSORS)}, path)


def load_and_check(path: str) -> None:
    from safetensors.torch import load_file

    assert all(tensor.isfinite().all() for tensor in load_file(path).values())


def write_tables(folder: str) -> dict[str, str]:
    """Write about 100 MB of each kind of table, and return the paths by their descriptions."""
    chance = random.Random(0)

    def numbers(count: int) -> list[float]:
        return [round(chance.gauss(0, 1), 6) for _ in range(count)]

    def mixed(row: int) -> dict[str, object]:
        words = " ".join(chance.choices(["the", "quick", "brown", "fox", "jumps"], k=6))
        date = f"2024-{row % 12 + 1:02}-{row % 28 + 1:02}"
        return {"id": row, "date": date, "user": f"u{chance.randrange(10**6)}", "x": chance.random(), "text": words}

    tables = {
        "CSV of 20 floats": ("a.csv", lambda row: ",".join(map(str, numbers(20)))),
        "CSV of numbers, dates and text": ("b.csv", lambda row: ",".join(map(str, mixed(row).values()))),
        "JSON Lines of 128 floats": ("a.jsonl", lambda row: json.dumps({"id": row, "embedding": numbers(128)})),
        "JSON Lines of numbers, dates and text": ("b.jsonl", lambda row: json.dumps(mixed(row))),
    }
    for name, line in tables.values():
        block = "".join(f"{line(row)}\n" for row in range(10_000))
        with open(os.path.join(folder, name), "w") as file:
            file.writelines([block] * round(1e8 / len(block)))
    return {title: os.path.join(folder, name) for title, (name, _) in tables.items()}


def time_tables(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for title, path in write_tables(folder).items():
            command, before = [sys.executable, "-m", "firstfault", "scan", path], sum(os.times()[2:4])
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK_BYTES, *command]))
            speed = os.path.getsize(path) / 1e6 / (sum(os.times()[2:4]) - before)
            targets.show(title, f"{speed:.0f} MB/s")
            targets.at_most("  peak memory", peak / 1e6, 256, " MB")


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")
        write(path)
        gigabytes = os.path.getsize(path) / 1e9
        command = [sys.executable, "-m", "firstfault", "scan", path]
        sides = {
            "scan": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
            "load": lambda: load_and_check(path),
        }
        times = alternate(sides, rounds=5)
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK_BYTES, *command]))
    print(f"A cached safetensors file of {gigabytes:.1f} GB")
    targets.show("firstfault scan", f"{times.median('scan'):.2f} s")
    targets.show("load_file and isfinite", f"{times.median('load'):.2f} s")
    targets.at_least("scan against load_file and isfinite", times.ratio("load", "scan"), 5)
    targets.at_most("peak memory of scan", peak / 1e6, 256, " MB")
    time_tables(targets)
    targets.finish()


if __name__ == "__main__":
    main()
