"""The taped calls that lead to a symptom, in a form that outlives the tape."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from firstfault import _native
from firstfault._native import Argument, Entry
from firstfault.adapters.torch.compiler import models_of
from firstfault.randomness import HostGenerators, HostState
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.adapters.torch.hooks.loaders import Batch


class Hole:
    """Stands where a tensor was, in a call's arguments."""


class Sign(enum.Enum):
    """Where a replay should look for the symptom. All but GRADIENT and BUFFER are about the plan's last call."""

    INPUT = "input"  # a tensor that it is given; the call itself is not run
    OUTPUT = "output"
    GRADIENT = "gradient"
    BUFFER = "buffer"
    EXCEPTION = "exception"
    LAST_READ = "last read"  # the program raised, after looking at a value


@dataclass
class Input:
    value: Tensor | None = None
    producer: int = -1
    output: int = 0
    needs_grad: bool = False
    written: bool = False
    foreign: bool = False
    original: int = 0  # the id of the tensor, if it sits inside an object that must be rebuilt around another
    batch: tuple[Batch, int] | None = None
    maker: int = -1  # the call that made `value` and that is not run again, such as torch.tensor(array)


@dataclass
class Call:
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

    @property
    def is_loss(self) -> bool:
        return isinstance(self.target, Module) and not any(True for _ in self.target.parameters())


@dataclass
class Plan:
    calls: list[Call]
    sign: Sign
    makers: dict[int, Call] = field(default_factory=dict)
    suspects: list[Tensor] = field(default_factory=list)  # the parameters or buffers that were seen to be bad
    parameters: list[Tensor] = field(default_factory=list)  # any that the optimizer has, besides the modules' own
    error: str = ""  # the type of the exception
    earlier: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # buffers, each with what it held before
    datasets: list[Any] = field(default_factory=list)  # kept alive, as its batches refer to them weakly

    def modules(self) -> list[Module]:
        """Those that are called, and those that are passed to a call, as to `checkpoint`."""
        found = [getattr(each, "__self__", each) for call in self.calls for each in (call.target, *call.args)]
        found += [each for call in self.calls if call.kind == "compound" for each in models_of(call.target)]
        return list({id(each): each for each in found if isinstance(each, Module)}.values())

    def held(self) -> list[Input]:
        return [each for call in self.calls for each in call.inputs if each.value is not None]


def place_of(entry: Entry) -> Place:
    return Place.of(entry.stack.frames(), entry.notes)


class Planner:
    def __init__(self, tape: _native.Tape, generators: HostGenerators, later: Iterable[Entry] = ()) -> None:
        """`later` calls, which the tape does not have, may have written over what its own calls were given."""
        self._entries = {entry.id: entry for entry in tape.entries()}
        self._generators = generators
        self._before: dict[tuple[int, int], Tensor] = {}
        for entry in reversed([*self._entries.values(), *later]):
            for argument in entry.arguments:
                if argument.before is not None:
                    self._before[id(argument.value), argument.version] = argument.before

    def plan(self, roots: Iterable[Entry], sign: Sign) -> Plan | None:
        """None if the tape no longer has all that the calls need."""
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
                call.inputs.append(each := self._input(argument, position >= entry.holes))
                if each.value is None and each.producer < 0:
                    return None
                if each.maker >= 0:
                    makers[each.maker] = _bare_call(self._entries[each.maker])
                needed = (each.producer, argument.after, *(call.neighbours if each.foreign else ()))
                waiting += [self._entries[other] for other in needed if _can_run(self._entries.get(other))]
        plan = Plan([calls[key] for key in sorted(calls)], sign, makers)
        plan.datasets = [each.batch[0].dataset() for each in plan.held() if each.batch]
        return plan if calls else None

    def _input(self, argument: Argument, enclosed: bool) -> Input:
        each = Input(needs_grad=argument.needs_grad, written=argument.written, foreign=argument.foreign)
        each.original = id(argument.value) if enclosed else 0
        if _can_run(self._entries.get(argument.producer)):
            each.producer, each.output = argument.producer, argument.output
            return each
        each.value = self._before.get((id(argument.value), argument.version), argument.value)
        each.batch = argument.batch
        each.maker = argument.producer if argument.producer in self._entries else -1
        return each

    def _call(self, entry: Entry) -> Call:
        call = _bare_call(entry)
        for name in ("traits", "args", "kwargs", "holes", "neighbours", "grad_enabled", "training", "from_gradient"):
            setattr(call, name, getattr(entry, name))
        call.autocast, call.until_backward = entry.autocast or {}, entry.until_backward
        if entry.rng is not None:
            call.torch_rng, call.host_rng = entry.rng[0], self._generators.decode(entry.rng[1])
        return call


def plan_alone(entry: Entry, tensors: list[Tensor]) -> Plan:
    """For a function's call that the tape has forgotten, and that is known with the tensors that it was given."""
    call = _bare_call(entry)
    call.traits, call.args, call.kwargs, call.holes = entry.traits, entry.args, entry.kwargs, entry.holes
    call.autocast = entry.autocast or {}
    for position, (argument, tensor) in enumerate(zip(entry.arguments, tensors, strict=True)):
        call.inputs.append(Input(tensor, written=argument.written, original=id(tensor) * (position >= entry.holes)))
    return Plan([call], Sign.OUTPUT)


def _bare_call(entry: Entry) -> Call:
    return Call(entry.id, entry.kind.name, entry.callable, entry.step, place_of(entry), from_model=entry.from_model)


def _can_run(entry: Entry | None) -> bool:
    return entry is not None and not entry.constant and entry.callable is not None
