"""Runs one child process under a time limit, and collects what it says."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from firstfault._tools.doctor.results import Outcome

# A file in the working directory must not stand in for a framework.
_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); import firstfault._tools.doctor.child as c; c.main(sys.argv[1])"
)
# Left alone, JAX and TensorFlow take most of a GPU's memory, which a running job may need.
_ENVIRONMENT = {
    "FIRSTFAULT_DISABLE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
_MOST_OUTPUT = 1 << 16


@dataclass
class Visit:
    events: list[dict[str, Any]] = field(default_factory=list)
    failure: Outcome | None = None
    detail: str = ""
    output: str = ""  # the end of its stdout and stderr

    def told(self, event: str) -> list[dict[str, Any]]:
        matching = (each for each in self.events if each["event"] == event)
        return [{name: value for name, value in each.items() if name != "event"} for each in matching]


def visit(framework: str, device: str, finished: Collection[str], timeout: float) -> Visit:
    """`finished` are the operations to leave out. `timeout` is for each step, not for all of them."""
    result = Visit()
    reader, writer = os.pipe()
    with open(reader, "rb", 0), tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        request = {"framework": framework, "device": device, "finished": list(finished)}
        with open(writer, "wb"):
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps({**request, "pipe": writer, "scratch": scratch})],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                env={**os.environ, **_ENVIRONMENT},
            )
        try:
            status = _listen(child, reader, timeout, result.events)
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot die
                child.wait(5)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        result.output = output.read().decode(errors="replace")

    if raised := result.told("raised"):
        result.failure, result.detail = "raised", raised[0]["error"]
    elif result.told("done"):
        pass
    elif status is None:
        result.failure, result.detail = "hung", f"no answer in {timeout:g} s"
    else:
        result.failure, result.detail = "crashed", _ending(status)
    return result


def _listen(child: subprocess.Popen[bytes], reader: int, timeout: float, events: list[dict[str, Any]]) -> int | None:
    """The child's exit status, or None if it fell silent."""
    poller = select.poll()
    poller.register(reader)
    received = b""
    silence = 0.0
    while True:
        began = time.monotonic()
        # Asked before the pipe is read, so that its last words are not lost. Its own children may keep the pipe open.
        status = child.poll()
        if poller.poll(100) and (chunk := os.read(reader, 1 << 16)):
            *lines, received = (received + chunk).split(b"\n")
            events.extend(map(json.loads, lines))
            silence = 0.0
        elif status is not None or silence > timeout:
            return status
        else:
            time.sleep(0.005)
            silence += min(time.monotonic() - began, 1.0)  # a job that was suspended has not hung


def _ending(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"
