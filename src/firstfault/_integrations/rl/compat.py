"""Holds what differs between versions of RLlib and Gymnasium. Importing this loads neither."""

import sys
from typing import Any


def update_methods(learner: Any) -> tuple[str, ...]:
    """Return the names of the methods by which a Learner is given its data. Older versions have one for each form."""
    return ("update",) if hasattr(learner, "update") else ("update_from_batch", "update_from_episodes")


def resets_in_next_step(vector: Any) -> bool:
    """Return whether a Gymnasium vector spends a step of its own on resetting an environment, as it may from 1.0."""
    is_before_1 = sys.modules["gymnasium"].__version__.startswith("0.")
    return not is_before_1 and "SAME" not in str(getattr(vector, "autoreset_mode", ""))


def optimizers_that_are_zeroed(apply_gradients: Any, learner: Any) -> list[Any]:
    """Return the optimizers whose gradients an older `apply_gradients` drops, only to put the same ones back."""
    return list(learner._optimizer_parameters) if "zero_grad" in apply_gradients.__code__.co_names else []
