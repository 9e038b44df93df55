"""Puts a backend's finding into Keras's names and wording, so that a program gets the same answer on each backend."""

from __future__ import annotations

import os
import re
from typing import Any

import keras

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._diagnosis.line_trace import op_named
from firstfault._integrations.keras import compat
from firstfault._native import find_instances

_HOME = os.path.dirname(keras.__file__) + os.sep


def use_keras_names(finding: Finding, model: Any = None) -> None:
    """Rewrite the finding in place. Without a `model`, one that has no frame of Keras's is left as it is."""
    own = [frame for frame in finding.stack if frame.file.startswith(_HOME)]
    if not own and model is None:
        return
    if finding.op is not None and finding.phase != "input" and finding.code != "FF0601":
        finding.op = _operation(finding.stack) or finding.op
    updating = [frame.function for frame in own if compat.OPTIMIZER_FILES.match(frame.file, len(_HOME))]
    if finding.phase != "state" and {"apply", "stateless_apply"}.intersection(updating):
        finding.phase = "clip" if any("clip" in function for function in updating) else "optimizer"
    if "global_norm" in updating and finding.kind == "inf":
        finding.op = "clip_by_global_norm"
        if finding.code != "FF0601":
            finding.reword(Message("keras.overflowing_clip", overflow=finding.message))
    layers = _living_layers() if model is None else model._flatten_layers(include_self=False)
    finding.module = None if finding.phase in ("input", "clip", "optimizer") else _path_of(finding.module, layers)
    if len(path := finding.path) > 1:  # the kernels on the way are the backend's own
        passed = (scope if scope == "..." else _path_of(scope, layers) for scope in path[1:-1])
        finding.path = [*dict.fromkeys(filter(None, [finding.op or path[0], *passed])), path[-1]]
    finding.stack = [frame for frame in finding.stack if frame not in own]
    finding.notes = [note for note in finding.notes if _HOME not in note]
    finding.reword(finding.message.worded_for("keras"))


def _operation(stack: list[Frame]) -> str | None:
    """Return the function of `keras.ops` that a layer or a loss called. Each backend has its own kernels for it."""
    name = None
    for frame in stack:
        if not frame.file.startswith(_HOME) or not compat.OPS_FILES.match(frame.file, len(_HOME)):
            break
        name = name if compat.HELPER_FUNCTIONS.match(frame.function) else frame.function
    return name and op_named(name)


def _living_layers() -> list[Any]:
    alive = [layer for layer in find_instances(keras.Layer) if "_path" in vars(layer)]
    parts = {id(part) for layer in alive for part in layer._layers}
    return [layer for layer in alive if id(layer) in parts or not isinstance(layer, keras.Model)]


def _path_of(scope: str | None, layers: list[Any]) -> str | None:
    """Return the path of the innermost layer in a backend's scope. TensorFlow numbers the second use of a name."""
    parts = re.split(r"[./]", scope or "")
    for at, part in reversed(list(enumerate(parts))):
        for name in (part, re.sub(r"_\d+$", "", part)):
            if paths := [layer.path or layer.name for layer in layers if layer.name == name]:
                return str(max(paths, key=lambda path: len(set(path.split("/")).intersection(parts[:at]))))
    return None
