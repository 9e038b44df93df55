"""Says where a step raises, and what is wrong with the values there. The step is run without compilation for that."""

from __future__ import annotations

import os
import traceback
from types import FrameType
from typing import Any

import keras
import numpy as np

from firstfault._base import debug, source
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.exceptions.explaining import Reason
from firstfault._diagnosis.search import raising
from firstfault._integrations.keras import compat
from firstfault._integrations.keras.backends.base import Backend
from firstfault._integrations.keras.diagnose.naming import use_keras_names

_HOME = os.path.dirname(keras.__file__) + os.sep


def explain(backend: Backend, batch: Any, error: BaseException, place: Place) -> tuple[Finding, Exception]:
    """Return the finding, as if a sample were the cause, and the exception with a plain message."""
    again = _raised_by_plain_step(backend, batch)
    frames = [frame for frame, _ in traceback.walk_tb(again.__traceback__)][::-1] if again else []
    plain, reason = raising.plain_error(error, again or error), None
    with debug.tolerate():
        reason = next(filter(None, (_reason(backend, frame) for frame in frames)), None)
    layers = [held for frame in frames if isinstance(held := frame.f_locals.get("self"), keras.Layer)]
    inner = Place(Place.of_traceback(again.__traceback__).stack if again else [])
    finding = explaining.raised(plain, inner.inside(place), reason, phase=_phase(frames), op=_operation(frames))
    use_keras_names(finding, backend.model)
    if layers and layers[0] is not backend.model:
        finding.module = layers[0].path
        finding.op = "embedding" if isinstance(layers[0], keras.layers.Embedding) else finding.op
    return finding, plain


def _raised_by_plain_step(backend: Backend, batch: Any) -> Exception | None:
    was_filtering = keras.config.is_traceback_filtering_enabled()
    keras.config.disable_traceback_filtering()
    try:
        with backend.unwatched():
            backend.plain_step(batch)
    except Exception as error:
        return error
    finally:
        if was_filtering:
            keras.config.enable_traceback_filtering()
    return None


def _phase(frames: list[FrameType]) -> str:
    files = [frame.f_code.co_filename.removeprefix(_HOME) for frame in frames]
    if any(compat.OPTIMIZER_FILES.match(file) for file in files):
        return "optimizer"
    return "backward" if any(frame.f_code.co_name in ("backward", "gradient") for frame in frames) else "forward"


def _operation(frames: list[FrameType]) -> str | None:
    """Return the innermost function of the user's or of Keras's, or its class if it is a layer's `call`."""
    for frame in frames:
        code = frame.f_code
        if code.co_name in ("call", "__call__") and "self" in frame.f_locals and not source.is_hidden(code.co_filename):
            return type(frame.f_locals["self"]).__name__
        if not source.is_hidden(code.co_filename) and not compat.HELPER_FUNCTIONS.match(code.co_name):
            return code.co_name
    return None


def _reason(backend: Backend, frame: FrameType) -> Reason | None:
    """Return what is wrong with the arguments of this frame, if it is one of Keras's that usually refuse a batch."""
    name, values, file = frame.f_code.co_name, frame.f_locals, frame.f_code.co_filename
    if not file.startswith(_HOME):
        return None
    if name == "call" and isinstance(layer := values.get("self"), keras.layers.Embedding):
        ids = np.asarray(backend.on_host(values["inputs"]))
        if ids.ndim and ids.shape[-1] > layer.input_dim and (ids == np.arange(ids.shape[-1])).all():
            return explaining.too_long(ids.shape[-1], layer.input_dim)
        return explaining.out_of_range("id", ids, layer.input_dim, table=layer.name)
    if name == "sparse_categorical_crossentropy" and "y_true" in values:
        classes = values["y_pred"].shape[values.get("axis", -1)]
        return explaining.out_of_range(
            "label", backend.on_host(values["y_true"]), classes, ignored=values["ignore_class"]
        )
    if name == "binary_crossentropy" and "y_true" in values:
        return explaining.not_a_probability("target", backend.on_host(values["y_true"]))
    return None
