"""The memory history, and what `report` makes of it when a whole container is killed."""

import json
import os
import sys
from itertools import pairwise

import pytest
from paths import HELPERS
from srun import apart
from support import FIRSTFAULT, execute, firstfault, script

from firstfault._store import memory_history

CONTAINER = [*apart("--mount-proc"), sys.executable, "-I", HELPERS / "container.py", 300]
PROGRAM = """
    import ctypes, sys, time
    from firstfault._runtime import process
    log, kept = process.join_run().record("torch"), []
    def room():
        return int(open("/sys/fs/cgroup/memory.stat").read().split()[-1])
    while room() > float(sys.argv[1]) * 300 * 2**20:
        kept.append(b"x" * 2**21)
        log.steps += 1
        time.sleep(0.05)
    time.sleep(4)
    open("kill", "w")
    time.sleep(60)
"""


def kill_container(folder, room_left):
    command = [*CONTAINER, *FIRSTFAULT, "run", "--out", "out", script(PROGRAM, folder), room_left]
    assert execute(command, cwd=folder).status == 137
    return report(folder)


def report(folder):
    return json.loads(firstfault("report", "out", "--format", "json", cwd=folder).stdout)


def test_a_container_that_is_killed_for_memory(tmp_path):
    found = kill_container(tmp_path, -1)
    fault = found["fault"]
    assert (found["verdict"], fault["code"], fault["confidence"]) == ("fault", "FF0902", "inferred")
    assert "of the limit of 300 MiB, and rising, so it probably ran out" in fault["cause"]
    assert 0.9 * found["coverage"]["steps"] < fault["step"] <= found["coverage"]["steps"]
    for form in ("text", "html", "markdown"):
        assert "probably ran out" in firstfault("report", "out", "--format", form, cwd=tmp_path).stdout
    assert firstfault("share", "out", cwd=tmp_path).status == 0

    _, samples = memory_history.read(str(tmp_path / "out/attempt-1/memory.jsonl"))
    (_, early, early_steps), (_, late, late_steps) = (samples[at]["processes"][0] for at in (len(samples) // 3, -1))
    assert (late - early) / (late_steps - early_steps) == pytest.approx(2**21, rel=0.1)


@pytest.mark.parametrize(
    ("room_left", "likelihood", "words"),
    [(0.7, "unlikely", "so nothing shows that it ran out"), (0.04, "possible", "It may have run out, but")],
)
def test_a_kill_with_flat_memory_is_not_called_out_of_memory(tmp_path, room_left, likelihood, words):
    found = kill_container(tmp_path, room_left)
    assert (found["verdict"], found["fault"], found["run"]["memory"]["out_of_memory"]) == ("error", None, likelihood)
    for form in ("text", "html", "markdown"):
        assert words in firstfault("report", "out", "--format", form, cwd=tmp_path).stdout


@pytest.mark.parametrize("status", ["$?", "1"])
def test_a_container_that_is_killed_under_a_launcher_that_lives(tmp_path, status):
    command = ["sh", "-c", f'"$@"; exit {status}', "sh", *CONTAINER, sys.executable, script(PROGRAM, tmp_path), -1]
    result = firstfault("run", "--out", "out", "--", *command, cwd=tmp_path)
    assert (result.status, result.fault["code"], result.fault["memory"]["limit"]) == (3, "FF0902", 300 << 20)
    assert "probably ran out" in result.stderr


@pytest.fixture
def killed(tmp_path):
    """The history of a run whose launcher was killed."""
    source = """
        import glob, os, time
        while not glob.glob("out/*/memory.jsonl"):
            time.sleep(0.05)
        os.kill(os.getppid(), 9)
    """
    firstfault("run", "--out", "out", script(source, tmp_path), cwd=tmp_path)
    return tmp_path / "out/attempt-1/memory.jsonl"


def rewrite(path, shares, kills=(), tail="", **header):
    first = json.loads(path.read_text().partition("\n")[0]) | header
    samples = [
        {"time": at, "used": int(share * 2**30), "limit": 2**30, "is_group": True, "processes": []}
        | {"oom_kills": sum(kill <= at for kill in kills)}
        for at, share in enumerate(shares)
    ]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in (first, *samples)) + tail)


@pytest.mark.parametrize(
    ("shares", "kills", "tail", "likelihood"),
    [
        ([0.2] * 99 + [0.3], [98], "", "likely"),
        ([0.2] * 100, [5], "", "unlikely"),
        ([0.2] * 99 + [0.8], [], '{"time": 10', "likely"),
        ([0.1] * 99 + [0.4], [], "", "unlikely"),
        ([0.5 + at / 2000 for at in range(980)], [], "", "likely"),
        ([0.5, 0.99] * 50 + [0.99], [], "", "possible"),
        ([0.9] * 950 + [0.96] * 50, [], "", "possible"),
        ([0.5, 0.99], [], '{"ended": true}\n', None),
    ],
    ids=["counted", "counted long ago", "sudden", "far off", "slow leak", "as high as ever", "flat again", "closed"],
)
def test_the_conclusion_follows_the_evidence(killed, tmp_path, shares, kills, tail, likelihood):
    rewrite(killed, shares, kills, tail)
    found = report(tmp_path)
    assert found["run"].get("memory", {}).get("out_of_memory") == likelihood
    assert found["verdict"] == ("fault" if likelihood == "likely" else "error")


def test_a_run_that_another_machine_is_writing_is_neither_killed_nor_cleaned(killed, tmp_path):
    rewrite(killed, [0.5, 0.99], boot="another")
    assert report(tmp_path)["run"]["state"] == "running"
    assert "deleted 0 of 1" in firstfault("clean", "out", "--keep", "0", "--older-than", "0", cwd=tmp_path).stdout
    os.utime(killed, (0, 0))
    assert report(tmp_path)["run"]["state"] == "killed"


@pytest.mark.parametrize(
    ("old", "new"), [('"limit": 1073741824', '"limit": 0'), ('"format": 1', '"format": 2'), ("}", "")]
)
def test_a_damaged_history_is_named(killed, tmp_path, old, new):
    rewrite(killed, [0.5])
    killed.write_text(killed.read_text().replace(old, new))
    result = firstfault("report", "out", cwd=tmp_path)
    assert result.status == 2 and "memory.jsonl is damaged" in result.stderr


def test_a_long_history_stays_small_and_keeps_its_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_history, "PERIOD_SECONDS", 0)
    recorder, count = memory_history.MemoryRecorder(str(tmp_path)), 3 * memory_history.MOST_SAMPLES
    with monkeypatch.context() as patch:
        patch.setattr(memory_history.linux, "group_memory", lambda group: None)
        patch.setattr(memory_history.linux, "machine_memory", lambda: (10**6 if step == 100 else step, 10**7))
        patch.setattr(memory_history.time, "time", lambda: step)
        for step in range(count):
            recorder.record({os.getpid(): (step, step)})
    _, samples = memory_history.read(memory_history.path_of(str(tmp_path), None))
    steps = [sample["processes"][0][2] for sample in samples]
    assert len(steps) < memory_history.MOST_SAMPLES and steps == sorted(steps)
    assert steps[0] == 0 and 100 in steps and steps[-300:] == list(range(count - 300, count))
    assert max(after - before for before, after in pairwise(steps)) < count / 100
