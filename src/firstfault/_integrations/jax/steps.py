"""Works out the role of each argument and result of a jitted function that trains."""

from __future__ import annotations

import functools
import math
import operator
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._diagnosis.search.symptom import holds_squares
from firstfault._integrations.jax import integration
from firstfault._integrations.jax.arrays import is_float
from firstfault._integrations.jax.compat import core, opened
from firstfault._integrations.jax.flow import Flows, Mark, is_pure
from firstfault._integrations.jax.nnx import Graphs
from firstfault._integrations.jax.spread import Spread

Path = tuple[str, ...]
Handed = tuple[Sequence[int], Sequence[int]]  # the arguments that are another function's gradients, and their weights
_STATISTIC = re.compile(r"batch_stats|\W(running_|moving_)?(mean|var|variance)(\.value)?$")
_MOST_PROBES = 4

_steps: weakref.WeakKeyDictionary[Any, Step] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Checked:
    """Describes a result that is checked."""

    result: int
    argument: int  # what it replaces, or is the gradient of
    name: str
    role: str  # parameter, gradient, optimizer or statistic
    squares: bool  # it may not be negative


def step_of(traced: Any) -> Step:
    """Return the `Step` of a jaxpr. A function that is jitted anew for each call still has the same one."""
    if (step := _steps.get(traced.jaxpr)) is None:
        step = _steps[traced.jaxpr] = Step(traced)
    return step


def alert_all() -> None:
    """Have the next call of every step checked in Python, as their histories are an earlier session's."""
    for step in list(_steps.values()):
        step.alert()


