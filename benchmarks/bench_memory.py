"""The peak memory of a whole watched run against an unwatched one, healthy and at a fault, and what a fault writes.

Memory is the sum of PSS over every process of the run, with the launcher and firstfault's copies of the program.
Name some of the programs in memory_programs.py to measure only those.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import Targets

from firstfault._base import linux

PROGRAMS = Path(__file__).with_name("memory_programs.py")
HEALTHY = ("objects", "tensors", "workers")
# For each faulty program: the megabytes of its weights, and of those that train.
FAULTY = {
    "weights loss": (805.3, 805.3),
    "weights gradient": (805.3, 805.3),
    "activations gradient": (12.7, 12.7),
    "adapters loss": (405.8, 3.2),
}
ROUNDS = 2


def pss_of(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


def peak_megabytes(command: list[str], folder: str, status: int) -> float:
    """Run a command, and return its peak. A fork or an exit between two reads counts pages twice, so two sums agree."""
    peak = last = 0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            now = sum(map(pss_of, linux.descendants(os.getpid())))
            peak, last = max(peak, min(last, now)), now
            time.sleep(0.01)
    if process.returncode != status:
        sys.exit(f"{command[-1]} ended with status {process.returncode}")
    return peak / 1e6


def megabytes(paths: list[Path]) -> float:
    """Return the size of these files, in which two links to one file count once."""
    return sum({path.stat().st_ino: path.stat().st_size for path in paths if path.is_file()}.values()) / 1e6


def measure(name: str, targets: Targets) -> None:
    sides = {"unwatched": [], "watched": ["-m", "firstfault", "run", "--out", "out"]}
    program = [str(PROGRAMS), *name.split()]
    peaks: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        for index in range(1 if name in FAULTY else ROUNDS):
            for side in reversed(sides) if index % 2 else sides:
                status = 3 if side == "watched" and name in FAULTY else 0
                peaks[side].append(peak_megabytes([sys.executable, *sides[side], *program], folder, status))
        attempt = Path(folder, "out", "attempt-1")
        written, last_good = megabytes(list(attempt.rglob("*"))), megabytes(list(attempt.glob("last-good-*")))
        is_saved = last_good > 0 and any(attempt.glob("capsule-*/capsule.json"))
    plain, watched = (statistics.median(peaks[side]) for side in sides)
    targets.show(f"{name}, unwatched", f"{plain:.0f} MB")
    if name not in FAULTY:
        targets.at_most(f"{name}, watched", watched, round(plain * 1.05 + 32), " MB")
        return
    if not is_saved:
        sys.exit(f"{name} left no capsule, or no last good weights")
    targets.at_most(f"{name}, watched, with a diagnosis ({watched:.0f} MB)", watched / plain, 1.25)
    targets.at_most(f"{name}, all that is written", written, round(FAULTY[name][0] * 1.02 + 16), " MB")
    targets.at_most(f"{name}, the last good weights", last_good, round(FAULTY[name][1] * 1.02 + 1), " MB")


def main() -> None:
    linux.adopt_orphans()  # so that a process stays in the tree when its parent ends
    print("Memory")
    targets = Targets()
    for name in sys.argv[1:] or (*HEALTHY, *FAULTY):
        measure(name, targets)
    targets.finish()


if __name__ == "__main__":
    main()
