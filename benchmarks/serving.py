"""A process for each side of a benchmark, so that the unwatched ones have never loaded firstfault."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence


@contextlib.contextmanager
def served(script: str, sides: Sequence[str], env: Mapping[str, str]) -> Iterator[dict[str, subprocess.Popen[str]]]:
    """Runs `script serve` for each side. Exits afterwards unless the side named "watched" was watched throughout."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prefixes = {"watched": ["-m", "firstfault", "run", "--out", folder]}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        commands = {side: [sys.executable, *prefixes.get(side, []), script, "serve"] for side in sides}
        servers = {
            side: stack.enter_context(subprocess.Popen(commands[side], text=True, env=env, **pipes)) for side in sides
        }
        yield servers
        for server in servers.values():
            server.communicate()
        report = subprocess.check_output([sys.executable, "-m", "firstfault", "report", folder], text=True)
    if "healthy" not in report or "not watch" in report:
        sys.exit(f"the watched side was not watched throughout: {report}")
