import json

import offline
import pytest
import support

pytestmark = pytest.mark.skipif(not offline.is_available(), reason="Ray is started only where it can reach nothing")

PROGRAM = """
import os, sys
import ray, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from torch.utils.data import DataLoader, TensorDataset

class Net(torch.nn.Linear):
    def forward(self, x):
        logged = x[:, 0:1].log()
        return (super().forward(logged) * x[:, 1:2]).abs().sqrt() + x[:, 2:3]

def train(fault):
    torch.manual_seed(0)
    x = torch.rand(32, 3) + 0.5
    if fault:
        x[19, fault[0]] = fault[1]
    model = prepare_model(Net(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for (batch,) in prepare_data_loader(DataLoader(TensorDataset(x), 4)):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    return model.module.weight.item()

def loop(config):
    import firstfault, json
    rank, seen = ray.train.get_context().get_world_rank(), {"plain": train(None)}
    for name, fault in config["watched"].items():
        with firstfault.watch("warn", os.path.join(config["home"], f"{name}-{rank}")):
            seen[name] = train(fault)
    with open(os.path.join(config["home"], f"seen-{rank}.json"), "w") as file:
        json.dump(seen, file)
    train(config["last"])

watched = {"healthy": None, "backward": (1, 0.0), "input": (1, float("nan"))}
config = {"watched": watched, "last": None} if sys.argv[1:] else {"watched": {}, "last": (0, -1.0)}
config["home"] = os.getcwd()
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100_000_000)
where = RunConfig(storage_path=os.path.abspath("results"))
TorchTrainer(loop, train_loop_config=config, scaling_config=ScalingConfig(num_workers=2), run_config=where).fit()
"""
OPTIONS = {"env": {"GLOO_SOCKET_IFNAME": "lo"}, "timeout": 600}


def test_a_fault_in_a_worker_stops_the_run(tmp_path):
    command = [*support.FIRSTFAULT, "run", "--out", "out", support.script(PROGRAM, tmp_path)]
    result = support.execute(offline.wrapped(command), cwd=tmp_path, **OPTIONS)
    fault = result.fault
    assert (result.status, fault["rank"], fault["step"], fault["op"], fault["sample"]) == (3, 1, 6, "log", 19)
    assert fault["location"]["line"] == support.line_of(PROGRAM, ".log()")


def test_a_healthy_loop_is_unchanged_and_the_other_faults_are_named(tmp_path):
    command = [support.FIRSTFAULT[0], support.script(PROGRAM, tmp_path), "blocks"]
    result = support.execute(offline.wrapped(command), cwd=tmp_path, **OPTIONS)
    assert result.status == 0, result.stderr
    for rank in (0, 1):
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen["healthy"] == seen["plain"]
        assert support.read_report(tmp_path / f"healthy-{rank}")["verdict"] == "healthy"
        for phase, op in (("backward", "sqrt"), ("input", None)):
            fault = support.read_report(tmp_path / f"{phase}-{rank}")["fault"]
            assert (fault["phase"], fault["op"], fault["rank"], fault["step"], fault["sample"]) == (phase, op, 1, 2, 19)
