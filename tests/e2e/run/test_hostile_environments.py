"""Whatever happens to the run's folder or the process, training goes on, and the report says what it missed."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import FIRSTFAULT, execute, plain, read_report, run, script, started, wait_until

from firstfault._cli import main
from firstfault._report import loading

TRAINING = """
    import os, shutil, subprocess, sys
    import torch

    def fill():
        subprocess.run("cat /dev/zero > disk/filler", shell=True, stderr=subprocess.DEVNULL)

    def freeze():
        for folder, _, _ in os.walk("disk/out"):
            os.chmod(folder, 0o500)

    def delete():
        shutil.rmtree("disk/out")

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(200):
        if step == 5 and sys.argv[1:]:
            globals()[sys.argv[1]]()
        optimizer.zero_grad()
        model((torch.rand(8, 4) - 2 * (step == 100 and "fault" in sys.argv)).log()).square().mean().backward()
        optimizer.step()
    print(model.weight.tolist())
"""
PRETEND = "from reporting import *\n"
MOUNTING = ["unshare", "--map-root-user", "--mount"]
# Even the owner of a namespace must obey a folder's mode once it has dropped its capabilities.
WATCHED = "setpriv --bounding-set=-all --inh-caps=-all " + " ".join(FIRSTFAULT)


def can_mount():
    tools = shutil.which("unshare") and shutil.which("setpriv")
    return tools and subprocess.run([*MOUNTING, "mount", "-t", "tmpfs", "t", "/mnt"]).returncode == 0


needs_a_disk = pytest.mark.skipif(not can_mount(), reason="no small disk can be mounted here")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return plain(TRAINING, cwd=tmp_path_factory.mktemp("plain")).stdout


def on_a_small_disk(cwd, source, *args, before="true", tmp="tmp"):
    """`disk` holds 8 MB. Afterwards what it held is in `kept`."""
    for name in ("disk", "tmp"):
        (cwd / name).mkdir()
    start = f"mount -t tmpfs -o size=8m t disk && {{ {before}; }} 2>/dev/null"
    line = f"{start}; {WATCHED} run --out disk/out {script(source, cwd)} {' '.join(args)}"
    ending = "status=$?; cp -r --no-preserve=mode disk kept; exit $status"
    return execute([*MOUNTING, "sh", "-c", f"{line}; {ending}"], cwd=cwd, env={"TMPDIR": str(cwd / tmp)})


@needs_a_disk
@pytest.mark.parametrize(
    ("harm", "words"), [("fill", "not be written"), ("freeze", "not be written"), ("delete", "deleted")]
)
def test_a_healthy_run_outlives_its_folder(cwd, weights, harm, words):
    result = on_a_small_disk(cwd, TRAINING, harm)
    assert (result.status, result.stdout) == (0, weights) and "Traceback" not in result.stderr
    kept = loading.load(str(cwd / "kept/out"))
    assert (kept["run"]["state"], kept["coverage"]["steps"], kept["fault"]) == ("succeeded", 200, None)
    assert words in kept["coverage"]["unwatched"][0]


@needs_a_disk
@pytest.mark.parametrize("harm", ["fill", "freeze", "delete"])
def test_a_fault_after_that_is_still_diagnosed(cwd, harm):
    result = on_a_small_disk(cwd, TRAINING, harm, "fault")
    assert (result.status, result.stderr.count("fault[FF0102]")) == (3, 1) and "Traceback" not in result.stderr
    fault = loading.load(str(cwd / "kept/out"))["fault"]
    assert (fault["op"], fault["step"]) == ("log", 100)


@needs_a_disk
@pytest.mark.parametrize("before", ["cat /dev/zero > disk/filler", "mount -o remount,ro disk", "chmod 500 disk"])
def test_a_folder_with_no_room_from_the_start_gives_way_to_a_temporary_one(cwd, before):
    result = on_a_small_disk(cwd, PRETEND + "train(3); print('trained')", before=before)
    (instead,) = (cwd / "tmp").iterdir()
    assert (result.status, result.stdout) == (0, "trained\n") and f"recorded in {instead} instead" in result.stderr
    assert (read_report(instead)["verdict"], read_report(instead)["coverage"]["steps"]) == ("healthy", 3)


@needs_a_disk
def test_with_no_room_anywhere_the_program_runs_unwatched(cwd):
    before = "cat /dev/zero > disk/filler; for place in /var/tmp /tmp .; do mount -o bind,ro $place $place; done"
    result = on_a_small_disk(cwd, "print('trained'); exit(7)", before=f"{before}; cd $PWD", tmp="disk")
    assert (result.status, result.stdout) == (7, "trained\n") and "The program runs unwatched" in result.stderr


@pytest.mark.parametrize("out", [["--out", "out"], []])
def test_runs_that_start_together_each_keep_their_own(cwd, out):
    name = script(PRETEND + "train(int(sys.argv[1]))", cwd)
    line = f"for steps in 1 2 3 4 5 6; do {' '.join([*FIRSTFAULT, 'run', *out, name])} $steps & done; wait"
    assert execute(["sh", "-c", line], cwd=cwd).stderr.count("healthy") == 6
    found = [read_report(attempt) for attempt in cwd.glob("out/attempt-*" if out else "firstfault-runs/2*/attempt-*")]
    assert sorted((report["run"]["command"][-1], report["coverage"]["steps"]) for report in found) == [
        (str(steps), steps) for steps in range(1, 7)
    ]


def test_threads_that_train_at_once_are_all_counted_and_unchanged(cwd):
    source = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        import torch

        def train(seed):
            chance = torch.Generator().manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            for parameter in model.parameters():
                torch.nn.init.uniform_(parameter, generator=chance)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(100):
                optimizer.zero_grad()
                model(torch.rand(8, 4, generator=chance)).square().mean().backward()
                optimizer.step()
            return [tensor.tolist() for tensor in model.state_dict().values()]

        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(train, range(8))))
    """
    result = run(source, cwd=cwd)
    assert (result.status, result.stdout) == (0, plain(source, cwd=cwd).stdout)
    coverage = result.report["coverage"]
    assert (result.report["verdict"], coverage["steps"], coverage["unwatched"]) == ("healthy", 800, [])


