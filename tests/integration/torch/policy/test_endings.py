"""How a whole run ends under the default policy: its status, its report, and the files that it was writing."""

import pytest
from support import firstfault, run

LOOP = """
import math, sys, threading, time
import torch

def train(bad, during=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        during(step)
        optimizer.zero_grad()
        (model(torch.ones(4)) * (math.nan if step == bad else 1)).sum().backward()
        optimizer.step()
"""
GRID = f"""{LOOP}
for bad in (3, None):
    train(bad)
print("done")
"""
POOL = f"""{LOOP}
import multiprocessing
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    pool.map(train, eval(sys.argv[1]), 1)
    pool.close()
    pool.join()
print("done")
"""
LEAVING = """
import os, torch

weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(8):
    loss = (weight * (2.5 - step)).log().sum()
    if loss.isnan():
        os._exit(0)
    loss.backward()
    optimizer.step()
"""
SAVING = f"""{LOOP}
def save():
    for name in ("first.bin", "second.bin"):
        with open(name, "wb", buffering=0) as file:
            started.set()
            for _ in range(30):
                file.write(bytes(4096))
                time.sleep(0.05)

def during(step):
    if step == 3:
        threading.Thread(target=save, daemon=True).start()
        started.wait()

started = threading.Event()
train(3, during)
"""


def test_a_finding_is_printed_at_once_and_in_every_format(tmp_path):
    result = run(GRID, cwd=tmp_path)
    assert (result.status, result.stdout, result.report["verdict"]) == (0, "done\n", "suspect")
    (finding,) = result.report["findings"]
    assert (finding["step"], finding["op"], result.report["fault"]) == (3, "mul", None)
    assert result.stderr.startswith(f"finding[{finding['code']}]")
    assert "builds its optimizers in a loop" in result.stderr
    for form in ("text", "markdown", "html"):
        assert firstfault("report", "out", "--format", form, cwd=tmp_path).stdout.count(finding["fix"][:30]) == 1


def test_fail_on_gives_status_3_and_the_stop_says_how_to_go_on(tmp_path):
    result = run(GRID, "--fail-on", "train.py", "--capsule-limit", "0", cwd=tmp_path)
    assert (result.status, result.stdout, result.fault["step"]) == (3, "", 3)
    assert "To go on past it: --on-fault skip" in result.stderr
    assert (result.report["saved"], list(tmp_path.glob("out/*/last-good*"))) == ([], [])


@pytest.mark.parametrize(("trials", "status", "verdict"), [("[None, 3]", 0, "suspect"), ("[2, 3]", 3, "fault")])
def test_trials_in_processes_share_one_verdict(tmp_path, trials, status, verdict):
    result = run(POOL, args=[trials], cwd=tmp_path)
    assert (result.status, result.stdout, result.report["verdict"]) == (status, "done\n", verdict)


def test_a_program_that_gives_up_with_no_clean_up_has_a_fault(tmp_path):
    result = run(LEAVING, cwd=tmp_path)
    assert (result.status, result.fault["op"], result.fault["step"], result.report["findings"]) == (3, "log", 3, [])


def test_a_stop_waits_for_a_checkpoint_that_a_daemon_thread_is_writing(tmp_path):
    result = run(SAVING, "--grace", "1", cwd=tmp_path)
    assert result.status == 3
    assert [(tmp_path / name).stat().st_size for name in ("first.bin", "second.bin")] == [30 * 4096] * 2
