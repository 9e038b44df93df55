"""Runs FedAvg over four sites in NVFlare's simulator: python job.py [aggregator | filter | none]."""

import argparse
import os

from nvflare.job_config.script_runner import FrameworkType
from nvflare.recipe import SimEnv
from nvflare.recipe.fedavg import FedAvgRecipe
from persistor import Persistor

from firstfault.guards.nvflare import GuardedAggregator, UpdateFilter

parser = argparse.ArgumentParser()
parser.add_argument("guard", nargs="?", choices=["aggregator", "filter", "none"], default="aggregator")
guard = parser.parse_args().guard

recipe = FedAvgRecipe(
    name="sensors",
    min_clients=4,
    num_rounds=2,
    train_script="client.py",
    framework=FrameworkType.NUMPY,
    model_persistor=Persistor(),
    key_metric="loss",
    key_metric_mode="min",
    aggregator=GuardedAggregator() if guard == "aggregator" else None,
)
if guard == "filter":
    recipe.add_server_input_filter(UpdateFilter(), tasks=["train"])
recipe.execute(SimEnv(num_clients=4, workspace_root=os.path.abspath("workspace")))
