"""Adds what is rare to the native watcher, which follows the steps and checks each write."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from firstfault import _native
from firstfault._base import debug, notes, source
from firstfault._base.errors import Fault
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.tensorflow import kernels, tensors, variables
from firstfault._integrations.tensorflow.compat import FALLBACK, context, no_tape_is_open, op_callbacks
from firstfault._integrations.tensorflow.diagnoser import Diagnoser
from firstfault._integrations.tensorflow.tape import Refusal, Tape
from firstfault._runtime.guard import guard
from firstfault._runtime.session import Session


class Watcher(_native.TfWatcher):
    """Receives the hooks' events, cuts them into steps, and calls the diagnoser for what is out of the ordinary."""

    _notice = staticmethod(variables.notice)

    def __init__(self, session: Session) -> None:
        super().__init__(variables.known, Tape, kernels.classify, no_tape_is_open, source.loop_variables, notes, Fault)
        self.session, self.diagnoser = session, Diagnoser(session)
        self._callback = self.on_operation  # TensorFlow finds it again by its identity
        self._open: dict[weakref.ref[_native.TfThread], Tape] = {}
        self._left: list[Tape] = []  # open when their threads ended
        self._guard = guard(
            lambda: f"tensorflow after step {self.diagnoser.steps}",
            disable=self._disable,
            blind=True,
            framework="tensorflow",
            session=session,
        )
        if borrowed.any_borrows():
            self.expect_borrowed()

    @property
    def steps(self) -> int:
        """Return the updates so far, with those of the open tape, which may be closed much later."""
        tape = self.thread.tape
        is_open = tape is not None and tape.has_update and tape.dropped_at is None
        return self.diagnoser.steps + (tape.updates or 1 if is_open else 0)

    def expect_borrowed(self) -> None:
        """From now on, test whether each tensor that a tape keeps only borrows its memory."""
        self.own = _owned

    def after_gradient(self, sources: Sequence[Any], gradients: Sequence[Any]) -> None:
        """List plain tensors as unwatched if their gradient is bad. A sound one may be for saliency."""
        if any(tensor.dtype == tf.resource for tensor in sources) or self.thread.is_paused or not no_tape_is_open():
            return
        if (tape := self.thread.tape) is not None and tape.sources and not tape.has_update:
            return  # it is part of a backward pass for variables, as under `recompute_grad`
        if any(tensors.stats_of(gradient).bad for gradient in gradients if tensors.is_tensor(gradient)):
            self.session.unwatched("tensors that are not variables, whose gradient is not finite", blind=True)

    def refused(self, frame: FrameType) -> None:
        """Keep the operands of the eager operation that is raising in this frame."""
        code, function = frame.f_code, frame.f_globals.get(frame.f_code.co_name.removesuffix(FALLBACK))
        arguments: dict[str, Any] = {name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}
        arguments.pop("ctx", None)
        if any(tensors.is_tensor(given) and given.dtype == tf.resource for given in arguments.values()):
            self.forget_all()  # it may have written some rows first
        if (tape := self.thread.tape) is not None and function is not None:
            tape.refusal = Refusal(function, arguments, _native.Stack.capture(source.loop_variables), tape.length)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this thread's steps to another integration for the length of a block."""
        thread = self._end_step()
        was_paused, thread.is_paused = thread.is_paused, True
        try:
            yield
        finally:
            thread.is_paused = was_paused

    def add_steps(self, updates: int) -> None:
        """Advance the step number by updates that another integration has logged."""
        self.diagnoser.steps += updates

    def is_refused(self, layer: Any, values: Any) -> bool:
        """End the step, and return whether this call of `set_weights` is to be left out."""
        if no_tape_is_open():
            self._end_step()
        return bool(self.guarded(self.diagnoser.is_refused, layer, values))

    def examine(self, error: BaseException) -> None:
        """Look for a bad value or a sample behind an exception that nothing caught."""
        self.guarded(self.diagnoser.examine, self.thread.tape, error, self.steps)

    def finish(self) -> None:
        """Close every thread's tape, and watch no more."""
        threads = filter(None, (thread() for thread in list(self._open)))
        for tape in [*self._left, *(thread.tape for thread in threads if thread.tape is not None)]:
            self.guarded(self.close, tape)
            if not tape.has_update and tape.length:
                self.guarded(self.diagnoser.abandoned, tape)
        self.guarded(self.diagnoser.finish)
        self._disable()

    def _end_step(self) -> _native.TfThread:
        self.guarded(self.end_step, thread := self.thread)
        self.release(thread)
        return thread

    def _leave(self, thread: weakref.ref[_native.TfThread]) -> None:
        if (tape := self._open.pop(thread, None)) is not None and tape.has_update:
            self._left.append(tape)

    def _disable(self) -> None:
        self.is_off = True
        self._open.clear()
        self._left.clear()
        self.forget_all()
        self.release(self.thread)

    # The native watcher calls the rest.

    def _listen(self, thread: _native.TfThread) -> None:
        self._open[weakref.ref(thread, self._leave)] = thread.tape
        op_callbacks.add_op_callback(self._callback)
        while self._left:
            self.close(self._left.pop())

    def _stop_listening(self) -> None:
        self._open.pop(weakref.ref(self.thread), None)
        if self._callback not in context.context().op_callbacks:
            return
        if self._open:
            context.context().remove_op_callback(self._callback)
        else:  # this one also stops every thread's callbacks for operations that miss the fast path
            op_callbacks.remove_op_callback(self._callback)

    def _log_unreadable(self, error: Exception) -> None:
        debug.log("could not read a variable", error)


def _owned(tensor: Any) -> Any:
    return tensors.tensor_of(tensor.numpy()) if borrowed.borrows(tensor) else tensor
