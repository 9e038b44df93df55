"""Runs the tests that need CUDA, with real training, and then the GPU benchmark.

The environment must have PyTorch and transformers. It is left as it is:
firstfault and pytest are installed into build/gpu, unless it has both.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ROOT / "build" / "gpu"
TESTS = ("tests/integration/torch/device", "tests/integration/torch/distributed/test_wrapped_inputs.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--no-install", action="store_true", help="use build/gpu as an earlier run left it")
    options = parser.parse_args()
    if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks {' and '.join(missing)}")
    import torch

    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device here. --tiny rehearses on the CPU")

    environment = dict(os.environ)
    if not all(map(importlib.util.find_spec, ("firstfault", "pytest"))):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(PACKAGES), os.environ.get("PYTHONPATH"))))
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", PACKAGES, ROOT, "pytest"]
        if not options.no_install and subprocess.call(install):
            sys.exit("firstfault could not be installed")
    selected = ["-k", "forced" if options.tiny else "cuda", "--durations=5"]
    tests = ["-m", "pytest", "-q", *TESTS, *selected]
    benchmark = ["benchmarks/bench_gpu.py", *["--tiny"] * options.tiny]
    statuses = [subprocess.call([sys.executable, *args], cwd=ROOT, env=environment) for args in (tests, benchmark)]
    sys.exit(1 if any(statuses) else 0)


if __name__ == "__main__":
    main()
