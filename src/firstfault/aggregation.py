"""Federated aggregation that checks every update, and leaves out the bad ones. See docs/aggregate.md."""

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
