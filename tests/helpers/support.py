"""Runs firstfault and training programs as a user would: in processes of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from paths import HELPERS

FIRSTFAULT = [sys.executable, "-m", "firstfault"]
TIME_LIMIT = 180


@dataclass
class Result:
    status: int  # negative if a signal ended it
    stdout: str
    stderr: str
    report: dict | None = None

    @property
    def fault(self):
        assert self.report and self.report["fault"], f"no fault was reported:\n{self.stderr}"
        return self.report["fault"]


def environment(env=None):
    """The tests' own environment, less whatever would change what they see."""
    env = env or {}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FIRSTFAULT_")}
    for name in ("RANK", "NO_COLOR", "PYTHONUNBUFFERED"):
        inherited.pop(name, None)
    path = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(HELPERS / "startup"))))
    debug = os.environ.get("FIRSTFAULT_DEBUG", "")
    return {**inherited, "OMP_NUM_THREADS": "1", "FIRSTFAULT_DEBUG": debug, **env, "PYTHONPATH": path}


def script(source, cwd, name="train.py"):
    """A Path is used as it is. Text is dedented and saved, so that its first line that is not blank is line 1."""
    if isinstance(source, Path):
        return str(source)
    Path(cwd, name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return name


@contextlib.contextmanager
def started(command, *, cwd, env=None, **options):
    """A process in a group of its own, none of which outlives the block."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {**streams, "start_new_session": True, "encoding": "utf-8", "errors": "replace", **options}
    with subprocess.Popen([str(word) for word in command], cwd=cwd, env=environment(env), **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def execute(command, *, cwd, env=None, stdin="", timeout=TIME_LIMIT, **options):
    with started(command, cwd=cwd, env=env, **options) as process:
        stdout, stderr = process.communicate(stdin, timeout)
    return Result(process.returncode, stdout, stderr, read_report(Path(cwd, "out")))


def firstfault(*arguments, cwd, **options):
    """Any command. The report, if there is one, is that of the folder `out`."""
    return execute([*FIRSTFAULT, *arguments], cwd=cwd, **options)


def run(source, *run_options, cwd, args=(), **options):
    """`firstfault run --out out RUN_OPTIONS script ARGS`, for a Path or for source text."""
    return firstfault("run", "--out", "out", *run_options, script(source, cwd), *args, cwd=cwd, **options)


def plain(source, *, cwd, args=(), **options):
    """The same program under plain Python."""
    return execute([sys.executable, script(source, cwd), *args], cwd=cwd, **options)


def read_report(folder):
    def refuse(token):
        raise AssertionError(f"report.json holds {token}, which is not JSON")

    path = Path(folder, "report.json")
    return json.loads(path.read_text(), parse_constant=refuse) if path.is_file() else None


def line_of(source, fragment):
    """The number of the only line of a program that holds this text."""
    text = source.read_text() if isinstance(source, Path) else textwrap.dedent(source).lstrip("\n")
    (number,) = [number for number, line in enumerate(text.splitlines(), 1) if fragment in line]
    return number


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
