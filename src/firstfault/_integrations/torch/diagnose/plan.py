"""Copies the taped calls that lead to a symptom into a form that outlives the tape."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from firstfault import _native
from firstfault._base.source import Place
from firstfault._diagnosis.randomness import HostState
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.compiler import models_of
from firstfault._integrations.torch.diagnose.placeholders import Hole as Hole
from firstfault._integrations.torch.diagnose.placeholders import assembled, filled
from firstfault._integrations.torch.generators import Generators
from firstfault._native import Argument, Entry, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.hooks.loaders import Batch

_NEAREST_POINTERS = 8


class Sign(enum.Enum):
    """Says where a replay looks for the symptom. All but GRADIENT and BUFFER are about the plan's last call."""

    INPUT = "input"  # a tensor that it is given; the call itself is not run
    OUTPUT = "output"
    GRADIENT = "gradient"
    BUFFER = "buffer"
    EXCEPTION = "exception"
    LAST_READ = "last read"  # the program raised, after looking at a value


@dataclass
class Input:
    """A tensor that a call is given: a held `value`, or an output of the call `producer`."""

    value: Tensor | None = None
    producer: int = -1
    output: int = 0
    needs_grad: bool = False
    written: bool = False
    foreign: bool = False
    original: int = 0  # the id of the tensor, if it sits inside an object that must be rebuilt around another
    batch: tuple[Batch, int] | None = None
    maker: int = -1  # the call that made `value` and that is not run again, such as torch.tensor(array)
    computed: bool = False  # `value` is no data: it comes from a model, or is memory that was only allocated
    passed_on: bool = False  # a kernel wrote `value` through a pointer, and was itself given a bad value


