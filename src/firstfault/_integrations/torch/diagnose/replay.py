"""Runs a plan once under inspection."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from firstfault import _native
from firstfault._integrations.torch import compiler, generators, tensors, traits, wrappers
from firstfault._integrations.torch.diagnose import frugal
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan, Sign
from firstfault._integrations.torch.diagnose.pointers import EXPOSING
from firstfault._integrations.torch.diagnose.recorder import Key, Recorder
from firstfault._integrations.torch.diagnose.sandbox import Collective, GuardedRecorder, Sandbox, uncompiled
from firstfault._native import Kind, Source, Trait

Measure = TypeVar("Measure")
_OPERATIONS_BEFORE_AN_EXCEPTION = 24


@dataclass
class Result:
    """The outcome of one replay."""

    recorder: Recorder
    trace: _native.Trace | None = None
    present: bool = False  # the symptom came again, whether or not a bad value explains it
    error: Exception | None = None  # one that was not expected
    message: str = ""  # of the expected one, unless the kernel that raised it was itself given a bad value
    bad_tensor: Tensor | None = None  # the parameter or buffer that shows the symptom
    inputs: dict[int, Input] = field(default_factory=dict)  # by the address of the replay's copy

    @property
    def origin(self) -> Key | None:
        """The name of the bad value at which the trace begins."""
        return None if self.trace is None else self.recorder.key_of(self.trace.origin)


class Functions(TorchFunctionMode):
    """Tells the recorder which function the program called, and keeps track of the results that have a history."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.results: list[weakref.ref[Tensor]] = []
        self.part_of = ""  # as in the `Call` that is running
        self.failed: tuple[Exception, str, Any, Any] | None = None  # the last error, with its function and arguments
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        differentiates = getattr(func, "__name__", "") in ("backward", "grad")
        own = "" if differentiates or hasattr(func, "_schema") else traits.op_name(func)
        self._recorder.function = self.part_of or own
        try:
            if own in EXPOSING and args and isinstance(args[0], Tensor):
                self._recorder.expose(args[0])
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            self.failed = error, self._recorder.function, args, kwargs or {}
            raise
        finally:
            self._recorder.function = ""
        self.results += map(weakref.ref, _native.tensors_in(result))
        return result


