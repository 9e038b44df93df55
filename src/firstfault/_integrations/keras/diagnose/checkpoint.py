"""The last good weights and optimizer state from before a fault."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from firstfault._base import source

if TYPE_CHECKING:
    from firstfault._integrations.keras.backends.base import Snapshot
    from firstfault._integrations.keras.training import Training


def save_last_good(training: Training, good: Snapshot) -> None:
    """Save the model as it was in this snapshot, and leave it as it is. A failure is only a warning."""
    from keras.src.saving import saving_lib

    session, model = training.session, training.model
    path = session.folder / f"last-good-{os.getpid()}.weights.h5"
    try:
        with _holding(training, good):
            saving_lib.save_weights_only(model, str(path))
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        session.warn("FF0003", f"The last good weights could not be saved: {error}")
    else:
        shown = str(path).removeprefix(os.path.join(os.getcwd(), ""))
        session.saved("checkpoint", path, [f"{_name_of(model)}.load_weights({shown!r})"])


@contextlib.contextmanager
def _holding(training: Training, snapshot: Snapshot) -> Iterator[None]:
    """Give the model these values for a while. On JAX, `fit` keeps the present ones outside the model."""
    backend, attributes = training.backend, vars(training.model)
    now, held = backend.snapshot(), [(variable, variable._value) for variable in backend.variables.all]
    outside = {name: attributes[name] for name in ("_jax_state", "_jax_state_synced") if name in attributes}
    try:
        backend.restore(snapshot)
        backend.write_to_model()
        yield
    finally:
        backend.restore(now)
        attributes.update(outside)
        for variable, value in held:
            vars(variable)["_value"] = value


def _name_of(model: Any) -> str:
    scopes = [scope for frame in source.users_frames(sys._getframe()) for scope in (frame.f_locals, frame.f_globals)]
    names = (name for scope in reversed(scopes) for name, each in list(scope.items()) if each is model)
    return next((name for name in names if name != "self"), "model")
