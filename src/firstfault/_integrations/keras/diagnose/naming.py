"""A backend's finding in Keras's terms, so that a program gets the same answer on each."""

from __future__ import annotations

import os
import re
from typing import Any

import keras

from firstfault import _native
from firstfault._base.findings import Finding, Frame
from firstfault._native import find_instances

_HOME = os.path.dirname(keras.__file__) + os.sep
_OPERATIONS = re.compile(r"src/(ops/(?!operation|function)|activations/|backend/\w+/(?!trainer|layer|optimizer|rnn))")
_OPTIMIZERS = re.compile(r"src/(optimizers/|backend/\w+/optimizer)")
_NOT_NAMES = re.compile(r"[_<]|\w*(wrapper|wrapped)|call$|convert_to_tensor$")
_SPELLINGS = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "power": "pow"}


def in_keras(finding: Finding, model: Any = None) -> None:
    """A finding that has nothing of Keras in it is left as it is, unless `model` is given."""
    own = [each for each in finding.stack if each.file.startswith(_HOME)]
    if not own and model is None:
        return
    if finding.op is not None and finding.phase != "input" and finding.code != "FF0601":
        finding.op = _operation(finding.stack) or finding.op
    updating = [each.function for each in own if _OPTIMIZERS.match(_inner(each))]
    if finding.phase != "state" and {"apply", "stateless_apply"}.intersection(updating):
        finding.phase = "clip" if any("clip" in each for each in updating) else "optimizer"
    if "global_norm" in updating and finding.kind == "inf":
        _as_overflowing_clip(finding)
    layers = _Layers(model)
    finding.module = None if finding.phase in ("input", "clip", "optimizer") else layers.path_of(finding.module)
    if len(path := finding.path) > 1:  # the kernels on the way are the backend's own
        passed = (each if each == "..." else layers.path_of(each) for each in path[1:-1])
        finding.path = [*dict.fromkeys(filter(None, [finding.op or path[0], *passed])), path[-1]]
    finding.stack = [each for each in finding.stack if not each.file.startswith(_HOME)]
    finding.notes = [each for each in finding.notes if _HOME not in each]
    advise(finding)


def advise(finding: Finding) -> None:
    """The rules give their advice in PyTorch's words, and the backends' adapters in their own."""
    finding.reword(finding.message.worded_for("keras"))


def _as_overflowing_clip(finding: Finding) -> None:
    if finding.code != "FF0601":
        finding.cause = f"The gradients' norm overflows, so the clip made every gradient NaN: {finding.cause}"
        finding.fix = _native.explain_clip(0, "float32", [], True).fix
    finding.code, finding.op = "FF0601", "clip_by_global_norm"


def _inner(frame: Frame) -> str:
    return frame.file.removeprefix(_HOME).replace(os.sep, "/")


def _operation(stack: list[Frame]) -> str | None:
    """The function of `keras.ops` that a layer or a loss called. Each backend spells it out in its own kernels."""
    name = None
    for frame in stack:
        if not frame.file.startswith(_HOME) or not _OPERATIONS.match(_inner(frame)):
            break
        name = name if _NOT_NAMES.match(frame.function) else frame.function
    return name and _SPELLINGS.get(name, name)


class _Layers:
    def __init__(self, model: Any) -> None:
        if model is None:
            alive = [each for each in find_instances(keras.Layer) if "_path" in vars(each)]
            parts = {id(part) for each in alive for part in each._layers}
            self._layers = [each for each in alive if id(each) in parts or not isinstance(each, keras.Model)]
        else:
            self._layers = model._flatten_layers(include_self=False)

    def path_of(self, scope: str | None) -> str | None:
        """Of the innermost layer in a backend's name for a scope. TensorFlow numbers the second use of a name."""
        parts = re.split(r"[./]", scope or "")
        for at, part in reversed(list(enumerate(parts))):
            for name in (part, re.sub(r"_\d+$", "", part)):
                paths = [each.path or each.name for each in self._layers if each.name == name]
                if paths:
                    return str(max(paths, key=lambda path: len(set(path.split("/")).intersection(parts[:at]))))
        return None
