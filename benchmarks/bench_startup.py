"""The time that `firstfault run` adds to a program's start and end, against plain `python`."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import Targets, alternate_measured

import firstfault

TARGET_MS = 150
COMMANDS = {"python": [sys.executable], "firstfault": [sys.executable, "-m", "firstfault", "run"]}

# Importing PyTorch takes seconds and varies by more than the target, so the program times that part, and it is left
# out. The integration loads after the last line of torch/__init__.py, so its cost stays in.
TORCH_PROGRAM = """
import sys, time
from importlib.machinery import SourceFileLoader

execute = SourceFileLoader.exec_module

def timed(loader, module):
    start = time.perf_counter()
    execute(loader, module)
    if module.__name__ == "torch":
        print(time.perf_counter() - start)

SourceFileLoader.exec_module = timed
import torch

torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
"""
# So does tearing it down. Handlers run last to first, so this one leaves when ours are done.
QUICK_EXIT = "import atexit, os, sys; atexit.register(lambda: (sys.stdout.flush(), os._exit(0)))\n"


def seconds(command: list[str], folder: str) -> float:
    """The time of the whole command, less what the program says to leave out."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FIRSTFAULT_")}
    start = time.perf_counter()
    done = subprocess.run([*command, "program.py"], cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start - float(done.stdout or 0)


def compare(targets: Targets, label: str, program: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(program)
        sides = {name: partial(seconds, command, folder) for name, command in COMMANDS.items()}
        times = alternate_measured(sides, rounds=rounds)
    added = statistics.median(a - b for a, b in zip(times.seconds["firstfault"], times.seconds["python"], strict=True))
    targets.show(f"{label}, plain python", f"{times.median('python') * 1000:.1f} ms")
    targets.at_most(f"{label}, added by firstfault run", added * 1000, TARGET_MS, " ms")


def main() -> None:
    compileall.compile_dir(Path(firstfault.__file__).parent, quiet=1)  # as pip does, unless the install is editable
    print("Start-up")
    targets = Targets()
    compare(targets, "an empty program", "", rounds=21)
    compare(targets, "one PyTorch pass, less the import", QUICK_EXIT + TORCH_PROGRAM, rounds=7)
    targets.finish()


if __name__ == "__main__":
    main()
