"""Aggregates federated updates, and leaves out the bad ones. See docs/aggregate.md."""

import sys

from firstfault._numeric.aggregation.outcome import Inspection, Outcome, Reason
from firstfault._numeric.aggregation.roles import is_statistic
from firstfault._numeric.aggregation.round import aggregate, find_outliers, inspect_update
from firstfault._numeric.aggregation.running import RunningMean
from firstfault._numeric.aggregation.server import FedAdagrad, FedAdam, FedAvgM, FedYogi, ServerOptimizer

__all__ = [
    "FedAdagrad",
    "FedAdam",
    "FedAvgM",
    "FedYogi",
    "Inspection",
    "Outcome",
    "Reason",
    "RunningMean",
    "ServerOptimizer",
    "aggregate",
    "find_outliers",
    "inspect_update",
    "is_statistic",
]

# A pickle names the module of each class, so that must be the public one. Older pickles name the modules below.
for _name in __all__:
    globals()[_name].__module__ = __name__
for _name in ("leaves", "outcome", "roles", "server", "trees"):
    sys.modules[f"{__name__}._{_name}"] = sys.modules[f"firstfault._numeric.aggregation.{_name}"]
