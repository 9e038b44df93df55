"""Finds gradient clips whose norm overflows, both PyTorch's own and those written by hand."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base import source
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.diagnoser import Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

# No clip has a limit like this, so gradients that are still this large were not limited.
_UNLIMITED = 1e6
_FREE_REPLAYS = 4
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass
class _Overflow:
    """A norm that has overflowed. It is a fault once an update uses the gradients."""

    parameters: list[Tensor]
    norms: list[float]  # before the clip
    dtype: str
    op: str
    place: Place
    resets: int
    by_hand: bool = True


class ClipChecks:
    """Remembers the overflow of the step under way, and diagnoses it at the update."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self._overflow: _Overflow | None = None
        self._in_step: tuple[int, _Overflow] | None = None  # a hand-written one with its epoch; `forget` leaves it
        self._wipes = self._hooked_wipes = 0

    def clip(
        self, clip: Callable[..., Tensor], parameters: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        """Run PyTorch's `clip_grad_norm_` and check it. Under skip, use the safe clip if it would overflow."""
        if not self._checker.guarded(tensors.runs_behind, parameters[0]):
            return self._clip_now(clip, parameters, args, kwargs, lambda: tensors.survey(p.grad for p in parameters))
        device = self._checker.device
        if (total := device.clip(parameters, lambda: clip(parameters, *args, **kwargs))) is None:
            total = self._clip_now(clip, parameters, args, kwargs, lambda: device.await_clip(parameters))
            limit = args[0] if args else kwargs.get("max_norm")
            if isinstance(limit, int | float) and limit >= 0:  # any other may have made the gradients NaN, or larger
                self._checker.guarded(device.clipped, parameters)
        return total

    def _clip_now(
        self,
        clip: Callable[..., Tensor],
        parameters: list[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        measure: Callable[[], _native.Survey],
    ) -> Tensor:
        peers = self._diagnoser.peers
        survey = None if self._diagnoser.is_quiet else self._checker.guarded(measure)
        survey = None if self._diagnoser.is_quiet else survey  # a deferred check may have failed meanwhile
        is_sharded = survey is not None and peers is not None and self._checker.guarded(peers.shares, parameters)
        if peers is not None and is_sharded and not self._checker.guarded(peers.complete, parameters, survey):
            survey = None
        if survey is None or math.isnan(survey.largest):
            if survey is not None:
                self._checker.guarded(self._checker.gradients.discarded)
            return clip(parameters, *args, **kwargs)
        self._tape.unclipped_norms = survey.norms
        if self._tape.skipping and self._checker.guarded(self._is_repaired, parameters, survey, args, kwargs):
            from firstfault._numeric.clip import clip_grad_norm_

            return clip_grad_norm_(parameters, *args, **kwargs)
        try:
            total = clip(parameters, *args, **kwargs)
        except RuntimeError:  # error_if_nonfinite
            self._checker.guarded(self._suspect, parameters, survey, None)
            raise
        if is_sharded:  # the total is not known until it is asked of every rank
            self._checker.guarded(self._suspect, parameters, survey, None)
        # On a device, reading the total would mean waiting again: do so only if it can have overflowed.
        elif _native.is_on_host(total) or _may_overflow(parameters, survey, args, kwargs):
            self._checker.guarded(self._suspect, parameters, survey, total)
        return total

    def overflowed(self, entry: Entry, number: Tensor) -> None:
        """Note an infinite number that was computed from the gradients. It may be only for a log."""
        if self._diagnoser.is_quiet or self._pending():
            return
        parameters = parameters_on(self._tape)
        accumulated = (parameters, [parameter.grad for parameter in parameters])
        for owners, gradients in (accumulated, self._returned_gradients()):
            norms = tensors.survey(gradients).norms
            if math.isfinite(sum(norms)) and math.hypot(*norms) > _root_of_largest(number) / 2:
                op, resets = traits.op_of(entry), self._tape.resets
                self._overflow = _Overflow(owners, norms, tensors.dtype_name(number), op, place_of(entry), resets)
                self._in_step = (self._checker.context.epoch, self._overflow)
                self._tape.alert = True
                return

    def diagnosis_of_update(self) -> Diagnosis | None:
        """Return the fault for a hand-written update that was scaled by a norm which overflowed."""
        (epoch, overflow), self._in_step = self._in_step or (-1, None), None
        if overflow is None or epoch != self._checker.context.epoch:
            return None
        return self._with_sample(overflow, zeroed=True)

    def zero_after_hooks(self, hooked: list[Tensor]) -> None:
        """Check whether gradients that have just become zero were wiped by a clip in their hooks."""
        self._hooked_wipes += 1
        is_skipped = self._hooked_wipes > _FREE_REPLAYS and self._hooked_wipes.bit_count() > 1  # ever more rarely
        if self._diagnoser.is_quiet or self._pending() or is_skipped:
            return
        passes = [entry for entry in self._tape.entries() if entry.kind is Kind.backward]
        with without_hooks(hooked):
            if not (norms := self._checker.replayed_norms(passes[-1:], hooked)):
                return
        largest = hooked[norms.index(max(norms))]
        if math.isfinite(sum(norms)) and max(norms) > _root_of_largest(largest.real):
            place, dtype = _place_of_hook(largest, place_of(passes[-1])), tensors.dtype_name(largest.real)
            self._overflow = _Overflow(hooked, norms, dtype, "norm", place, self._tape.resets)
            self._tape.alert = self._tape.gradients_written = True
            self._hooked_wipes = 0

    def diagnosis(self, *, raised: bool = False) -> Diagnosis | None:
        """Return the fault of an update that is about to use gradients that a clip has spoiled, if any."""
        if (overflow := self._pending()) is None:
            return None
        after = tensors.survey(parameter.grad for parameter in overflow.parameters).norms
        largest = overflow.norms.index(max(overflow.norms))
        zeroed = after[largest] == 0
        has_failed = self._tape.gradients_written and (zeroed or after[largest] > _UNLIMITED)
        return self._with_sample(overflow, zeroed) if raised or has_failed or not overflow.by_hand else None

    def wiped(self, parameters: list[Tensor]) -> None:
        """Replay a step whose gradients were overwritten with zeros, to tell a failed clip from dead units."""
        self._wipes += 1
        if self._pending() or self._wipes.bit_count() > 1:  # ever more rarely
            return
        entries = [entry for entry in self._tape.entries() if entry.pinned]
        passes = [entry for entry in entries if entry.kind is Kind.backward and not entry.cleared]
        writes = [entry for entry in entries if entry.kind is not Kind.backward]
        may_clip = writes or self._diagnoser.has_compiled
        if not may_clip or not (norms := self._checker.replayed_norms(passes, parameters)):
            return
        largest = parameters[norms.index(max(norms))].real
        if math.isfinite(sum(norms)) and math.hypot(*norms) > _root_of_largest(largest):
            # A clip inside a compiled graph is known only by the step after it.
            op = traits.op_of(writes[0]) if writes else "step"
            dtype, place = tensors.dtype_name(largest), place_of(writes[0]) if writes else Place.here()
            self._overflow = _Overflow(parameters, norms, dtype, op, place, self._tape.resets)
            self._tape.alert = True

    def inside_optimizer(self, parameters: list[Tensor], norms: list[float]) -> Diagnosis | None:
        """Return the fault of a step that has zeroed gradients whose squares overflow, in a clip of its own."""
        largest = parameters[norms.index(max(norms))]
        if largest.grad is None or tensors.survey([largest.grad]).largest != 0:
            return None
        dtype = tensors.dtype_name(largest.real)
        overflow = _Overflow(parameters, norms, dtype, "step", Place.here(), self._tape.resets)
        return self._with_sample(overflow, zeroed=True)

    def suspect(self, parameters: list[Tensor], norms: list[float]) -> None:
        """Note that PyTorch's clip has overflowed on gradients that had these norms."""
        self._overflow = self._of_torch(parameters, norms)
        self._tape.alert = True

    def refused(self, parameters: list[Tensor]) -> None:
        """Check a clip that has raised because of `error_if_nonfinite`."""
        if not math.isnan((survey := tensors.survey(parameter.grad for parameter in parameters)).largest):
            self._suspect(parameters, survey, None)

    def forget(self) -> None:
        """Drop the overflow, as its step is over."""
        self._overflow = None

    def _returned_gradients(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """Return the weights of the last `autograd.grad` or torch.func call, and the gradients that it gave."""
        calls = [entry for entry in self._tape.entries() if entry.traits & Trait.DIFFERENTIATES]
        if not calls:
            return [], []
        given = (argument.value for argument in calls[-1].arguments if argument.from_model)
        weights = dict(enumerate(weight for weight in given if weight is not None and weight.is_leaf))
        outputs = sorted(self._tape.live_outputs(calls[-1].id), key=lambda pair: pair[0])
        owners = [weights[at] if at in weights and weights[at].shape == got.shape else got for at, got in outputs]
        return owners, [gradient for _, gradient in outputs]

    def _pending(self) -> _Overflow | None:
        return self._overflow if self._overflow and self._overflow.resets == self._tape.resets else None

    def _suspect(self, parameters: list[Tensor], survey: _native.Survey, total: Tensor | None) -> None:
        if survey.near_overflow if total is None else tensors.any_bad([total]):
            self.suspect(parameters, survey.norms)

    def _of_torch(self, parameters: list[Tensor], norms: list[float]) -> _Overflow:
        dtype = tensors.dtype_name(parameters[norms.index(max(norms))].real)
        return _Overflow(parameters, norms, dtype, "clip_grad_norm", Place.here(), self._tape.resets, by_hand=False)

    def _is_repaired(
        self, parameters: list[Tensor], survey: _native.Survey, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        if not _may_overflow(parameters, survey, args, kwargs):
            return False
        order = _order_of(args, kwargs)
        if (peers := self._diagnoser.peers) is not None and peers.shares(parameters):
            overflows = order == 2 and survey.near_overflow
        else:
            gradients = (tensors.values_of(parameter.grad) for parameter in parameters if parameter.grad is not None)
            norms = [gradient.norm(order).cpu() for gradient in gradients if gradient is not None]
            overflows = not torch.linalg.vector_norm(torch.stack(norms), order).isfinite()
        if not overflows:
            return False
        finding = self._diagnosis(self._of_torch(parameters, survey.norms), zeroed=True).finding
        if self._checker.session.ignores(finding):
            return False
        self._checker.session.repaired(finding)
        return True

    def _with_sample(self, overflow: _Overflow, zeroed: bool) -> Diagnosis:
        diagnosis = self._diagnosis(overflow, zeroed)
        return damage.with_sample(self._checker, diagnosis, overflow.parameters, math.hypot(*overflow.norms))

    def _diagnosis(self, overflow: _Overflow, zeroed: bool) -> Diagnosis:
        names = Names()
        named = list(zip(map(names.parameter, overflow.parameters), overflow.norms, strict=True))
        norm = math.hypot(*overflow.norms)
        explanation = _native.explain_clip(norm, overflow.dtype, named, zeroed)
        finding = finding_of(explanation, "silent", "observed", overflow.place, phase="clip", op=overflow.op)
        finding.step, finding.label = self._checker.context.steps, f"gives Inf for a norm of {norm:.3g}"
        finding.tensor = names.tensor(overflow.parameters[overflow.norms.index(max(overflow.norms))])
        passes = [entry for entry in self._tape.entries() if entry.kind is Kind.backward and entry.pinned]
        passes = [entry for entry in passes if not entry.cleared] or passes
        plans = self._checker.plans(Sign.GRADIENT, passes, parameters=overflow.parameters)
        return Diagnosis(finding, plans[0], norm=norm) if plans else Diagnosis(finding)


@contextlib.contextmanager
def without_hooks(parameters: list[Tensor], kinds: Sequence[str] = _HOOKS) -> Iterator[None]:
    """Take the gradient hooks off these parameters for a while."""
    tables = [(table, dict(table)) for tensor in parameters for kind in kinds if (table := getattr(tensor, kind, None))]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _place_of_hook(parameter: Tensor, backward: Place) -> Place:
    """Return the first line of the program's own hook on a parameter, or else the place of the backward pass."""
    hooks = [hook for name in _HOOKS for hook in (getattr(parameter, name, None) or {}).values()]
    codes = [getattr(getattr(hook, "func", hook), "__code__", None) for hook in hooks]
    own = [code for code in codes if code is not None and source.is_users(code.co_filename)]
    return Place.of([(own[0], 0, {})]).inside(backward) if own else backward


def _order_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    return float(kwargs.get("norm_type", args[1] if len(args) > 1 else 2))


def _may_overflow(
    parameters: list[Tensor], survey: _native.Survey, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Tell from the gradients' L2 norms whether the norm that a clip is asked for can overflow."""
    order, total = _order_of(args, kwargs), math.hypot(*survey.norms)
    if order == math.inf or total == 0:
        return False
    largest = min(torch.finfo(dtype).max for dtype in {p.dtype for p in parameters if p.grad is not None})
    # A norm of order below 2 exceeds the L2 norm, by a factor that depends on the number of values.
    bound = total * sum(p.numel() for p in parameters) ** 0.5 if order < 2 else total
    return order < 1 or bound > largest ** (1 / order) / 2


def _root_of_largest(number: Tensor) -> float:
    """Return the least norm that can overflow. Float16 sums its squares in float32, but may have to hold them."""
    return math.sqrt(torch.finfo(number.dtype).max)
