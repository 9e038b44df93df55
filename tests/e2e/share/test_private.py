"""How a private run behaves. test_markers.py searches what it leaves."""

import json
import os
import pty
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
from support import FIRSTFAULT, firstfault, read_report, run, script, started

import firstfault as package
from firstfault import load_shared
from firstfault._base import terminal
from firstfault._cli import main
from firstfault._report import formats
from firstfault._store import attempts, runs

pytestmark = pytest.mark.quick
# Stands for an integration that knows nothing of private runs.
CARELESS = """
import resource
from firstfault._base import terminal
from firstfault._runtime import process
from firstfault._base.findings import Finding

session = process.join_run()
print(session.folder, session.capsule_limit, resource.getrlimit(resource.RLIMIT_CORE)[0])
(session.folder / "weights.bin").write_text("secret")
session.saved("checkpoint", session.folder / "weights.bin", ["load('secret')"])
session.warn("FF0702", "secret")
session.unwatched("secret")
terminal.say("secret")
session.fault(Finding("FF0101", "inf", "It was given secret.", "", "observed", 7, op="log", module="head"))
"""


def test_whatever_an_integration_writes_ends_with_the_run(tmp_path):
    result = run(CARELESS, "--private", "--notify", "ls >listing", cwd=tmp_path)
    folder, capsule_limit, core_limit = result.stdout.split()
    assert (result.status, capsule_limit, result.fault["step"], result.report["saved"]) == (3, "0", 7, [])
    assert int(core_limit) <= 1 and not Path(folder).parent.exists()
    assert "fault[FF0101]: log made Inf at step 7" in result.stderr and "secret" not in result.stderr
    assert "warning[FF0702]: training is blowing up" in result.stderr
    assert not any("secret" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert "share.html" in (tmp_path / "listing").read_text()
    for format in main.public_modules(formats):
        assert "FF0101" in firstfault("report", "out", "--format", format, cwd=tmp_path).stdout

    assert firstfault("share", "out", "--strict", "--out", "sent", cwd=tmp_path).status == 0
    fault = load_shared(tmp_path / "sent")["fault"]
    assert (fault["op"], fault["step"], fault["module"]) == ("log", None, None)
    for command, words in (("replay", "private"), ("report out", "private run"), ("share out", "private run")):
        refusal = firstfault(*command.split(), "out", cwd=tmp_path)
        assert refusal.status == 2 and words in refusal.stderr


@pytest.mark.parametrize("private", [False, True])
def test_only_an_ordinary_run_has_the_traceback_of_our_own_failure(tmp_path, private, forgiving):
    program = """
        from firstfault._runtime import guard, process
        session = process.join_run()
        with guard.guard("torch", framework="torch", session=session):
            int("secret")
        print(len(list(session.folder.glob("internal-errors-*"))))
    """
    result = run(program, *["--private"] * private, cwd=tmp_path)
    kept = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    assert (result.status, int(result.stdout), b"Traceback" in kept) == (0, not private, not private)
    assert (b"secret" in kept) == ("secret" in result.stderr) == (not private)
    assert not private or result.report["coverage"]["unwatched"] == ["torch: firstfault itself failed there"]


def test_a_terminal_gets_the_whole_diagnosis(tmp_path):
    screen, device = pty.openpty()
    command = [*FIRSTFAULT, "run", "--private", "--strict", "--out", "out", script(CARELESS, tmp_path)]
    with started(command, cwd=tmp_path, stderr=device) as process:
        process.communicate(timeout=120)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(device)
    assert "It was given secret." in shown and "load(" not in shown and runs.IN_MEMORY not in shown
    assert read_report(tmp_path / "out")["fault"]["step"] is None


def test_what_starts_inside_a_private_run_is_private(tmp_path):
    program = """
        import subprocess, sys, firstfault
        with firstfault.watch(out="block"):
            pass
        subprocess.run([sys.executable, "-m", "firstfault", "run", "--out", "nested", "--", "true", "secret"])
        sys.exit(5)
    """
    assert run(program, "--private", cwd=tmp_path).status == 5
    for name in ("block", "nested"):
        info = json.loads((tmp_path / name / "attempt-1" / "run.json").read_text())
        assert (info["private"], info["command"], info["directory"]) == (True, [], "")


def test_a_block_puts_back_what_it_changed(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_CORE), len(os.listdir("/proc/self/fd"))
    with pytest.raises(KeyError), package.watch(out=tmp_path, private=True) as watch:
        assert terminal.discreet
        raise KeyError("secret")
    assert (resource.getrlimit(resource.RLIMIT_CORE), len(os.listdir("/proc/self/fd"))) == before
    assert (terminal.discreet, watch.folder, watch.report["verdict"]) == (False, tmp_path, "error")
    assert load_shared(tmp_path)["run"]["exception"] == "KeyError"
    with pytest.raises(ValueError, match="private"):
        package.watch(strict=True)


def test_the_next_private_run_removes_what_a_killed_one_left(tmp_path):
    dead, live = (tempfile.mkdtemp(prefix=runs.IN_MEMORY, dir="/dev/shm") for _ in range(2))
    attempts.Attempt(dead, [], "stop").finish({})
    running = attempts.Attempt(live, [], "stop")
    try:
        with package.watch(out=tmp_path, private=True):
            assert (os.path.exists(dead), os.path.exists(live)) == (False, True)
    finally:
        running.finish({})
        shutil.rmtree(live, ignore_errors=True)
