import json
from pathlib import Path

import numpy as np
import pytest
import torch

REJECTION = "The update of client site-3 was left out of round 0: weight holds NaN in all 3 of its values."


def server_file(nvflare, name):
    (path,) = nvflare.folder.glob(f"workspace/**/server/**/{name}")
    return path


def saved_model(nvflare):
    return {name: array.tolist() for name, array in np.load(server_file(nvflare, "model.npz")).items()}


def guard_lines(log):
    return [line.partition("firstfault[")[2] for line in log.read_text().splitlines() if "firstfault[" in line]


def test_fedavg_survives_a_nan_client_and_names_it(nvflare):
    nvflare.copy_example()
    result = nvflare.run("job.py", watched=True)

    assert "site-1 starts round 1 from {'steps': [118.0]," in result.stdout
    model = saved_model(nvflare)
    assert model["steps"] == [118.0]
    assert model["weight"] + model["bias"] == pytest.approx([2, -1, 0.5, 3], abs=0.05)
    assert guard_lines(server_file(nvflare, "log.txt")) == [f"FF1101]: {REJECTION}"]

    fault = result.fault
    assert [fault[name] for name in ("code", "round", "client", "tensor")] == ["FF1101", 0, "site-3", "weight"]
    assert not result.report["stopped"]


def test_a_job_in_json_keeps_its_model_through_rounds_with_no_valid_update(nvflare):
    """ScatterAndGather and FedAvg with the aggregator, then FedAvg with the filter: one job, to start only once."""
    nvflare.copy_example()
    here, app = Path(__file__).parent, nvflare.folder / "job/app"
    (app / "custom").mkdir(parents=True)
    (app / "config").mkdir()
    (app / "custom/persistor.py").write_text((nvflare.folder / "persistor.py").read_text())
    (app / "custom/scripted.py").write_text((here / "job/scripted.py").read_text())
    for side in ("server", "client"):
        (app / f"config/config_fed_{side}.json").write_text((here / f"job/{side}.json").read_text())
    (app.parent / "meta.json").write_text(json.dumps({"name": "job", "deploy_map": {"app": ["@ALL"]}}))
    nvflare.run("-m", "nvflare.private.fed.app.simulator.simulator", "job", "-w", "workspace", "-n", "2", "-t", "2")

    nan, own = "bias holds NaN in its only value", "its own filter found that bias holds Inf"
    shape = "bias has shape (2,), against (1,) in the model"
    rejections = [("FF1101", 2, 0, nan), ("FF1101", 1, 1, nan), ("FF1101", 1, 5, nan)]
    rejections += [("FF1101", 2, 10, own), ("FF1101", 1, 11, own), *(("FF1102", 2, at, shape) for at in (1, 5, 11))]
    expected = ["{}]: The update of client site-{} was left out of round {}: {}.".format(*each) for each in rejections]
    kept = "FF1105]: The previous model is kept after round {}, because no valid update arrived."
    expected += [kept.format(round) for round in (1, 5, 11)]
    assert sorted(guard_lines(server_file(nvflare, "log.txt"))) == sorted(expected)
    (log,) = nvflare.folder.glob("workspace/site-2/log.txt")
    assert guard_lines(log) == [
        "FF1101]: The update of client site-2 was left out of round 10: bias holds Inf in its only value."
    ]
    assert "starts round 2 with bias [1.0]" in log.read_text()
    assert "starts round 6 with bias [0.0]" in log.read_text()
    assert saved_model(nvflare) == {"steps": [0.0], "weight": [0.0, 0.0, 0.0], "bias": [1.0]}


def test_the_guards_inside_nvflares_components(nvflare):
    nvflare.check(env={"TORCH_PACKAGES": str(Path(torch.__file__).parents[1])})