class Step(_native.JitStep):
    """Describes one jaxpr: the names of its arguments, and which results are weights, state and the loss."""

    def __init__(self, traced: Any) -> None:
        super().__init__()
        jaxpr = opened(traced.jaxpr)
        self.jaxpr = weakref.ref(traced.jaxpr)
        self.flows = Flows(jaxpr)
        self.results = traced.out_tree
        self.has_backward, self.result_count = self.flows.has_backward, self.results.num_leaves
        self.avals = [var.aval for var in jaxpr.invars]
        given = _paths(traced.in_tree)
        names = list(jaxpr.debug_info.arg_names or ())
        self.names = [_dotted(name) for name in (names if len(names) == len(given) else map("".join, given))]
        self.graphs = Graphs(traced.in_tree, self.names)
        # Mutable arrays and the like are arguments of the jaxpr that the call does not show.
        self.is_plain = len(given) == len(self.avals) and all(type(aval) is core.ShapedArray for aval in self.avals)
        for span, _ in _subtrees(given, self.avals) if integration.namers and self.is_plain else ():
            shapes = [self.avals[at].shape for at in span]
            if len(span) > 1 and (known := next(filter(None, (namer(shapes) for namer in integration.namers)), None)):
                self.names[span.start : span.stop] = known
        self.carried: dict[int, int] = {}  # for each result that is state, the argument that it replaces
        self.gradients: dict[int, int] = {}
        self.checked: list[Checked] = []
        self.clipped_state: list[Checked] = []  # the state that the clipped gradients reach first
        self.guarded_weights: list[Checked] = []  # the smallest first
        self.fed_back: set[int] = set()  # results that the program has been seen to pass to the next call
        self.handed: Handed = ((), ())
        self._lock = threading.Lock()
        self._unsorted = (given, [var.aval for var in jaxpr.outvars]) if self.is_plain else None

    def sort(self, handed: Handed = ((), ())) -> None:
        """Give each result its role. This waits until it is needed, as most jitted functions train nothing."""
        with self._lock:
            if (unsorted := self._unsorted) is not None:
                self._unsorted = None
                if not self.flows.has_backward and (jaxpr := self.jaxpr()) is not None:
                    self.handed, self.flows = handed, Flows(opened(jaxpr), *handed)
                self._pair(unsorted[0], _paths(self.results), unsorted[1])
                self._choose(unsorted[1])

    def plan_checks(self) -> None:
        """Decide which results are read after every call, and which only after the last of several."""
        jaxpr = opened(self.jaxpr())
        spread, lasting, transient = Spread(jaxpr), list[Checked](), list[Checked]()
        for state in sorted(self.checked, key=lambda state: state.role != "parameter"):
            if not state.squares and any(spread.shows_in(state.result, other.result) for other in lasting):
                continue
            # A negative variance may heal, while a negative second moment goes into the weights as NaN.
            may_heal = not self.updates or (state.squares and state.role != "optimizer")
            (transient if may_heal or not spread.lasts(state.argument, state.result) else lasting).append(state)
        replaced_by = {argument: result for result, argument in self.carried.items()}
        self.is_repeatable = is_pure(jaxpr)
        self.watch(
            _slots([state for state in self.checked if state.role != "statistic"]),
            _slots([state for state in self.checked if state.role == "gradient"]),
            _slots(lasting),
            _slots(transient),
            [replaced_by.get(at) for at in range(len(self.avals))],
        )

    def leave_to_native(self, history: _native.History) -> None:
        """Have the next calls checked in C++, for as long as they are ordinary."""
        clipped = self.clipped_state
        if not self.clips_per_tensor:
            clipped = [state for state in clipped if math.prod(self.avals[state.argument].shape) > 1][:_MOST_PROBES]
        self.calm_down(history, _slots(clipped or self.clipped_state), _slots(self.guarded_weights[:_MOST_PROBES]))

    @property
    def weights(self) -> list[Checked]:
        """Return the results that are new weights, or gradients of weights."""
        return [state for state in self.checked if state.role in ("parameter", "gradient")]

    @property
    def droppable(self) -> bool:
        """Return whether the parameters are known to be new weights: updates that decay them look much the same."""
        parameters = [state for state in self.checked if state.role == "parameter"]
        kept = (self.flows.results[state.result].kept >> state.argument & 1 for state in parameters)
        return self.updates and (all(kept) or all(state.result in self.fed_back for state in parameters))

    def _pair(self, given: list[Path], returned: list[Path], avals: list[Any]) -> None:
        """Pair each result with an argument that has the same structure and that it is made from, largest first."""
        arguments: dict[object, list[range]] = {}
        for span, shape in _subtrees(given, self.avals):
            arguments.setdefault(shape, []).append(span)
        flows, taken = self.flows.results, set[int]()
        candidates = [
            list(zip(span, other, strict=True))
            for span, shape in _subtrees(returned, avals)
            for other in arguments.get(shape, ())
            if len(span) > 1
            or (flows[span[0]].direct or flows[span[0]].reached) >> other[0] & 1
            or self._is_statistic(other[0])
        ]

        def closeness(pairs: list[tuple[int, int]]) -> tuple[int, ...]:
            direct = sum(flows[result].direct >> argument & 1 for result, argument in pairs)
            # A moment is made from itself alone, and its parameter from itself and the moments.
            rivals = max(flows[result].direct.bit_count() for result, _ in pairs)
            kept = sum(flows[result].kept >> argument & 1 for result, argument in pairs)
            return -direct, -kept, rivals, -len(pairs), -(self.flows.differentiated >> pairs[0][1] & 1)

        for pairs in sorted(candidates, key=closeness):
            if any(result in self.carried or result in self.gradients for result, _ in pairs):
                continue
            direct = [bool(flows[result].direct >> argument & 1) for result, argument in pairs]
            marks = [flows[result].marks for result, _ in pairs]
            if not any(direct) and any(mark & Mark.GRADIENT for mark in marks):
                self.gradients.update(pairs)
                continue
            if len(pairs) > 1 or self._is_statistic(pairs[0][1]):
                is_state = any(flows[result].reached >> argument & 1 for result, argument in pairs)
            else:
                is_state = direct[0] and bool(marks[0] & Mark.GRADIENT or not marks[0] & Mark.FORWARD)
            if is_state and taken.isdisjoint(argument for _, argument in pairs):
                self.carried.update(pairs)
                taken.update(argument for _, argument in pairs)

    def _is_statistic(self, argument: int) -> bool:
        return bool(self.avals[argument].shape and _STATISTIC.search(self.names[argument]))

    def _choose(self, avals: list[Any]) -> None:
        """Choose the results to check. Whatever else a step returns or carries is a metric, and may be NaN."""
        flows = self.flows.results
        for result, argument in sorted(self.carried.items()):
            name, marks, shape = self.names[argument], flows[result].marks, avals[result].shape
            if marks & Mark.GRADIENT:
                role = "parameter" if self.flows.differentiated >> argument & 1 else "optimizer" if shape else ""
            else:
                role = "statistic" if marks & Mark.FORWARD and self._is_statistic(argument) else ""
            if role and is_float(avals[result].dtype):
                self.checked.append(Checked(result, argument, name, role, holds_squares(state_name(name, role))))
        self.updates = any(state.role == "parameter" for state in self.checked)
        if self.updates:  # a history of gradient norms is no part of the optimizer
            weights = [flows[state.result].reached for state in self.checked if state.role == "parameter"]
            used = functools.reduce(operator.or_, weights)
            self.checked = [state for state in self.checked if state.role != "optimizer" or used >> state.argument & 1]
        else:
            self._find_sums(avals)
            self.checked += [
                Checked(result, argument, self.names[argument], "gradient", False)
                for result, argument in self.gradients.items()
                if is_float(avals[result].dtype) and self.flows.differentiated >> argument & 1
            ]
        losses = (at for at, flow in enumerate(flows) if flow.marks & Mark.LOSS and is_float(avals[at].dtype))
        self.loss = next((at for at in losses if at not in self.carried), None)
        # With a norm for each weight, one gradient alone can be wiped.
        self.clips_per_tensor = self.flows.norms >= len(self.weights) > 1
        held = sum(1 << state.argument for state in self.checked)
        by_size = sorted(self.checked, key=lambda state: math.prod(avals[state.result].shape))
        self.guarded_weights = [state for state in by_size if state.role == "parameter" and self.flows.guarded]
        self.clipped_state = [
            state
            for state in by_size
            if flows[state.result].marks & Mark.NORM and not flows[state.result].direct & held & ~(1 << state.argument)
        ]

    def _find_sums(self, avals: list[Any]) -> None:
        """Count running sums of gradients as gradients, and not as an optimizer's state."""
        sums = [state for state in self.checked if state.role == "optimizer"]
        if not self.flows.has_backward or not all(self.flows.results[e.result].kept >> e.argument & 1 for e in sums):
            return
        taken = [at for at in range(len(self.avals)) if self.flows.differentiated >> at & 1]
        shapes = [avals[total.result].shape for total in sums]
        for start in range(len(taken) if sums else 0):
            if [self.avals[at].shape for at in taken[start : start + len(sums)]] == shapes:
                for total, weight in zip(sums, taken[start:], strict=False):
                    self.checked.remove(total)
                    self.gradients[total.result] = weight
                    del self.carried[total.result]
                return


