"""Reports an uncaught exception in a model, a loss or the loop's own code, if the batch causes it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from firstfault._base import debug, isolation, source
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.exceptions.loop_body import Body, bodies_around
from firstfault._diagnosis.exceptions.statement import statement_at
from firstfault._diagnosis.streams import reading
from firstfault._integrations.torch.checks.diagnoser import Diagnosis
from firstfault._integrations.torch.diagnose.batch_errors import BatchError
from firstfault._integrations.torch.diagnose.loop_errors import LoopError
from firstfault._integrations.torch.diagnose.plan import Call, Plan, Sign
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind, tensors_in
from firstfault._runtime.deletions import MOST_EXAMINED

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_NO_DATA = (Module, Optimizer, DataLoader, Dataset, type, ModuleType, FunctionType)
_MOST_TENSORS = 64
_SECONDS_IN_LOOP = 60.0
_early: weakref.WeakKeyDictionary[ThreadChecker, dict[tuple[int, ...], Finding | None]] = weakref.WeakKeyDictionary()


def diagnose(checker: ThreadChecker, error: BaseException) -> Diagnosis | None:
    """Return the diagnosis of an exception, if training has begun and other data would not raise it."""
    context, name = checker.context, type(error).__name__
    if not isinstance(error, Exception) or not (context.has_optimizer or context.has_backward):
        return None
    entries = checker.tape.entries()
    if failed := [entry for entry in entries if _raised(entry, error)]:
        plans = checker.plans(Sign.EXCEPTION, failed[-1:], error=name)
    else:
        plans = [] if isinstance(error, OSError) else _plans_of_statement(checker, error, entries)
    if (early := _early.get(checker, {}).get(_key_of(checker, error))) is not None:
        return Diagnosis(early, plans[0] if plans else None, refined=True)
    replayed = _replayed(checker, plans[0]) if plans else None
    finding = replayed and replayed.established
    if finding is None or finding.code == "FF1305":
        finding = _from_loop(checker, error, entries, replayed) or finding
    if finding is None:
        return None
    finding.exception_type, finding.step = name, context.steps
    return Diagnosis(finding, plans[0] if replayed else None, refined=True)


def diagnose_early(checker: ThreadChecker, error: Exception) -> None:
    """Find the sample while its files exist, and keep it in case nothing catches the exception.

    A program that does catch such exceptions is made to wait for only a few of them.
    """
    from firstfault._integrations.torch.device import failures

    known, key = _early.setdefault(checker, {}), _key_of(checker, error)
    is_of_device = failures.is_kernel_failure(error) or "memory" in f"{type(error).__name__} {error.args}".lower()
    if key in known or len(known) >= MOST_EXAMINED or is_of_device or checker.diagnoser.is_quiet:
        return
    diagnosis = diagnose(checker, error)
    known[key] = diagnosis.finding if diagnosis is not None and diagnosis.finding.blamed is not None else None


def _key_of(checker: ThreadChecker, error: BaseException) -> tuple[int, ...]:
    """Identify an exception without keeping it, and its frames, alive. A later one may get the same id."""
    innermost = [(id(frame.f_code), line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]
    batches = [id(batch) for batch in checker.tapes.latest_batches]
    calls = [entry.id for entry in checker.tape.entries() if entry.error == id(error)]
    return id(error), *itertools.chain(*innermost), checker.context.steps, *batches, *calls


class _Replayed(NamedTuple):
    """What has been learnt from replays that raise the exception again."""

    seen: Finding
    has_reason: bool
    established: Finding | None = None  # once it is known to depend on the batch


def _replayed(checker: ThreadChecker, plan: Plan) -> _Replayed | None:
    if checker.diagnoser.peers is not None:
        checker.diagnoser.peers.adapt(plan)
    sizes = [form["shape"][0] for form in checker.session.metadata.latest_inputs or () if form["shape"]]

    def work() -> Iterator[_Replayed]:
        if (experiments := BatchError(plan, Names())).reproduce():
            seen, reason = experiments.finding
            yield (first := _Replayed(seen, reason is not None))
            yield from (first._replace(established=finding) for finding in experiments.findings(sizes))

    return checker.diagnoser.isolated(work).result


def _from_loop(
    checker: ThreadChecker, error: Exception, entries: list[Entry], replayed: _Replayed | None
) -> Finding | None:
    """Run the loop's statements again with other samples. Their collectives would wait for the other ranks."""
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if source.is_users(pair[0].f_code.co_filename)]
    if not frames or checker.diagnoser.peers is not None:
        return None
    place = Place.of_traceback(error.__traceback__)
    seen = replayed.seen if replayed else explaining.raised(error, place, None, phase="input")
    steps = [entry for entry in entries if entry.kind in (Kind.module, Kind.backward)]

    def bodies() -> Iterator[Body]:
        for frame, line in reversed(frames):
            for body in bodies_around(frame, line, _lines_in(frame, steps)):
                yield body
                if body.trains:
                    return

    def search() -> Finding | None:
        experiments = LoopError(error, seen, bool(replayed and replayed.has_reason))
        return experiments.finding(bodies(), list(reversed(checker.tapes.latest_batches)))

    with contextlib.suppress(isolation.ChildFailed):
        return isolation.in_child(lambda: reading.within(_SECONDS_IN_LOOP, search))
    return None


