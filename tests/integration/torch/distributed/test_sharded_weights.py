"""FSDP1 and FSDP2: the diagnosis, and last good weights that are the whole model and load back."""

import functools
import json
import runpy
import shutil
from pathlib import Path

import pytest
import support
import torch

import firstfault

PROGRAM = Path(__file__).with_name("sharding.py")
OTHERS = ["flat", "orig", "fsdp2"]
CASES = {
    1: {"one-flat": {"kind": "flat"}, "one-orig": {"kind": "orig", "bfloat16": True}},
    2: {
        **{kind: {"kind": kind, "into": OTHERS} for kind in OTHERS},
        **{f"{kind}-bfloat16": {"kind": kind, "bfloat16": True, "checkpointing": True} for kind in OTHERS},
        "channels-last": {"kind": "flat", "channels_last": True},
        "zero-2": {"kind": "orig", "strategy": "SHARD_GRAD_OP"},
        "zero-2-norm": {"kind": "orig", "strategy": "SHARD_GRAD_OP", "norm": True},
        "no-shard": {"kind": "orig", "strategy": "NO_SHARD"},
        "no-room": {"kind": "flat", "has_room": False},
        "damaged": {"kind": "flat", "fault": "rate"},
        "full-disk": {"kind": "orig", "full_disk": 1},
    },
    4: {"hybrid": {"kind": "flat", "strategy": "HYBRID_SHARD"}, "hsdp": {"kind": "hsdp"}, "2d": {"kind": "2d"}},
}
WORLDS = {name: world for world, cases in CASES.items() for name in cases}
SAVED = [name for name in WORLDS if name not in ("full-disk", "damaged", "zero-2-norm")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def seen(folder):
    found = {}

    def ranks_of(name):
        if (world := WORLDS[name]) not in found:
            found[world], arguments = None, [str(world), json.dumps(CASES[world])]
            result = support.plain(PROGRAM, cwd=folder, args=arguments, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=400)
            assert result.status == 0, result.stderr
            found[world] = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(world)]
        return [rank[name] for rank in found[world]]

    return ranks_of


@functools.cache
def net_class():
    return runpy.run_path(str(PROGRAM))["Net"]


def folders_of(folder, name):
    return sorted(folder.glob(f"{name}-[0-9]/attempt-*/last-good-*"))


@pytest.mark.parametrize("name", [name for name in [*SAVED, "zero-2-norm"] if name not in ("2d", "no-room")])
def test_the_operation_its_line_and_the_sample_are_named(seen, name):
    world = WORLDS[name]
    for report in (rank["report"] for rank in seen(name)):
        fault = report["fault"]
        assert (fault["op"], fault["step"], fault["sample"]) == ("log", 3, 14 * world - 1), fault
        assert fault["rank"] == (world - 1 if world > 1 else None)
        assert fault["location"]["line"] == support.line_of(PROGRAM, "x.log()")
        assert (report["warnings"], report["coverage"]["unwatched"]) == ([], [])


@pytest.mark.parametrize("name", SAVED)
def test_the_reports_lines_give_back_the_true_weights_and_optimizer(seen, name):
    kind = CASES[WORLDS[name]][name]["kind"]
    for rank in seen(name):
        assert rank[kind] == rank["true"]
        assert rank[f"{kind} later"] == rank["true later"] != rank["true"]


