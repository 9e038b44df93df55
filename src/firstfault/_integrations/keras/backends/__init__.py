"""What differs from one backend to the next: how a step is called, where its state is, and who diagnoses it."""

from __future__ import annotations

import importlib

import keras

from firstfault._integrations.keras.backends.base import Backend

_NAMES = ("jax", "tensorflow", "torch")


def current() -> type[Backend] | None:
    if (name := keras.backend.backend()) not in _NAMES:
        return None
    backend: type[Backend] = importlib.import_module(f"{__name__}.{name}").Steps
    return backend
