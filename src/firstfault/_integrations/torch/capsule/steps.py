"""Defines what a capsule runs: the calls of a step, the same followed by a gradient norm, or an optimizer's update.

Each is stored as plain data, and knows how to look for its fault and how to stop at it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import default_collate

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.capsule.selection import Selection
from firstfault._diagnosis.capsule.stored_step import Outcome, StoredStep, decode_place, encode_place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.capsule import debugger
from firstfault._integrations.torch.capsule.arrays import available
from firstfault._integrations.torch.diagnose.batch_errors import BatchError
from firstfault._integrations.torch.diagnose.investigation import Investigation, NotReproduced
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan, Sign
from firstfault._integrations.torch.diagnose.replay import measure_gradients
from firstfault._integrations.torch.diagnose.update import group_of, rerun_update
from firstfault._integrations.torch.hooks.loaders import Batch
from firstfault._integrations.torch.names import Names
from firstfault._integrations.torch.wrappers import plain_name, unwrap
from firstfault._native import Trait

# These names are part of the format: a field that is renamed in the code keeps its old name here. One that an
# older capsule lacks keeps its default.
_CALL = """id kind target step traits args kwargs holes neighbours torch_rng grad_enabled training from_model
    from_gradient updates until_backward part_of"""
_INPUT = "value producer output needs_grad written foreign original maker computed"
_BATCH = Batch(lambda: None, None, default_collate, True)
_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")
# The parts that may have names; the ids of the tensors whose gradients are stored; and buffers' earlier values, by id.
Contents = tuple[list[Any], set[int], dict[int, Tensor]]


class StoredNames(Names):
    """Gives parts the names that they had in the run. The model that named them need not be in the capsule."""

    def __init__(self, named: list[tuple[Any, str]]) -> None:
        self._named = named

    @functools.cached_property
    def _names(self) -> dict[int, str]:  # not before the step runs, as an edited constructor may add parts
        names = {id(member): name for member, name in self._named}
        for member, prefix in self._named:
            parts = [(prefix, member)]
            if isinstance(member, Module):
                parts = [*member.named_modules(prefix=prefix), *member.named_parameters(prefix)]
                parts = [(plain_name(name), part) for name, part in (*parts, *member.named_buffers(prefix))]
                names |= {id(part): name for name, part in parts}
            for name, part in parts:
                if isinstance(part, Tensor) and not torch.nn.parameter.is_lazy(part):
                    names[tensors.address(part)] = name
        return names


class Step(StoredStep):
    """The calls that lead to a symptom."""

    sort = "step"
    names: Names  # set before it is run

    def __init__(self, plan: Plan, ending: str) -> None:
        self.plan, self.ending = plan, ending
        self._investigation = Investigation(plan)
        self._further: list[tuple[Sign, str]] = []  # other symptoms to look for

    def encode(self, selection: Selection) -> dict[str, Any]:
        """Return the step as plain data, for `decode`."""
        plan = self.plan
        return {
            "calls": [_encode_call(call, selection) for call in plan.calls],
            "makers": [_encode_call(call, selection) for call in plan.makers.values()],
            "sign": plan.sign.value,
            "suspects": plan.suspects,
            "parameters": plan.parameters,
            "error": plan.error,
            "ending": self.ending,
        }

    def contents(self) -> Contents:
        """Return what a packer needs to know of the step's tensors."""
        plan = self.plan
        members = [given.value for given in plan.held()], plan.suspects, plan.parameters, map(unwrap, plan.modules())
        read = {id(given.value) for call in plan.calls if call.traits & Trait.GETS_GRADIENT for given in call.inputs}
        return [*itertools.chain(*members)], read, {id(buffer): values for buffer, values in plan.earlier}

    def places(self) -> list[Place]:
        return [call.place for call in (*self.plan.calls, *self.plan.makers.values())]

    def after_edit(self) -> None:
        """Look further: an edit may move the symptom from the loss to a gradient, or from an exception to an output."""
        plan = self.plan
        if plan.sign is Sign.BUFFER:
            buffers = [buffer for module in plan.modules() for buffer in module.buffers()]
            plan.suspects += [buffer for buffer in buffers if not tensors.any_bad([buffer])]
        elif plan.sign is Sign.EXCEPTION:
            self._further = [(Sign.OUTPUT, "output")]
        elif plan.calls[-1].traits & Trait.BACKWARD:
            self._further = [(Sign.INPUT, "loss"), (Sign.GRADIENT, "gradient")]
        elif plan.sign is Sign.GRADIENT:
            self._further = [(Sign.GRADIENT, "gradient")]

    def run(self) -> Outcome:
        outcome = self._look(self.plan, self.ending)
        for sign, ending in self._further:
            if outcome == Outcome():
                outcome = self._look(dataclasses.replace(self.plan, sign=sign, suspects=[]), ending)
        return outcome

    def _look(self, plan: Plan, ending: str) -> Outcome:
        self._investigation = Investigation(plan)
        self._investigation.names = self.names
        first = self._investigation.reproduce()
        if first.trace is None:
            return Outcome(None, first.error, first.present)
        try:
            return Outcome(self._investigation.isolate(first, ending))
        except NotReproduced:
            return Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        debugger.at_operation(self._investigation, finding)