@dataclass
class Call:
    """A taped call, with its arguments and the conditions that it ran under."""

    id: int
    kind: str
    target: Any
    step: int
    place: Place
    traits: int = 0
    args: Any = ()
    kwargs: Any = None
    inputs: list[Input] = field(default_factory=list)
    holes: int = 0
    neighbours: list[int] = field(default_factory=list)
    torch_rng: list[Tensor | None] = field(default_factory=list)
    host_rng: HostState | None = None
    autocast: dict[str, Any] = field(default_factory=dict)
    grad_enabled: bool = False
    training: bool = False
    from_model: bool = False
    from_gradient: bool = False
    updates: bool = False  # it writes to a parameter
    until_backward: int = 0  # a compiled function is run as far as this backward pass of its own
    part_of: str = ""  # the function that the program called, if that is written in Python and this is one of its calls

    @property
    def op(self) -> str:
        """The name of a function's operation in a report."""
        return self.part_of or traits.op_name(self.target)

    @property
    def is_loss(self) -> bool:
        """Whether the target is a module with no parameters."""
        return isinstance(self.target, Module) and not any(True for _ in self.target.parameters())

    def arguments(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call's arguments with these tensors in place of its inputs."""
        holes = iter(inputs[: self.holes])
        enclosed = {given.original: new for given, new in zip(self.inputs, inputs, strict=True) if given.original}
        return filled(self.args, holes, enclosed), filled(self.kwargs or {}, holes, enclosed)


@dataclass
class Plan:
    """The calls that a replay runs, in order, and where it looks for the symptom."""

    calls: list[Call]
    sign: Sign
    makers: dict[int, Call] = field(default_factory=dict)
    suspects: list[Tensor] = field(default_factory=list)  # the parameters or buffers that were seen to be bad
    parameters: list[Tensor] = field(default_factory=list)  # any that the optimizer has, besides the modules' own
    error: str = ""  # the type of the exception
    earlier: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # buffers, each with what it held before
    kept_alive: list[Any] = field(default_factory=list)  # datasets, as their batches refer to them weakly
    writes_through_pointers: bool = False  # a replay has seen a kernel do that

    @property
    def batches(self) -> list[Batch]:
        """The loaders' batches that the plan reads."""
        return list({id(given.batch[0]): given.batch[0] for given in self.held() if given.batch}.values())

    @property
    def datasets(self) -> list[Any]:
        """The datasets of those batches that still exist."""
        return list({id(found): found for batch in self.batches if (found := batch.dataset()) is not None}.values())

    def modules(self) -> list[Module]:
        """Return the modules that are called, and those that are passed to a call, as to `checkpoint`."""
        found = [getattr(part, "__self__", part) for call in self.calls for part in (call.target, *call.args)]
        found += [model for call in self.calls if call.kind == "compound" for model in models_of(call.target)]
        return list({id(part): part for part in found if isinstance(part, Module)}.values())

    def held(self) -> list[Input]:
        """Return the inputs that no call of the plan computes."""
        return [given for call in self.calls for given in call.inputs if given.value is not None]


def place_of(entry: Entry) -> Place:
    """Return the stack and context of a taped call."""
    return Place.of(entry.stack.frames(), entry.notes)


class Planner:
    """Makes plans from the tape as it is now."""

    def __init__(
        self, tape: _native.Tape, generators: Generators, later: Iterable[Entry] = (), *, is_readable: bool = True
    ) -> None:
        """Read the tape. `later` calls, which it does not have, may have overwritten its calls' inputs.

        Without `is_readable`, as after a device has failed, no tensor's values are looked at.
        """
        self._is_readable = is_readable
        self._entries = {entry.id: entry for entry in tape.entries()}
        self._generators = generators
        self._seen: dict[int, Tensor] = {}  # kept, so that their ids stay theirs
        self._copies: dict[int, Tensor] = {}
        self._writes: dict[tuple[int, int], Argument] = {}  # by the tensor and the version that they have a copy of
        self._overwritten: dict[tuple[int, int], Tensor] = {}
        for entry in reversed([*self._entries.values(), *later]):
            for argument in entry.arguments:
                if argument.is_copied:
                    self._writes[id(self._value_of(argument, copied=False)), argument.version] = argument

    def plan(self, roots: Iterable[Entry], sign: Sign) -> Plan | None:
        """Return the plan that leads to these calls, or None if the tape no longer has all that they need."""
        calls: dict[int, Call] = {}
        makers: dict[int, Call] = {}
        waiting = list(roots)
        while waiting:
            entry = waiting.pop()
            if entry.id in calls:
                continue
            if not _can_run(entry):
                return None
            calls[entry.id] = call = self._call(entry)
            for position, argument in enumerate(entry.arguments):
                call.inputs.append(given := self._input(argument, position >= entry.holes))
                if given.value is None and given.producer < 0:
                    return None
                needed = [given.producer, argument.after, *(call.neighbours if given.foreign else ())]
                if given.maker >= 0:
                    makers[given.maker] = _bare_call(maker := self._entries[given.maker])
                    if maker.traits & Trait.EXPOSES:
                        calls[maker.id] = _pointer_call(maker, given)
                        needed += self._pointers_near(maker, entry)
                waiting += [self._entries[other] for other in needed if _can_run(self._entries.get(other))]
            _assemble(call, [self._value_of(argument) for argument in entry.arguments[entry.holes :]])
        plan = Plan([calls[key] for key in sorted(calls)], sign, makers)
        # A plan may wait for the rest of the run, and must not keep the program from closing a dataset's memory.
        plan.kept_alive = [dataset for dataset in plan.datasets if not _native.holds_borrowed_memory(dataset)]
        return plan if calls else None

    def _input(self, argument: Argument, enclosed: bool) -> Input:
        given = Input(needs_grad=argument.needs_grad, written=argument.written, foreign=argument.foreign)
        given.original = id(self._value_of(argument)) if enclosed else 0
        if _can_run(self._entries.get(argument.producer)):
            given.producer, given.output = argument.producer, argument.output
            return given
        key = id(self._value_of(argument, copied=False)), argument.version
        if key in self._writes and key not in self._overwritten:
            self._overwritten[key] = self._writes[key].before
        given.value = self._overwritten[key] if key in self._writes else self._value_of(argument)
        maker = self._entries.get(argument.producer)
        given.maker = -1 if maker is None else maker.id
        is_unfilled = maker is not None and traits.op_of(maker).startswith("empty")
        given.computed = argument.from_model or is_unfilled
        given.batch = argument.batch or (None if given.computed or given.needs_grad else self._batch_like(given.value))
        return given

    def _value_of(self, argument: Argument, *, copied: bool = True) -> Any:
        """Return the held tensor, or a copy if it borrows its memory. The same tensor always gives the same object."""
        if (value := argument.value) is None:
            return None
        self._seen.setdefault(id(value), value)
        if not copied or argument.needs_grad:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = _native.with_own_memory(value)
        return self._copies[id(value)]

    def _batch_like(self, value: Tensor | None) -> tuple[Batch, int] | None:
        """Find the batch tensor with the same bad rows, for a value whose way from the batch the tape has dropped."""
        if value is None or not self._is_readable or not self._batch_tensors:
            return None
        if not (rows := tensors.bad_rows(value)) or all(rows):
            return None
        return next((tag for tag, tensor in self._batch_tensors if tensors.bad_rows(tensor) == rows), None)

    @functools.cached_property
    def _batch_tensors(self) -> list[tuple[tuple[Batch, int], Tensor]]:
        """The tensors of the latest batch on the tape."""
        tagged = [argument for entry in self._entries.values() for argument in entry.arguments if argument.batch]
        latest = {argument.batch: argument for argument in tagged if argument.batch[0] is tagged[-1].batch[0]}
        return [(tag, value) for tag, argument in latest.items() if (value := argument.value) is not None]

    def _pointers_near(self, maker: Entry, reader: Entry) -> list[int]:
        """Return the calls that gave the other addresses for the kernel which got one from `maker`."""
        near = range(maker.id - _NEAREST_POINTERS, min(maker.id + _NEAREST_POINTERS, reader.id))
        return [key for key in near if key in self._entries and self._entries[key].traits & Trait.EXPOSES]

    def _call(self, entry: Entry) -> Call:
        call = _bare_call(entry)
        for name in ("traits", "args", "kwargs", "holes", "neighbours", "grad_enabled", "training", "from_gradient"):
            setattr(call, name, getattr(entry, name))
        call.autocast, call.until_backward = entry.autocast or {}, entry.until_backward
        if (rng := entry.rng) is not None:
            call.torch_rng, call.host_rng = self._generators.decode(*rng)
        return call


def plan_alone(entry: Entry, tensors: list[Tensor]) -> Plan:
    """Return a plan of one function call that the tape has forgotten, from the tensors that it was given."""
    call = _bare_call(entry)
    call.traits, call.args, call.kwargs, call.holes = entry.traits, entry.args, entry.kwargs, entry.holes
    call.autocast = entry.autocast or {}
    for position, (argument, tensor) in enumerate(zip(entry.arguments, tensors, strict=True)):
        call.inputs.append(Input(tensor, written=argument.written, original=id(tensor) * (position >= entry.holes)))
    _assemble(call, tensors[entry.holes :])
    return Plan([call], Sign.OUTPUT)


def _assemble(call: Call, enclosed: list[Tensor]) -> None:
    call.args, call.kwargs = assembled(call.args, enclosed), assembled(call.kwargs, enclosed)


def _pointer_call(entry: Entry, written: Input) -> Call:
    """Make the call that handed out the address of a tensor, which the plan holds as the kernel left it."""
    call = _bare_call(entry)
    call.traits, call.args, call.holes = entry.traits, (Hole,), 1
    call.inputs.append(Input(written.value, maker=entry.id, computed=True))
    return call


def _bare_call(entry: Entry) -> Call:
    call = Call(entry.id, entry.kind.name, entry.callable, entry.step, place_of(entry), from_model=entry.from_model)
    call.part_of = traits.enclosing_op(entry)
    return call


def _can_run(entry: Entry | None) -> bool:
    return entry is not None and not entry.constant and entry.callable is not None
