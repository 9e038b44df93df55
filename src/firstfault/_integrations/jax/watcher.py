"""Decides on the steps that are not ordinary. `bindings/jax/` follows every call, and clears the others."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from firstfault import _native
from firstfault._base import isolation
from firstfault._diagnosis.policy import giving_up, nan_tests
from firstfault._integrations.jax import arrays, checks, hooks, window
from firstfault._integrations.jax.calls import Call, is_shared
from firstfault._integrations.jax.compat import config, core
from firstfault._integrations.jax.diagnoser import DamagedRun, Diagnoser
from firstfault._integrations.jax.flow import Mark
from firstfault._integrations.jax.steps import Step, alert_all, step_of
from firstfault._integrations.jax.threads import ThreadState, may_wait_for_others
from firstfault._runtime.damage import FINITE_DAMAGE, training_thread
from firstfault._runtime.guard import guard
from firstfault._runtime.session import Session

# For so many steps a result that the program seems to have discarded may still turn up, as in a federation's average.
_LONGEST_DOUBT = 200
_MAKES_WEIGHTS = "a jitted function that makes and trains weights, and gave NaN or Inf"


class Watcher(_native.JitWatcher):
    """Checks each thread's steps, and decides whether the program has gone on with a bad result."""

    threads: dict[int, ThreadState]  # type: ignore[override]

    def __init__(self, session: Session) -> None:
        self.session, self.diagnoser = session, Diagnoser(session)
        self.handler = self.diagnoser.handler
        super().__init__(session, self.handler)
        self._has_discarded = False  # the program has gone on without a bad result
        self._roomy: weakref.WeakKeyDictionary[Step, bool] = weakref.WeakKeyDictionary()
        self.guard = guard(
            lambda: f"jax after step {self.steps}", disable=self._disable, blind=True, framework="jax", session=session
        )
        alert_all()

    @property
    def is_busy(self) -> bool:
        """Return whether this thread is in a watched call or a check, or is watched by another integration."""
        thread = self.threads.get(threading.get_ident())
        return self.is_borrowing or (thread is not None and thread.is_busy)

    # C++ calls the next methods, inside the guard.

    def learn(
        self,
        step: Step | None,
        record: _native.JitCall,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        results: list[Any],
        gradients: _native.JitCall | None,
    ) -> Step | None:
        """Return the step of a call that has been made, ready to be watched if it trains.

        `step` is what it was for an earlier call, and `gradients` the call whose gradients this one was given.
        """
        if step is None or step.result_count != len(results) or step.jaxpr() is None:
            try:
                with config.no_tracing(True):  # its jaxpr is in JAX's cache, so the function is not run again
                    step = step_of(record.function.trace(*arguments[0], **arguments[1]))
            except RuntimeError:
                return None
        if gradients is not None:
            step.sort(Call(gradients).handed_to(Call(record)))
        if (step.has_backward or gradients is not None) and self._can_watch(step, results) and not step.is_watched:
            step.plan_checks()
            hooks.watch_saves()
        return step

    def own_thread(self, record: _native.JitCall | None = None) -> ThreadState:
        """Return this thread's state. `record` is the call that it is making, if any."""
        if (thread := self.threads.get(ident := threading.get_ident())) is not None:
            return thread
        # A new thread takes over from the one whose weights it trains, or from one that has ended: threads that come
        # and go must not each leave a model behind.
        given, living = () if record is None else record.given, sys._current_frames().keys()
        others = list(self.threads.items())
        earlier = [key for key, other in others if other.newest and id(other.newest()) in given and not other.is_busy]
        earlier += [key for key, _ in others if key not in living]
        thread = self.threads[ident] = self.threads.pop(earlier[0], ThreadState()) if earlier else ThreadState()
        for other in list(self.threads.values()):
            other.is_shared = len(self.threads) > 1
        return thread

    def before_donation(self, thread: ThreadState, record: _native.JitCall, step: Step | None, matters: bool) -> None:
        """Copy or check the arguments that the call will destroy, which may be the last step's results."""
        self._catch_up(thread)
        call = Call(record)
        copies = call.copy_donated() if matters and self._has_room(call, step) else {}
        record.is_whole = bool(copies)
        if (pending := thread.pending) is None:
            return
        if copies:
            pending.substitute(copies)
        elif not {call.given[at] for at in call.donated}.isdisjoint([*pending.made, *pending.given]):
            self._settle(thread, call if matters else None)
        self._hand_back(thread, keeps_pending=True)

    def after_step(self, thread: ThreadState) -> bool:
        """Check the calls before the newest, which has just been made. Return whether it is to be dropped."""
        # A step that donates cannot be run again without those before it.
        if thread.length > 1 and not thread.calls[-1].donated:
            self.clear(thread, thread.length - 1, thread.copies)
        is_dropped = self._follow_queue(thread)
        self._hand_back(thread)
        return is_dropped

    def undone(self, record: _native.JitCall, structure: Any) -> Any:
        """Return the result of a dropped step, with the state that it was given in place of the new."""
        results = list(record.results)
        for position, argument in record.step.carried.items():
            results[position] = record.arguments[argument]
        return jax.tree_util.tree_unflatten(structure, results)

    def between_steps(self, thread: ThreadState) -> None:
        """Check the last step if that needs no wait: training may be over, and the program may need the memory."""
        self._catch_up(thread)
        if thread.pending is not None and thread.pending.is_ready():
            self._settle(thread)
        self._hand_back(thread, keeps_pending=True)

    def blow_up(self, record: _native.JitCall) -> None:
        """Warn that the run is blowing up, as this call's loss has revealed."""
        self.diagnoser.blow_up(Call(record))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this thread's steps to another integration for the length of a block."""
        self._check_own_steps()
        thread = self.own_thread()
        with thread.lock:
            before, thread.is_busy, thread.is_paused = (thread.is_busy, thread.is_paused), True, True
        try:
            yield
        finally:
            thread.is_busy, thread.is_paused = before

    def add_steps(self, updates: int) -> None:
        """Advance the step number by updates that another integration has logged."""
        self.steps += updates
        self.logged += updates

    def before_save(self) -> None:
        """Check every thread's pending steps, as the program is about to write a file that may be a checkpoint."""
        if self.is_busy or not core.trace_state_clean():
            return
        self._check_own_steps()
        others = [(ident, thread) for ident, thread in self.threads.copy().items() if ident != threading.get_ident()]
        if not others or self.session.stopped or isolation.is_diagnosing() or not may_wait_for_others():
            return
        for ident, thread in others:
            with self.guard, thread.borrowed() as is_still:
                if self.session.stopped:  # by the check that this thread has waited for
                    self.session.stop_again()
                if is_still and not thread.is_checked:
                    with self._acting_for(ident):
                        self._check_for_save(thread)
                        self._hand_back(thread, keeps_pending=True)

    def examine(self, error: BaseException) -> None:
        """Check the pending steps, as an exception is ending the program."""
        self.finish(fatal=True)

    def finish(self, *, fatal: bool = False) -> None:
        """Check the pending steps, and decide on each bad result that the program was not seen to use."""
        for thread in list(self.threads.values()):
            with self._working(thread):
                self._catch_up(thread, fatal=fatal, ending=True)
                self._settle(thread, fatal=fatal, ending=True)
                if thread.suspect is None:
                    continue
                call, symptom = thread.suspect
                discarded = (self._has_discarded or _tests_for_nan(call)) and call.left_state_alive()
                is_kept = not thread.stale or (is_shared(call.results, symptom.variable) and not _tests_for_nan(call))
                if (fatal and not thread.stale) or (is_kept and not discarded and self._trains(call)):
                    self._report(thread, fatal=fatal, ending=True)
                elif not thread.stale and giving_up.gives_up(call.place.stack, call.place.stack):
                    self.diagnoser.gave_up(call, symptom)
                elif not _tests_for_nan(call):
                    self.diagnoser.report_harmless(call, symptom)
        self.threads.clear()

    def _check_own_steps(self) -> None:
        thread = self.threads.get(threading.get_ident())
        if thread is None or thread.is_busy or not core.trace_state_clean():
            return
        if thread.is_lent or not thread.is_checked:
            was_stopped = self.session.stopped
            with self._working(thread):
                if self.session.stopped and not was_stopped:  # by the thread that had borrowed it
                    self.session.stop_again()
                self._check_for_save(thread)

    def _check_for_save(self, thread: ThreadState) -> None:
        self._catch_up(thread)
        self._settle(thread)
        call = None if thread.suspect is None or thread.stale else thread.suspect[0]
        if call is not None and self._trains(call) and not _tests_for_nan(call) and not call.left_state_alive():
            self._report(thread)

    @contextlib.contextmanager
    def _acting_for(self, ident: int) -> Iterator[None]:
        """Check the steps of another thread. Muting goes by identifier, so the two change places for as long."""
        muted, pair = self.session.damage.muted, {ident, threading.get_ident()}

        def swap() -> None:
            if len(pair & muted) == 1:
                muted.symmetric_difference_update(pair)

        swap()
        self.is_borrowing, token = True, training_thread.set(ident)
        try:
            yield
        finally:
            self.is_borrowing = False
            training_thread.reset(token)
            swap()

    def _trains(self, call: Call) -> bool:
        """Return False for a gradient that nothing applies while other steps train, as in a saliency map."""
        return call.step.updates or call.step.is_applied or not self.has_updated

    @contextlib.contextmanager
    def _working(self, thread: ThreadState) -> Iterator[ThreadState]:
        with thread.lock:
            thread.is_busy = True
            try:
                with self.guard:
                    yield thread
                    self._hand_back(thread, keeps_pending=True)
            finally:
                thread.is_busy = False

    def _disable(self) -> None:
        self.is_off = True
        self.threads.clear()

    def _catch_up(self, thread: ThreadState, **how: bool) -> None:
        """Empty the queue. If any of its calls is not ordinary, the newest is left pending."""
        if thread.length and not self.clear(thread, thread.length, thread.copies):
            self._follow_queue(thread, **how)

    def _follow_queue(self, thread: ThreadState, **how: bool) -> bool:
        """Take the queue's calls through the checks in turn. Return whether the newest is to be dropped."""
        is_dropped = thread.is_calm = False
        with thread.diagnosing() if thread.copies else contextlib.nullcontext():  # a window is run again
            for call in window.take_calls(thread, functools.partial(self.clear, thread)):
                is_dropped = self._follow(thread, call, how)
                if self.handler.disabled:
                    break
        return is_dropped

    def _hand_back(self, thread: ThreadState, *, keeps_pending: bool = False) -> None:
        """Leave the next steps to C++, with the pending one, unless something is in doubt."""
        pending, suspect = thread.pending, None if thread.suspect is None else thread.suspect[0]
        thread.is_calm = (suspect is None or thread.stale > _LONGEST_DOUBT) and (
            pending is None or (pending.step.is_calm and pending.extremes is None and not keeps_pending)
        )
        if not thread.is_calm:
            return
        damaged = [id(damage.model.newest()) for damage in self.handler.damages(DamagedRun) if damage.model.newest]
        if suspect is not None:
            damaged += [*suspect.made, *(suspect.given[weight.argument] for weight in suspect.step.weights)]
        thread.set_suspects(damaged)
        if pending is not None:
            thread.pending, pending.record.is_new = None, False
            thread.push(pending.record)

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

    def _follow(self, thread: ThreadState, call: Call, how: dict[str, bool]) -> bool:
        """Make this call the pending one, and check the one before. Return whether it is to be dropped."""
        step = call.step
        self._follow_up(thread, call)
        if self.handler.is_quiet:
            return False
        call.begin_check()
        self._settle(thread, call, **how)
        if self.handler.is_quiet:
            for damage in self.handler.damages(DamagedRun)[:1]:
                damage.model.newest = call.record.newest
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
        handler, log, is_new = self.handler, self.session.damage, call.record.is_new
        if handler.is_following:
            damages = handler.damages(DamagedRun)
            fed = next((run for run in damages if run.model.newest and id(run.model.newest()) in call.given), None)
            known = fed or (next(iter(damages), None) if log.is_muted else None)
            if known is not None and ((fed and known.finding.code in FINITE_DAMAGE) or not checks.was_sound(call)):
                known.model.newest = call.record.newest
                handler.damaged_step(known, carried=is_new and fed is None)
            else:
                if log.is_muted:
                    is_new, thread.pending, thread.suspect = True, None, None
                handler.sound_step()
                thread.known_damage = log.open
        if (is_new or thread.training is None) and not log.is_muted:
            thread.training = log.begin_training(call.record.stack)
        call.training = thread.training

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
                self._report(thread, **how)
        return False

    def _check(self, thread: ThreadState, call: Call, how: dict[str, bool]) -> bool:
        loss = checks.loss_of(call)
        symptom = checks.symptom_of(call, loss)
        call.step.alert()
        if symptom is not None and symptom.harmless and self.handler.is_lenient:
            self.diagnoser.report_harmless(call, symptom)
            symptom = None
        self.diagnoser.count_wasted(call, symptom)
        if symptom is None:
            self._after_healthy(thread, call)
            self.diagnoser.add_loss(call, loss)
            is_dropped = self.diagnoser.examine_clip(call, **how)
            if self.session.policy != "skip" and call.extremes is None and self._has_room(call, call.step):
                self.diagnoser.leave_to_native(call)
            return is_dropped
        if thread.suspect is not None and ((is_fed := thread.suspect[0].feeds(call)) or symptom.inherited):
            return self._report(thread, inferred=bool(thread.stale and not is_fed), **how)
        if thread.suspect is None or thread.stale or not thread.suspect[0].shares_weights_with(call):
            thread.suspect, thread.stale = (call, symptom), 0
        return bool(how.get("droppable")) and self._report(thread, **how)

    def _after_healthy(self, thread: ThreadState, call: Call) -> None:
        if thread.suspect is None:
            return
        suspect = thread.suspect[0]
        if not (suspect.step.updates or call.step.updates or any(call.step.handed)) and suspect.shares_weights_with(
            call
        ):
            return
        thread.stale += 1
        self._has_discarded |= suspect.shares_weights_with(call)
        is_repaired = not suspect.step.updates and (call.step.updates or any(call.step.handed)) and suspect.feeds(call)
        if is_repaired or (thread.stale == _LONGEST_DOUBT and _tests_for_nan(suspect)):
            thread.suspect = None

    def _report(self, thread: ThreadState, **how: bool) -> bool:
        assert thread.suspect is not None
        (call, symptom), thread.suspect = thread.suspect, None
        with thread.diagnosing():
            return self.diagnoser.report(call, symptom, **how)


def _tests_for_nan(call: Call) -> bool:
    return nan_tests.tests_for_nan(call.frames)