class Replay:
    """One run of a plan. `substitutes` replace held tensors, by id. Without `naming`, PyTorch takes its fast paths.

    Without `graph` it keeps no activations, and its result's `error` is set if the step turns out to need them.
    """

    compiled = False

    def __init__(
        self,
        plan: Plan,
        *,
        sanitized: Collection[Key] = (),
        kept: Collection[Key] = (),
        substitutes: Mapping[int, Tensor] | None = None,
        naming: bool = True,
        places: bool = True,
        graph: bool = True,
        recorder: type[GuardedRecorder] = GuardedRecorder,
    ) -> None:
        self.plan = plan
        self.sandbox = Sandbox()
        self.recorder = recorder(self.sandbox, sanitized, kept, places=places)
        self.recorder.classify = self._classify
        self.inspection: contextlib.AbstractContextManager[Any] = self.recorder  # watches the kernels of each call
        self._result = Result(self.recorder)
        self.recorder.given = self._result.inputs
        self._functions = Functions(self.recorder)
        self._naming = naming
        self._substitutes = substitutes or {}
        self._copies: dict[int, Tensor] = {}
        self._outputs: dict[int, list[Tensor]] = {}
        self._modules = plan.modules()
        self._buffers: set[int] = set()
        buffers = (buffer for root in self._modules for buffer in root.buffers())
        self._has_inference_buffers = any(not is_lazy(buffer) and buffer.is_inference() for buffer in buffers)
        self._homes: dict[int, tuple[torch.nn.Module, str]] = {}  # of buffers, which a module may replace
        self._activations = None if graph else frugal.DroppedActivations()
        self.drops_gradients = frugal.only_accumulates(plan)
        self._dropped: list[tuple[Tensor, int]] = []  # each leaf whose gradient was bad, with that value

    def run(self) -> Result:
        """Run the calls in a sandbox, and look for the symptom."""
        with self.sandbox as sandbox:
            sandbox.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            sandbox.enter_context(contextlib.nullcontext() if self.compiled else uncompiled())
            sandbox.enter_context(torch.autograd.set_multithreading_enabled(False))
            sandbox.keep_random_state()
            if wrappers.needs_gathering(self._modules):
                from firstfault._integrations.torch.distributed import flat

                sandbox.enter_context(flat.taken_off_if_whole(self._modules))
            sandbox.keep_modules(self._modules)
            self.prepare()
            try:
                with self._activations or contextlib.nullcontext():
                    last = self._run_calls()
                self._look(last)
            except Exception as error:
                self._raised(error)
        self._outputs, self._copies, self._substitutes = {}, {}, {}  # the result keeps this object alive
        if self._activations is not None and self._activations.were_needed:
            self._result.error = RuntimeError("the step needs its activations")
        self.plan.writes_through_pointers |= any(op.pointer_kernel is not None for op in self.recorder.ops)
        return self._result

    def prepare(self) -> None:
        """Give the buffers the values that they had before the step."""
        for buffer, values in self.plan.earlier:
            self.sandbox.keep_values(buffer)
            buffer.data.copy_(values)
        modules = [part for root in self._modules for part in root.modules()]
        self._buffers = {tensors.address(buffer) for module in modules for buffer in module.buffers(recurse=False)}
        self._homes = {id(buffer): (part, key) for part in modules for key, buffer in part._buffers.items()}

    def copy_of(self, given: Input, value: Tensor) -> Tensor:
        """Return a copy of an input that may be written to. A parameter is not copied, as modules use it too."""
        if isinstance(value, torch.nn.Parameter) or (given.needs_grad and value.is_leaf and given.batch is None):
            return value
        copy = value.detach().clone()
        return copy.requires_grad_().clone() if given.needs_grad else copy

    def suspects(self) -> list[Tensor]:
        """Return the parameters or buffers in which to look for the symptom."""
        return self.plan.suspects

    def parameters(self) -> list[Tensor]:
        """Return the parameters of the plan's modules and of its optimizer."""
        return [*(weight for module in self._modules for weight in module.parameters()), *self.plan.parameters]

    def _run_calls(self) -> list[Tensor]:
        if wrappers.needs_gathering(self._modules):
            raise Collective("the other ranks hold parts of the model")
        for call in self.plan.calls:
            self.recorder.call = call.id
            inputs = [self._resolve(given) for given in call.inputs]
            if call is self.plan.calls[-1] and self.plan.sign is Sign.INPUT:
                return [
                    tensor for given, tensor in zip(call.inputs, inputs, strict=True) if not given.written
                ] or inputs
            self._outputs[call.id] = self._run_call(call, inputs)
        return self._outputs[self.plan.calls[-1].id]

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        args, kwargs = call.arguments(inputs)
        written = [tensor for given, tensor in zip(call.inputs, inputs, strict=True) if given.written]
        if call.traits & Trait.EXPOSES and call.inputs[0].maker == call.id:
            self.recorder.stays_bad[tensors.address(inputs[0])] = functools.partial(_stays_bad, call.inputs[0])
        if call.traits & (Trait.BACKWARD | Trait.DIFFERENTIATES) and call.kind != Kind.compound.name:
            # Part of the graph may be the program's own. A compiled graph refuses, as it reuses its buffers.
            kwargs["retain_graph"] = not self.compiled
        if call.traits & Trait.BACKWARD:
            # Reentrant checkpointing hides its parameters from the graph until the backward pass is under way.
            for leaf in (*_leaves(inputs), *self.parameters()):
                self.sandbox.set_gradient_aside(leaf, clear=True)
            if self.drops_gradients:
                frugal.drop_gradients(self.sandbox, self.sandbox.leaves, self._read_gradient)
        elif call.traits & Trait.SETS_GRADIENT:
            self.sandbox.set_gradient_aside(written.pop(), clear=False)
        elif written and traits.property_of(call.target) == "data":
            return inputs[1:]
        elif call.traits & Trait.MARKS and written[0].is_leaf:
            self.sandbox.callback(written[0].requires_grad_, written[0].requires_grad)
        target, result = call.target if self.compiled and compiler.is_compiled(call.target) else _unwrapped(call), None
        self._functions.part_of = call.part_of
        naming = self._functions if self._naming else contextlib.nullcontext()
        with self._conditions(call), self._without_updates(call) as losses, naming, self.inspection:
            result = invoke(target, args, kwargs)
        return [*_native.tensors_in(losses or result), *written]

    def _read_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        if (value := self.recorder.value_of(gradient)) is not None:
            self._dropped.append((leaf, value))

    def _without_updates(self, call: Call) -> contextlib.AbstractContextManager[Any]:
        if not call.until_backward and (call.kind == Kind.module.name or not compiler.is_compiled(call.target)):
            return contextlib.nullcontext()
        for parameter in self.parameters():  # the function may zero their gradients
            self.sandbox.set_gradient_aside(parameter, clear=True)
        return compiler.rehearsed(call.until_backward)

    @contextlib.contextmanager
    def _conditions(self, call: Call) -> Iterator[None]:
        if call.kind == Kind.module.name and call.target.training != call.training:
            call.target.train(call.training)
        generators.load_states(call.torch_rng)
        if call.host_rng is not None:
            call.host_rng.restore()
        with contextlib.ExitStack() as conditions:
            if self._has_inference_buffers and not call.grad_enabled:  # which can be written in no other mode
                conditions.enter_context(torch.inference_mode())
            conditions.enter_context(torch.set_grad_enabled(call.grad_enabled))
            for device, dtype in call.autocast.items():
                conditions.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def _resolve(self, given: Input) -> Tensor:
        if given.value is None:
            return self._outputs[given.producer][given.output]
        if (key := id(given.value)) not in self._copies:
            with torch.enable_grad():
                own = self._counterpart_of(given.value) if given.foreign else None
                copy = self.copy_of(given, self._substitutes.get(key, given.value)) if own is None else own
            self._copies[key] = copy
            self._result.inputs[tensors.address(copy)] = given
            if given.computed:
                self.recorder.computed.add(tensors.address(copy))
            if tensors.address(copy) != tensors.address(given.value):
                self.recorder.own.add(tensors.address(copy))
        return self._copies[key]

    def _counterpart_of(self, foreign: Tensor) -> Tensor | None:
        """Find the replay's own version of a tensor that a module handed out by an attribute or a hook."""
        alike = []
        for reference in reversed(self._functions.results):
            if (tensor := reference()) is None or not tensor.requires_grad:
                continue
            if (tensor.shape, tensor.dtype) == (foreign.shape, foreign.dtype):
                if torch.allclose(tensor.detach(), foreign.detach(), equal_nan=True):
                    return tensor
                alike.append(tensor)
        # In an experiment the values are meant to differ.
        return alike[0] if alike and (self._substitutes or self.recorder.sanitized) else None

    def _classify(self, tensor: Tensor) -> Source:
        address = tensors.address(tensor)
        given = self._result.inputs.get(address)
        if given is not None and given.batch is not None:
            return Source.batch
        if address in self._buffers:
            return Source.buffer
        is_parameter = tensor.requires_grad and tensor.is_leaf
        return Source.parameter if is_parameter or address in map(tensors.address, self.parameters()) else Source.tensor

    def _look(self, last: list[Tensor]) -> None:
        sign = self.plan.sign
        if sign is Sign.LAST_READ:
            self._trace([self.recorder.last_read(_OPERATIONS_BEFORE_AN_EXCEPTION)])
            self._result.present = self._result.trace is not None
        elif sign is not Sign.EXCEPTION:
            candidates = self.suspects() or self.sandbox.leaves
            homes = [self._homes.get(id(suspect)) for suspect in self.plan.suspects] if sign is Sign.BUFFER else []
            pairs = zip(homes, candidates, strict=False)
            shown: list[Any] = [home[0]._buffers[home[1]] if home else held for home, held in pairs] or last
            shown = [candidate.grad for candidate in candidates] if sign is Sign.GRADIENT else shown
            values = [None if tensor is None else self.recorder.value_of(tensor) for tensor in shown]
            if sign is Sign.GRADIENT:
                found = [*zip(candidates, values, strict=True), *self._dropped]
                order = {id(candidate): position for position, candidate in enumerate(candidates)}
                found = sorted((pair for pair in found if id(pair[0]) in order), key=lambda pair: order[id(pair[0])])
                candidates, values = [leaf for leaf, _ in found], [value for _, value in found]
            graph = self.recorder.graph
            self._result.present = any(value is not None and not graph.value(value).mask for value in values)
            if (position := self._trace(values)) is not None and sign in (Sign.GRADIENT, Sign.BUFFER):
                self._result.bad_tensor = candidates[position]

    def _raised(self, error: Exception) -> None:
        last = self.recorder.call == self.plan.calls[-1].id
        if last and self.plan.sign is Sign.EXCEPTION and type(error).__name__ == self.plan.error:
            self._result.present = True
            self._result.message = "" if self.recorder.running else str(error)
            self._trace([self.recorder.last_read(_OPERATIONS_BEFORE_AN_EXCEPTION)])
        elif isinstance(error, Collective):  # this rank is the origin if what it sends is bad already
            self._result.present = self._trace(list(self.recorder.running)) is not None
            self._result.error = None if self._result.present or self._substitutes else error.with_traceback(None)
        else:
            self._result.error = error.with_traceback(None)

    def _trace(self, values: list[int | None]) -> int | None:
        """Keep the trace with the earliest origin, and give the position of its symptom."""
        graph = self.recorder.graph
        traces = {at: trace for at, value in enumerate(values) if value is not None and (trace := graph.trace(value))}
        position = min(traces, key=lambda at: traces[at].origin, default=None)
        self._result.trace = None if position is None else traces[position]
        return position


