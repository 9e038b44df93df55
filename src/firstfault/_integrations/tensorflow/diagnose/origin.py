"""Supplies TensorFlow's part of a finding: the phase, the layer and the kernel of an operation."""

from __future__ import annotations

import functools
import gc
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.search.origin import NamedCells, Origin
from firstfault._diagnosis.search.recording import Input, Op
from firstfault._integrations.tensorflow import kernels, tensors
from firstfault._integrations.tensorflow.diagnose.recorder import TapeRecorder
from firstfault._integrations.tensorflow.diagnose.sites import TapeSite
from firstfault._native import Source, find_instances

_LAYERS = (("keras.src.layers.layer", "Layer"), ("tf_keras.src.engine.base_layer", "Layer"))
_OPTIMIZERS = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer"),
    ("tf_keras.src.optimizers.optimizer", "Optimizer"),
    ("tf_keras.src.optimizers.legacy.optimizer_v2", "OptimizerV2"),
)


class TapeOrigin(Origin):
    """Describes the origin of a bad value in a tape."""

    recorder: TapeRecorder

    @property
    def is_carried(self) -> bool:
        """Return whether it came from outside straight into the update, like a gradient that went through NumPy."""
        given = self.bad_input
        return given is not None and not given.name and given.is_late and not self._reaches_loss

    @property
    def _reaches_loss(self) -> bool:
        return self.ending == "loss" or any(op.site.backward for op in self.path)

    @functools.cached_property
    def _layers(self) -> set[str]:
        return layer_names()

    def _of_operation(self, op: Op) -> Finding:
        finding = super()._of_operation(op)
        finding.module = None if finding.phase in ("optimizer", "clip") else finding.module
        return finding

    def _steps(self) -> list[str]:
        return ["tensor", *super()._steps()[1:]] if self.is_carried else super()._steps()

    def _phase(self, op: Op) -> Phase:
        if not self._reaches_loss and (op.from_gradient or op.site.mentions("optimizer", "schedule")):
            return "clip" if op.site.mentions("clip") else "optimizer"
        if not self._reaches_loss and any(later.from_gradient for later in self.path):
            return "optimizer"
        return "forward" if op.in_model or self._module(op.site) or op.site.op is None else "input"

    def _entry(self, given: Input) -> tuple[Phase, Source, Place, str]:
        trains = self._reaches_loss or (given.source is Source.batch and not any(op.from_gradient for op in self.path))
        phase: Phase = "state" if given.name else "input" if trains and not self.is_carried else "optimizer"
        source = Source.tensor if phase == "optimizer" else given.source
        if given.site.kind == "Const":
            return phase, source, given.site.place(), "in a constant,"
        what = given.name or ("the batch" if source is Source.batch else "a tensor")
        return phase, source, self.taped.place_of(given.site.entry), f"in {what},"

    def _module(self, site: Any) -> str | None:
        return module_of(site, self._layers)

    def _rounds(self, op: Op) -> Sequence[int]:
        return () if op.site.mentions("multi_step_on", "train_function") else op.rounds  # Keras's loop over steps

    def _named_inputs(self, op: Op) -> NamedCells:
        names, cells = [argument.name for argument in kernels.definition_of(op.site.kind).input_arg], op.inputs or []
        names = names if len(names) == len(cells) else [f"{names[0]}[{at}]" for at in range(len(cells))]
        return [(name, cell) for name, cell in zip(names, cells, strict=True) if tensors.is_numeric(cell.array)]

    def _kernel(self, op: Op) -> tuple[str, NamedCells, dict[str, Any]]:
        kernel, settings = op.site.kernel, op.site.settings
        is_norm = kernel == "batch_norm"
        numbers = {"eps": settings["epsilon"], "training": int(settings["is_training"])} if is_norm else {}
        return kernel, self._named_inputs(op), numbers

    def _optimizer_evidence(self, op: Op) -> dict[str, Any]:
        """Return the class and the settings of the Keras optimizer that ran this operation, if they can be told."""
        files, described = {frame.file for frame in op.site.frames}, []
        gc.collect()  # the optimizers of earlier models
        for optimizer in find_instances(*_loaded(_OPTIMIZERS)):
            if getattr(sys.modules.get(type(optimizer).__module__), "__file__", None) in files:
                given = {name: getattr(optimizer, name, None) for name in ("epsilon", "learning_rate")}
                numbers = {name: value for name, value in given.items() if value is not None and not callable(value)}
                settings = {name: float(np.asarray(value)) for name, value in numbers.items()}
                described.append({"optimizer": type(optimizer).__name__, "settings": settings})
        is_clear = described and described.count(described[0]) == len(described)
        return (described[0] if is_clear else {}) | {"tensor": self.ending}

    def _second_opinion(self, finding: Finding, op: Op) -> Finding | None:
        if op.inputs is None or kernels.effect_of(op.site.kind) is not kernels.Effect.NONE:
            return None
        facts = {"kernel": op.site.kernel, "device": op.outputs[0].array.device.rpartition("device:")[2]}
        numbers = [value for value in op.site.settings.values() if isinstance(value, float)]
        return self._reconsider(finding, op, functools.partial(_in_float64, op.site), numbers=numbers, **facts)


def layer_names() -> set[str]:
    """Return the names of the program's layers and modules."""
    return {str(getattr(layer, "name", "")) for layer in find_instances(tf.Module, *_loaded(_LAYERS))} - {""}


def module_of(site: TapeSite, layers: set[str]) -> str | None:
    """Join the scopes that Keras has named after these layers. TensorFlow numbers the second use of a name."""
    names = (scope if scope in layers else re.sub(r"_\d+$", "", scope) for scope in site.scopes)
    return "/".join(dict.fromkeys(name for name in names if name in layers)) or None


def _loaded(classes: Sequence[tuple[str, str]]) -> list[type]:
    return [getattr(sys.modules[module], name) for module, name in classes if module in sys.modules]


def _in_float64(site: TapeSite, given: list[Any]) -> list[Any]:
    types = {attr.name for attr in kernels.definition_of(site.kind).attr if attr.type == "type"}
    floats = {name for name, value in site.settings.items() if name in types and tf.as_dtype(value).is_floating}
    with tf.device("CPU:0"):
        wide = [tensors.tensor_of(tensors.on_host(t).astype(np.float64)) if t.dtype.is_floating else t for t in given]
        return site.run(wide, **dict.fromkeys(floats, tf.float64.as_datatype_enum))
