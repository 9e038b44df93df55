"""Replays a capsule from Keras, on the backend that the run had."""

from __future__ import annotations

import builtins
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._base.settings import Settings
from firstfault._diagnosis.capsule import debugger, store
from firstfault._diagnosis.capsule.replayer import Answer, Replayer
from firstfault._diagnosis.capsule.stored_step import Outcome, StoredStep, decode_place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.raising import Cause, is_alike
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras import backends
from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.keras.capsule.rebuild import Rebuild
from firstfault._integrations.keras.checks import clips
from firstfault._integrations.keras.diagnose import exceptions, investigation
from firstfault._integrations.keras.step_window import BadStep, take_checked_step
from firstfault._runtime.session import Session


def open_capsule(folder: Path, manifest: store.Manifest) -> Replayer:
    """Load a capsule of Keras's, or one of JAX's that holds Keras's objects."""
    if manifest["framework"] == "jax":
        from firstfault._integrations.jax.capsule import replay

        return replay.open_capsule(folder, manifest, objects)
    objects.configure(manifest)
    return _KerasReplayer(folder, manifest)


class _Step(StoredStep):
    """A stored step. It runs the user's code as it is now, and gets the checks and the diagnosis of a run."""

    def __init__(self, data: dict[str, Any]) -> None:
        kind, model = backends.current(), data["model"]
        assert kind is not None
        self._batch, self.place, self._data = data["batch"], decode_place(data["place"]), data
        model.make_train_function()
        self._backend = backend = kind(model, model.train_function)
        self._evidence: list[Any] = []
        backend.keep_evidence = self._evidence.append
        backend.read_from_model()
        self._before = backend.snapshot()
        self._before.generators, self._before.host = data["generators"], data["host"] and HostState(*data["host"])

    def run(self) -> Outcome:
        backend = self._backend
        with debug.tolerate():  # only to see which functions run, which AutoGraph's copies would hide
            self._plain_step()
        sys.setprofile(None)
        if "exception" in self._data:
            return self._run_to_exception()
        try:
            with backend.unwatched():
                symptom = self._symptom()
        except Exception as error:
            return Outcome(error=error)
        if symptom is None:
            return Outcome()
        finding = investigation.explain_alone(backend, BadStep(self._before, self._batch, symptom), self.place)
        finding.step = self._data["step"]
        return Outcome(finding) if finding.confidence == "reproduced" or symptom.invalid else Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        vars(builtins).update(model=self._backend.model, batch=self._batch)
        self._backend.restore(self._before)
        if self._evidence:
            objects.backend.debug(self._plain_step, self._evidence[-1], finding)
        else:
            debugger.interact(finding, {})

    def _run_to_exception(self) -> Outcome:
        """Run a step that had raised because of its batch."""
        backend, cause = self._backend, Cause(**self._data["cause"])
        backend.restore(self._before)
        try:
            with backend.unwatched():
                backend.try_step(self._batch)
        except Exception as error:
            if not is_alike(self._data["exception"], error):
                return Outcome(error=error)
            finding = exceptions.explain_alone(backend, self._before, self._batch, error, cause, self.place)
            finding.step = self._data["step"]
            return Outcome(finding)
        return Outcome()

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


class _KerasReplayer(Replayer):
    """Replays one training step of a model."""

    title, layers = "Keras", (keras.Layer,)
    unpacker, decode, rebuilder = objects.Unpacker, _Step, Rebuild

    def answer(self) -> Answer:
        # TensorFlow's diagnosis tapes the step through its integration's hooks, and those need a session.
        with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
            session = Session(folder, Settings("warn", capsule_limit=0))
            if keras.backend.backend() == "tensorflow":
                session.integrations.attach("tensorflow")
            try:
                return super().answer()
            finally:
                session.integrations.stop()