@pytest.mark.parametrize("target", OTHERS)
@pytest.mark.parametrize("name", OTHERS)
def test_they_load_into_a_model_that_is_sharded_in_another_way(seen, name, target):
    for rank in seen(name):
        assert rank[target] == rank["true"]
        torch.testing.assert_close(rank[f"{target} later"], rank["true later"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", SAVED)
def test_they_load_in_one_process_with_no_sharding(seen, folder, name):
    true, model = seen(name)[0]["true"], net_class()()
    firstfault.load_shards(*folders_of(folder, name), model=model)
    assert {key: value.tolist() for key, value in model.state_dict().items()} == true


@pytest.mark.parametrize("name", ["flat", "orig", "fsdp2", "hybrid", "hsdp"])
def test_each_value_is_written_once_and_no_rank_writes_all(seen, folder, name):
    values = sum(torch.tensor(value).numel() for key, value in seen(name)[0]["true"].items() if key != "calls")
    files = [torch.load(path) for part in folders_of(folder, name) for path in part.iterdir()]
    counts = [sum(it["values"].numel() for it in file["models"]["model"].values() if "shape" in it) for file in files]
    assert sum(counts) == values > max(counts) * 1.5


def test_nothing_is_offered_if_one_rank_cannot_save(seen, folder):
    for report in (rank["report"] for rank in seen("full-disk")):
        assert (report["fault"]["op"], "checkpoint" in [entry["kind"] for entry in report["saved"]]) == ("log", False)
        (warning,) = report["warnings"]
        assert "could not be saved: rank 1 could not write its part" in warning["message"]
    assert [path for part in folders_of(folder, "full-disk") for path in part.iterdir() if path.is_file()] == []


def test_weights_that_an_update_has_damaged_are_named_and_not_offered(seen):
    for rank in seen("damaged"):
        report = rank["report"]
        assert (report["fault"]["phase"], report["fault"]["tensor"] in rank["true"]) == ("optimizer", True)
        assert "checkpoint" not in [entry["kind"] for entry in report["saved"]]
        assert any("is already damaged" in warning["message"] for warning in report["warnings"])


def test_with_no_room_to_gather_the_model_the_rank_is_still_named(seen):
    for fault in (rank["report"]["fault"] for rank in seen("no-room")):
        assert (fault["op"], fault["rank"], fault["step"]) == (None, 1, 3)


def test_files_or_models_that_do_not_fit_are_refused_before_anything_is_loaded(seen, folder, tmp_path):
    seen("flat")
    (first, second), other = folders_of(folder, "flat"), folders_of(folder, "orig")[1]
    cut = shutil.copytree(second, tmp_path / "cut")
    (cut / "rank-1.pt").write_bytes((cut / "rank-1.pt").read_bytes()[:999])
    model, wider, smaller = net_class()(), net_class()(), net_class()()
    wider.conv, smaller.conv = torch.nn.Conv2d(5, 4, 2), None
    for folders, targets, text in [
        ([first], {"model": model}, "lacks rank-1.pt"),
        ([first, other], {"model": model}, "not all saved at the same fault"),
        ([first, cut], {"model": model}, "cannot read"),
        ([tmp_path], {"model": model}, "there is no rank-N.pt"),
        ([first, second], {"net": model}, "model=model, optimizer=optimizer"),
        ([first, second], {"model": wider}, "conv.weight of model has the shape"),
        ([first, second], {"model": smaller}, "only one of them has conv.bias, conv.weight"),
    ]:
        (target,) = targets.values()
        before = target.first.weight.clone()
        with pytest.raises(ValueError, match=text):
            firstfault.load_shards(*folders, **targets)
        assert torch.equal(target.first.weight, before)


@pytest.mark.parametrize("name", ["flat-1", "orig-bfloat16-1", "fsdp2-bfloat16-1", "one-flat-0"])
def test_the_capsule_is_replayed_in_one_process(seen, folder, name):
    seen(name[:-2])
    result = support.firstfault("replay", name, cwd=folder)
    assert (result.status, "log made NaN" in result.stdout + result.stderr) == (3, True), result.stderr


EVALUATION = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.log())

def main(rank, world):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=world)
    options = {"device_id": torch.device("cpu"), "mixed_precision": MixedPrecision(torch.bfloat16)}
    model = FullyShardedDataParallel(Model(4, 4), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.full((2, 4), 2.0)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            print(model(torch.full((2, 4), -1.0 if (step, rank) == (2, world - 1) else 2.0)).sum().item())

torch.multiprocessing.start_processes(main, (world := int(sys.argv[1]),), world, start_method="fork")
"""


def test_a_rank_that_meets_a_fault_alone_offers_no_weights(tmp_path):
    result = support.run(EVALUATION, "--on-fault", "stop", cwd=tmp_path, args=["2"], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (result.status, result.fault["rank"], result.report["saved"]) == (3, 1, []), result.stderr
    assert "not all came to save theirs" in result.stderr


def test_a_single_rank_needs_no_other_outside_a_step_either(tmp_path):
    result = support.run(EVALUATION, "--on-fault", "stop", cwd=tmp_path, args=["1"], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (result.status, result.fault["op"]) == (3, "log"), result.stderr
    assert [entry["kind"] for entry in result.report["saved"]] == ["checkpoint"]
