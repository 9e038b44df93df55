"""Whole jobs in NVFlare's simulator."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from federating import copy_example, nearby, watched

REJECTION = "The update of client site-3 was left out of round 0: weight holds NaN in all 3 of its values."


def server_file(folder, name):
    (path,) = folder.glob(f"workspace/**/server/**/{name}")
    return path


def saved_model(folder):
    return {name: array.tolist() for name, array in np.load(server_file(folder, "model.npz")).items()}


def guard_lines(log):
    return [line.partition("firstfault[")[2] for line in log.read_text().splitlines() if "firstfault[" in line]


def test_fedavg_survives_a_nan_client_and_names_it(tmp_path):
    result = watched("job.py", cwd=copy_example(tmp_path, "nvflare"), launch=nearby)
    assert result.status == 0, result.stdout[-20_000:] + result.stderr[-5_000:]

    assert "site-1 starts round 1 from {'steps': [118.0]," in result.stdout
    model = saved_model(tmp_path)
    assert model["steps"] == [118.0]
    assert model["weight"] + model["bias"] == pytest.approx([2, -1, 0.5, 3], abs=0.05)
    assert guard_lines(server_file(tmp_path, "log.txt")) == [f"FF1101]: {REJECTION}"]

    fault = result.fault
    assert [fault[name] for name in ("code", "round", "client", "tensor")] == ["FF1101", 0, "site-3", "weight"]
    assert not result.report["stopped"]


def test_a_job_in_json_keeps_its_model_through_rounds_with_no_valid_update(tmp_path):
    """ScatterAndGather and FedAvg with the aggregator, then FedAvg with the filter: one job, to start only once."""
    copy_example(tmp_path, "nvflare")
    here, app = Path(__file__).parent, tmp_path / "job/app"
    (app / "custom").mkdir(parents=True)
    (app / "config").mkdir()
    (app / "custom/persistor.py").write_text((tmp_path / "persistor.py").read_text())
    (app / "custom/scripted.py").write_text((here / "job/scripted.py").read_text())
    for side in ("server", "client"):
        (app / f"config/config_fed_{side}.json").write_text((here / f"job/{side}.json").read_text())
    (app.parent / "meta.json").write_text(json.dumps({"name": "job", "deploy_map": {"app": ["@ALL"]}}))
    simulator = [sys.executable, "-m", "nvflare.private.fed.app.simulator.simulator"]
    result = nearby(*simulator, "job", "-w", "workspace", "-n", "2", "-t", "2", cwd=tmp_path)
    assert result.status == 0, result.stdout[-20_000:] + result.stderr[-5_000:]

    nan, own = "bias holds NaN in its only value", "its own filter found that bias holds Inf"
    shape = "bias has shape (2,), against (1,) in the model"
    rejections = [("FF1101", 2, 0, nan), ("FF1101", 1, 1, nan), ("FF1101", 1, 5, nan)]
    rejections += [("FF1101", 2, 10, own), ("FF1101", 1, 11, own), *(("FF1102", 2, at, shape) for at in (1, 5, 11))]
    expected = ["{}]: The update of client site-{} was left out of round {}: {}.".format(*row) for row in rejections]
    kept = "FF1105]: The previous model is kept after round {}, because no valid update arrived."
    expected += [kept.format(round) for round in (1, 5, 11)]
    assert sorted(guard_lines(server_file(tmp_path, "log.txt"))) == sorted(expected)
    (log,) = tmp_path.glob("workspace/site-2/log.txt")
    assert guard_lines(log) == [
        "FF1101]: The update of client site-2 was left out of round 10: bias holds Inf in its only value."
    ]
    assert "starts round 2 with bias [1.0]" in log.read_text()
    assert "starts round 6 with bias [0.0]" in log.read_text()
    assert saved_model(tmp_path) == {"steps": [0.0], "weight": [0.0, 0.0, 0.0], "bias": [1.0]}
