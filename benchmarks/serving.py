"""A process for each side of a benchmark, so that the unwatched ones have never loaded firstfault."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# Whether glibc hands a step's memory back to the kernel each time is a matter of luck, and worth 10% of LeNet's step.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
# The sides that are watched, with the policy of each. Any other is plain Python.
POLICIES = {"watched": "stop", "watched under skip": "skip"}


@contextlib.contextmanager
def served(
    script: str,
    sides: Sequence[str],
    env: Mapping[str, str],
    arguments: Sequence[str] = ("serve",),
    verdict: str = "healthy",
) -> Iterator[dict[str, subprocess.Popen[str]]]:
    """Runs the script for each side. Exits afterwards unless the watched ones were watched throughout."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        servers = {}
        for side in sides:
            policy = POLICIES.get(side)
            run = ["-m", "firstfault", "run", "--on-fault", policy, "--out", f"{folder}/{policy}"] if policy else []
            command = [sys.executable, *run, script, *arguments]
            servers[side] = stack.enter_context(subprocess.Popen(command, text=True, env=env, **pipes))
        yield servers
        for server in servers.values():
            server.communicate()
        for policy in filter(None, map(POLICIES.get, sides)):
            report = json.loads(Path(folder, policy, "report.json").read_text())
            if report["verdict"] != verdict or report["coverage"]["unwatched"]:
                sys.exit(f"a watched side was not watched throughout: {report['verdict']}, {report['coverage']}")
