"""Follows the calls of jitted functions. Each step is checked once the next has been dispatched."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from firstfault._base.errors import Fault
from firstfault._diagnosis.policy import giving_up, nan_tests
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.jax import arrays, checks, hooks
from firstfault._integrations.jax.calls import Call, is_shared
from firstfault._integrations.jax.compat import core
from firstfault._integrations.jax.diagnoser import DamagedRun, Diagnoser
from firstfault._integrations.jax.flow import Mark
from firstfault._integrations.jax.steps import Step
from firstfault._runtime.damage import FINITE_DAMAGE
from firstfault._runtime.guard import guard
from firstfault._runtime.session import Session

# For so many steps a result that the program seems to have discarded may still turn up, as in a federation's average.
_LONGEST_DOUBT = 200
_MAKES_WEIGHTS = "a jitted function that makes and trains weights, and gave NaN or Inf"


@dataclass
class Begun:
    """Holds what `Watcher.before` passes to `Watcher.after`."""

    steps: dict[object, Step | None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call: Call | None = None
    thread: ThreadState | None = None
    follows_gradients: bool = False
    failure: Exception | None = None


@dataclass
class ThreadState:
    """Holds one thread's training."""

    pending: Call | None = None  # its results have not been read
    last: Call | None = None  # the latest step, if that returned only gradients
    previous: Call | None = None  # under skip, the latest step
    suspect: tuple[Call, Symptom] | None = None  # a bad result that the program has not been seen to use
    stale: int = 0  # the healthy steps since then
    busy: bool = False
    training: int | None = None  # as in Call
    newest: Callable[[], Any] | None = None  # a weak reference to one of the weights that the latest update made


