"""Diagnoses a call of a jitted step, whether JAX's watcher, a capsule or Keras brings it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from firstfault._base import debug
from firstfault._base.findings import Finding, label
from firstfault._base.source import Place
from firstfault._diagnosis import second_opinion
from firstfault._diagnosis.search.investigation import Investigation
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Input, Key
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.compat import opened
from firstfault._integrations.jax.diagnose.interpreter import Interpreter, float64_on_cpu
from firstfault._integrations.jax.diagnose.origin import JaxOrigin
from firstfault._integrations.jax.diagnose.recorder import JaxRecorder
from firstfault._integrations.jax.diagnose.sites import JaxSite
from firstfault._integrations.jax.flow import Flows
from firstfault._integrations.jax.steps import Checked, Step
from firstfault._native import Source

_SECONDS_IN_FLOAT64 = 20

Pick = Callable[[JaxRecorder, list[Cell]], Cell | None]  # given a replay and its results, picks the value to explain


class JaxInvestigation(Investigation):
    """Replays the jaxpr of one call. `ending` names the value that `pick` gives."""

    recorder_type, origin_type = JaxRecorder, JaxOrigin
    taped: Call

    def __init__(self, call: Call, pick: Pick, ending: str, *, loss_too: bool = False) -> None:
        super().__init__(call, loss_too=loss_too)
        self._pick, self._ending, self._is_wide = pick, ending, False
        self._root, self._compiled = JaxSite(call.place), dict[Any, Any]()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with super().undisturbed(), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            yield

    def try_float64(self, finding: Finding) -> None:
        """Run the step in float64, and note whether more range would have helped."""
        self.allow(_SECONDS_IN_FLOAT64)
        self._is_wide = True
        with self.undisturbed(), debug.tolerate(), float64_on_cpu():  # not every step can be run that way
            finding.notes.append(second_opinion.about_range(self.replay(self.benign) is not None))

    @functools.cached_property
    def _jaxpr(self) -> Any:
        if any(map(arrays.is_gone, self.taped.arguments)):
            raise CannotReplay(
                "its arguments have been deleted"
                if self.taped.is_whole
                else "its arguments were donated, and there was no room for a copy. Run it without donation"
            )
        return self.taped.traced()

    @functools.cached_property
    def _losses(self) -> set[Any]:
        return Flows(opened(self._jaxpr)).losses if self.loss_too else set()

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        """Return the arguments as the step saw them: JAX narrows Python's numbers and NumPy's float64."""
        step, inputs = self.taped.step, []
        known = dict.fromkeys(step.handed[0], Source.tensor) | dict.fromkeys(step.carried.values(), Source.buffer)
        known |= {weight.argument: Source.parameter for weight in step.weights}
        for at, (given, aval) in enumerate(zip(self.taped.arguments, self._jaxpr.in_avals, strict=True)):
            array = given if isinstance(given, jax.Array) else np.asarray(given).astype(aval.dtype)
            source = known.get(at, Source.batch if array.ndim else Source.tensor)
            inputs.append(Input(at, source, array, step.names[at]))
        return inputs

    def _run(self, recorder: JaxRecorder, others: Mapping[Key, Any]) -> tuple[Cell | None, str]:
        cells = []
        for given in self._inputs:
            chosen = Input(given.key, given.source, others.get(given.key, given.array), given.name)
            cells.append(recorder.add_input(chosen, from_state=given.source in (Source.parameter, Source.buffer)))
            cells[-1].from_gradient = given.key in self.taped.step.handed[0]
        interpreter = Interpreter(recorder, self._compiled, self._losses, wide=self._is_wide)
        return self._pick(recorder, interpreter.run(self._jaxpr, cells, self._root)), self._ending

    def _prefers(self, of_loss: Origin, of_symptom: Origin | None) -> bool:
        return of_symptom is None or of_loss.trace.origin < of_symptom.trace.origin

    def _batch(self) -> Mapping[Key, Any]:
        return {given.key: given.array for given in self._inputs if given.source is Source.batch}


def investigate(call: Call, symptom: Symptom, origins: list[Origin] | None = None, *, thorough: bool = True) -> Finding:
    """Return the origin of a bad result, or else just what was seen. A debugger passes `origins` to be given it."""
    ending = f"the gradient of {symptom.name}" if symptom.role == "gradient" else symptom.name
    search = JaxInvestigation(call, lambda _, results: results[symptom.variable], ending, loss_too=not symptom.invalid)
    finding = search.explain(symptom, thorough=thorough)
    if finding.confidence == "reproduced":
        if origins is not None:
            origins.append(search.origin)
        if thorough and search.origin.bad_input is None and finding.code != "FF1209":
            search.try_float64(finding)
    return finding


def dropped_gradient(call: Call) -> Finding | None:
    """Return the origin of the gradient that a step's own guard refused, if there was one."""
    search = JaxInvestigation(call, lambda recorder, _: recorder.bad_gradient, "the gradient", loss_too=True)
    with search.undisturbed(), debug.tolerate():
        return search.isolate().finding()
    return None


def overflowing_clip(call: Call, origins: list[Origin] | None = None, *, thorough: bool = True) -> Finding | None:
    """Return the finding for a step whose clip overflowed, or None if a replay shows no such thing."""
    search = JaxInvestigation(call, lambda recorder, _: recorder.divisor, "the norm")
    with search.undisturbed(), debug.tolerate():
        origin = search.replay()
        if origin is None or origin.op is None or origin.bad_input is not None or origin.op.site.differentiated:
            return None
        search.origin = origin
        if origins is not None:
            origins.append(search.replay(kept=origin.operations()) or origin)
        weights = [(weight.name, call.step.avals[weight.argument].shape) for weight in call.step.weights]
        name = "clip_by_global_norm" if origin.op.site.mentions("_clipping.py") else origin.op.site.name
        finding = search.as_clip(origin.symptom, weights, name, "silent")
        return search.experiment(finding) if thorough else finding
    return None


def explain_step(
    function: Callable[[Any, Any], Any],
    state: Any,
    batch: Any,
    names: Sequence[str],
    roles: Sequence[str],
    symptom: Symptom,
    place: Place,
    on_origin: Callable[[Origin], None],
) -> Finding:
    """Diagnose a step for Keras. `function` returns the bad value; `names` and `roles` describe `state`'s leaves."""
    jitted, arguments = jax.jit(function), (state, jax.device_put(batch))
    call, traced = Call.of(jitted, arguments, {}), jitted.trace(*arguments)
    call.step, call.jaxpr, call.place = (step := Step(traced)), traced.jaxpr, place
    step.names = [*names, *[""] * (len(step.names) - len(names))]
    step.carried = {at: at for at in range(len(names))}
    step.checked = [Checked(at, at, names[at], role, False) for at, role in enumerate(roles) if role == "parameter"]

    def pick(recorder: JaxRecorder, results: list[Cell]) -> Cell | None:
        return recorder.bad_gradient if symptom.role == "gradient" else results[0]

    search = JaxInvestigation(call, pick, symptom.name, loss_too=symptom.invalid is None)
    with search.undisturbed():
        on_origin(origin := search.isolate())
        finding = origin.finding()
    # JAX computes an infinite slope apart, and then multiplies by it. The other frameworks show only the product.
    graph, own = origin.recorder.graph, origin.forward
    products = [op for op in origin.path if own is not None and op.site.backward and op.site.line == own.site.line]
    if products and (stats := graph.value(graph.first_output(products[-1].id)).stats).nan:
        finding.kind, finding.label = "nan", f"in its gradient, {label(stats)}"
    return finding
