"""What a client's own ledger adds to the server's view, and the simulation that has no Grid."""

import pytest
from federating import nearby, statuses, training, watched
from support import FIRSTFAULT, line_of, script

from firstfault._report import loading

APP = """
import ctypes, os, signal, sys
import numpy as np
import flwr
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

trouble, way, clients, address = sys.argv[1:]
clients = int(clients)

class Site(flwr.client.NumPyClient):
    def __init__(self, number):
        self.number = int(number)

    def fit(self, parameters, config):
        mine = trouble if self.number == 1 and config["round"] == 2 else ""
        if mine == "raise":
            raise KeyError("age")
        if mine == "crash":
            ctypes.string_at(0)
        if mine == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        step = np.zeros(4) if mine == "nan" else np.ones(4)
        step = step / np.linalg.norm(step)
        return [parameters[0] + step], 10, {}

    def evaluate(self, parameters, config):
        return os._exit(1) if self.number == 1 else (0.0, 10, {})

def evaluate(round, parameters, config):
    if trouble == "server" and round == 2:
        raise ValueError("the server's own mistake")

strategy = FedAvg(
    min_fit_clients=clients, min_available_clients=clients,
    fraction_evaluate=int(trouble == "exit"), evaluate_fn=evaluate,
    initial_parameters=ndarrays_to_parameters([np.zeros(4)]), on_fit_config_fn=lambda round: {"round": round},
)
config = ServerConfig(num_rounds=3)
def client_fn(context):
    return Site(context.node_config["partition-id"]).to_client()

if way == "app":
    server = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy, config=config))
    backend = {"init_args": {"address": address} if address else {"num_cpus": 2}}
    try:
        flwr.simulation.run_simulation(server, flwr.client.ClientApp(client_fn), clients, backend_config=backend)
    except (ValueError, RuntimeError):  # an older Flower raises one of its own
        pass
else:
    flwr.simulation.start_simulation(
        client_fn=client_fn, num_clients=clients, strategy=strategy, config=config,
        ray_init_args={"num_cpus": 1, "include_dashboard": False},
    )
print("went on")
"""


@pytest.fixture
def run(tmp_path, ray_address):
    def run(trouble, way="app", clients=3):
        arguments = script(APP, tmp_path), trouble, way, clients
        if trouble == "crash" or way == "simulation":  # these need workers that descend from `firstfault run`
            return watched(*arguments, "", cwd=tmp_path)
        return watched(*arguments, ray_address, cwd=tmp_path, launch=nearby)

    return run


@pytest.mark.parametrize(
    ("trouble", "way", "code", "fragment"),
    [
        ("raise", "app", "FF1107", "raise KeyError"),
        ("crash", "app", "FF0901", "ctypes.string_at"),
        ("nan", "app", "FF0107", "step / np.linalg"),
        ("raise", "simulation", "FF1107", "raise KeyError"),
    ],
)
def test_the_line_in_the_client_is_given(run, trouble, way, code, fragment):
    result = run(trouble, way)
    fault = result.fault
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (3, code, 2, "1"), result.stderr[-3000:]
    assert fault["location"]["line"] == line_of(APP, fragment)
    assert result.report["stopped_by"] is None
    assert "went on" not in result.stdout


def test_a_server_that_fails_is_not_healthy_whatever_the_exit_status(run):
    result = run("server")
    assert (result.status, result.report["verdict"], result.report["fault"]) == (0, "error", None)
    assert "its server did not finish" in result.stderr


def test_a_death_in_an_evaluation_is_not_blamed_on_the_next_client(run):
    fault = run("exit").fault
    assert (fault["code"], fault["round"], fault["client"]) == ("FF1108", 1, "1")
    assert "that cost the work of clients 0, 1, 2 in round 2" in fault["notes"]


def test_a_death_blames_only_the_client_that_was_running(run):
    result = run("death", clients=12)
    fault = result.fault
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (3, "FF1108", 2, "1")
    after = statuses(training(result.report)[1])
    assert after.pop("1") == "died"
    assert set(after.values()) <= {"answered", "lost"}
    assert any("never finished" in note for note in fault["notes"])


GOES_ON = """
import sys
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    model = torch.nn.Linear(3, 1)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    shift = -100 if context.node_config["partition-id"] == 1 else 100
    for step in range(2):
        loss = (model(torch.ones(2, 3)) + shift).sqrt().sum()
        loss.backward()
        optimizer.step()
    print("diverged" if loss.isnan() else "fine")
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": 2})}
    return Message(RecordDict(content), reply_to=message)

@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0.0).start(grid, ArrayRecord(torch.nn.Linear(3, 1).state_dict()), 2)

run_simulation(server, client, 2, backend_config={"init_args": {"address": sys.argv[1]}})
"""


def test_a_client_that_goes_on_and_sends_its_damaged_model_still_gives_the_line(tmp_path, ray_address):
    result = watched(script(GOES_ON, tmp_path), ray_address, cwd=tmp_path, launch=nearby)
    fault = result.fault
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (3, "FF0103", 1, "1"), result.stderr
    assert (fault["phase"], fault["location"]["line"]) == ("forward", line_of(GOES_ON, ".sqrt()"))
    assert any("on the server" in note for note in fault["notes"])


BAD_LABEL = """
import sys
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    model = torch.nn.Linear(3, 4)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    labels = torch.arange(24) % 4
    if context.node_config["partition-id"] == 1 and message.content["config"]["server-round"] >= 2:
        labels[13] = 57
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(24, 3), labels), 4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": 24})}
    return Message(RecordDict(content), reply_to=message)

@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0.0).start(grid, ArrayRecord(torch.nn.Linear(3, 4).state_dict()), 3)

run_simulation(server, client, 2, backend_config={"init_args": {"address": sys.argv[1]}})
"""


@pytest.mark.parametrize(("policy", "status", "skips"), [("auto", 3, []), ("skip", 0, [2, 3])])
def test_a_clients_exception_gets_its_sample_and_the_server_decides(tmp_path, ray_address, policy, status, skips):
    result = watched("--on-fault", policy, script(BAD_LABEL, tmp_path), ray_address, cwd=tmp_path, launch=nearby)
    fault, report = result.fault, result.report
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (status, "FF1301", 2, "1"), result.stderr
    assert (fault["sample"], fault["location"]["line"]) == (13, line_of(BAD_LABEL, "cross_entropy"))
    assert (report["stopped_by"], report["findings"], result.stderr.count("fault[FF")) == (None, [], 1)
    assert [(skip["round"], skip["sample"]) for skip in report["skips"]] == [(round, 13) for round in skips]
    shown = nearby(*FIRSTFAULT, "show", "out", cwd=tmp_path).stdout
    assert "round=2, client=1" in shown and "label 57 is outside the valid range, 0 to 3" in shown

    for ledger in tmp_path.glob("out/*/federation-*.jsonl"):  # leave what a client's own host would have
        if '"visit"' not in ledger.read_text():
            ledger.unlink()
            next(ledger.parent.glob(f"process-{ledger.name.split('-')[1]}-*")).unlink()
    alone = loading.load(str(tmp_path / "out"))
    assert (alone["federation"]["rounds"], alone["fault"]["sample"], alone["fault"]["client"]) == ([], 13, "1")
