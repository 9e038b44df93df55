"""With no framework, a bad value is a fault only if the model still holds it when the training is over."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Finding, Frame
from firstfault._diagnosis.handwritten import syntax, trials
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.statements import statement_at, statement_frames, statement_in, variable
from firstfault._diagnosis.handwritten.syntax import Script
from firstfault._integrations.numpy.checks.models import Model, Variables, variables_of
from firstfault._integrations.numpy.diagnose import causes
from firstfault._integrations.numpy.execution import NEED_INFINITY
from firstfault._integrations.numpy.marks import Marks, Origin, earliest

_MOST_LOST = 8
_UNFOLLOWED = "it was not followed all the way, but the source leads from there to the model with no test for NaN"
_UNHEARD_FIX = (
    "Look for NaN in the data, and in any client's update. NumPy gives no warning for a value that is NaN already, nor "
    "under np.errstate or np.seterr with 'ignore'. firstfault.aggregate checks each update, and names a bad one."
)


class Attempt:
    """One of several trainings, known by the variables of the loops that run them."""

    def __init__(self, frame: FrameType) -> None:
        callers = statement_frames(frame)[1:]
        names = ((caller, source.loop_variables(caller.f_code, caller.f_lasti)) for caller in callers)
        self._settings = [(caller, name, variable(caller, name)) for caller, own in names for name, _ in own]

    @classmethod
    def of(cls, frame: FrameType) -> Attempt | None:
        return None if frame.f_code.co_name == "<module>" or _is_only_attempt(frame) else cls(frame)

    @property
    def is_latest(self) -> bool:
        return bool(self._settings) and all(variable(frame, name) is value for frame, name, value in self._settings)


@dataclass
class Infection:
    birth: Origin
    model: str
    certain: bool = True
    values: tuple[int, ...] = ()  # the ids of its bad arrays
    attempt: Attempt | None = None  # if its training is one of several
    can_roll_back: bool = False

    def finding(self) -> Finding:
        finding = causes.finding_of(self.birth)
        finding.tensor = self.model or None
        if self.model:
            finding.path = [*itertools.takewhile(self.model.__ne__, finding.path), self.model]
        if not self.certain:
            finding.confidence, finding.notes = "inferred", [_UNFOLLOWED]
        return finding if self.birth.round_start is None else self.birth.round_start.blame(finding)


@dataclass
class _Lost:
    """A frame that held a marked value when the following ended. It keeps its variables after it has returned."""

    frame: FrameType
    variables: Variables
    birth: Origin
    reach: set[str]
    certain: bool  # the model had it by then
    attempt: Attempt | None


class Endings:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._lost: list[_Lost] = []
        self._ended: list[Infection] = []

    def in_frame(self, frame: FrameType) -> Infection | None:
        if (variables := _variables_if_last_word(frame)) is None:
            return None
        for model, values in variables.bad_models(functools.partial(variable, frame)):
            birth = self._marks.within(values) or self._certain_in(frame)
            if birth is None or _is_deliberate(birth, model, values) or _is_failed_attempt(birth, frame):
                continue
            if birth.looped or variables.has_loop:
                return Infection(
                    birth, model.label, True, tuple(map(id, values)), Attempt.of(frame), model.can_roll_back
                )
        return None

    def in_saved(self, saved: object, frames: list[FrameType]) -> Infection | None:
        """`frames` are those that save it. A table of results may hold NaN without being the model."""
        bad = {id(value) for value, _ in _native.bad_values_in(saved)}
        for frame in frames if bad else ():
            if (infection := self.in_frame(frame)) is not None and not bad.isdisjoint(infection.values):
                return infection
        return None

    def left(self, frame: FrameType) -> None:
        if (infection := self.in_frame(frame)) is not None:
            infection.birth.settled = False
            self._ended[_MOST_LOST - 1 :] = []  # the first ones are kept, and the latest
            self._ended.append(infection)

    def lose(self, frames: list[FrameType]) -> None:
        """The following ends here, although a model has a marked value or may yet get one."""
        for frame in frames:
            if (variables := _variables_if_last_word(frame)) is None or self._certain_in(frame):
                continue
            value_of = functools.partial(variable, frame)
            held = {name: birth for name in variables.names() if (birth := self._marks.within(value_of(name)))}
            models = {model.name for model in variables.models(value_of)}
            leads = [name for name in held if variables.reach([name]) & models]
            infection = self.in_frame(frame)
            birth = infection.birth if infection else earliest(held[name] for name in leads)
            if birth and not _is_failed_attempt(birth, frame):
                reach = variables.reach(leads)
                self._lost.append(_Lost(frame, variables, birth, reach, infection is not None, Attempt.of(frame)))
        del self._lost[:-_MOST_LOST]

    def review(self) -> None:
        """The following begins again. Meanwhile a model has either been repaired, or passed its bad values on."""
        for lost in [each for each in self._lost if each.certain]:
            bad = [values for _, values in lost.variables.bad_models(functools.partial(variable, lost.frame))]
            for value, _ in _native.bad_values_in(bad):
                self._marks.put(value, lost.birth)
            if not bad:
                self._lost.remove(lost)

    def verdict(self) -> Infection | None:
        """Return the first infection that is left. It is no mere attempt if several failed, and the last one too."""
        found = self._infections()
        first = min(found, key=lambda each: (not each.certain, each.birth.serial), default=None)
        ends_badly = any(each.attempt is None for each in found) or (
            len({each.birth for each in found}) > 1 and any(each.attempt and each.attempt.is_latest for each in found)
        )
        return dataclasses.replace(first, attempt=None) if first and ends_badly else first

    def _infections(self) -> list[Infection]:
        found = [each for each in self._ended if not each.birth.settled]
        for lost in reversed(self._lost):
            for model, values in lost.variables.bad_models(functools.partial(variable, lost.frame)):
                marked = self._marks.within(values)
                if _is_deliberate(marked or lost.birth, model, values):
                    continue
                if lost.certain or marked:
                    birth = lost.birth if lost.certain else marked or lost.birth
                    found.append(Infection(birth, model.label, attempt=lost.attempt))
                elif model.name in lost.reach and not lost.birth.settled and not found:
                    found.append(Infection(lost.birth, model.label, certain=False, attempt=lost.attempt))
        for model, values in _main_models():
            marked = self._marks.within(values)
            if marked is not None and marked.looped and not _is_deliberate(marked, model, values):
                found.append(Infection(marked, model.label))
        return found

    def _certain_in(self, frame: FrameType) -> Origin | None:
        return next((each.birth for each in self._lost if each.frame is frame and each.certain), None)


def leading_to(stack: list[Frame], running: list[FrameType], marks: Marks) -> Infection | None:
    """For values that were not followed: a marked variable from which the source leads to what these lines read."""
    for place in stack:
        frame = next(
            (f for f in running if (f.f_code.co_filename, f.f_code.co_name) == (place.file, place.function)), None
        )
        if frame is None or (statement := statement_at(frame.f_code, place.file, place.line)) is None:
            continue
        variables, value_of = variables_of(statement.script, statement.scope), functools.partial(variable, frame)
        read = {path.root for path in statement.paths if path.read and not path.guarded}
        read = {name for name in read if _native.bad_values_in(value_of(name))}
        names = [name for name in variables.names() if read & {name, *variables.reach([name])}]
        if birth := earliest(marks.within(value_of(name)) for name in names):
            return Infection(birth, "", certain=False)
    return None


def unheard() -> Finding | None:
    """The script has ended with NaN in its model, and no warning explains that. An infinity may be a mask."""
    script, value_of = _main()
    label = next((model.label for model, values in _main_models() if _is_lost(model, values)), None)
    if script is None or label is None:
        return None
    variables = variables_of(script, script.tree)
    cause = f"The program ended with NaN in {label}, and no warning of NumPy's was seen to lead there."
    finding = Finding("FF0002", "nan", cause, _UNHEARD_FIX, "observed", phase="state", tensor=label)
    stored = [name for name in variables.unchanged_in_loops() if _native.bad_values_in(value_of(name))]
    finding.notes = [f"{_first_bad(name, value_of(name))} holds NaN or Inf too" for name in stored[:3]]
    return finding


def _is_lost(model: Model, values: list[Any]) -> bool:
    """Outside a federation, some NaN that no warning explains may mark missing values."""
    bad = [stats for _, stats in _native.bad_values_in(values)]
    return any(stats.nan if model.is_federated else model.is_fitted and stats.nan == stats.count for stats in bad)


def _is_deliberate(birth: Origin, model: Model, values: list[Any]) -> bool:
    """The exact infinity of log(0) or 1 / 0 is how a probability of 0 or a missing edge is written."""
    if not birth.message.startswith("divide") or model.is_federated:
        return False
    return not any(stats.nan for _, stats in _native.bad_values_in(values))


def _first_bad(label: str, value: Any) -> str:
    while type(value) in (dict, list, tuple):
        items = value.items() if type(value) is dict else enumerate(value)
        key, value = next(((key, each) for key, each in items if _native.bad_values_in(each)), ("...", None))
        label += f"[{key!r}]"
    return label


def _main() -> tuple[Script | None, Callable[[str], Any]]:
    """Python takes `__file__` away when a script ends."""
    scope = getattr(sys.modules.get("__main__"), "__dict__", {})
    file = scope.get("__file__") or getattr(scope.get("__loader__"), "path", None)
    return syntax.script_of(file) if isinstance(file, str) and source.is_users(file) else None, scope.get


def _main_models() -> list[tuple[Model, list[Any]]]:
    script, value_of = _main()
    if script is None or multiprocessing.parent_process() is not None:
        return []
    return list(variables_of(script, script.tree).bad_models(value_of))


def _variables_if_last_word(frame: FrameType) -> Variables | None:
    """A function that runs once for each client does not have the last word: the server may yet refuse its result."""
    if (statement := statement_in(frame)) is None or learning_in(statement.script).is_part_of_training(statement.scope):
        return None
    variables = variables_of(statement.script, statement.scope)
    if isinstance(statement.scope, ast.Module) or variables.runs_rounds:
        return variables
    return variables if variables.has_loop and _is_only_attempt(frame) else None


def _is_failed_attempt(birth: Origin, frame: FrameType) -> bool:
    """A search expects some of its settings to blow up. It does not expect a server to divide 0 by 0."""
    blew_up = birth.message.startswith("overflow") or birth.message.endswith(NEED_INFINITY)
    blew_up = blew_up or any(each["inf"] for each in birth.operands)
    return blew_up and frame.f_code.co_name != "<module>" and not _is_only_attempt(frame)


def _is_only_attempt(frame: FrameType) -> bool:
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process() is not None:
        return False
    frames = statement_frames(frame)
    if _is_run_by_test_runner(frame):
        return False  # it may be there to show that a setting diverges
    for called, caller in itertools.pairwise(frames):
        statement = statement_in(caller)
        if statement and not trials.is_only_attempt(statement.script, statement.node, called.f_code.co_name):
            return False
        if statement and statement.checks_result_of(called.f_code.co_name):
            return False
    return True


def _is_run_by_test_runner(frame: FrameType) -> bool:
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return "_pytest.python" in (names := list(modules)) or "unittest.case" in names
