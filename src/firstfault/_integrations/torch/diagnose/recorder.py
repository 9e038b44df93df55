"""Watches every kernel of a step, and feeds the engine's graph with the values that are not finite."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from firstfault import _native
from firstfault._base import source
from firstfault._integrations.torch import compat, tensors, traits
from firstfault._integrations.torch.diagnose.kernels import Kernel, kernel_of
from firstfault._integrations.torch.diagnose.pointers import PointerKernels, Read, Writer
from firstfault._native import Source, Stats

# Names an operation, or a value that it was the first to read, in a way that holds from one replay to the next:
# (call, kernel, occurrence, argument or "").
Key = tuple[int, str, int, str]
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_BOOKKEEPING = ("clone", "detach")
_MOST_LEVELS = 4


@dataclass
class Operands:
    """Copies of what an operation was given and what it made."""

    inputs: list[tuple[str, Any, int]] = field(default_factory=list)  # name, value, and its id if it is bad
    outputs: list[Tensor] = field(default_factory=list)
    function: Any = None
    settings: dict[str, Any] = field(default_factory=dict)  # the arguments that hold no tensor


@dataclass
class Op:
    """One recorded run of a kernel."""

    key: Key
    name: str
    backward: bool = False
    forward: Op | None = None
    custom_function: str = ""  # whose backward method ran it
    custom_forward: Any = None  # the code of that function's forward method
    stack: _native.Stack | None = None
    module: torch.nn.Module | None = None
    operands: Operands | None = None
    moves: bool = False  # it computes nothing
    pointer_kernel: str | None = None  # the function around it, if it is a kernel that wrote through a pointer
    id: int = -1


@dataclass
class BadInput:
    """A bad value that no recorded operation made."""

    key: Key
    source: Source
    tensor: Tensor
    reader: Op
    given: bool  # it was an argument of a taped call


@dataclass
class _Memory:
    """The bad values in one storage."""

    owner: object  # keeps its address from being reused
    current: dict[Any, int] = field(default_factory=dict)  # by geometry
    parts: list[int] = field(default_factory=list)  # all that an unknown view of it may contain


class Recorder(compat.TorchDispatchMode):
    """Records kernels. `sanitized` values are made finite as they appear. `kept` ones keep operands; None is all."""

    def __init__(
        self, sanitized: Collection[Key] = (), kept: Collection[Key] | None = (), *, places: bool = True
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = _native.Graph()
        self.ops: list[Op] = []
        self.bad_inputs: dict[int, BadInput] = {}
        self.given: Collection[int] = ()  # the addresses of the taped calls' arguments
        self.computed: set[int] = set()  # those of them that are no data
        self.pointers = PointerKernels()
        # For memory that is given as such a kernel left it: tells, from whether its inputs are bad, if it would be.
        self.stays_bad: dict[int, Callable[[bool], bool]] = {}
        self.call = -1
        self.allocated = 0  # bytes, of all the results of forward kernels
        self.function = ""  # the PyTorch function that the program called
        self.classify: Callable[[Tensor], Source] = lambda tensor: Source.tensor
        self.sanitized, self._kept, self._places = sanitized, kept, places
        self._memory: dict[int, _Memory] = {}
        self._occurrences: collections.Counter[tuple[int, str]] = collections.Counter()
        self._by_node: dict[int, Op] = {}
        self._last_node = -1
        self.running: list[int] = []  # the bad inputs of a kernel that has not returned

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep PyTorch from importing its compiler, which takes seconds. A replay compiles nothing."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = kernel_of(func)
        bound = kernel.bind(args, kwargs or {})
        statistics = kernel.statistics(bound)
        written = () if "backward" in kernel.name else (*kernel.written, *statistics)
        with compat.DisableTorchFunction():
            op = self._begin(kernel.name)
            op.moves = kernel.moves
            inputs = self.running = self._read_inputs(op, bound, (*kernel.unread, *statistics), written)
            if op.operands is not None:
                op.operands.function = func
                op.operands.settings = {name: value for name, value in bound.items() if not [*_flattened([value])]}
            targets = list(_flattened(bound[name] for name in written))
            result = self.run_kernel(func, kernel, args, kwargs or {}, targets)
            self.running = []
            outputs = list({id(output): output for output in (*_flattened([result]), *targets)}.values())
            self._record(op, kernel, bound, inputs, outputs, targets)
        return result

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        """Run one kernel. `targets` are the tensors that it writes."""
        return func(*args, **kwargs)

    def expose(self, tensor: Tensor) -> None:
        """Note that the program asks for a tensor's memory, which a kernel may then read or write unseen."""
        with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
            op, address = self._begin("data_ptr"), tensors.address(tensor)
            if address in self.stays_bad and address not in self.pointers.writers:
                self.pointers.note(op, tensor, [])
                return
            reads = self.pointers.exposing(op, tensor)
            self._sanitize_reads(reads)
            if not reads and (writer := self.pointers.writers.get(address)) is not None and writer.is_new:
                self._memory.pop(address, None)  # what the allocation happened to hold is about to be overwritten

    def sanitize(self, tensor: Tensor) -> None:
        """Make the tensor's values finite, in place."""
        if (values := tensors.values_of(tensor)) is not None:
            for dimension, stride in enumerate(values.stride()):
                values = values.narrow(dimension, 0, 1) if stride == 0 and values.numel() else values
            values.data.copy_(tensors.sanitized(values))

    def value_of(self, tensor: Tensor, reader: Op | None = None, argument: str = "value") -> int | None:
        """Return the graph's id for what this tensor holds now, or None if that is finite."""
        if (stats := tensors.stats_if_bad(tensor)) is None:
            return None
        if self.pointers.is_overwritten(tensor, stats):
            self._memory.pop(tensors.address(tensor), None)
        memory = self._memory.get(tensors.address(tensor))
        if memory is not None and (known := memory.current.get(_geometry(tensor))) is not None:
            return known
        reader = reader or self._begin("")
        if memory is not None and memory.parts:
            view = Op(reader.key, "", reader.backward, reader.forward, stack=reader.stack, module=reader.module)
            value = self.graph.first_output(self._add(view, memory.parts, [stats], keeps_masks=True))
            memory.current[_geometry(tensor)] = value  # not in `parts`, or a loop of writes would take quadratic time
            return value
        if (writer := self._writer_of(tensor, reader)) is not None:
            return self._written_unseen(writer, tensor, stats)
        if (key := (*reader.key[:3], argument)) in self.sanitized:
            self.sanitize(tensor)
            return None
        origin = self.classify(tensor)
        value = self.graph.add_source(stats, origin)
        self.bad_inputs[value] = BadInput(key, origin, tensor, reader, tensors.address(tensor) in self.given)
        self._remember(tensor, value)
        return value

    def last_read(self, window: int) -> int | None:
        """Return the bad value that the kernel which raised was given, or one that was read shortly before."""
        suspects = (value for value in self.running if not self.graph.value(value).mask)
        return next(suspects, self.graph.last_read(window))

    def key_of(self, value: int) -> Key:
        """Return the name of a bad value that holds from one replay to the next."""
        return (
            self.bad_inputs[value].key if value in self.bad_inputs else self.ops[self.graph.value(value).producer].key
        )

    def _writer_of(self, tensor: Tensor, reader: Op) -> Writer | None:
        """Find the kernel outside PyTorch that wrote this tensor, or that passed a bad value on to it through NumPy."""
        pointers, address = self.pointers, tensors.address(tensor)
        if (writer := pointers.writers.get(address)) is not None:
            was_read = any(read.op is writer.op and read.tensor is tensor for read in pointers.exposed)
            return None if was_read or (address in self.given and address not in self.stays_bad) else writer
        if reader.key[1] == "lift_fresh" and any(read.op.key[0] == self.call for read in pointers.exposed):
            return pointers.note(reader, tensor, [])
        return None

    def _written_unseen(self, writer: Writer, tensor: Tensor, stats: Stats) -> int | None:
        """Add the kernel to the graph. It gets every bad value that it may have read: the isolation tests each."""
        address, (call, kernel, occurrence, _) = tensors.address(tensor), writer.op.key
        key = (call, f"after {kernel}", occurrence, "")
        op = dataclasses.replace(writer.op, key=key, pointer_kernel=writer.function, operands=None, moves=False)
        op.name = writer.function.lower()
        del self.pointers.writers[address]  # a kernel's inputs may lead back here
        found = [self.value_of(read.tensor, read.op, read.argument) for read in self.pointers.reads_of(writer, tensor)]
        self.pointers.writers[address] = writer
        inputs = [value for value in found if value is not None]
        if key in self.sanitized or (address in self.stays_bad and not self.stays_bad[address](bool(inputs))):
            self.sanitize(tensor)
            return None
        writer.is_new = False
        value = self.graph.first_output(self._add(op, inputs, [stats], keeps_masks=True))
        self._remember(tensor, value)
        return value

    def _sanitize_reads(self, reads: list[Read]) -> None:
        """Sanitize the chosen inputs of a pointer kernel before it runs. They are not in the graph yet."""
        for read in reads:
            if (*read.op.key[:3], read.argument) in self.sanitized:
                self.sanitize(read.tensor)

    def _begin(self, kernel: str) -> Op:
        self._occurrences[self.call, kernel] += 1
        op = Op((self.call, kernel, self._occurrences[self.call, kernel], ""), self.function or kernel)
        node = compat.current_autograd_node()
        # Checkpointing runs the forward pass again from inside the backward pass.
        if node is not None and not (torch.is_grad_enabled() and _is_recomputing()):
            op.backward, op.name, op.forward = True, kernel, self._by_node.get(node._sequence_nr())
            if (custom := getattr(node, "_forward_cls", None)) is not None:
                op.custom_function = custom.__name__
                op.custom_forward = getattr(inspect.unwrap(custom.forward), "__code__", None)
        if kernel and (not op.backward or torch.is_grad_enabled()):
            # Autograd makes a node before it runs the kernel, so the newest node is this operation's.
            number = compat.next_sequence_number() - 1
            if number not in self._by_node or self._by_node[number].key[1] in _BOOKKEEPING:
                self._by_node[number] = op
            # Inside torch.func.grad it makes one for each level.
            for earlier in range(max(self._last_node + 1, number - _MOST_LEVELS), number):
                self._by_node.setdefault(earlier, op)
            self._last_node = number
        if self._places:
            op.stack = _native.Stack.capture(source.loop_variables)
            op.module = _running_module()
        return op

    def _read_inputs(
        self, op: Op, bound: dict[str, Any], unread: Collection[str], written: Collection[str]
    ) -> list[int]:
        if self._kept is None or op.key in self._kept:
            op.operands = Operands()
        ids = []
        for name, argument in bound.items():
            if name in unread:
                continue
            held = list(_flattened([argument]))
            for position, tensor in enumerate(held):
                value = self.value_of(tensor, op, f"{name}.{position}")
                ids += [] if value is None else [value]
                if op.operands is not None:
                    copy = tensor.detach().clone() if name in written or self._kept is not None else tensor.detach()
                    op.operands.inputs.append((name, copy, -1 if value is None else value))
            if op.operands is not None and not held and _is_numbers(argument):
                op.operands.inputs.append((name, argument, -1))
        return ids

    def _record(
        self,
        op: Op,
        kernel: Kernel,
        bound: dict[str, Any],
        inputs: list[int],
        outputs: list[Tensor],
        targets: list[Tensor],
    ) -> None:
        if op.key in self.sanitized:
            for output in outputs:
                self.sanitize(output)
        if not (op.backward or kernel.moves or targets):
            self.allocated += sum(output.numel() * output.element_size() for output in outputs)
        found = [tensors.stats_if_bad(output) for output in outputs]
        # `ones * -inf` makes a mask; a learnt value times an infinity is a weight that has gone wrong.
        scales = kernel.name in ("mul", "div") and any(tensor.requires_grad for tensor in _flattened(bound.values()))
        is_infinite = any(isinstance(argument, float) and math.isinf(argument) for argument in bound.values())
        flags = kernel.graph_flags | {"writes_infinity": is_infinite and not scales}
        self._add(op, inputs, [stats or Stats() for stats in found], **flags)
        first = self.graph.first_output(op.id)
        if traits.allocates(kernel.name) and outputs and (found[0] is None or "empty" in kernel.name):
            self._sanitize_reads(self.pointers.allocated(op, outputs[0], found[0]))
        for target in targets:
            if (writer := self.pointers.writers.get(tensors.address(target))) is not None:
                writer.is_new = False
            if (memory := self._memory.get(tensors.address(target))) is not None:
                if (replaced := memory.current.get(_geometry(target))) in memory.parts:
                    memory.parts.remove(replaced)
                memory.current.clear()
        for position, (output, stats) in enumerate(zip(outputs, found, strict=True)):
            if stats is not None:
                self._remember(output, first + position)
        if op.operands is not None:
            op.operands.outputs = [t.detach() if self._kept is None else t.detach().clone() for t in outputs]

    def _add(self, op: Op, inputs: list[int], outputs: list[Stats], **traits: bool) -> int:
        forward = -1 if op.forward is None else op.forward.id
        op.id = self.graph.add_op(inputs, outputs, backward=op.backward, forward=forward, **traits)
        self.ops.append(op)
        return op.id

    def _remember(self, tensor: Tensor, value: int) -> None:
        if (memory := self._memory.get(address := tensors.address(tensor))) is None:
            owner = tensor if address == id(tensor) else StorageWeakRef(tensor.untyped_storage())
            memory = self._memory[address] = _Memory(owner)
        memory.current[_geometry(tensor)] = value
        memory.parts.append(value)


def _geometry(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    return (tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _flattened(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _flattened(item)


def _is_numbers(item: Any) -> bool:
    return all(isinstance(part, int | float) for part in (item if isinstance(item, list | tuple) else [item]))


def _running_module() -> torch.nn.Module | None:
    calls = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is _MODULE_CALL)
    return next((frame.f_locals["self"] for frame in calls), None)


def _is_recomputing() -> bool:
    """Return whether checkpointing is running the forward pass again, as opposed to `create_graph`."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_engine_run_backward":
            return False
        if frame.f_code is _MODULE_CALL or frame.f_code.co_filename.endswith("checkpoint.py"):
            return True
    return False