class Raising(Step):
    """The calls that lead to an exception which the batch causes."""

    sort = "exception"

    def run(self) -> Outcome:
        self._experiments = BatchError(self.plan, self.names)
        if self._experiments.reproduce():
            return Outcome(self._experiments.finding[0])
        if (failure := self._experiments.other) is not None:
            return Outcome(error=failure.error)
        return super().run() if self._further else Outcome()

    def debug(self, finding: Finding) -> None:
        if finding.kind == "exception":
            debugger.at_failure(self._experiments.failure, finding)
        else:
            super().debug(finding)


class Clip(Step):
    """A step whose gradient norm overflows. The clip overwrote the gradients, so a run computes them, and `norm`."""

    sort = "clip"

    def __init__(self, plan: Plan, place: Place, op: str | None, step: int | None) -> None:
        super().__init__(plan, "gradient")
        self.norm = math.nan
        self.place, self._op, self._step = place, op, step

    def encode(self, selection: Selection) -> dict[str, Any]:
        return {**super().encode(selection), "place": encode_place(self.place), "op": self._op, "step": self._step}

    def places(self) -> list[Place]:
        return [*super().places(), self.place]

    def run(self) -> Outcome:
        result, measured = measure_gradients(self.plan, _norms)
        if result.error is not None or result.present or measured is None:
            return super().run()
        found = [(leaf, *norms) for leaf, norms in measured if norms is not None]
        self.norm = math.hypot(*(norm for _, norm, _ in found))
        if not found or torch.stack([rounded for _, _, rounded in found]).norm().isfinite():
            return Outcome()
        largest, _, rounded = max(found, key=lambda entry: entry[1])
        named = [(self.names.parameter(leaf), norm) for leaf, norm, _ in found]
        explanation = _native.explain_clip(self.norm, tensors.dtype_name(rounded), named, True)
        facts = {"phase": "clip", "op": self._op, "step": self._step, "tensor": self.names.tensor(largest)}
        return Outcome(finding_of(explanation, "silent", "reproduced", self.place, **facts))

    def debug(self, finding: Finding) -> None:
        if finding.phase == "clip":
            measured = measure_gradients(self.plan, tensors.values_of)[1] or []
            gradients = {self.names.parameter(leaf): values for leaf, values in measured if values is not None}
            debugger.interact(finding, {"operands": gradients})
        else:
            super().debug(finding)


def _norms(gradient: Tensor) -> tuple[float, Tensor] | None:
    """Return a gradient's true norm, and its norm as a clip computes it."""
    values = tensors.values_of(gradient)
    return None if values is None else (tensors.norms_of([values])[0], values.norm().cpu())