class _GradientReplay(Replay):
    """A replay that measures the gradients of the plan's parameters before they are dropped."""

    def __init__(self, plan: Plan, measure: Callable[[Tensor], Any], **options: Any) -> None:
        super().__init__(plan, places=False, **options)
        self.measures: list[tuple[Tensor, Any]] = []
        self.is_finished = False
        self._measure = measure

    def _read_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        super()._read_gradient(leaf, gradient)
        self.measures.append((leaf, self._measure(gradient)))

    def _look(self, last: list[Tensor]) -> None:
        wanted = {id(parameter): parameter for parameter in self.plan.parameters}
        self.measures += [(leaf, self._measure(leaf.grad)) for leaf in wanted.values() if leaf.grad is not None]
        order = {id(leaf): position for position, leaf in enumerate(self.sandbox.leaves)}
        kept = (pair for pair in self.measures if id(pair[0]) in wanted)
        self.measures, self.is_finished = sorted(kept, key=lambda pair: order.get(id(pair[0]), -1)), True
        super()._look(last)


def measure_gradients(
    plan: Plan, measure: Callable[[Tensor], Measure], **options: Any
) -> tuple[Result, list[tuple[Tensor, Measure]] | None]:
    """Replay the plan, and return each of its parameters with the measure of its gradient, or None if it raises."""
    replay = _GradientReplay(plan, measure, **options)
    replay.drops_gradients &= sum(bool(call.traits & Trait.BACKWARD) for call in plan.calls) == 1
    result = replay.run()
    # Reentrant checkpointing may store a gradient in parts, and only their sum can be measured.
    if len({id(leaf) for leaf, _ in replay.measures}) < len(replay.measures):
        replay = _GradientReplay(plan, measure, **options)
        replay.drops_gradients = False
        result = replay.run()
    return result, replay.measures if replay.is_finished else None


