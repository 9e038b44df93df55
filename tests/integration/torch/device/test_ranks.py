"""Two real ranks on the device path: how often a step waits, and what a fault gets."""

import json
import os
import sys

import pytest
from paths import ROOT
from support import execute, script

PROGRAM = """
    import contextlib, json, os, sys
    import pytest, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from integration.torch.device.simulated import Waits
    import firstfault

    def train(wrap, waits, bad):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), *(nn.BatchNorm1d(8) for _ in range(53)), nn.Linear(8, 1))
        model = nn.parallel.DistributedDataParallel(model) if wrap == "ddp" else fully_shard(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(6):
            waits.step = step if step > 1 else None
            x = (torch.rand(8, 4) + (-1 if (step, rank) == bad else 1)).log()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        waits.step = None

    child = os.fork()
    rank, seen = int(child == 0), {}
    for name in sys.argv[1:]:
        wrap, policy, state = name.split("-")
        dist.init_process_group("gloo", f"file://{os.path.abspath(name)}.store", rank=rank, world_size=2)
        watch = firstfault.watch(policy, f"{name}-{rank}", capsule_limit=0)
        with pytest.MonkeyPatch.context() as patches, contextlib.suppress(firstfault.Fault), watch:
            train(wrap, waits := Waits(patches), (3, 1) if state == "faulty" else None)
        dist.destroy_process_group()
        seen[name] = {"waits": waits.all, "report": watch.report}
    with open(f"seen-{rank}.json", "w") as file:
        json.dump(seen, file)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""
CASES = [f"{wrap}-{policy}" for wrap in ("ddp", "fsdp") for policy in ("auto", "skip")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("ranks"), [f"{case}-{it}" for case in CASES for it in ("healthy", "faulty")]
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests" / "helpers")])
    env = {"FIRSTFAULT_DEVICE_PATH": "1", "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    result = execute([sys.executable, script(PROGRAM, folder), *names], cwd=folder, env=env, timeout=240)
    assert result.status == 0, result.stderr
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_a_step_with_53_batch_norms_waits_once(ranks, case):
    for rank in ranks:
        assert rank[f"{case}-healthy"]["report"]["verdict"] == "healthy"
        assert rank[f"{case}-healthy"]["waits"] == {str(step): ["an event"] for step in range(2, 6)}


@pytest.mark.parametrize("case", CASES)
def test_both_ranks_name_the_one_with_the_fault(ranks, case):
    for rank in ranks:
        report = rank[f"{case}-faulty"]["report"]
        (found,) = report["skips"] if case.endswith("skip") else [report["fault"]]
        assert (found["op"], found["step"], found["rank"]) == ("log", 3, 1)
