"""Saves the last good weights and optimizer state from before a fault."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from firstfault._diagnosis.policy import last_good
from firstfault._diagnosis.search.rows import program_spaces
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.compat import saving_lib
from firstfault._runtime.session import Session


def save_last_good(session: Session, backend: Backend, good: Snapshot) -> None:
    """Save the model as it was in this snapshot, and leave it as it is."""

    def write(path: Path, shown: str) -> list[str]:
        attributes, now = vars(backend.model), backend.snapshot()
        held = [(variable, variable._value) for variable in backend.variables.all]
        # On JAX, `fit` keeps the present values outside the variables.
        outside = {name: attributes[name] for name in ("_jax_state", "_jax_state_synced") if name in attributes}
        try:
            backend.restore(good)
            backend.write_to_model()
            saving_lib.save_weights_only(backend.model, str(path))
        finally:
            backend.restore(now)
            attributes.update(outside)
            for variable, value in held:
                vars(variable)["_value"] = value
        return [f"{_name_of(backend.model)}.load_weights({shown!r})"]

    last_good.save(session, ".weights.h5", write)


def _name_of(model: Any) -> str:
    names = (name for scope in reversed(program_spaces()) for name, value in list(scope.items()) if value is model)
    return next((name for name in names if name != "self"), "model")
