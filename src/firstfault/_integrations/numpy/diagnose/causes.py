"""A birth, told as a finding. NumPy does not give a warning's operands, so the cause is read from its words."""

from __future__ import annotations

import ast
import re

from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds, syntax
from firstfault._diagnosis.handwritten.names import is_model_name
from firstfault._diagnosis.handwritten.rounds import Part
from firstfault._diagnosis.line_trace import op_named
from firstfault._integrations.numpy.marks import Origin

_LOGS = "log|log2|log10|log1p"
_DIVISIONS = "div|floor_divide|remainder|reciprocal"
_REDUCTIONS = "mean|average|median|var|std"
_INFINITY = "Find where the infinity comes from, or replace it before this line."
_DIVISOR = "Handle a divisor of 0 before dividing: skip the round or the client, or fall back to equal weights."
# The warning's first word and the operation; then the code, the cause and the fix. The first that fits is taken.
_RULES = (
    ("invalid (mean|average|median)", "FF0209", "is taken over no values", "Skip it when there is nothing to average."),
    ("invalid (var|std)", "FF0210", "is taken over too few values", "Skip groups that are too small, or pass ddof=0."),
    (f"invalid ({_DIVISIONS})", "FF0107", "divides 0 by 0", _DIVISOR),
    (f"divide ({_DIVISIONS})", "FF0108", "divides by 0", _DIVISOR),
    (f"divide ({_LOGS})", "FF0101", "takes the logarithm of 0", "Keep the argument above 0: np.maximum(x, eps)."),
    (f"invalid ({_LOGS})", "FF0102", "is given a negative number", "Find out why it is negative, or clip it."),
    ("invalid sqrt", "FF0103", "is given a negative number", "Keep it from going below 0: np.maximum(x, 0)."),
    ("invalid pow", "FF0104", "raises a negative number to a fractional power", "Clip the base, or use its size."),
    ("invalid arc.*", "FF0105", "is given a value outside its domain", "Clip the argument, as in np.clip(x, -1, 1)."),
    ("divide .*", "FF0106", "is given a value at which it is infinite", "Keep the argument away from that value."),
    ("overflow (exp.*|sinh|cosh)", "FF0201", "overflows", "Subtract the largest argument first, or clip them."),
    ("overflow .*", "FF0204", "overflows", "Find out why the values are so large: a rate too high, or unscaled data."),
    ("invalid (add|sub|sum|cumsum)", "FF0205", "subtracts an infinity from an infinity", _INFINITY),
    ("invalid mul", "FF0206", "multiplies an infinity by 0", _INFINITY),
    (".*", "FF0001", "gave NaN", "Compare the operands with the values that the operation accepts."),
)
_NARROW = "FF0202", "overflows a narrow type", "Do this in float32 or float64, or scale the values down first."
_INFINITE_RATIO = "FF0207", "divides an infinity by an infinity", _INFINITY
_DATA = {
    "x",
    "xs",
    "xb",
    "y",
    "ys",
    "data",
    "features",
    "inputs",
    "images",
    "targets",
    "labels",
    "batch",
    "standardize",
}
_PREPARES = re.compile(r"(standardi|normali)[sz]e|pre(process|pare)|load|augment|scale|data|features|featuri[sz]e")
_GRADIENTS = {"g", "grad", "grads", "gradient", "gradients", "gw", "gb", "dw", "db"}


def finding_of(birth: Origin) -> Finding:
    if birth.told is not None:
        return birth.told()
    place, op = Place.of(birth.stack.frames(), birth.noted), _op(birth)
    code, what, fix = _rule(birth, op)
    cause = f'{op} {what}. NumPy said: "{birth.message}".'
    finding = Finding(code, "nan" if birth.is_nan else "inf", cause, fix, "observed", birth.step, op=op)
    finding.location, finding.context, finding.operands = place.location, place.context, birth.operands
    finding.stack = place.stack[place.stack.index(place.location) :] if place.location else []
    finding.phase, finding.path = _phase(birth, place), [op, *birth.path]
    if birth.result is not None:
        name, stats = birth.result
        count, value = (stats.nan, "NaN") if stats.nan else (stats.inf, "Inf")
        many = f"in {name}, {count:,} of {stats.count:,} values {'is' if count == 1 else 'are'} {value}"
        finding.label = many if stats.count > 1 else f"{name} {'is' if name == 'the result' else 'gets'} {value}"
    return finding


def _op(birth: Origin) -> str:
    op, called = op_named(birth.message), birth.library.strip("_")
    if re.fullmatch(f"{_REDUCTIONS}|norm|corrcoef|cov", called) and (op == "div" or called != "average"):
        return called
    if op in ("reduce", "accumulate"):
        return called if called.isalpha() else "sum"
    return op


def _rule(birth: Origin, op: str) -> tuple[str, str, str]:
    sort, inner = birth.message.split()[0], op_named(birth.message)
    text = ast.unparse(birth.statement.node)
    narrow = any(each["dtype"] == "float16" for each in birth.operands) or "float16" in text
    if sort == "overflow" and (op == "cast" or narrow):
        return _NARROW
    if (sort, op) == ("invalid", "div") and any(each["inf"] for each in birth.operands):
        return _INFINITE_RATIO
    subject = op if inner == "div" and re.fullmatch(_REDUCTIONS, op) else "sum" if inner == "reduce" else inner
    return next((code, what, fix) for rule, code, what, fix in _RULES if re.fullmatch(rule, f"{sort} {subject}"))


def _phase(birth: Origin, place: Place) -> Phase | None:
    part, node = rounds.standing_of(place.stack, place.context).part, birth.statement.node
    if part is Part.SERVER:
        return "aggregate"
    if (part is Part.CLIENT or "client" in birth.noted) and (phase := rounds.phase_after_training(place.stack)):
        return phase
    names = [syntax.name_of(each) for each in syntax.targets_of(node)]
    written = {word for name in names for word in syntax.words(name)}
    function = syntax.words(birth.frame.function)
    if part is Part.SETUP or not birth.looped or written & _DATA or any(map(_PREPARES.fullmatch, function)):
        return "input"
    if any(map(is_model_name, names)) or written & {"local", "update", "delta", "m", "v", "velocity"}:
        return "optimizer"
    return "backward" if not _GRADIENTS.isdisjoint([*written, *function]) else "forward"
