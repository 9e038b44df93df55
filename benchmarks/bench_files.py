"""`firstfault scan` on a cached 2 GB safetensors file, against loading it and calling isfinite.

The command is timed whole, start-up included. The other side is timed after its imports.
"""

import os
import subprocess
import sys
import tempfile

from timing import Targets, alternate

TENSORS, SHAPE = 32, (4096, 4096)

# A child's peak memory starts from its parent's, so the parent is a small process, not this one.
PEAK_BYTES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def write(path: str) -> None:
    import numpy
    from safetensors.numpy import save_file

    values = numpy.random.default_rng(0).standard_normal(SHAPE, dtype="float32")
    save_file({f"layers.{number}.weight": values for number in range(TENSORS)}, path)


def load_and_check(path: str) -> None:
    from safetensors.torch import load_file

    assert all(tensor.isfinite().all() for tensor in load_file(path).values())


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
    targets.finish()


if __name__ == "__main__":
    main()
