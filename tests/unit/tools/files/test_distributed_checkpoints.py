"""Checkpoints of torch.distributed.checkpoint, written by two real ranks."""

import os
import pickle
import shutil

import pytest
from scanning import scan, scan_file
from support import plain

pytestmark = pytest.mark.slow

PROGRAM = """
    import os
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    import numpy as np
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    child = os.fork()
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=int(not child), world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def state(bad):
        rows, columns, variance = torch.ones(5, 4), torch.ones(3, 6, dtype=torch.bfloat16), torch.ones(3)
        if bad:
            rows[4, 1] = rows[4, 3] = columns[2, 0] = columns[1, 4] = torch.nan
            variance[1] = -1
        model = {
            "fc.weight": distribute_tensor(rows, mesh, [Shard(0)]),
            "out.weight": distribute_tensor(columns, mesh, [Shard(1)]),
            "out.bias": distribute_tensor(torch.ones(1), mesh, [Shard(0)]),
            "norm.running_var": variance,
            "norm.count": torch.tensor(3),
        }
        return {"model": model, "step": 7, "average": np.float32([1, np.nan if bad else 2])}

    dcp.save(state(False), checkpoint_id="run/step-9")
    dcp.save(state(True), checkpoint_id="run/step-10")
    dcp.save(state(True), checkpoint_id="by-rank", use_collectives=False)
    dcp.save(state(True), storage_writer=dcp.FileSystemWriter("file-each", single_file_per_rank=False))
    writer = dcp.FileSystemWriter("safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state(True), storage_writer=writer)
    dist.barrier()
    dist.destroy_process_group()
    if child:
        os.wait()
"""
BAD = {"model.fc.weight": [4, 1], "model.out.weight": [1, 4], "model.norm.running_var": None, "average": [1]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    result = plain(PROGRAM, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.status == 0, result.stderr
    return folder


@pytest.fixture
def good(saved, tmp_path):
    shutil.copytree(saved / "run/step-9", tmp_path / "step-8")
    return shutil.copytree(saved / "run/step-9", tmp_path / "step-9")


def places(result):
    return {problem["tensor"]: problem["index"] for problem in result["problems"]}


def test_the_last_good_checkpoint(saved):
    result = scan(saved / "run")
    assert [(file["status"], file["tensors"], file["values"]) for file in result["files"]] == [
        ("ok", 6, 44),
        ("invalid", 6, 44),
    ]
    (series,) = result["series"]
    assert (series["last_good"], series["first_bad"]) == (str(saved / "run/step-9"), str(saved / "run/step-10"))
    assert "fc.weight was finite and now holds NaN in 2 of its 20 values" in str(result["files"][1]["problems"])


@pytest.mark.parametrize("name", ["run/step-10", "run/step-10/.metadata", "by-rank", "file-each", "safetensors"])
def test_tensors_have_their_names_and_their_indices_in_the_whole(saved, name):
    result = scan_file(saved / name)
    assert (places(result), result["errors"]) == (BAD, [])


def test_one_shard_alone(saved):
    found = places(scan_file(saved / "run/step-10/__1_0.distcp"))
    assert (found["model.fc.weight"], found["model.out.weight"]) == ([4, 1], [1, 4])
    assert "model.fc.weight" not in places(scan_file(saved / "run/step-10/__0_0.distcp"))


def change_a_value(path):
    path.write_bytes(path.read_bytes().replace(b"\0\0\x80\x3f" * 2, bytes(8), 1))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("__1_0.distcp", os.unlink, "shard __1_0.distcp is missing"),
        ("__1_0.distcp", lambda path: os.truncate(path, path.stat().st_size - 1), "__1_0.distcp: truncated"),
        ("__0_0.distcp", lambda path: os.truncate(path, 0), "__0_0.distcp: truncated"),
        ("__0_0.distcp", change_a_value, "do not match their checksum"),
        (".metadata", os.unlink, "the save did not finish"),
        (".metadata", lambda path: os.truncate(path, 500), "truncated"),
        (".metadata", lambda path: path.write_bytes(pickle.dumps({})), "not the metadata"),
    ],
)
def test_a_checkpoint_that_is_not_whole_is_not_good(good, name, spoil, message):
    spoil(good / name)
    result = scan(good.parent)
    assert (result["status"], result["series"][0]["last_good"]) == ("unreadable", str(good.with_name("step-8")))
    assert message in "\n".join(error for file in result["files"] for error in file["errors"])


def test_shards_without_metadata_are_read_to_their_first_archive(saved, tmp_path):
    shutil.copy(saved / "run/step-10/__0_0.distcp", tmp_path)
    assert [2, 0] in places(scan_file(tmp_path)).values()


@pytest.mark.parametrize("lost", [["__1.metadata"], ["__1.metadata", "__1_0.distcp"]])
def test_a_rank_that_saved_by_itself_and_did_not_finish(saved, tmp_path, lost):
    folder = shutil.copytree(saved / "by-rank", tmp_path / "saved", ignore=lambda *_: lost)
    assert "model.fc.weight: the shards hold only 12 of its 20 values" in scan_file(folder)["errors"]


def test_a_shard_of_an_earlier_save_is_no_part_of_the_checkpoint(saved, good):
    shutil.copy(saved / "run/step-10/__1_0.distcp", good / "__2_0.distcp")
    result = scan_file(good)
    assert result["status"] == "ok" and "__2_0.distcp was not read" in result["notes"][0]
    assert scan_file(good / "__2_0.distcp")["status"] == "unreadable"


def test_code_in_the_metadata_never_runs(good):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(good / "ran"),)

    metadata = pickle.loads((good / ".metadata").read_bytes())
    metadata.planner_data = MakesFolder()
    (good / ".metadata").write_bytes(pickle.dumps(metadata))
    assert scan_file(good)["status"] == "ok"
    assert not (good / "ran").exists()
