"""Federated aggregation that checks every update, and leaves out the bad ones. See docs/aggregate.md."""

from firstfault.aggregation._outcome import Inspection, Outcome, Reason
from firstfault.aggregation._roles import is_statistic
from firstfault.aggregation._round import aggregate, find_outliers, inspect_update
from firstfault.aggregation._running import RunningMean
from firstfault.aggregation._server import FedAdagrad, FedAdam, FedAvgM, FedYogi, ServerOptimizer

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
