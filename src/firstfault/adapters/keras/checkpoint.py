"""The last good weights and optimizer state of a run that is being stopped."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from firstfault import source
from firstfault.crashes.flight import Excused

if TYPE_CHECKING:
    from firstfault.session import Session


def save_last_good(session: Session, model: Any) -> None:
    """Whatever goes wrong here, the fault must still be reported."""
    from keras.src.saving import saving_lib

    if session.private:
        return
    path = session.folder / f"last-good-{os.getpid()}.weights.h5"
    try:
        with Excused():
            saving_lib.save_weights_only(model, str(path))
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        session.warn("FF0003", f"The last good weights could not be saved: {error}")
    else:
        shown = str(path).removeprefix(os.path.join(os.getcwd(), ""))
        session.saved("checkpoint", path, [f"{_name_of(model)}.load_weights({shown!r})"])


def _name_of(model: Any) -> str:
    scopes = [scope for frame in source.users_frames(sys._getframe()) for scope in (frame.f_locals, frame.f_globals)]
    names = (name for scope in reversed(scopes) for name, each in list(scope.items()) if each is model)
    return next((name for name in names if name != "self"), "model")
