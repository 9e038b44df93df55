"""Diagnoses a symptom of a traced step: reproduces it, isolates its origin, and then looks for the sample."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base import debug
from firstfault._base.catalogue import Message
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding, kind_of, label
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.search.explaining import benign, finding_of, make_silent
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Key, Recorder
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._diagnosis.tables import columns

_SECONDS_TO_EXPLAIN, _SECONDS_TO_EXPERIMENT = 180, 60


class Investigation:
    """Replays one step as often as its diagnosis needs. A framework supplies what raises here, and the two types.

    With `loss_too`, a bad loss whose origin comes before the symptom's is explained in its place.
    """

    recorder_type: type[Recorder]
    origin_type: type[Origin]
    origin: Origin  # once it has been isolated

    def __init__(self, taped: Any, *, loss_too: bool) -> None:
        self.taped, self.loss_too = taped, loss_too
        self.benign: list[Key] = []  # bad values that reach the symptom and are not its cause
        self.allow(_SECONDS_TO_EXPLAIN)

    def allow(self, seconds: float) -> None:
        """Set the time within which the next replays must end."""
        self._deadline = time.monotonic() + seconds

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Turn off whatever would interrupt or record a replay."""
        with pause_hang_timer(), np.errstate(all="ignore"):
            yield

    def explain(self, symptom: Symptom, *, thorough: bool = True) -> Finding:
        """Return the symptom's origin, or else just what was seen. If `thorough`, look for the sample too."""
        if not symptom.stats.bad or (symptom.inherited and symptom.invalid is not None):
            return self._observed(symptom)
        with self.undisturbed():
            try:
                finding = self._diagnose(symptom)
            except Exception as failure:  # the program's operations may raise anything
                debug.log("a replay failed", failure)
                reason = "" if isinstance(failure, CannotReplay) else f"it raised {type(failure).__name__}: "
                finding = self._observed(symptom)
                finding.notes.append(f"a replay of the step did not reproduce it: {reason}{failure}")
                return finding
            return self.experiment(finding) if thorough else finding

    def replay(
        self, sanitized: Collection[Key] = (), kept: Collection[object] = (), others: Mapping[Key, Any] | None = None
    ) -> Origin | None:
        """Run the step again with `others` in place of some inputs. Return the symptom's origin, if it comes back."""
        recorder = self.recorder_type(sanitized, kept, self._deadline)

        def trace(cell: Cell | None, name: str) -> Origin | None:
            found = None if cell is None or cell.value < 0 else recorder.graph.trace(cell.value)
            return None if cell is None or found is None else self.origin_type(self.taped, recorder, found, cell, name)

        origin = trace(*self._run(recorder, others or {}))
        # What spoils the loss often spoils its own derivative afresh, and then the gradients do not lead back to it.
        of_loss = trace(recorder.bad_loss, "loss") if self.loss_too else None
        return of_loss if of_loss is not None and self._prefers(of_loss, origin) else origin

    def isolate(self) -> Origin:
        """Find the one bad value that causes the symptom, with its operands. Raises if the symptom does not recur."""
        first = self._reproduce()
        with debug.tolerate():  # a step may fail in another way once a value has been replaced
            self.benign, _ = benign(first.key, lambda sanitized: getattr(self.replay(sanitized), "key", None))
        self.allow(_SECONDS_TO_EXPLAIN)
        alone = self.replay(self.benign) if self.benign else first
        assert alone is not None
        again = self.replay(self.benign, alone.operations())
        self.origin = again if again is not None and again.key == alone.key else alone
        return self.origin

    def experiment(self, finding: Finding) -> Finding:
        """Replace rows of the batch to find the sample behind the fault. Add it to the finding, and return that."""

        def faulty(others: dict[Key, Any]) -> bool | None:
            origin = self.replay(self.benign, others=others)
            if origin is None or origin.recorder.updates > self.origin.recorder.updates:
                return False
            return True if origin.key == self.origin.key else None

        if finding.phase == "state" or finding.code == "FF1209":
            return finding
        self.allow(_SECONDS_TO_EXPERIMENT)
        try:
            if bad := rows.bad_rows(batch := rows.batch_in(self._batch()), faulty):
                rows.name_samples(finding, batch, bad, faulty)
                finding = self._name_elsewhere(finding, batch, bad, faulty)
            finding = columns.explain(finding, batch.values())
        except Exception as failure:  # as in `explain`
            finding.notes.append(f"the experiments did not finish: {failure}")
        return finding

    def _name_elsewhere(self, finding: Finding, batch: rows.Batch, bad: list[int], faulty: rows.Trial) -> Finding:
        """Look for the bad rows in the framework's own datasets."""
        return finding

    def as_clip(self, divisor: Cell, weights: Sequence[tuple[str, tuple[int, ...]]], op: str, kind: str) -> Finding:
        """Return the finding for an origin that made the gradients' norm infinite. `weights` are names and shapes."""
        parts, first = list((divisor.squares or {}).values()), self.origin.path[0]
        if [shape for _, shape in weights] != [shape for shape, _ in parts]:
            alike = [[weight for weight in weights if weight[1] == shape] for shape, _ in parts]
            weights = [found[0] for found in alike] if all(len(found) == 1 for found in alike) else []
        named = [(name, norm) for (name, _), (_, norm) in zip(weights, parts, strict=False)]
        message = _native.explain_clip(math.hypot(*(norm for _, norm in parts)), divisor.array.dtype.name, named, True)
        if kind == "inf" or len(parts) == 1:
            message = message.with_parameters(effect=Message("search.all_nan" if kind == "inf" else "search.one_zero"))
        fields = {"kind": kind, "phase": "clip", "op": op, "label": "the norm of the gradients is Inf"}
        return self.origin.reproduced(message, first.site.place(), first.updates, **fields)

    def _run(self, recorder: Any, others: Mapping[Key, Any]) -> tuple[Cell | None, str]:
        """Interpret the step. Return the value that is to be explained, and its name."""
        raise NotImplementedError

    def _prefers(self, of_loss: Origin, of_symptom: Origin | None) -> bool:
        """Return whether to explain the bad loss, and not the symptom."""
        raise NotImplementedError

    def _batch(self) -> Mapping[Key, Any]:
        """Return the inputs that may be the batch behind `origin`."""
        raise NotImplementedError

    def _reproduce(self) -> Origin:
        if (origin := self.replay()) is None:
            raise CannotReplay("one operation at a time, the same step gave no bad value but deliberate infinities")
        return origin

    def _diagnose(self, symptom: Symptom) -> Finding:
        finding, op, message = self.isolate().finding(), self.origin.op, symptom.invalid
        if message is None or finding.code == "FF1209":
            return finding
        if symptom.role == "optimizer" and finding.phase == "optimizer" and op is not None and op.inputs:
            gradient = next((cell for cell in op.inputs if cell.from_gradient), op.inputs[0]).array
            stats = self.recorder_type.framework.stats_of(gradient)
            message = _native.explain_frozen(symptom.name, "state", max(-stats.min, stats.max), gradient.dtype.name)
        return make_silent(finding, message.worded_for(self.recorder_type.framework.name), symptom.name)

    def _observed(self, symptom: Symptom) -> Finding:
        message = symptom.invalid or Message("search.observed", name=symptom.name, gradient=symptom.role == "gradient")
        kind, phase = ("silent", "state") if symptom.invalid else (kind_of(symptom.stats), None)
        message = message.worded_for(self.recorder_type.framework.name)
        finding = finding_of(message, kind, "observed", self.taped.place, step=self.taped.number, phase=phase)
        finding.tensor = None if symptom.role == "loss" else symptom.name
        if symptom.stats.bad and symptom.variable is not None:
            finding.label = f"in {symptom.name}, {label(symptom.stats)}"
        return finding
