"""Between TensorFlow's terms and those of the engine's rules."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base.findings import operand_of
from firstfault._diagnosis.search.explaining import Dialect, with_functions
from firstfault._integrations.tensorflow import kernels, tensors
from firstfault._integrations.tensorflow.diagnose.recorder import Cell, Op
from firstfault._native import find_instances

_MOST_OPERANDS = 10
_OPTIMIZERS = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer"),
    ("tf_keras.src.optimizers.optimizer", "Optimizer"),
    ("tf_keras.src.optimizers.legacy.optimizer_v2", "OptimizerV2"),
)
_IN_TENSORFLOW = (
    *with_functions(""),
    (r"x\.log\(\)\.sum\(\)", "the sum of log(x)"),
    (r"sqrt\(\(x \* x\)\.sum\(\) \+ 1e-8\)", "sqrt(sum(x * x) + 1e-8)"),
    (r"logsigmoid", "log_sigmoid"),
    (r"with nan_to_num", "with where(is_finite(x), x, 0)"),
    (r"torch\.finfo\((\w+)\)", r"\1"),
    (r"call \.float\(\) on its operands, outside autocast", "cast its operands, or give its layer dtype='float32'"),
    (r"use autocast", "use a mixed precision policy"),
    (r"GradScaler", "LossScaleOptimizer"),
    (r" with firstfault\.clip_grad_norm_", ""),
    (r"Use firstfault\.clip_grad_norm_", "Take the norm in float64, as in cast(g, 'float64')"),
    (r", whose norm cannot overflow", ""),
    (r"backward method", "custom gradient"),
    (r"Change (.+)\.backward\.", r"Change the custom gradient of \1."),
)
in_tensorflow = Dialect(_IN_TENSORFLOW)
finding_of = in_tensorflow.finding_of


def operand(name: str, tensor: Any, masked_at: str | None = None) -> _native.Operand:
    array = tensors.on_host(tensor) if tensors.is_numeric(tensor) else np.zeros(0)
    try:
        return _native.Operand(name, array, masked_at is not None, masked_at or "")
    except TypeError:  # a type that the engine does not read
        return _native.Operand(name, array.real.astype(np.float64))


def describe(name: str, tensor: Any) -> dict[str, Any]:
    return operand_of(name, tensor.dtype.name, tensor.shape, tensors.stats_of(tensor))


def named_inputs(op: Op) -> list[tuple[str, Cell]]:
    names, cells = [each.name for each in kernels.definition_of(op.site.kind).input_arg], op.inputs or []
    names = names if len(names) == len(cells) else [f"{names[0]}[{at}]" for at in range(len(cells))]
    return [each for each in zip(names, cells, strict=True) if tensors.is_numeric(each[1].tensor)][:_MOST_OPERANDS]


def kernel_call(op: Op, name: str, masked_at: Callable[[int], str | None]) -> _native.Call:
    def given(name: str, cell: Cell) -> _native.Operand:
        if cell.literal and cell.tensor.dtype.is_floating:
            return _native.Operand(name, tensors.number_in(cell.tensor))
        return operand(name, cell.tensor, masked_at(cell.value))

    inputs = [given(*each) for each in named_inputs(op)]
    settings = op.site.settings
    if op.site.kernel == "batch_norm":
        inputs += [
            _native.Operand("eps", settings["epsilon"]),
            _native.Operand("training", int(settings["is_training"])),
        ]
    return _native.Call(
        name, op.site.kernel, inputs, [operand("", each.tensor) for each in op.outputs[:_MOST_OPERANDS]]
    )


def optimizer_evidence(op: Op) -> dict[str, Any]:
    """The class and the settings of the Keras optimizer that this operation is part of, if they can be told."""
    files = {each.file for each in op.site.frames}
    bases = [getattr(sys.modules[home], name) for home, name in _OPTIMIZERS if home in sys.modules]
    described = []
    gc.collect()  # the optimizers of earlier models
    for optimizer in find_instances(*bases):
        if getattr(sys.modules.get(type(optimizer).__module__), "__file__", None) in files:
            given = {name: getattr(optimizer, name, None) for name in ("epsilon", "learning_rate")}
            numbers = {name: each for name, each in given.items() if each is not None and not callable(each)}
            settings = {name: float(np.asarray(each)) for name, each in numbers.items()}
            described.append({"optimizer": type(optimizer).__name__, "settings": settings})
    return described[0] if described and described.count(described[0]) == len(described) else {}
