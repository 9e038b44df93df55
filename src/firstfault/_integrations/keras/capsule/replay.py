"""A stored step. It runs the user's code as it is now, and gets the checks and the diagnosis of a run."""

from __future__ import annotations

import builtins
import contextlib
import sys
from typing import Any

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.capsule import debugger
from firstfault._diagnosis.capsule.stored_step import Outcome, decode_place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras import backends
from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.keras.checks import clips
from firstfault._integrations.keras.diagnose import investigation
from firstfault._integrations.keras.step_window import BadStep, take_checked_step


class Scene:
    def __init__(self, data: dict[str, Any]) -> None:
        kind, model = backends.current(), data["model"]
        assert kind is not None
        self._batch, self._place, self._data = data["batch"], decode_place(data["place"]), data
        model.make_train_function()
        self._backend = backend = kind(model, model.train_function)
        self._evidence: list[Any] = []
        backend.keep_evidence = self._evidence.append
        backend.read_from_model()
        self._before = backend.snapshot()
        self._before.generators, self._before.host = data["generators"], data["host"] and HostState(*data["host"])

    def places(self) -> list[Place]:
        return [self._place]

    def after_edit(self) -> None:
        """Every check is made in any case."""

    def play(self) -> Outcome:
        backend = self._backend
        with contextlib.suppress(Exception):  # only to see which functions run, which AutoGraph's copies would hide
            self._plain_step()
        sys.setprofile(None)
        try:
            with backend.unwatched():
                symptom = self._symptom()
        except Exception as error:
            return Outcome(error=error)
        if symptom is None:
            return Outcome()
        finding = investigation.explain_alone(backend, BadStep(self._before, self._batch, symptom), self._place)
        finding.step = self._data["step"]
        return Outcome(finding) if finding.confidence == "reproduced" or symptom.invalid else Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        vars(builtins).update(model=self._backend.model, batch=self._batch)
        self._backend.restore(self._before)
        if self._evidence:
            objects.backend.debug(self._plain_step, self._evidence[-1], finding)
        else:
            debugger.interact(finding, {})

    def _plain_step(self) -> None:
        self._backend.restore(self._before)
        with self._backend.unwatched():
            self._backend.plain_step(self._batch)

    def _symptom(self) -> Symptom | None:
        backend, before = self._backend, self._before
        backend.restore(before)
        _, symptom = take_checked_step(backend, before, self._batch, trying=True)
        if symptom is None and self._data["role"] == "clip":
            return clips.symptom_of(backend, before, self._batch)
        return symptom
