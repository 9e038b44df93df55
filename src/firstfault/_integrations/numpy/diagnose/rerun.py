"""Runs one round of a NumPy federation again after an overflow, to see whether its aggregation made the model so large.

Nothing of ours runs before NumPy's first warning, so the earlier rounds were not measured.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import itertools
import math
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base import isolation, source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.federation import growth
from firstfault._diagnosis.federation.growth import RoundNorms, Weights
from firstfault._diagnosis.handwritten import rounds, syntax
from firstfault._diagnosis.handwritten.flows import Variable
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.statements import attributes_of, is_array, statement_in, variable, variables_in
from firstfault._diagnosis.handwritten.syntax import Loop, Script
from firstfault._integrations.numpy.checks.models import Model, variables_of

_MOST_COPIED = 1 << 20  # values
_SAFE_NORM = 1e6  # large beside any data, and far from overflowing
_SCALED = "_firstfault_scaled_model"
_HUGE_NORM = 1e15  # no training starts from such a model


@dataclass
class RoundStart:
    """Holds the model that a round's clients were handed, and the loop that runs the rounds."""

    frame: FrameType
    script: Script
    loop: Loop
    models: list[Model]  # with copies of their values

    @classmethod
    def find(cls, frames: list[FrameType]) -> RoundStart | None:
        """Look in the user's running frames for a server whose model is still finite."""
        for frame in reversed(frames):
            if (statement := statement_in(frame)) is None or not learning_in(statement.script).federated:
                continue
            variables = variables_of(statement.script, statement.scope)
            models = [model for model in variables.models(functools.partial(variable, frame)) if model.is_federated]
            loops = [node for node in statement.script.around(statement.node) if isinstance(node, Loop)]
            arrays = _arrays_in([model.value for model in models])
            if loops and 0 < sum(array.size for array in arrays) <= _MOST_COPIED and not _native.bad_values_in(arrays):
                writing = [loop for loop in loops if any(_writes(loop, model.name) for model in models)]
                copies = [dataclasses.replace(model, value=_copied(model.value)) for model in models]
                return cls(frame, statement.script, writing[-1] if writing else loops[0], copies)
        return None

    def blame(self, fault: Finding) -> Finding:
        """Return the aggregation's fault in place of this overflow, if running a round again shows that it is one."""
        norm = _norm([model.value for model in self.models])
        if not 0 < norm < math.inf:
            return fault
        size = min(norm / 8, _SAFE_NORM)
        large = self._measured(size / norm)
        small = self._measured(size / 4 / norm) if large is not None and large.gain > growth.LEAST_GAIN else None
        # A step of fixed size, such as Adam's, would count for more beside the smaller model.
        is_proportional = large and small and math.isclose(large.gain - 1, small.gain - 1, rel_tol=0.25)
        if large and is_proportional and large.gain > large.client_gain:
            large.place = Place(fault.stack)
            finding = growth.finding_of([large])
            effect = Message("numpy.inflating", gain=large.gain, norm=norm)
            finding.reword(finding.message.with_parameters(effect=effect))
            finding.confidence, finding.tensor = "reproduced", fault.tensor
            finding.notes = [growth.ending_note(fault.cause, f"at {Place(fault.stack)}"), *fault.notes]
            rounds.move_to_aggregation(finding)
            return finding
        if norm > _HUGE_NORM:
            own = {syntax.name_of(target) for target in syntax.targets_of(self.loop)}
            shared = max((at + 1 for at, name in enumerate(fault.context) if name in own), default=0)
            fault.context = dict(itertools.islice(fault.context.items(), shared))
            fault.notes.append(f"the model's norm was already {norm:.3g} when this round began, so no client is named")
        return fault

    def _measured(self, factor: float) -> RoundNorms | None:
        try:
            return isolation.in_child(lambda: self._run_round(factor))
        except isolation.ChildFailed:
            return None

    def _run_round(self, factor: float) -> RoundNorms | None:
        """Run the loop's body from a multiple of the model. Only for a child, as it changes the program's state."""
        scope = self.frame.f_globals
        scope |= {name: value for name, value in variables_in(self.frame).items() if value is not None}
        for array in _arrays_in(list(variables_in(self.frame).values())):
            if array.flags.writeable and _native.bad_values_in(array):  # such as momentum that has overflowed since
                array[...] = 0
        for model in self.models:
            for array in _arrays_in(model.value):
                array *= factor
            scope[_SCALED] = model.value
            exec(f"{model.label} = {_SCALED}", scope)
        learning, names = learning_in(self.script), {model.name for model in self.models}
        for name in scope.keys() - names:  # what a client trained in the loop itself is left from the real run
            if learning.flows.variable(name, self.loop) in learning.stepped and _writes(self.loop, name):
                del scope[name]
        before, clients = self._weights(scope), _ClientNorms(self)
        once = ast.For(ast.Name("_", ast.Store()), ast.Constant("1"), self.loop.body, [])
        module = ast.fix_missing_locations(ast.Module([ast.copy_location(once, self.loop)], []))
        code = compile(module, self.frame.f_code.co_filename, "exec")
        sys.settrace(clients.on_event)
        try:
            exec(code, scope)
        finally:
            sys.settrace(None)
        after, norms = self._weights(scope), clients.norms()
        if not norms or not all(map(math.isfinite, [after.norm, *norms])):
            return None
        has_large_update = growth.any_larger(after, _arrays_in(list(scope.values())))
        largest = max(*norms, after.norm if has_large_update else 0.0)
        return RoundNorms(before.norm, min(norms), largest, after.norm, before.cosine(after))

    def _weights(self, scope: dict[str, Any]) -> Weights:
        arrays = _arrays_in([eval(model.label, scope) for model in self.models])
        return Weights.of(_norm(arrays), arrays[growth.position_to_sample(arrays)])


