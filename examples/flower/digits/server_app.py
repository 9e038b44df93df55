"""The server: Flower's own FedAvg, or its FedAvgM."""

from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, FedAvgM
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from digits import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    serve(grid, context.run_config)


def serve(grid: Grid, config: Mapping[str, Any]) -> None:
    sampling = {"min_train_nodes": config["clients"], "fraction_evaluate": 0.0}
    strategy = FedAvgM(server_momentum=0.9, **sampling) if config["trouble"] == "momentum" else FedAvg(**sampling)
    if config["guard"]:
        from firstfault.guards.flower import guard

        strategy = guard(strategy)

    if "slow" in config["trouble"]:  # so that only training counts against the timeout, and not the workers' start
        _, nodes = sample_nodes(grid, config["clients"], 0)
        grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])

    torch.manual_seed(0)
    model = task.Net()
    initial, orders = ArrayRecord(model.state_dict()), ConfigRecord(dict(config))
    result = strategy.start(grid, initial, config["rounds"], timeout=config["timeout"], train_config=orders)
    if result.arrays:
        model.load_state_dict(result.arrays.to_torch_state_dict())
    print(f"final accuracy {task.accuracy(model):.4f}")
