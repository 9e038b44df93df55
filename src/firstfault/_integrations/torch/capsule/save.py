"""Writes the capsule of a fault, once it has seen that what it is about to store gives that fault."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.collector import SPARE_BYTES, Collector, Ran, recording_calls
from firstfault._diagnosis.capsule.definitions import calls_of, has_unpacking
from firstfault._diagnosis.capsule.keep import Refused
from firstfault._integrations.torch.capsule import objects
from firstfault._integrations.torch.capsule.constructors import Construction, construction_of
from firstfault._integrations.torch.capsule.steps import Clip, Raising, Step, TorchStep, Update
from firstfault._integrations.torch.capsule.trim import trimmed
from firstfault._integrations.torch.names import Names
from firstfault._integrations.torch.wrappers import needs_gathering
from firstfault._runtime.session import Session

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checkpoint import LastGood
    from firstfault._integrations.torch.checks.diagnoser import Diagnosis


def write(folder: Path, session: Session, diagnosis: Diagnosis, diverged: bool, last_good: LastGood) -> None:
    """Write the capsule, or raise Refused. This runs the program's code."""
    names, library = Names(), set[types.CodeType]()
    step, expected, ran = _failing_step(diagnosis, names, library)
    members, gradients, earlier = step.contents()
    packer = (save.added_objects("torch") or objects).Packer(earlier, gradients)
    packer.layout = functools.partial(packer.layout, last_good=last_good)
    collector = _Collector(packer, session.started, ran, library)
    found = [(part, names.module(part) or "" if isinstance(part, Module) else names.tensor(part)) for part in members]
    main = {"scene": step.encode(collector.selection), "names": [pair for pair in found if pair[1] is not None]}
    manifest = save.manifest_for("torch", session, diagnosis.finding, expected, diverged) | {"scene": step.sort}
    save.write(folder, session.capsule_limit, manifest, main, collector, names.tensor)


def _failing_step(diagnosis: Diagnosis, names: Names, library: set[types.CodeType]) -> tuple[TorchStep, Finding, Ran]:
    """Return the smallest step that gives the fault again, with its finding and the user's code that it runs."""
    for step in _steps(diagnosis):
        step.names = names
        with recording_calls(ran := Ran(), library):
            finding = step.run().finding
        # Gradients that were scaled or changed on their way to the clip are not those that the calls give.
        if finding and (not isinstance(step, Clip) or math.isclose(step.norm, diagnosis.norm or 0, rel_tol=0.01)):
            return step, finding, ran
    raise Refused("running the step again did not give the fault")


def _steps(diagnosis: Diagnosis) -> Iterator[TorchStep]:
    seen = diagnosis.finding
    if diagnosis.update is not None:
        optimizer, parameter, place = diagnosis.update
        yield Update(optimizer, parameter, place, seen.step)
    elif diagnosis.plan is not None:
        if needs_gathering(diagnosis.plan.modules()):
            raise Refused("FSDP1's parameters can be stored only at an update")
        for plan in filter(None, (trimmed(diagnosis.plan), diagnosis.plan)):
            if seen.kind == "exception":
                yield Raising(plan, "output")
            elif diagnosis.norm is None:
                yield Step(plan, seen.path[-1] if seen.path else "result")
            else:
                yield Clip(plan, Place(seen.stack, seen.context), seen.op, seen.step)


class _Collector(Collector):
    """Collects the arguments of the modules' constructors too."""

    def _notice(self, number: int, module: Any) -> None:
        if isinstance(module, Module) and (construction := construction_of(module)) is not None:
            with contextlib.suppress(ReferenceError):
                if packed := self.packer.try_pack(self._given(type(module), construction), SPARE_BYTES):
                    self.objects.setdefault("constructors", {})[number] = packed

    def _given(self, cls: type[Module], construction: Construction) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments without those that the call left out, so that an edited default takes effect."""
        signature, values = inspect.signature(cls.__init__), construction.arguments()
        parameters = list(signature.parameters.values())[1:]
        trees = [text.tree for text in self._sources.values() if text.file == os.path.abspath(construction.file)]
        calls = [call for tree in trees for call in calls_of(tree, cls) if call.lineno == construction.line]
        count = max((len(call.args) for call in calls), default=len(parameters))
        keywords = {keyword.arg for call in calls for keyword in call.keywords}
        if not any(map(has_unpacking, calls)):
            for parameter in parameters[count:]:
                if parameter.name not in keywords and parameter.default is not parameter.empty:
                    del values[parameter.name]
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                values[parameter.name] = self.selection.constructor_keywords(values[parameter.name])
            elif parameter.name in values:
                values[parameter.name] = self.selection.constructor_argument(parameter.name, values[parameter.name])
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY) for parameter in parameters):
            bound = inspect.BoundArguments(signature.replace(parameters=parameters), values)
            return bound.args, bound.kwargs
        rest: dict[str, Any] = next((values.pop(last.name) for last in parameters if last.kind is last.VAR_KEYWORD), {})
        return (), values | rest