class Update(StoredStep):
    """An optimizer's update of one parameter."""

    sort = "update"
    names: Names

    def __init__(self, optimizer: Optimizer, parameter: Tensor, place: Place, step: int | None) -> None:
        self._optimizer, self._parameter, self.place, self._step = optimizer, parameter, place, step

    def encode(self, selection: Selection) -> dict[str, Any]:
        optimizer, parameter = self._optimizer, self._parameter
        own = {key: value for key, value in vars(optimizer).items() if key not in ("param_groups", "state", "step")}
        own = {key: {} if key.endswith("_hooks") else value for key, value in own.items()}
        own["defaults"] = selection.argument("defaults", own.get("defaults", {}))
        return {
            "class": type(optimizer),
            "attributes": selection.attributes(optimizer, own),
            "group": selection.argument("group", {**group_of(optimizer, parameter), "params": [parameter]}),
            "state": dict(optimizer.state.get(parameter, {})),
            "place": encode_place(self.place),
            "step": self._step,
        }

    def contents(self) -> Contents:
        return [self._parameter], {id(self._parameter)}, {}

    def run(self) -> Outcome:
        try:
            finding = next(self._rerun(), None)
        except Exception as error:
            return Outcome(error=error)
        if finding is not None:
            place = Place(finding.stack).inside(self.place)
            finding.location, finding.stack, finding.context = place.location, place.stack, place.context
            finding.step, finding.tensor = self._step, self.names.tensor(self._parameter)
        return Outcome(finding)

    def debug(self, finding: Finding) -> None:
        debugger.at_first_bad_value(lambda: next(self._rerun(), None), finding)

    def _rerun(self) -> Iterator[Finding]:
        return rerun_update(self._optimizer, self._parameter, self.names.parameter(self._parameter), self.names)


TorchStep = Step | Update


def decode(sort: str, data: dict[str, Any]) -> TorchStep:
    """Make a step from what its `encode` returned."""
    if sort == Update.sort:
        optimizer, (parameter,) = object.__new__(data["class"]), data["group"]["params"]
        state = collections.defaultdict(dict, {parameter: data["state"]})
        vars(optimizer).update(data["attributes"], param_groups=[data["group"]], state=state)
        return Update(optimizer, parameter, decode_place(data["place"]), data["step"])
    calls, makers = ([_decode_call(call) for call in data[key]] for key in ("calls", "makers"))
    by_id = {call.id: call for call in makers}
    plan = Plan(calls, Sign(data["sign"]), by_id, data["suspects"], data["parameters"], data["error"])
    if sort == Clip.sort:
        return Clip(plan, decode_place(data["place"]), data["op"], data["step"])
    return (Raising if sort == Raising.sort else Step)(plan, data["ending"])


def _encode_call(call: Call, selection: Selection) -> dict[str, Any]:
    data = {name: getattr(call, name) for name in _CALL.split()}
    data["args"], data["kwargs"] = selection.arguments(call.args, call.kwargs or {})
    if not isinstance(call.target, Module):
        data["target"] = getattr(call.target, "_torchdynamo_orig_callable", call.target)
    data["traits"], data["autocast"], data["place"] = int(call.traits), call.autocast, encode_place(call.place)
    data["host_rng"] = call.host_rng and (call.host_rng.python, call.host_rng.numpy)
    enclosed = {id(tensor): tensor for tensor in _native.tensors_in([call.args, call.kwargs])}
    data["inputs"] = [{name: getattr(given, name) for name in _INPUT.split()} for given in call.inputs]
    for stored, given in zip(data["inputs"], call.inputs, strict=True):
        stored.update(batch=given.batch and given.batch[1], original=enclosed.get(given.original))
    return data


def _decode_call(data: dict[str, Any]) -> Call:
    call = Call(place=decode_place(data["place"]), **{name: data[name] for name in _CALL.split() if name in data})
    call.host_rng = data["host_rng"] and HostState(*data["host_rng"])
    call.autocast = {available(device).type: dtype for device, dtype in data["autocast"].items()}
    call.torch_rng = [state if state is None else state.cpu() for state in call.torch_rng]
    for stored in data["inputs"]:
        call.inputs.append(given := Input(**{name: stored[name] for name in _INPUT.split() if name in stored}))
        given.batch = None if stored["batch"] is None else (_BATCH, stored["batch"])
        given.original = 0 if stored["original"] is None else id(stored["original"])
    if not isinstance(call.target, Module):
        call.args = tuple(map(_on_this_machine, call.args))
        call.kwargs = {name: _on_this_machine(value) for name, value in (call.kwargs or {}).items()}
        if call.target is Tensor.cuda and not torch.cuda.is_available():
            call.target, call.args, call.kwargs = Tensor.cpu, call.args[:1], {}
    return call


def _on_this_machine(value: Any) -> Any:
    return str(available(value)) if isinstance(value, str) and _ACCELERATOR.fullmatch(value) else value
