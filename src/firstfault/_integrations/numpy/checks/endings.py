"""Checks the model of a program with no framework, where a bad value is a fault only if it outlasts the training."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import multiprocessing
import sys
import threading
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._diagnosis.handwritten import syntax, trials
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.statements import statement_at, statement_frames, statement_in, variable
from firstfault._integrations.numpy.checks.models import Model, Variables, variables_of
from firstfault._integrations.numpy.diagnose import causes
from firstfault._integrations.numpy.execution import NEED_INFINITY
from firstfault._integrations.numpy.marks import Marks, Origin, earliest

_MOST_LOST = 8
_TEST_RUNNERS = ("_pytest.python", "unittest.case")
_UNFOLLOWED = "it was not followed all the way, but the source leads from there to the model with no test for NaN"


class Attempt:
    """Identifies one of several trainings by the variables of the loops that run them."""

    def __init__(self, frame: FrameType) -> None:
        callers = statement_frames(frame)[1:]
        names = ((caller, source.loop_variables(caller.f_code, caller.f_lasti)) for caller in callers)
        self._settings = [(caller, name, variable(caller, name)) for caller, own in names for name, _ in own]

    @classmethod
    def of(cls, frame: FrameType) -> Attempt | None:
        """Return the attempt that a frame runs, or None if it is the program's only training."""
        return None if frame.f_code.co_name == "<module>" or _is_only_attempt(frame) else cls(frame)

    @property
    def is_latest(self) -> bool:
        """Return whether those loops have gone no further."""
        return bool(self._settings) and all(variable(frame, name) is value for frame, name, value in self._settings)


@dataclass
class BadModel:
    """Holds a model that has a bad value, and that value's origin."""

    origin: Origin
    model: str
    certain: bool = True
    values: tuple[int, ...] = ()  # the ids of its bad arrays
    attempt: Attempt | None = None  # if its training is one of several
    can_roll_back: bool = False

    def finding(self) -> Finding:
        """Return the origin's finding, or the aggregation's if that had rescaled the model."""
        finding = causes.finding_of(self.origin)
        finding.tensor = self.model or None
        if self.model:
            finding.path = [*itertools.takewhile(self.model.__ne__, finding.path), self.model]
        if not self.certain:
            finding.confidence, finding.notes = "inferred", [_UNFOLLOWED]
        return finding if self.origin.round_start is None else self.origin.round_start.blame(finding)


@dataclass
class _LostFrame:
    """Keeps a frame that held a marked value when the following ended, and so its variables after it returns."""

    frame: FrameType
    variables: Variables
    origin: Origin
    reach: set[str]
    certain: bool  # the model had it by then
    attempt: Attempt | None


class ModelChecker:
    """Remembers the models that have held a marked value, and finds those that still do."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._lost: list[_LostFrame] = []
        self._ended: list[BadModel] = []

    def in_frame(self, frame: FrameType) -> BadModel | None:
        """Return the model among a frame's variables that holds a marked value."""
        if (variables := _variables_if_outermost(frame)) is None:
            return None
        for model, values in variables.bad_models(functools.partial(variable, frame)):
            origin = self._marks.within(values) or self._certain_in(frame)
            if origin is None or _is_deliberate(origin, model, values) or _is_failed_attempt(origin, frame):
                continue
            if origin.looped or variables.has_loop:
                ids = tuple(map(id, values))
                return BadModel(origin, model.label, True, ids, Attempt.of(frame), model.can_roll_back)
        return None

    def in_saved(self, saved: object, frames: list[FrameType]) -> BadModel | None:
        """Return the bad model in what these frames are saving. A table of results may hold NaN too."""
        bad = {id(value) for value, _ in _native.bad_values_in(saved)}
        for frame in frames if bad else ():
            if (bad_model := self.in_frame(frame)) is not None and not bad.isdisjoint(bad_model.values):
                return bad_model
        return None

    def on_return(self, frame: FrameType) -> None:
        """Remember the bad model with which a function returns."""
        if (bad_model := self.in_frame(frame)) is not None:
            bad_model.origin.is_tested = False
            self._ended[_MOST_LOST - 1 :] = []  # the first ones are kept, and the latest
            self._ended.append(bad_model)

    def lose(self, frames: list[FrameType]) -> None:
        """Keep the frames whose model has a marked value or may yet get one, as the following ends."""
        for frame in frames:
            if (variables := _variables_if_outermost(frame)) is None or self._certain_in(frame):
                continue
            value_of = functools.partial(variable, frame)
            held = {name: origin for name in variables.names if (origin := self._marks.within(value_of(name)))}
            models = {model.name for model in variables.models(value_of)}
            leads = [name for name in held if variables.reach([name]) & models]
            bad_model = self.in_frame(frame)
            origin = bad_model.origin if bad_model else earliest(held[name] for name in leads)
            if origin and not _is_failed_attempt(origin, frame):
                reach = variables.reach(leads)
                self._lost.append(_LostFrame(frame, variables, origin, reach, bad_model is not None, Attempt.of(frame)))
        del self._lost[:-_MOST_LOST]

    def review(self) -> None:
        """Forget repaired models and mark the others' bad values, as the following begins again."""
        for lost in [kept for kept in self._lost if kept.certain]:
            bad = [values for _, values in lost.variables.bad_models(functools.partial(variable, lost.frame))]
            for value, _ in _native.bad_values_in(bad):
                self._marks.put(value, lost.origin)
            if not bad:
                self._lost.remove(lost)

    def first_left(self) -> BadModel | None:
        """Return the first bad model that is left. It is no mere attempt if several failed, the last too."""
        found = self._bad_models()
        first = min(found, key=lambda bad: (not bad.certain, bad.origin.serial), default=None)
        ends_badly = any(bad.attempt is None for bad in found) or (
            len({bad.origin for bad in found}) > 1 and any(bad.attempt and bad.attempt.is_latest for bad in found)
        )
        return dataclasses.replace(first, attempt=None) if first and ends_badly else first

    def _bad_models(self) -> list[BadModel]:
        found = [ended for ended in self._ended if not ended.origin.is_tested]
        for lost in reversed(self._lost):
            for model, values in lost.variables.bad_models(functools.partial(variable, lost.frame)):
                marked = self._marks.within(values)
                if _is_deliberate(marked or lost.origin, model, values):
                    continue
                if lost.certain or marked:
                    origin = lost.origin if lost.certain else marked or lost.origin
                    found.append(BadModel(origin, model.label, attempt=lost.attempt))
                elif model.name in lost.reach and not lost.origin.is_tested and not found:
                    found.append(BadModel(lost.origin, model.label, certain=False, attempt=lost.attempt))
        for model, values in _main_models():
            marked = self._marks.within(values)
            if marked is not None and marked.looped and not _is_deliberate(marked, model, values):
                found.append(BadModel(marked, model.label))
        return found

    def _certain_in(self, frame: FrameType) -> Origin | None:
        return next((lost.origin for lost in self._lost if lost.frame is frame and lost.certain), None)