def gradient_norms(plan: Plan, substitutes: Mapping[int, Tensor] | None = None) -> Iterator[list[float]]:
    """Replay the plan, and yield the norms of its suspects' gradients unless it raises."""
    _, found = measure_gradients(plan, lambda it: tensors.survey([it]).norms[0], substitutes=substitutes, naming=False)
    if found is not None:
        norms = {id(parameter): norm for parameter, norm in found}
        yield [norms.get(id(suspect), 0.0) for suspect in plan.suspects]


@contextlib.contextmanager
def recorded(function: Any, *args: Any) -> Iterator[tuple[Recorder, Any]]:
    """Call a function, and give the recorder that has watched it and its result. The call is undone afterwards."""
    with Sandbox() as sandbox:
        sandbox.keep_random_state()
        recorder = GuardedRecorder(sandbox, kept=None)
        with Functions(recorder), recorder:
            result = invoke(function, args, {})
        yield recorder, result


def invoke(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the target. The frames outside this one are the replay's, and those inside it the program's."""
    return target(*args, **kwargs)


def _stays_bad(filled: Input, inputs_are_bad: bool) -> bool:
    """Return whether a pointer kernel's result is bad. It cannot run again, so it is taken to follow its inputs."""
    filled.passed_on |= inputs_are_bad
    return inputs_are_bad or not filled.passed_on


def _unwrapped(call: Call) -> Any:
    if call.kind == Kind.module.name:
        return wrappers.unwrapped_call(call.target, call.place.stack)
    is_function_class = isinstance(call.target, type) and issubclass(call.target, torch.autograd.Function)
    return call.target.apply if is_function_class else getattr(call.target, "_torchdynamo_orig_callable", call.target)


def _leaves(roots: list[Tensor]) -> Iterator[Tensor]:
    yield from (root for root in roots if root.is_leaf and root.requires_grad)
    waiting, seen = [root.grad_fn for root in roots], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