def test_a_fork_while_another_thread_writes_leaves_every_event_log_whole(cwd):
    source = """
        import os, threading, warnings
        from reporting import *

        def write():
            while not done:
                session().fact({"type": "filler"})

        warnings.simplefilter("ignore")
        sys.setswitchinterval(1e-5)
        train()
        done = False
        (writer := threading.Thread(target=write)).start()
        for _ in range(40):
            if (child := os.fork()) == 0:
                train()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done = True
    """
    result = run(source, cwd=cwd)
    coverage = result.report["coverage"]
    assert (result.status, coverage["processes"], coverage["steps"], coverage["unwatched"]) == (0, 41, 41, [])


def test_the_report_opens_after_a_kill_at_any_moment(cwd, capsys):
    """Half of the kills take the launcher too. The moments run from before the folder is made until after the end."""
    kills = int(os.environ.get("KILLS", 40))
    source = """
        from reporting import *
        for step in range(60):
            train()
            session().skipped(finding(step=step))
    """
    command = [*FIRSTFAULT, "run", "--out", "out", "--on-fault", "skip", "--max-skips", "60", script(source, cwd)]
    execute(command, cwd=cwd)
    began = time.monotonic()
    assert execute(command, cwd=cwd).status == 0
    lifetime, chance, seen = time.monotonic() - began, random.Random(0), set()
    for turn in range(kills):
        with started(command, cwd=cwd, stderr=subprocess.DEVNULL) as launcher:
            time.sleep(lifetime * (turn + chance.random()) / kills)
            for pid in [-launcher.pid] if turn % 2 else children_of(launcher.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            launcher.wait()
        assert main.main(["report", str(cwd / "out"), "--format", "json"]) == 0, capsys.readouterr().err
        shown = json.loads(capsys.readouterr().out)
        assert [skip["step"] for skip in shown["skips"]] == list(range(len(shown["skips"])))
        seen.add(shown["run"]["state"])
    assert "killed" in seen


def children_of(pid):
    return [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]


def test_a_schedulers_sigterm_lets_the_program_save(cwd):
    source = """
        import signal, time
        from reporting import *
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").close(), sys.exit(0)))
        train()
        open("ready", "w").close()
        time.sleep(600)
    """
    with started([*FIRSTFAULT, "run", "--out", "out", script(source, cwd)], cwd=cwd) as launcher:
        wait_until((cwd / "ready").exists)
        launcher.terminate()
        assert launcher.wait() == 0
    assert (cwd / "saved").exists() and read_report(cwd / "out")["verdict"] == "healthy"
