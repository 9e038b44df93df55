"""Replays a capsule from JAX."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.replayer import Replayer
from firstfault._diagnosis.capsule.stored_step import Outcome, StoredStep, decode_place
from firstfault._diagnosis.search.origin import Origin
from firstfault._integrations.jax import checks
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.capsule import debugger, objects
from firstfault._integrations.jax.diagnose.investigation import investigate, overflowing_clip
from firstfault._integrations.jax.steps import step_of


def open_capsule(folder: Path, manifest: store.Manifest, stored: Any = objects) -> Replayer:
    """Load a capsule under the settings that its run had. `stored` is the module that has packed its objects."""
    stored.configure(manifest)

    class JaxReplayer(Replayer):
        """Replays a stored JAX step."""

        title, unpacker, decode = "JAX", stored.Unpacker, _Step

        def _notes(self) -> list[str]:
            then, now = manifest["platform"], jax.default_backend()
            return super()._notes() + [f"The step ran on {then}, and here on {now}."] * (then != now)

    return JaxReplayer(folder, manifest)


class _Step(StoredStep):
    """A stored call. It is traced from the user's code as it is now, and gets the checks and the diagnosis of a run."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data, self.place = data, decode_place(data["place"])
        self._function = _as_nnx(data["function"]) if data["nnx"] else data["function"]
        self._origins: list[Origin] = []

    def run(self) -> Outcome:
        try:
            call = self._call()
        except Exception as error:
            return Outcome(error=error)
        if not call.step.checked:
            return Outcome(error=ValueError("it returns neither new weights nor gradients"))
        if (symptom := checks.symptom_of(call, checks.loss_of(call))) is None:
            is_still = bool(call.step.clipped_state) and checks.standing_still(call)
            return Outcome(overflowing_clip(call, self._origins, thorough=False) if is_still else None)
        finding = investigate(call, symptom, self._origins, thorough=False)
        is_explained = finding.confidence == "reproduced" or symptom.invalid is not None
        return Outcome(finding) if is_explained else Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        args, kwargs = self._arguments()
        origin = self._origins[-1] if self._origins else None
        debugger.at_operation(lambda: self._function(*args, **kwargs), origin, finding)

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return Call.assembled(self._data["structure"], self._data["leaves"], self._data["static"])

    def _call(self) -> Call:
        function = jax.jit(self._function, **self._data["options"])
        args, kwargs = self._arguments()
        call, traced = Call.of(function, args, kwargs), function.trace(*args, **kwargs)
        sys.setprofile(None)  # the user's code has run, and noting calls would only slow the rest
        call.step, call.jaxpr = step_of(traced), traced.jaxpr
        call.place, call.number = self.place, self._data["step"]
        call.results = jax.tree_util.tree_leaves(function(*args, **kwargs))
        call.step.sort(self._data["handed"])
        return call


def _as_nnx(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what `nnx.jit` hands to `jax.jit`, with the context in which it is called."""
    from flax import nnx
    from flax.nnx.transforms.compilation import JitFn

    inner = JitFn(function, None, None, None, tag := object())

    @functools.wraps(function, updated=())
    def in_context(*args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(tag):
            return inner(*args, **kwargs)

    return in_context
