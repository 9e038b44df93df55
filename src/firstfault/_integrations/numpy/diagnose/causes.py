"""Turns a NumPy warning into a finding, whose code and fix come from the engine's rules.

A warning does not carry its operands. They are read where the source names them, and otherwise the rules are asked
about example values that give the same warning.
"""

from __future__ import annotations

import ast
import re
from types import FrameType
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base import catalogue
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds, syntax
from firstfault._diagnosis.handwritten.rounds import Part
from firstfault._diagnosis.handwritten.shapes import is_model_name
from firstfault._diagnosis.handwritten.statements import variable
from firstfault._diagnosis.line_trace import op_named
from firstfault._integrations.numpy.marks import Origin

_MOST_RECOMPUTED = 1 << 16  # values
_NO_RULE = "rules.unknown"
_AVERAGES, _SPREADS = ("mean", "average", "median"), ("var", "std")
_DATA = {"x", "xs", "xb", "y", "ys", "data", "features", "inputs", "images", "targets", "labels", "batch"}
_PREPARES = re.compile(r"(standardi|normali)[sz]e|pre(process|pare)|load|augment|scale|data|features|featuri[sz]e")
_GRADIENTS = {"g", "grad", "grads", "gradient", "gradients", "gw", "gb", "dw", "db"}


def finding_of(origin: Origin) -> Finding:
    """Return the finding for the values that came from this origin."""
    if origin.explain is not None:
        return origin.explain()
    place, op = Place.of(origin.stack.frames(), origin.noted), _op(origin)
    if origin.rule is not None:
        message = Message("numpy.with_operands", rule=origin.rule, warning=origin.message)
    else:
        rule = _explain_example(origin, op)
        message = Message("numpy.warning", rule=rule, title=catalogue.titles()[rule.code], warning=origin.message)
    finding = Finding.of(message.worded_for("numpy"), "nan" if origin.is_nan else "inf", "observed", step=origin.step)
    finding.location, finding.context, finding.operands = place.location, place.context, origin.operands
    finding.stack = place.stack[place.stack.index(place.location) :] if place.location else []
    finding.op, finding.phase, finding.path = op, _phase(origin, place), [op, *origin.path]
    if origin.result is not None:
        name, stats = origin.result
        count, value = (stats.nan, "NaN") if stats.nan else (stats.inf, "Inf")
        many = f"in {name}, {count:,} of {stats.count:,} values {'is' if count == 1 else 'are'} {value}"
        finding.label = many if stats.count > 1 else f"{name} {'is' if name == 'the result' else 'gets'} {value}"
    return finding


def explain_operands(origin: Origin, node: ast.expr, frame: FrameType) -> Message | None:
    """Ask the rules about the operation that is warning, if its operands are small and are variables or constants."""
    statement, ufunc = origin.statement, vars(np).get(origin.message.rpartition(" ")[2])
    if not isinstance(ufunc, np.ufunc) or ufunc.signature is not None or origin.library:
        return None
    is_call = isinstance(node, ast.Call) and not node.keywords and statement.script.library_name(node) == ufunc.__name__
    parts = [node.left, node.right] if isinstance(node, ast.BinOp) else getattr(node, "args", []) if is_call else []
    values: list[Any] = [
        variable(frame, part.id) if statement.is_variable(part) else isinstance(part, ast.Constant) and part.value
        for part in parts
    ]
    are_plain = all(type(value) in (int, float) or _is_real(value) for value in values)
    if len(values) != ufunc.nin or not are_plain or np.broadcast(*values).size > _MOST_RECOMPUTED:
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(ufunc(*values))
        if result.dtype.kind != "f" or np.isnan(result).any() != origin.is_nan:  # one operation may give two warnings
            return None
        return _explain(op_named(origin.message), [np.asarray(value, result.dtype) for value in values], result)


def _is_real(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or (type(value).__module__ == "numpy" and isinstance(value, np.number))
    return is_numpy and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8


def _explain_example(origin: Origin, op: str) -> Message:
    """Ask the rules about operands that would give this warning. Only the answer's code and fix hold for the run."""
    kind, kernel = origin.message.split()[0], op_named(origin.message)
    types = [ast.unparse(origin.statement.node), *(operand["dtype"] for operand in origin.operands)]
    dtype = np.float16 if kernel == "cast" or any("float16" in text for text in types) else np.float64
    result, huge = np.array(np.nan if origin.is_nan else np.inf, dtype), float(np.finfo(dtype).max)
    examples: list[list[Any]] = [[huge, 2], [huge, 0.5]] if kind == "overflow" else [[1, 0], [0, -1], [-1, 0]]
    if origin.is_nan:
        has_inf = any(operand["inf"] for operand in origin.operands)
        examples = [[np.inf, -np.inf]] * has_inf + [[-2, 0.5], [0, 0], [np.inf, -np.inf], [np.inf, 0]]
    if kernel == "div" and op in _AVERAGES + _SPREADS:
        kernel, examples = ("mean", [[[]]]) if op in _AVERAGES else ("var", [[[1]]])
    elif kernel in ("reduce", "accumulate"):
        kernel, examples = "sum", [[example] for example in examples]
    kernels = [kernel, *{"overflow": ["mul"], "divide": ["pow"]}.get(kind, ())]  # for a function that has no rule
    answers = (_explain(k, [np.array(x, dtype) for x in example], result) for k in kernels for example in examples)
    return next(filter(None, answers), None) or Message(_NO_RULE)


def _explain(op: str, operands: list[np.ndarray], result: np.ndarray) -> Message | None:
    inputs = [_native.Operand(name, operand) for name, operand in zip("xy", operands, strict=False)]
    call = _native.Call("", op.replace("arc", "a"), inputs, [_native.Operand("", result)])  # the rules say acos
    message = _native.explain(phase="forward", call=call)
    return None if message.key == _NO_RULE else message


def _op(origin: Origin) -> str:
    op, called = op_named(origin.message), origin.library.strip("_")
    if called in (*_AVERAGES, *_SPREADS, "norm", "corrcoef", "cov") and (op == "div" or called != "average"):
        return called
    if op in ("reduce", "accumulate"):
        return called if called.isalpha() else "sum"
    return op


def _phase(origin: Origin, place: Place) -> Phase | None:
    part, node = rounds.position_of(place.stack, place.context).part, origin.statement.node
    if part is Part.SERVER:
        return "aggregate"
    if (part is Part.CLIENT or "client" in origin.noted) and (phase := rounds.phase_after_training(place.stack)):
        return phase
    names = [syntax.name_of(target) for target in syntax.targets_of(node)]
    written, function = {word for name in names for word in syntax.words(name)}, syntax.words(origin.frame.function)
    prepares_data = written & {*_DATA, "standardize"} or any(map(_PREPARES.fullmatch, function))
    if part is Part.SETUP or not origin.looped or prepares_data:
        return "input"
    if any(map(is_model_name, names)) or written & {"local", "update", "delta", "m", "v", "velocity"}:
        return "optimizer"
    return "backward" if not _GRADIENTS.isdisjoint([*written, *function]) else "forward"