def _raised(entry: Entry, error: Exception) -> bool:
    """Return whether the error came out of this call. An earlier one that was caught may have had the same id."""
    if entry.error != id(error):
        return False
    passed = {(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)}
    return any((code, source.frame_at(code, at).line) in passed for code, at, _ in entry.stack.frames()[:1])


def _plans_of_statement(checker: ThreadChecker, error: Exception, entries: list[Entry]) -> list[Plan]:
    """Plan the calls that made the tensors which the failing line of Python reads, and then that line."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not source.is_users(frame.f_code.co_filename) or not any(map(_has_data, list(frame.f_locals.values()))):
            continue
        passes = _lines_in(frame, [entry for entry in entries if entry.kind is Kind.backward])
        models = _lines_in(frame, [entry for entry in entries if entry.kind is Kind.module])
        with debug.tolerate():  # the file has changed since it was loaded
            if line not in passes and (statement := statement_at(frame, line, _has_data, passes | models)):
                place = Place.of_traceback(error.__traceback__)
                outside = itertools.dropwhile(lambda at, code=frame.f_code: at.function != code.co_name, place.stack)  # type: ignore[misc]
                call = Call(-1, Kind.compound.name, statement.function, checker.context.steps, place)
                call.place, call.args = Place(list(outside)[1:], place.context), tuple(statement.arguments.values())
                return _ending_in(checker, call, type(error).__name__)
        break
    return []


def _ending_in(checker: ThreadChecker, call: Call, error: str) -> list[Plan]:
    """Return the plan that ends in this call. The tape says where each tensor is from when it sees a call on it."""
    given = {id(tensor): tensor for value in call.args if _has_data(value) for tensor in tensors_in(value)}
    checker.tape.resume()
    try:
        for tensor in given.values():
            tensor.view(tensor.shape)
    finally:
        checker.tape.pause()
    views = checker.tape.entries()[-len(given) :]
    call.id, call.from_model = views[-1].id + 1, any(view.from_model for view in views)
    call.grad_enabled = any(tensor.requires_grad for tensor in given.values())
    plans = checker.plans(Sign.EXCEPTION, views, error=error)
    for plan in plans:
        sources = [plan.calls.pop().inputs[0] for _ in views][::-1]
        call.inputs = [dataclasses.replace(it, original=key) for it, key in zip(sources, given, strict=True)]
        plan.calls.append(call)
    return plans


def _has_data(value: Any) -> bool:
    return not issubclass(type(value), _NO_DATA) and 0 < len(tensors_in(value)) <= _MOST_TENSORS


def _lines_in(frame: FrameType, entries: list[Entry]) -> set[int]:
    """Return the lines of the frame's code from which these calls were made."""
    places = {(code, at) for entry in entries for code, at, _ in entry.stack.frames() if code is frame.f_code}
    return {source.frame_at(code, at).line for code, at in places}
