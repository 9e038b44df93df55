"""Holds what differs between backends: how a step is called, where its state is, and who diagnoses it."""

from __future__ import annotations

import importlib

import keras

from firstfault._integrations.keras.backends.base import Backend


def current() -> type[Backend] | None:
    """Return the class for the backend that Keras is using, or None if that is not supported."""
    if (name := keras.backend.backend()) not in ("jax", "tensorflow", "torch"):
        return None
    backend: type[Backend] = getattr(importlib.import_module(f"{__name__}.{name}"), f"{name.title()}Backend")
    return backend
