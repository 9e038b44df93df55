"""Follows the steps. A traced function that trains is a step by itself; eager operations are put on a tape."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from firstfault import _native
from firstfault._base import source
from firstfault._base.errors import Fault
from firstfault._integrations.tensorflow import functions, integration, tensors, variables
from firstfault._integrations.tensorflow.compat import context, no_tape_is_open, op_callbacks
from firstfault._integrations.tensorflow.diagnoser import Diagnoser
from firstfault._integrations.tensorflow.functions import Function, State
from firstfault._integrations.tensorflow.kernels import Effect, effect_of
from firstfault._integrations.tensorflow.tape import Loss, Refusal, Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._runtime.guard import guard
from firstfault._runtime.session import Session

# A tape is dropped once so many entries, or values from outside, have gathered since a parameter was written.
_MOST_ENTRIES, _MOST_VALUES = 50_000, 64 << 20
_MOST_AFTER_UPDATE = 5_000
_RESOURCE = tf.resource.as_datatype_enum


class ThreadState(threading.local):
    """Holds one thread's open tape."""

    tape: Tape | None = None  # while eager operations are taped
    busy = False
    is_paused = False  # another integration watches what this thread does


class Watcher:
    """Receives the hooks' events, cuts them into steps, and gives each write to the diagnoser."""

    def __init__(self, session: Session) -> None:
        self.session, self.diagnoser, self.thread = session, Diagnoser(session), ThreadState()
        self._off = False
        self._tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self._guard = guard(
            lambda: f"tensorflow after step {self.diagnoser.steps}",
            disable=self._disable,
            blind=True,
            framework="tensorflow",
            session=session,
        )

    @property
    def steps(self) -> int:
        """Return the updates so far, with those of the open tape, which may be closed much later."""
        tape = self.thread.tape
        is_open = tape is not None and tape.has_update and tape.dropped_at is None
        return self.diagnoser.steps + (tape.updates or 1 if tape is not None and is_open else 0)

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call one of our functions for a hook, unless this thread is in one already. Return None if it fails."""
        thread = self.thread
        if thread.busy or self._off:
            return None
        thread.busy = True
        try:
            return action(*args)
        except Fault:
            raise
        except Exception as failure:
            self._guard.fail(failure)
        finally:
            thread.busy = False

    def before_call(self, function: Function, args: Sequence[Any]) -> tuple[Tape, State] | None:
        """Keep the variables that a traced function may write. Return its tape, if it is to be on one."""
        if self.thread.is_paused:
            return None
        state = function.state(args)
        if function.trains and state.sources and no_tape_is_open():
            if any(variable.is_parameter for variable in state.written):
                self._insist()
                self._close()
                self._release()
                tape = Tape(self.diagnoser.steps)
                tape.before = state.latest if state.touches == integration.touches else state.kept.values(args)
                state.latest, state.touches = {}, -1
                return tape, state
            self.begin()
        if (eager := self.thread.tape) is None:
            return None
        if not all(variable in eager.before for variable in state.kept.members):
            eager.before = state.kept.values(args) | eager.before
        return eager, state

    def after_call(self, tape: Tape, state: State, function: Function, graph: Any, args: Any, outputs: Any) -> None:
        """Put a call on the tape, and check the variables that it wrote."""
        tape.add(graph, args, None, outputs)
        tape.functions.append(function)
        touches, is_step = integration.touches, tape is not self.thread.tape
        after = (state.kept if is_step and state.is_whole else state.checked).values(args)
        floats = [after[variable] for variable in state.floats]
        found = dict(zip(state.floats, tensors.stats_of_all(floats), strict=True))
        if function.trains:
            tape.sources.update(dict.fromkeys(state.sources))
            if function.loss is not None:
                tape.losses.append(_loss_in(outputs[function.loss], state.sources))
            elif state.tracker is not None:
                tape.losses += _tracked_loss(tape, state, found)
        for counter in state.counters:
            self._counted(tape, counter, after[counter])
        self.diagnoser.written(tape, state.written, found)
        if not is_step:
            self._bound(tape)
            return
        self.diagnoser.close(tape, state)
        if state.is_whole and tape.dropped_at is None:
            state.latest, state.touches = after, touches + 1  # this call counts when it has returned

    def failed_call(self, tape: Tape, function: Function, graph: Any, args: Sequence[Any], error: Exception) -> None:
        """Put a call that has raised on the tape, in case nothing catches the exception."""
        tape.add(graph, args, None, ())
        tape.functions.append(function)
        self.diagnoser.raised(tape, error)

    def begin(self) -> None:
        """Start taping, as the program opens a GradientTape or calls a function that returns gradients."""
        if self.thread.is_paused:
            return
        self._insist()
        tape = self.thread.tape
        is_over = tape and (tape.has_update or len(tape.entries) > _MOST_ENTRIES or tape.held > _MOST_VALUES)
        if is_over and no_tape_is_open():
            self._close()
        if self.thread.tape is None:
            self.thread.tape = Tape(self.diagnoser.steps)
            self._tapes.add(self.thread.tape)
            op_callbacks.add_op_callback(self._on_op)

    def before_gradient(self, targets: Sequence[Any], handles: Sequence[Any]) -> None:
        """Note the losses and the variables of an eager backward pass."""
        if (tape := self.thread.tape) is None or not (sources := functions.sources_in(handles)):
            return
        tape.sources.update(dict.fromkeys(sources))
        tape.losses += [_loss_in(target, sources) for target in targets if tensors.is_tensor(target)]
        tape.quiet_since = (len(tape.entries), tape.held) if tape.has_update else tape.quiet_since
        for variable in sources:
            self.touched(tape, variable)

    def after_gradient(self, sources: Sequence[Any], gradients: Sequence[Any]) -> None:
        """List plain tensors as unwatched if their gradient is bad. A sound one may be for saliency."""
        if self.thread.is_paused or not no_tape_is_open() or any(tensor.dtype == tf.resource for tensor in sources):
            return
        if any(tensors.stats_of(gradient).bad for gradient in gradients if tensors.is_tensor(gradient)):
            self.session.unwatched("tensors that are not variables, whose gradient is not finite", blind=True)

    def refused(self, frame: FrameType) -> None:
        """Keep the operands of the eager operation that is raising in this frame."""
        code, function = frame.f_code, frame.f_globals.get(frame.f_code.co_name)
        if (tape := self.thread.tape) is not None and function is not None:
            arguments = {name: frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
            tape.refusal = Refusal(function, arguments, _native.Stack.capture(source.loop_variables), len(tape.entries))

    def touched(self, tape: Tape, variable: Variable) -> None:
        """Keep a variable's value from before the step, unless the tape has it already."""
        if variable not in tape.before and (value := variable.read()) is not None:
            tape.before[variable] = value

    def _on_op(self, kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, graph: Any = None, **__: Any) -> Any:
        """Tape an eager operation. TensorFlow calls this after each one on this thread."""
        if graph is None and (tape := self.thread.tape) is not None:
            self.guarded(self._operation, tape, kind, inputs, attrs, outputs or ())
        return outputs if graph is not None else None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this thread's steps to another integration for the length of a block."""
        self.guarded(self._close)
        self._release()
        was_paused, self.thread.is_paused = self.thread.is_paused, True
        try:
            yield
        finally:
            self.thread.is_paused = was_paused

    def add_steps(self, updates: int) -> None:
        """Advance the step number by updates that another integration has logged."""
        self.diagnoser.steps += updates

    def is_refused(self, layer: Any, values: Any) -> bool:
        """End the step, and return whether this call of `set_weights` is to be left out."""
        if no_tape_is_open():
            self.guarded(self._close)
            self._release()
        return bool(self.guarded(self.diagnoser.is_refused, layer, values))

    def examine(self, error: BaseException) -> None:
        """Look for a bad value behind an exception that nothing caught."""
        self.guarded(self.diagnoser.examine, self.thread.tape, error)

    def finish(self) -> None:
        """Close every thread's tape, and watch no more."""
        for tape in list(self._tapes):
            self.guarded(self.diagnoser.close, tape, None)
            if not tape.has_update and tape.entries:
                self.guarded(self.diagnoser.abandoned, tape)
        self.guarded(self.diagnoser.finish)
        self._disable()

    def _disable(self) -> None:
        self._off = True
        self._release()

    def _operation(self, tape: Tape, kind: Any, inputs: Any, attrs: Any, outputs: Any) -> None:
        if (effect := effect_of(kind)) is Effect.FOREIGN:
            return
        if effect is Effect.READS or effect is Effect.WRITES:
            given = [variables.known.get(tensor._id) for tensor in inputs if tensor._datatype_enum() == _RESOURCE]
            if not all(variable in tape.before for variable in given):
                return
        tape.add(kind, inputs, attrs, outputs, context.context().scope_name)
        if effect is Effect.WRITES:
            self._wrote(tape, kind, inputs, list(filter(None, given)))
        elif effect is Effect.ROOT and tape.sources and outputs[0]._num_elements() == 1:
            tape.overflowed |= tensors.stats_of(inputs[0]).inf > 0
        self._bound(tape)

    def _wrote(self, tape: Tape, kind: Any, inputs: Any, written: list[Variable]) -> None:
        first = written[0]
        is_loaded = kind == "AssignVariableOp" and inputs[1]._id in tape.outside
        if first.is_parameter and is_loaded and (first in tape.written or first not in tape.sources):
            return
        values = {var: var.read() for var in written if var.is_float or var.is_counter}
        if first.is_counter:
            self._counted(tape, first, values.pop(first))
        found = dict(zip(values, tensors.stats_of_all(list(values.values())), strict=True))
        self.diagnoser.written(tape, written, found)

    def _counted(self, tape: Tape, counter: Variable, value: Any) -> None:
        before = tape.counts[counter] if counter in tape.counts else tensors.number_in(tape.before[counter])
        tape.counts[counter] = tensors.number_in(value)
        tape.updates += max(int(tape.counts[counter] - before), 0)

    def _bound(self, tape: Tape) -> None:
        """End a tape that has grown long with no update. Training may be over, and nothing else would end it."""
        count = len(tape.entries) - tape.quiet_since[0]
        is_over = count > (_MOST_AFTER_UPDATE if tape.has_update else 4 * _MOST_ENTRIES)
        if (is_over or tape.held - tape.quiet_since[1] > 4 * _MOST_VALUES) and no_tape_is_open():
            self._close()
            self._release()

    def _insist(self) -> None:
        if self.session.stopped:
            self.session.stop_again()

    def _close(self) -> None:
        tape, self.thread.tape = self.thread.tape, None
        if tape is not None:
            self._tapes.discard(tape)
            self.diagnoser.close(tape, None)

    def _release(self) -> None:
        self.thread.tape = None
        if self._on_op in context.context().op_callbacks:
            op_callbacks.remove_op_callback(self._on_op)


def _loss_in(tensor: Any, sources: list[Variable]) -> Loss:
    stats = tensors.stats_of(tensor)
    return Loss(tensor._id, stats.max if stats.count == 1 else math.nan, stats.bad, sources)


def _tracked_loss(tape: Tape, state: State, found: dict[Variable, Any]) -> list[Loss]:
    assert state.tracker is not None
    total, count = (found[part].max - tensors.number_in(tape.before[part]) for part in state.tracker)
    if not count > 0 or tensors.stats_of(tape.before[state.tracker[0]]).bad:
        return []
    return [Loss(None, total / count, found[state.tracker[0]].bad, state.sources)]
