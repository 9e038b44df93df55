"""What a capsule runs: the calls of a step, the same followed by a gradient norm, or an optimizer's update.

Each is stored as plain data, and knows how to look for its fault and how to stop at it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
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
from firstfault._diagnosis.capsule.stored_step import Outcome, decode_place, encode_place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.capsule import debugger
from firstfault._integrations.torch.capsule.arrays import available
from firstfault._integrations.torch.diagnose.investigation import Investigation, NotReproduced
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan, Sign
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._integrations.torch.diagnose.update import group_of, rerun_update
from firstfault._integrations.torch.hooks.loaders import Batch
from firstfault._integrations.torch.names import Names, unwrap
from firstfault._native import Trait

# These names are part of the format: a field that is renamed in the code keeps its old name here.
_CALL = """id kind target step traits args kwargs holes neighbours torch_rng grad_enabled training from_model
    from_gradient updates"""
_INPUT = "value producer output needs_grad written foreign original maker"
_BATCH = Batch(lambda: None, None, default_collate, True)
_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")


class StoredNames(Names):
    """The model that gave a part its name need not be in the capsule."""

    def __init__(self, named: list[tuple[Any, str]]) -> None:
        self._names = {id(member): name for member, name in named}
        for member, prefix in named:
            parts = (
                (member.named_modules, member.named_parameters, member.named_buffers)
                if isinstance(member, Module)
                else ()
            )
            self._names |= {id(part): name for each in parts for name, part in each(prefix=prefix)}
            for name, part in [(prefix, member), *(pair for each in parts[1:] for pair in each(prefix=prefix))]:
                if isinstance(part, Tensor) and not torch.nn.parameter.is_lazy(part):
                    self._names[tensors.address(part)] = name


class Step:
    sort = "step"

    def __init__(self, plan: Plan, ending: str) -> None:
        self.plan, self.ending = plan, ending
        self._investigation = Investigation(plan)
        self._further: list[tuple[Sign, str]] = []  # other symptoms to look for

    def encode(self, selection: Selection) -> dict[str, Any]:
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

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Scene:
        return cls(_decode_plan(data), data["ending"])

    def members(self) -> list[Any]:
        """The modules and tensors that may have names."""
        held = [each.value for each in self.plan.held()]
        return [*held, *self.plan.suspects, *self.plan.parameters, *map(unwrap, self.plan.modules())]

    def earlier(self) -> dict[int, Tensor]:
        return {id(buffer): values for buffer, values in self.plan.earlier}

    def gradients(self) -> set[int]:
        return {id(each.value) for call in self.plan.calls if call.traits & Trait.GETS_GRADIENT for each in call.inputs}

    def places(self) -> list[Place]:
        """Those whose code is not run again."""
        return [call.place for call in (*self.plan.calls, *self.plan.makers.values())]

    def after_edit(self) -> None:
        """An edit may only move the symptom: from the loss to a gradient, or from an exception to an output."""
        plan = self.plan
        if plan.sign is Sign.BUFFER:
            buffers = [each for module in plan.modules() for each in module.buffers()]
            plan.suspects += [each for each in buffers if not tensors.any_bad([each])]
        elif plan.sign is Sign.EXCEPTION:
            self._further = [(Sign.OUTPUT, "output")]
        elif plan.calls[-1].traits & Trait.BACKWARD:
            self._further = [(Sign.INPUT, "loss"), (Sign.GRADIENT, "gradient")]
        elif plan.sign is Sign.GRADIENT:
            self._further = [(Sign.GRADIENT, "gradient")]

    def run(self, names: Names) -> Outcome:
        outcome = self._look(self.plan, self.ending, names)
        for sign, ending in self._further:
            if outcome == Outcome():
                outcome = self._look(dataclasses.replace(self.plan, sign=sign, suspects=[]), ending, names)
        return outcome

    def _look(self, plan: Plan, ending: str, names: Names) -> Outcome:
        self._investigation = Investigation(plan)
        self._investigation.names = names
        first = self._investigation.reproduce()
        if first.trace is None:
            return Outcome(None, first.error, first.present)
        try:
            return Outcome(self._investigation.isolate(first, ending))
        except NotReproduced:
            return Outcome(unclear=True)

    def debug(self, finding: Finding) -> None:
        debugger.at_operation(self._investigation, finding)


class Clip(Step):
    """The clip has overwritten the gradients, so they are computed again. After a run, `norm` is their true norm."""

    sort = "clip"

    def __init__(self, plan: Plan, place: Place, op: str | None, step: int | None) -> None:
        super().__init__(plan, "gradient")
        self.norm = math.nan
        self._place, self._op, self._step = place, op, step
        self._gradients: dict[str, Tensor] = {}

    def encode(self, selection: Selection) -> dict[str, Any]:
        return {**super().encode(selection), "place": encode_place(self._place), "op": self._op, "step": self._step}

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Scene:
        return cls(_decode_plan(data), decode_place(data["place"]), data["op"], data["step"])

    def places(self) -> list[Place]:
        return [*super().places(), self._place]

    def run(self, names: Names) -> Outcome:
        replay = _KeepingGradients(self.plan, places=False)
        if (result := replay.run()).error is not None or result.present:
            return super().run(names)
        self._gradients = {names.parameter(each): values for each, values in replay.gradients}
        gradients = [values for _, values in replay.gradients]
        norms = tensors.norms_of(gradients)
        self.norm = math.hypot(*norms)
        if not gradients or torch.stack([each.norm().cpu() for each in gradients]).norm().isfinite():
            return Outcome()
        largest, values = replay.gradients[norms.index(max(norms))]
        named = [(names.parameter(each), norm) for (each, _), norm in zip(replay.gradients, norms, strict=True)]
        explanation = _native.explain_clip(self.norm, tensors.dtype_name(values), named, True)
        facts = {"phase": "clip", "op": self._op, "step": self._step, "tensor": names.tensor(largest)}
        return Outcome(finding_of(explanation, "silent", "reproduced", self._place, **facts))

    def debug(self, finding: Finding) -> None:
        if finding.phase == "clip":
            debugger.interact(finding, {"operands": self._gradients})
        else:
            super().debug(finding)


class Update:
    sort = "update"

    def __init__(self, optimizer: Optimizer, parameter: Tensor, place: Place, step: int | None) -> None:
        self._optimizer, self._parameter, self._place, self._step = optimizer, parameter, place, step
        self._names = Names()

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
            "place": encode_place(self._place),
            "step": self._step,
        }

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Scene:
        optimizer, (parameter,) = object.__new__(data["class"]), data["group"]["params"]
        state = collections.defaultdict(dict, {parameter: data["state"]})
        vars(optimizer).update(data["attributes"], param_groups=[data["group"]], state=state)
        return cls(optimizer, parameter, decode_place(data["place"]), data["step"])

    def members(self) -> list[Any]:
        return [self._parameter]

    def earlier(self) -> dict[int, Tensor]:
        return {}

    def gradients(self) -> set[int]:
        return {id(self._parameter)}

    def places(self) -> list[Place]:
        return [self._place]

    def after_edit(self) -> None:
        pass

    def run(self, names: Names) -> Outcome:
        self._names = names
        try:
            finding = next(self._rerun(), None)
        except Exception as error:
            return Outcome(error=error)
        if finding is not None:
            place = Place(finding.stack).inside(self._place)
            finding.location, finding.stack, finding.context = place.location, place.stack, place.context
            finding.step, finding.tensor = self._step, names.tensor(self._parameter)
        return Outcome(finding)

    def debug(self, finding: Finding) -> None:
        debugger.at_first_bad_value(lambda: next(self._rerun(), None), finding)

    def _rerun(self) -> Iterator[Finding]:
        return rerun_update(self._optimizer, self._parameter, self._names.parameter(self._parameter), self._names)


Scene = Step | Update
DECODERS: dict[str, Callable[[dict[str, Any]], Scene]] = {each.sort: each.decode for each in (Step, Clip, Update)}


class _KeepingGradients(Replay):
    gradients: list[tuple[Tensor, Tensor]]

    def _look(self, last: list[Tensor]) -> None:
        super()._look(last)
        clipped = {id(each) for each in self.plan.parameters}
        found = [(each, each.grad) for each in self.sandbox.leaves if id(each) in clipped and each.grad is not None]
        self.gradients = [(each, values) for each, grad in found if (values := tensors.values_of(grad)) is not None]


def _encode_call(call: Call, selection: Selection) -> dict[str, Any]:
    data = {name: getattr(call, name) for name in _CALL.split()}
    data["args"], data["kwargs"] = selection.arguments(call.args, call.kwargs or {})
    data["target"] = (
        call.target
        if isinstance(call.target, Module)
        else getattr(call.target, "_torchdynamo_orig_callable", call.target)
    )
    data["traits"], data["autocast"], data["place"] = int(call.traits), call.autocast, encode_place(call.place)
    data["until_backward"] = call.until_backward
    data["host_rng"] = call.host_rng and (call.host_rng.python, call.host_rng.numpy)
    data["inputs"] = [
        {
            **{name: getattr(each, name) for name in _INPUT.split()},
            "batch": each.batch and each.batch[1],
            "computed": each.computed,
        }
        for each in call.inputs
    ]
    enclosed = {id(each): each for each in _native.tensors_in([call.args, call.kwargs])}
    for each in data["inputs"]:
        each["original"] = enclosed.get(each["original"])
    return data


def _decode_call(data: dict[str, Any]) -> Call:
    call = Call(place=decode_place(data["place"]), **{name: data[name] for name in _CALL.split()})
    call.until_backward = data.get("until_backward", 0)
    call.host_rng = data["host_rng"] and HostState(*data["host_rng"])
    call.autocast = {available(device).type: dtype for device, dtype in data["autocast"].items()}
    call.torch_rng = [state if state is None else state.cpu() for state in call.torch_rng]
    for stored in data["inputs"]:
        call.inputs.append(each := Input(**{name: stored[name] for name in _INPUT.split()}))
        each.batch = None if stored["batch"] is None else (_BATCH, stored["batch"])
        each.computed = stored.get("computed", False)
        each.original = 0 if stored["original"] is None else id(stored["original"])
    if not isinstance(call.target, Module):
        call.args = tuple(map(_on_this_machine, call.args))
        call.kwargs = {name: _on_this_machine(value) for name, value in (call.kwargs or {}).items()}
        if call.target is Tensor.cuda and not torch.cuda.is_available():
            call.target, call.args, call.kwargs = Tensor.cpu, call.args[:1], {}
    return call


def _on_this_machine(value: Any) -> Any:
    return str(available(value)) if isinstance(value, str) and _ACCELERATOR.fullmatch(value) else value


def _decode_plan(data: dict[str, Any]) -> Plan:
    calls, makers = ([_decode_call(each) for each in data[key]] for key in ("calls", "makers"))
    by_id = {each.id: each for each in makers}
    return Plan(calls, Sign(data["sign"]), by_id, data["suspects"], data["parameters"], data["error"])
