"""Runs one child process under a time limit, and collects what it says."""

import json
import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.child_process import ChildProcess, ending_of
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
class Probe:
    """Holds what one child process reported, and how it failed, if it did."""

    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    failure: Outcome | None = None
    detail: str = ""
    output: str = ""  # the end of its stdout and stderr

    def told(self, name: str) -> list[dict[str, Any]]:
        """Return the fields of each event with this name."""
        return [fields for event, fields in self.events if event == name]


def run_probe(framework: str, device: str, finished: Collection[str], timeout: float) -> Probe:
    """Test a device in a new process, leaving out the `finished` operations. `timeout` is for each step."""
    result = Probe()
    reader, writer = os.pipe()
    with open(reader, "rb", 0), tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        request = {"framework": framework, "device": device, "finished": list(finished)}
        command = [sys.executable, "-c", _PROGRAM, json.dumps({**request, "pipe": writer, "scratch": scratch})]
        streams = [(os.POSIX_SPAWN_DUP2, output.fileno(), number) for number in (1, 2)]
        no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        with open(writer, "wb"):
            os.set_inheritable(writer, True)
            pid = os.posix_spawn(command[0], command, os.environ | _ENVIRONMENT, file_actions=[*streams, no_input])
        child = ChildProcess(pid)
        try:
            # Its own children may keep the pipe open after it has ended.
            messages = child.listen(reader, lambda: child.has_ended() or child.silence() > timeout)
            result.events = list(map(json.loads, messages))
            has_ended = child.wait(lambda: child.silence() > timeout)
        finally:
            status = child.end(patience=5)  # one that is stuck in a driver cannot die
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        result.output = output.read().decode(errors="replace")

    if raised := result.told("raised"):
        result.failure, result.detail = "raised", raised[0]["error"]
    elif result.told("done"):
        pass
    elif not has_ended:
        result.failure, result.detail = "hung", f"no answer in {timeout:g} s"
    else:
        result.failure, result.detail = "crashed", ending_of(status or 0)
    return result