class Watcher:
    """Checks each thread's steps, and decides whether the program has gone on with a bad result."""

    def __init__(self, session: Session) -> None:
        self.session, self.diagnoser, self.steps = session, Diagnoser(session), 0
        self.handler = self.diagnoser.handler
        self._logged = 0  # the steps that are in the event log
        self._has_discarded = False  # the program has gone on without a bad result
        self._threads: dict[int, ThreadState] = {}
        self._roomy: weakref.WeakKeyDictionary[Step, bool] = weakref.WeakKeyDictionary()
        self._off = self._has_updated = False
        self._guard = guard(
            lambda: f"jax after step {self.steps}", disable=self._disable, blind=True, framework="jax", session=session
        )

    @property
    def is_busy(self) -> bool:
        """Return whether this thread is in a check, or is watched by another integration."""
        return (thread := self._threads.get(threading.get_ident())) is not None and thread.busy

    def before(
        self, function: Any, steps: dict[object, Step | None], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Begun:
        """Note the arguments of a call that is about to be made, and copy those that it donates."""
        begun = Begun(steps, args, kwargs)
        if self.session.stopped:
            self.session.stop_again()
        thread = self._threads.get(threading.get_ident())
        if self._off or self.session.stopped or (thread is not None and thread.busy):
            return begun
        try:
            call = Call(function, args, kwargs)
            begun.follows_gradients = bool(thread and thread.last and all(thread.last.handed_to(call)))
            is_new, step = call.form not in steps, steps.get(call.form)
            matters = is_new or (step is not None and (step.flows.has_backward or begun.follows_gradients))
            if call.donated and not self.handler.disabled:
                self._before_donation(call, step, matters, thread)
            if matters:
                begun.call, begun.thread = call, self._thread()
            elif thread is not None and thread.pending is not None and thread.pending.is_ready():
                with self._working(thread):  # training may be over, and the program may need the memory
                    self._settle(thread)
        except Fault:
            raise
        except Exception as failure:  # most likely the arguments are wrong, and JAX is about to say so
            begun.failure = failure
        return begun

    def after(self, begun: Begun, result: Any) -> Any:
        """Check the step before this one. Return the call's result, with the old state if the step is dropped."""
        if begun.failure is not None:
            self._guard.fail(begun.failure)
        if (call := begun.call) is None or begun.thread is None:
            return result
        with self._working(begun.thread) as thread:
            known = call.form in begun.steps
            step = begun.steps[call.form] if known else call.learn(begun.steps, begun.args, begun.kwargs)
            if step is None or not (step.flows.has_backward or begun.follows_gradients):
                return result
            results, structure = jax.tree_util.tree_flatten(result)
            if len(results) != step.results.num_leaves or step.jaxpr() is None:
                step = call.learn(begun.steps, begun.args, begun.kwargs)
            if step is not None and begun.follows_gradients and thread.last is not None:
                step.sort(thread.last.handed_to(call))
                thread.last.step.is_applied |= bool(step.checked)
            if step is None or not self._can_watch(step, results):
                begun.steps[call.form] = None
            elif self._follow(thread, call, step, results):
                for position, argument in step.carried.items():
                    results[position] = call.arguments[argument]
                return jax.tree_util.tree_unflatten(structure, results)
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this thread's steps to another integration for the length of a block."""
        self.before_save()
        thread = self._thread()
        was_busy, thread.busy = thread.busy, True
        try:
            yield
        finally:
            thread.busy = was_busy

    def add_steps(self, updates: int) -> None:
        """Advance the step number by updates that another integration has logged."""
        self.steps += updates
        self._logged += updates

    def before_save(self) -> None:
        """Check the pending step, as the program is about to write a file that may be a checkpoint."""
        thread = self._threads.get(threading.get_ident())
        if thread is None or thread.pending is None or thread.busy or not core.trace_state_clean():
            return
        with self._working(thread):
            self._settle(thread)
            call = None if thread.suspect is None or thread.stale else thread.suspect[0]
            if call is not None and self._trains(call) and not call.left_state_alive() and not _tests_for_nan(call):
                self._report(thread)

    def examine(self, error: BaseException) -> None:
        """Check the pending steps, as an exception is ending the program."""
        self.finish(fatal=True)

    def finish(self, *, fatal: bool = False) -> None:
        """Check the pending steps, and decide on each bad result that the program was not seen to use."""
        for thread in list(self._threads.values()):
            with self._working(thread):
                self._settle(thread, fatal=fatal, ending=True)
                if thread.suspect is None:
                    continue
                call, symptom = thread.suspect
                discarded = call.left_state_alive() and (self._has_discarded or _tests_for_nan(call))
                is_kept = not thread.stale or (is_shared(call.results, symptom.variable) and not _tests_for_nan(call))
                if (fatal and not thread.stale) or (is_kept and not discarded and self._trains(call)):
                    self._report(thread, fatal=fatal, ending=True)
                elif not thread.stale and giving_up.gives_up(call.place.stack, call.place.stack):
                    self.diagnoser.gave_up(call, symptom)
                elif not _tests_for_nan(call):
                    self.diagnoser.report_harmless(call, symptom)
        self._threads.clear()

    def _trains(self, call: Call) -> bool:
        """Return False for a gradient that nothing applies while other steps train, as in a saliency map."""
        return call.step.updates or call.step.is_applied or not self._has_updated

    def _thread(self) -> ThreadState:
        if (thread := self._threads.get(ident := threading.get_ident())) is None:
            # Threads that come and go must not each leave a model behind, so a new one takes over.
            gone = self._threads.keys() - sys._current_frames().keys()
            thread = self._threads[ident] = self._threads.pop(gone.pop(), ThreadState()) if gone else ThreadState()
        return thread

    @contextlib.contextmanager
    def _working(self, thread: ThreadState) -> Iterator[ThreadState]:
        thread.busy = True
        try:
            with self._guard:
                yield thread
        finally:
            thread.busy = False

    def _disable(self) -> None:
        self._off = True
        self._threads.clear()

    def _before_donation(self, call: Call, step: Step | None, matters: bool, thread: ThreadState | None) -> None:
        """Copy or check the arguments that the call will destroy, which may be the last step's results."""
        copies = call.copy_donated() if matters and self._has_room(call, step) else {}
        call.is_whole = bool(copies)
        if thread is None or (pending := thread.pending) is None:
            return
        if copies:
            call.given += map(id, copies.values())
            pending.results = [copies.get(id(leaf), leaf) for leaf in pending.results]
            pending.arguments = [copies.get(id(leaf), leaf) for leaf in pending.arguments]
        elif not {call.given[at] for at in call.donated}.isdisjoint(map(id, pending.results)):
            with self._working(thread):
                self._settle(thread, call if matters else None)

    def _has_room(self, call: Call, step: Step | None) -> bool:
        if step is None:
            return arrays.has_room_for(call.arguments)
        if (roomy := self._roomy.get(step)) is None:
            roomy = self._roomy[step] = arrays.has_room_for([call.arguments[state.argument] for state in step.checked])
        return roomy

    def _can_watch(self, step: Step, results: list[Any]) -> bool:
        if not step.is_plain:
            if step.flows.has_backward:
                self.session.unwatched("a jitted step that takes mutable arrays", "mutable-arrays", blind=True)
            return False
        step.sort()
        if not step.updates and all(state.role == "statistic" for state in step.checked):
            learnt = [results[at] for at, flow in enumerate(step.flows.results) if flow.marks & Mark.GRADIENT]
            learnt = [array for array in learnt if arrays.is_float(array.dtype) and array.ndim]
            if step.flows.has_backward and arrays.any_bad(learnt):
                self.session.unwatched(_MAKES_WEIGHTS, blind=True)
            return False
        if not results[step.checked[0].result].is_fully_addressable:
            self.session.unwatched("a jitted step whose arrays span several hosts", "multi-host", blind=True)
            return False
        return True

    def _follow(self, thread: ThreadState, call: Call, step: Step, results: list[Any]) -> bool:
        """Make this call the pending one, and check the one before. Return whether it is to be dropped."""
        call.step, call.results = step, results
        self._count(thread, call)
        self._follow_up(thread, call)
        if self.handler.is_quiet:
            return False
        call.keep(step, results)
        hooks.watch_saves()
        self._settle(thread, call)
        if self.handler.is_quiet:
            for damage in self.handler.damages(DamagedRun)[:1]:
                damage.model.newest = thread.newest
            return False
        thread.pending = call
        if self.session.policy == "skip":
            if thread.previous is not None:
                thread.previous.step.fed_back |= thread.previous.feeds(call)
            thread.previous = call
        if self.session.policy == "skip" or not self._has_room(call, step):
            dropped = self._settle(thread, droppable=step.droppable and call.is_whole)
            self.steps -= dropped
            return dropped
        return False

    def _follow_up(self, thread: ThreadState, call: Call) -> None:
        """Note whether this call trains new weights, and tell the handler what becomes of damaged ones."""
        step, handler, log = call.step, self.handler, self.session.damage
        is_new = step.updates and thread.newest is not None and id(thread.newest()) not in call.given
        if step.updates:
            thread.newest = weakref.ref(call.results[step.checked[0].result])
        if handler.is_following:
            damages = handler.damages(DamagedRun)
            fed = next((run for run in damages if run.model.newest and id(run.model.newest()) in call.given), None)
            known = fed or (next(iter(damages), None) if log.is_muted else None)
            if known is not None and ((fed and known.finding.code in FINITE_DAMAGE) or not checks.was_sound(call)):
                known.model.newest = thread.newest
                handler.damaged_step(known, carried=is_new and fed is None)
            else:
                if log.is_muted:
                    is_new, thread.pending, thread.suspect = True, None, None
                handler.sound_step()
        if (is_new or thread.training is None) and not log.is_muted:
            thread.training = log.begin_training()
        call.training = thread.training

    def _count(self, thread: ThreadState, call: Call) -> None:
        """Number the call, and log its step. Gradients alone count once the weights are seen to have changed."""
        last, step = thread.last, call.step
        thread.last = None if step.updates else call
        self._has_updated |= step.updates
        call.number = self.steps if step.flows.has_backward else max(self.steps - 1, 0)
        is_repeat = last is not None and last.step is step and _same_weights(last, call)
        if step.flows.has_backward and last is not None and is_repeat:
            call.number = last.number  # gradients that are accumulated make one update
        elif step.flows.has_backward:
            self.steps += 1
        has_trained = step.updates or (last is not None and not is_repeat)
        if has_trained and self.steps > self._logged and (log := self.session.record("jax")) is not None:
            log.steps += self.steps - self._logged
            self._logged = self.steps

    def _settle(self, thread: ThreadState, following: Call | None = None, **how: bool) -> bool:
        """Check the pending results. Return whether their step is to be dropped."""
        call, thread.pending = thread.pending, None
        if self.handler.is_quiet or self.session.stopped:
            thread.suspect = None
            return False
        if call is not None and self._check(thread, call, how):
            return True
        if following is not None and thread.suspect is not None and thread.suspect[0].step.updates:
            suspect = thread.suspect[0]
            if not suspect.feeds(following).isdisjoint(state.result for state in suspect.step.checked):
                self._report(thread)
        return False

    def _check(self, thread: ThreadState, call: Call, how: dict[str, bool]) -> bool:
        loss = checks.loss_of(call)
        symptom = checks.symptom_of(call, loss)
        if symptom is not None and symptom.harmless and self.handler.is_lenient:
            self.diagnoser.report_harmless(call, symptom)
            symptom = None
        self.diagnoser.count_wasted(call, symptom)
        if symptom is None:
            self._after_healthy(thread, call)
            self.diagnoser.add_loss(call, loss)
            return self.diagnoser.examine_clip(call, **how)
        if thread.suspect is not None and ((is_fed := thread.suspect[0].feeds(call)) or symptom.inherited):
            return self._report(thread, inferred=bool(thread.stale and not is_fed), **how)
        if thread.suspect is None or thread.stale or not _same_weights(thread.suspect[0], call):
            thread.suspect, thread.stale = (call, symptom), 0
        return bool(how.get("droppable")) and self._report(thread, **how)

    def _after_healthy(self, thread: ThreadState, call: Call) -> None:
        if thread.suspect is None:
            return
        suspect = thread.suspect[0]
        if not (suspect.step.updates or call.step.updates or any(call.step.handed)) and _same_weights(suspect, call):
            return
        thread.stale += 1
        self._has_discarded |= _same_weights(suspect, call)
        is_repaired = not suspect.step.updates and (call.step.updates or any(call.step.handed)) and suspect.feeds(call)
        if is_repaired or (thread.stale == _LONGEST_DOUBT and _tests_for_nan(suspect)):
            thread.suspect = None

    def _report(self, thread: ThreadState, **how: bool) -> bool:
        assert thread.suspect is not None
        (call, symptom), thread.suspect = thread.suspect, None
        return self.diagnoser.report(call, symptom, **how)


def _same_weights(one: Call, other: Call) -> bool:
    """Return whether two calls were given the same weights. NumPy's never count, as they change in place."""
    given, weights = set(other.given), [state.argument for state in one.step.checked if state.role != "statistic"]
    return all(one.given[at] in given and isinstance(one.arguments[at], jax.Array) for at in weights)


def _tests_for_nan(call: Call) -> bool:
    return nan_tests.tests_for_nan(call.stack.frames())
