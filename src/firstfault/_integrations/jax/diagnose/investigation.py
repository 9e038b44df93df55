"""The whole diagnosis of one symptom: reproduce it, isolate its origin, and then look for the row."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from firstfault import _native
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding, kind_of
from firstfault._diagnosis import second_opinion
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.search.explaining import benign
from firstfault._diagnosis.search.tracing import Key
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.checks import Symptom
from firstfault._integrations.jax.diagnose.account import Account
from firstfault._integrations.jax.diagnose.interpreter import CannotReplay, Interpreter
from firstfault._integrations.jax.diagnose.precision import widely
from firstfault._integrations.jax.diagnose.recompute import blame_installation
from firstfault._integrations.jax.diagnose.recorder import Cell, Recorder
from firstfault._integrations.jax.diagnose.sites import Site
from firstfault._integrations.jax.diagnose.wording import finding_of, in_jax
from firstfault._integrations.jax.flow import Flows
from firstfault._native import Explanation, Source

_SECONDS_TO_EXPLAIN, _SECONDS_TO_EXPERIMENT, _SECONDS_IN_FLOAT64 = 180, 60, 20


@dataclass
class Replayed:
    recorder: Recorder
    trace: _native.Trace | None
    of_loss: bool = False

    @property
    def origin(self) -> Key | None:
        return None if self.trace is None else self.recorder.key_of(self.trace.origin)


def investigate(
    call: Call, symptom: Symptom, accounts: list[Account] | None = None, *, thorough: bool = True
) -> Finding:
    """Always answers, if only with what was seen. `accounts` is given the one that the finding comes from."""
    with undisturbed():
        try:
            if not symptom.stats.bad or (symptom.inherited and symptom.invalid is not None):
                return _observed(call, symptom)
            investigation = Investigation(
                call, lambda _, results: results[symptom.result], loss_too=symptom.invalid is None
            )
            account = investigation.isolate()
            ending = f"the gradient of {symptom.name}" if symptom.role == "gradient" else symptom.name
            finding = account.finding("loss" if investigation.first.of_loss else ending)
            if accounts is not None:
                accounts.append(account)
            if (blamed := blame_installation(finding, account)) is not None:
                return blamed
            if symptom.invalid is not None:
                _as_silent(finding, account, symptom)
        except Exception as failure:
            reason = str(failure) if isinstance(failure, CannotReplay) else f"it raised {failure!r}"
            finding = _observed(call, symptom)
            finding.notes.append(f"a replay of the step did not reproduce it: {reason}")
            return finding
        if thorough and finding.phase != "state":
            investigation.find_rows(finding)
            if account.arrival is None:
                investigation.try_float64(finding)
        return finding


def dropped_gradient(call: Call) -> Finding | None:
    """For a step that changed no weight: the origin of the gradient that its guard refused, if there was one."""
    with undisturbed(), contextlib.suppress(Exception):
        investigation = Investigation(call, lambda recorder, _: recorder.bad_gradient, loss_too=True)
        return investigation.isolate().finding("the gradient")
    return None


def overflowing_clip(call: Call, accounts: list[Account] | None = None, *, thorough: bool = True) -> Finding | None:
    with undisturbed(), contextlib.suppress(Exception):  # then nothing shows that the step was anything but idle
        investigation = Investigation(call, lambda recorder, _: recorder.divisor)
        replayed = investigation.first = investigation.replay()
        if replayed.trace is None or (divisor := replayed.recorder.divisor) is None:
            return None
        account = Account(call, replayed.recorder, replayed.trace)
        if account.op is None or account.arrival is not None or account.op.site.differentiated:
            return None
        parts = list((divisor.squares or {}).values())
        weights = [each for each in call.step.checked if each.role in ("parameter", "gradient")]
        in_order = [call.step.avals[each.argument].shape for each in weights] == [shape for shape, _ in parts]
        named = [(each.name, norm) for each, (_, norm) in zip(weights, parts, strict=False)] if in_order else []
        total = math.hypot(*(norm for _, norm in parts))
        explanation = _native.explain_clip(total, str(divisor.array.dtype), named, True)
        name = "clip_by_global_norm" if account.op.site.mentions("_clipping.py") else account.op.site.name
        finding = finding_of(explanation, "silent", "reproduced", account.place(account.op), phase="clip", op=name)
        finding.step, finding.label = call.number, "the norm of the gradients is Inf"
        if accounts is not None:
            accounts.append(Account(call, investigation.replay(kept=account.operations()).recorder, replayed.trace))
        if thorough:
            investigation.find_rows(finding)
        return finding
    return None


class Investigation:
    """`symptom` picks from a replay, and its results, the value that is to be explained."""

    def __init__(
        self, call: Call, symptom: Callable[[Recorder, list[Cell]], Cell | None], *, loss_too: bool = False
    ) -> None:
        if any(map(arrays.is_gone, call.arguments)):
            raise CannotReplay(
                "its arguments have been deleted"
                if call.is_whole
                else "its arguments were donated, and there was no room for a copy. Run it without donation"
            )
        self._call, self._symptom, self._jaxpr = call, symptom, call.traced()
        self._arguments = [_typed(*each) for each in zip(call.arguments, self._jaxpr.in_avals, strict=True)]
        weights = {each.argument for each in call.step.checked if each.role in ("parameter", "gradient")}
        state = set(call.step.carried.values())
        self._sources = [
            Source.parameter
            if at in weights
            else Source.buffer
            if at in state
            else Source.batch
            if each.ndim and at not in call.step.handed[0]
            else Source.tensor
            for at, each in enumerate(self._arguments)
        ]
        self._losses = Flows(self._jaxpr.jaxpr).losses if loss_too else set()
        self._root, self._compiled = Site(), dict[Any, Any]()
        self._deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        self._bystanders: list[Key] = []
        self.first: Replayed

    def replay(
        self,
        sanitized: Collection[Key] = (),
        kept: Collection[object] = (),
        others: Mapping[int, Any] | None = None,
        *,
        wide: bool = False,
    ) -> Replayed:
        recorder = Recorder(sanitized, kept, self._losses)
        given = [
            recorder.arrive(at, (others or {}).get(at, each), self._sources[at])
            for at, each in enumerate(self._arguments)
        ]
        for at in self._call.step.handed[0]:
            given[at].from_gradient = True
        results = Interpreter(recorder, self._deadline, self._compiled, wide=wide).run(self._jaxpr, given, self._root)
        symptom = self._symptom(recorder, results)
        trace = None if symptom is None or symptom.value < 0 else recorder.graph.trace(symptom.value)
        # What spoils the loss often spoils its own derivative afresh, and then the gradients do not lead back to it.
        earlier = None if recorder.bad_loss is None else recorder.graph.trace(recorder.bad_loss.value)
        if earlier is not None and (trace is None or earlier.origin < trace.origin):
            return Replayed(recorder, earlier, of_loss=True)
        return Replayed(recorder, trace)

    def isolate(self) -> Account:
        first = self.replay()
        if first.trace is None:
            raise CannotReplay("one operation at a time, the same step gave no bad value but deliberate infinities")
        with contextlib.suppress(CannotReplay):
            self._bystanders = benign(first.origin, lambda sanitized: self.replay(sanitized).origin)
        self._deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        alone = self.replay(self._bystanders) if self._bystanders else first
        assert alone.trace is not None
        again = self.replay(self._bystanders, Account(self._call, alone.recorder, alone.trace).operations())
        self.first = again if again.origin == alone.origin else alone
        assert self.first.trace is not None
        return Account(self._call, self.first.recorder, self.first.trace)

    def find_rows(self, finding: Finding) -> None:
        def faulty(others: dict[int, Any]) -> bool | None:
            origin = self.replay(self._bystanders, others=others).origin
            return False if origin is None else True if origin == self.first.origin else None

        self._deadline = time.monotonic() + _SECONDS_TO_EXPERIMENT
        try:
            batch = rows.batch_in(
                {at: self._arguments[at] for at, each in enumerate(self._sources) if each is Source.batch}
            )
            if guilty := rows.guilty_rows(batch, faulty):
                rows.accuse(
                    finding, batch, guilty, lambda each: isinstance(each, jax.Array) and not each.is_deleted(), faulty
                )
        except Exception as failure:
            finding.notes.append(f"the experiments did not finish: {failure}")

    def try_float64(self, finding: Finding) -> None:
        self._deadline = time.monotonic() + _SECONDS_IN_FLOAT64
        with contextlib.suppress(Exception), widely():  # not every step can be run that way
            remains = self.replay(self._bystanders, wide=True).trace is not None
            finding.notes.append(second_opinion.about_range(remains))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    with (
        pause_hang_timer(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
    ):
        yield


def _typed(argument: Any, aval: Any) -> Any:
    """As the step saw it: JAX narrows Python's numbers and NumPy's float64."""
    return argument if isinstance(argument, jax.Array) else np.asarray(argument).astype(aval.dtype)


def _observed(call: Call, symptom: Symptom) -> Finding:
    label = f"in {symptom.name}, {arrays.label(symptom.stats)}" if symptom.stats.bad else None
    fields = {"step": call.number, "label": label, "tensor": None if symptom.role == "loss" else symptom.name}
    if symptom.invalid is not None:
        return finding_of(symptom.invalid, "silent", "observed", call.place, phase="state", **fields)
    what = f"gradient of {symptom.name}" if symptom.role == "gradient" else symptom.name
    fix = (
        "Run the step again with JAX_DISABLE_JIT=1 and JAX_DEBUG_NANS=1, which stop at its first NaN, harmless or not."
    )
    seen = Explanation("FF0002", f"This step returned a {what} that is not finite.", fix)
    return finding_of(seen, kind_of(symptom.stats), "observed", call.place, **fields)


def _as_silent(finding: Finding, account: Account, symptom: Symptom) -> None:
    assert symptom.invalid is not None
    explanation = symptom.invalid
    if symptom.role == "optimizer" and finding.phase == "optimizer" and account.op is not None and account.op.inputs:
        gradient = account.op.inputs[0].array
        stats = arrays.stats_of(gradient)
        explanation = _native.explain_frozen(symptom.name, "state", max(-stats.min, stats.max), str(gradient.dtype))
    in_jax.make_silent(finding, explanation, symptom.name)