def leading_to(stack: list[Frame], running: list[FrameType], marks: Marks) -> BadModel | None:
    """Find, for values that were not followed, a marked variable from which the source leads to these lines."""
    for place in stack:
        frame = next(
            (f for f in running if (f.f_code.co_filename, f.f_code.co_name) == (place.file, place.function)), None
        )
        if frame is None or (statement := statement_at(frame.f_code, place.file, place.line)) is None:
            continue
        variables, value_of = variables_of(statement.script, statement.scope), functools.partial(variable, frame)
        read = {path.root for path in statement.paths if path.read and not path.guarded}
        read = {name for name in read if _native.bad_values_in(value_of(name))}
        names = [name for name in variables.names if read & {name, *variables.reach([name])}]
        if origin := earliest(marks.within(value_of(name)) for name in names):
            return BadModel(origin, "", certain=False)
    return None


def unexplained_nan() -> Finding | None:
    """Return a finding if the script's model has NaN that no warning explains. An infinity may be a mask."""
    label = next((model.label for model, values in _main_models() if _is_ruined(model, values)), None)
    if label is None or (script := syntax.script_of_module("__main__")) is None:
        return None
    variables, value_of = variables_of(script, script.tree), vars(sys.modules["__main__"]).get
    finding = Finding.of(Message("numpy.unexplained", model=label), "nan", "observed", phase="state", tensor=label)
    stored = [name for name in variables.unchanged_in_loops() if _native.bad_values_in(value_of(name))]
    finding.notes = [f"{_first_bad(name, value_of(name))} holds NaN or Inf too" for name in stored[:3]]
    return finding


def _is_ruined(model: Model, values: list[Any]) -> bool:
    """Return whether a model's NaN is a fault. Outside a federation, some may mark missing values."""
    bad = [stats for _, stats in _native.bad_values_in(values)]
    return any(stats.nan if model.is_federated else model.is_fitted and stats.nan == stats.count for stats in bad)


def _is_deliberate(origin: Origin, model: Model, values: list[Any]) -> bool:
    """Return whether it is the infinity of log(0) or 1 / 0, as for a probability of 0 or a missing edge."""
    if not origin.message.startswith("divide") or model.is_federated:
        return False
    return not any(stats.nan for _, stats in _native.bad_values_in(values))


def _first_bad(label: str, value: Any) -> str:
    while type(value) in (dict, list, tuple):
        items = value.items() if type(value) is dict else enumerate(value)
        key, value = next(((key, part) for key, part in items if _native.bad_values_in(part)), ("...", None))
        label += f"[{key!r}]"
    return label


def _main_models() -> list[tuple[Model, list[Any]]]:
    if (script := syntax.script_of_module("__main__")) is None or multiprocessing.parent_process() is not None:
        return []
    return list(variables_of(script, script.tree).bad_models(vars(sys.modules["__main__"]).get))


def _variables_if_outermost(frame: FrameType) -> Variables | None:
    """Return a frame's variables, unless it is a client's, whose result the server may yet refuse."""
    if (statement := statement_in(frame)) is None or learning_in(statement.script).is_part_of_training(statement.scope):
        return None
    variables = variables_of(statement.script, statement.scope)
    if isinstance(statement.scope, ast.Module) or variables.runs_rounds:
        return variables
    return variables if variables.has_loop and _is_only_attempt(frame) else None


def _is_failed_attempt(origin: Origin, frame: FrameType) -> bool:
    """Return whether one setting of a search blew up. A server that divides 0 by 0 is not expected."""
    blew_up = origin.message.startswith("overflow") or origin.message.endswith(NEED_INFINITY)
    blew_up = blew_up or any(operand["inf"] for operand in origin.operands)
    return blew_up and frame.f_code.co_name != "<module>" and not _is_only_attempt(frame)


def _is_only_attempt(frame: FrameType) -> bool:
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process() is not None:
        return False
    if any(caller.f_globals.get("__name__") in _TEST_RUNNERS for caller, _ in traceback.walk_stack(frame)):
        return False  # it may be there to show that a setting diverges
    for called, caller in itertools.pairwise(statement_frames(frame)):
        statement = statement_in(caller)
        if statement and not trials.is_only_attempt(statement.script, statement.node, called.f_code.co_name):
            return False
        if statement and statement.checks_result_of(called.f_code.co_name):
            return False
    return True