def _slots(states: Sequence[Checked]) -> list[tuple[int, int, bool]]:
    return [(state.result, state.argument, state.squares) for state in states]


def state_name(name: str, role: str) -> str:
    """Return the name by which the engine's rules of state know a tensor. NNX keeps no collection in its paths."""
    name = name.removesuffix(".value")
    return f"batch_stats.{name}" if role == "statistic" and "batch_stats" not in name else name


def _paths(node: Any, path: Path = ()) -> list[Path]:
    """Read the leaves' paths off a structure, so that no class of the program's is built with placeholders in it."""
    if (data := node.node_data()) is None:
        return [path] * node.num_leaves
    children = zip(data[1], node.children(), strict=True) if data[0] is dict else enumerate(node.children())
    return [leaf for key, child in children for leaf in _paths(child, (*path, f"[{key}]"))]


def _subtrees(paths: Sequence[Path], avals: Sequence[Any]) -> Iterator[tuple[range, object]]:
    """Yield the leaves under each node, with a key that is equal for two nodes of the same form."""
    spans: dict[Path, list[int]] = {}
    for position, path in enumerate(paths):
        for depth in range(len(path) + 1):
            spans.setdefault(path[:depth], [position, position])[1] = position + 1
    for prefix, (start, end) in spans.items():
        leaves = range(start, end)
        yield leaves, tuple((paths[at][len(prefix) :], getattr(avals[at], "shape", None)) for at in leaves)


def _dotted(name: str) -> str:
    return re.sub(r"\['?([^]']*)'?\]", r".\1", name).lstrip(".")