class _ClientNorms:
    """Measures, as a trace function, what each client has trained."""

    def __init__(self, start: RoundStart) -> None:
        self._start, self._learning = start, learning_in(start.script)
        self._models = {model.name for model in start.models}
        self._norms: dict[object, list[float]] = collections.defaultdict(list)

    def norms(self) -> list[float]:
        """Return the clients' norms. A function that ran only once is the server's."""
        return [norm for norms in self._norms.values() if len(norms) > 1 for norm in norms]

    def on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        if not source.is_users(frame.f_code.co_filename):
            return None
        statement = statement_in(frame)
        if statement is None or statement.script is not self._start.script:
            return self.on_event
        is_inline = frame.f_code.co_name == "<module>"
        if is_inline and event == "line" and isinstance(statement.node, Loop):
            self._measure(frame, statement.scope, None, self._models)
        elif not is_inline and event == "return" and statement.scope in self._learning.stepping_scopes:
            self._measure(frame, statement.scope, value, set())
        return self.on_event

    def _measure(self, frame: FrameType, scope: ast.AST, returned: Any, others: set[str]) -> None:
        learning, values = self._learning, dict(frame.f_locals)
        trained = [values[name] for name in values.keys() - others if Variable(scope, name) in learning.stepped]
        for value in values.values() if not others else ():
            trained += [part for key, part in attributes_of(value).items() if Variable(None, key) in learning.stepped]
        if _arrays_in(trained):
            # A model may be one variable or several, and an upper bound can only clear the aggregation.
            norms = [_norm(returned), *map(_norm, trained)]
            is_split = len(self._start.models) > 1
            self._norms[frame.f_code].append(max(_norm(trained), norms[0]) if is_split else float(np.max(norms)))


def _arrays_in(holder: Any) -> list[Any]:
    return [value for value in _native.values_in(holder) if is_array(value) and value.dtype.kind == "f"]


def _norm(holder: Any) -> float:
    stats = [_native.scan(array) for array in _arrays_in(holder)]
    return math.nan if any(part.bad for part in stats) else math.hypot(*(part.norm for part in stats))


def _copied(value: Any) -> Any:
    """Copy arrays and plain containers, without running any code of the program's."""
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if is_array(value) else value


def _writes(loop: Loop, name: str) -> bool:
    return any(name in map(syntax.root_of, syntax.targets_of(node)) for node in syntax.inside(loop))
