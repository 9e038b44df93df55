"""A stored call. It is traced from the user's code as it is now, and gets the checks and the diagnosis of a run."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.capsule.selection import Selection
from firstfault._diagnosis.capsule.stored_step import Outcome, decode_place, encode_place
from firstfault._integrations.jax import checks
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.capsule import objects
from firstfault._integrations.jax.diagnose.account import Account
from firstfault._integrations.jax.diagnose.investigation import investigate, overflowing_clip
from firstfault._integrations.jax.steps import step_of


def encode(call: Call, selection: Selection) -> dict[str, Any]:
    function = call.function._fun
    is_nnx = type(function).__name__ == "JitFn" and type(function).__module__.startswith("flax.nnx")
    return {
        "function": function.f if is_nnx else function,
        "nnx": is_nnx,
        "options": objects.static_options(call.function),
        "structure": call.structure,
        "leaves": call.arguments,
        "static": {name: selection.argument(name, each, handed_on=False) for name, each in call.static.items()},
        "place": encode_place(call.place),
        "step": call.number,
        "handed": call.step.handed,
    }


class _StoredCall(Call):
    place = Place()


class Scene:
    def __init__(self, data: dict[str, Any]) -> None:
        self._data, self._place = data, decode_place(data["place"])
        self._function = _as_nnx(data["function"]) if data["nnx"] else data["function"]
        self._accounts: list[Account] = []

    def places(self) -> list[Place]:
        return [self._place]

    def after_edit(self) -> None:
        """Every check is made in any case."""

    def play(self) -> Outcome:
        try:
            call = self._call()
        except Exception as error:
            return Outcome(error=error)
        if not call.step.checked:
            return Outcome(error=ValueError("it returns neither new weights nor gradients"))
        if (symptom := checks.symptom_of(call, checks.loss_of(call))) is None:
            is_still = bool(call.step.witnesses) and checks.standing_still(call)
            return Outcome(overflowing_clip(call, self._accounts, thorough=False) if is_still else None)
        finding = investigate(call, symptom, self._accounts, thorough=False)
        is_explained = finding.confidence == "reproduced" or symptom.invalid is not None
        return Outcome(finding) if is_explained else Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        from firstfault._integrations.jax.capsule import debugger

        args, kwargs = self._arguments()
        debugger.at_operation(lambda: self._function(*args, **kwargs), self._accounts[-1:], finding)

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return Call.assembled(self._data["structure"], self._data["leaves"], self._data["static"])

    def _call(self) -> Call:
        function = jax.jit(self._function, **self._data["options"])
        args, kwargs = self._arguments()
        call, traced = _StoredCall(function, args, kwargs), function.trace(*args, **kwargs)
        sys.setprofile(None)  # the user's code has run, and noting calls would only slow the rest
        call.step, call.jaxpr = step_of(traced), traced.jaxpr
        call.place, call.number = self._place, self._data["step"]
        call.results = jax.tree_util.tree_leaves(function(*args, **kwargs))
        call.step.sort(self._data["handed"])
        return call


def _as_nnx(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `nnx.jit` hands to `jax.jit`, with the context in which it is called."""
    from flax import nnx
    from flax.nnx.transforms.compilation import JitFn

    inner = JitFn(function, None, None, None, tag := object())

    @functools.wraps(function, updated=())
    def in_context(*args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(tag):
            return inner(*args, **kwargs)

    return in_context
