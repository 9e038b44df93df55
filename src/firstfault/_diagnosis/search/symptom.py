"""Describes the bad value that a check has found after a step, from which a diagnosis starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from firstfault._native import Explanation, Stats


@dataclass
class Symptom:
    """A bad value in a model that one framework trains and another computes, as Keras and its backend do."""

    name: str
    role: str  # "parameter", "buffer", "optimizer", "loss", "clip", "error", or "gradient" for one that was refused
    stats: Stats
    variable: Any = None
    invalid: Explanation | None = None  # why the rules of state refuse it
    error: str = ""  # the type of the exception
    harmless: bool = False  # it is the loss, and every variable is sound
