"""Gives each thread its tape, and answers the native tapes' calls for what is shared by the process."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from firstfault import _native
from firstfault._base import isolation, notes, source
from firstfault._base.errors import Fault
from firstfault._integrations.torch import compat, distributed, traits
from firstfault._integrations.torch.checks import exceptions
from firstfault._integrations.torch.checks.checker import ThreadChecker
from firstfault._integrations.torch.checks.diagnoser import Diagnoser
from firstfault._integrations.torch.diagnose.plan import Hole
from firstfault._integrations.torch.generators import Generators
from firstfault._numeric.device import cuda
from firstfault._runtime import integration
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_HIDDEN_STEPS = "optimizer steps inside a backward pass or a compiled function"
_AUTOCAST_DEVICES = [device for device in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(device)]


class _Attachment:
    """Closes a thread's tape when the thread ends, as it lives in the thread's local storage."""

    def __init__(self, tape: _native.Tape) -> None:
        self.tape = tape

    def __del__(self) -> None:
        self.tape.close()


class _TapeGuard(guard):
    """Turns the tapes off when our code fails. A failed kernel that only surfaced there is the program's fault."""

    def __init__(self, tapes: TapeManager) -> None:
        super().__init__(
            lambda: f"torch from step {tapes.context.steps} on", disable=tapes.disable, blind=True, framework="torch"
        )
        self._tapes = tapes

    def fail(self, error: BaseException) -> None:
        from firstfault._integrations.torch.device import failures

        if (tape := self._tapes.own_tape) is None or not failures.is_kernel_failure(error):
            return super().fail(error)
        try:
            failures.report(tape.hooks, error)  # the program's next call to the device will raise it too
        finally:
            self._tapes.disable()


class TapeManager:
    """Owns the tapes, their shared context and the diagnoser. The tapes read the attributes below by name."""

    hole = Hole
    fault_type = Fault
    notes = notes
    loop_variables = staticmethod(source.loop_variables)
    traits_of = staticmethod(traits.traits_of)

    def __init__(self, session: Session) -> None:
        self.generators = Generators()
        self.context = _native.TapeContext(self)
        self.context.generators = self.generators.others
        self.context.regions = self.generators.regions
        self.context.install()
        self.diagnoser = Diagnoser(session, self.context)
        self.guard = _TapeGuard(self)
        self.report_failure = self.guard.fail  # for failures in the native tape
        self.latest_batches = collections.deque[Any](maxlen=2)  # a wrapper of a loader may read one ahead
        # For each DataLoader iterator, by task: the indices that it has asked for and not yet handed out.
        self.pending_indices: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
        self._local = threading.local()
        self._checkers: weakref.WeakSet[ThreadChecker] = weakref.WeakSet()
        self._held_over_fork: dict[int, list[object]] = {}  # by the thread that forks
        os.register_at_fork(before=self._before_fork, after_in_parent=self._forked, after_in_child=self._after_fork)

    @property
    def own_tape(self) -> _native.Tape | None:
        """Return this thread's tape, paused or not."""
        return getattr(getattr(self._local, "attachment", None), "tape", None)

    def start(self, session: Session) -> None:
        """Begin a session, on this thread at once and on others at their first call."""
        self._begin_run(session)
        self.context.enabled = True
        self.find_generators()
        _native.outermost_tape()
        distributed.join(self)

    def examine(self, error: BaseException) -> None:
        """Look for a fault behind an exception that nothing caught."""
        distributed.leave_if_stranded(self, error)
        if (tape := _native.outermost_tape()) is not None:
            with tape.paused:
                exceptions.examine(tape.hooks, error)
        distributed.examine(self, error)

    def stop(self) -> None:
        """Make each thread's last checks, and empty the tapes."""
        watching, self.context.enabled = self.context.enabled, False
        try:
            for checker in list(self._checkers) if watching else ():
                checker.finish()
            never_stepped = self.context.has_optimizer and not self.context.optimizer_stepped
            if watching and self.diagnoser.has_compiled and never_stepped:
                self.diagnoser.session.unwatched(_HIDDEN_STEPS)
        finally:
            distributed.leave(self)
            self._local.__dict__.clear()
            self.context.forget_origins()
            self.latest_batches.clear()
            for checker in self._checkers:
                checker.tape.clear()

    def release(self) -> None:
        """Drop every reference to the program's tensors, weak ones too."""
        for checker in self._checkers:
            checker.tape.clear()
        for progress in (*self.diagnoser.optimizers.values(), *self.diagnoser.recent, self.diagnoser.by_hand):
            progress.release()
        for damage in self.diagnoser.session.damage.past:
            getattr(damage.model, "release", bool)()  # another framework's model holds no tensor of PyTorch's
        self.context.forget_origins()
        self.latest_batches.clear()
        for other in integration.loaded():
            other.release()

    def nested_step(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Report an optimizer's step where the tape is paused as unwatched, unless it is inside another's."""
        tape = self.own_tape
        if tape is not None and optimizer is not None and tape.hooks.captured is not None:
            tape.hooks.captured.append(weakref.ref(optimizer))
        elif self.context.enabled and not (tape.stepping if tape else isolation.is_diagnosing()):
            self.diagnoser.session.unwatched(_HIDDEN_STEPS)
            if tape and optimizer is not None:
                tape.hooks.guarded(tape.hooks.steps.check_in_backward, optimizer)

    def detach(self) -> None:
        """Watch nothing more in this process, and close this thread's tape."""
        self.context.enabled = False
        self._local.__dict__.clear()

    def disable(self) -> None:
        """Turn every check off, and give up the other ranks' votes and the device's memory."""
        self.context.enabled = False
        if self.diagnoser.peers is not None:
            self.diagnoser.peers.close()
        for checker in list(self._checkers):
            checker.leave_device()

    def datasets_in_use(self) -> list[Any]:
        """Return the datasets of the DataLoaders that are being iterated."""
        return [iterator._dataset for iterator in list(self.pending_indices)]

    def attach_thread(self) -> _native.Tape | None:
        """Make this thread's tape, unless the thread is autograd's or a diagnosis's."""
        if isolation.is_diagnosing() or compat.is_in_backward():
            return None
        tape = _native.Tape(self.context)
        tape.pause()
        tape.hooks = checker = ThreadChecker(self, tape)
        self._checkers.add(checker)
        self._local.attachment = _Attachment(tape)
        tape.resume()
        return tape

    def open_event_log(self) -> _native.EventLogWriter | None:
        """Return the event log in which the tapes count steps and calls."""
        return self.diagnoser.session.record("torch")

    def find_generators(self) -> None:
        """Add the random generators that have come into being since the last look."""
        if self.generators.refresh():
            self.context.regions = self.generators.regions

    @staticmethod
    def conditions() -> tuple[bool, dict[str, Any] | None]:
        """Return whether this thread's calls are being traced, and the type of each kind of device under autocast."""
        types = {kind: torch.get_autocast_dtype(kind) for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)}
        return compat.is_tracing(), types or None

    def _begin_run(self, session: Session) -> None:
        context, self.diagnoser = self.context, Diagnoser(session, self.context)
        context.forget_run()
        self.diagnoser.reset_calm()
        context.steps = 0
        context.has_optimizer = context.optimizer_stepped = context.has_backward = False
        for checker in self._checkers:
            checker.reset()

    def all_held(self) -> list[object]:
        """Return all that the tapes and their checks hold, which may be a batch in pinned memory."""
        diagnoser = self.diagnoser
        held = [diagnoser, self.context.held_by_origins(), *diagnoser.behind, *diagnoser.buffers]
        return held + [(dict(vars(checker)), checker.tape.entries()) for checker in list(diagnoser.checkers)]

    def _before_fork(self) -> None:
        self._held_over_fork[threading.get_ident()] = self.all_held()  # a child drops other threads' tapes at once

    def _forked(self) -> None:
        self._held_over_fork.pop(threading.get_ident(), None)

    def _after_fork(self) -> None:
        cuda.keep_for_ever(self._held_over_fork)
        self._held_over_fork = {}
        if isolation.is_forking():
            self.context.enabled = False
        elif self.context.enabled:
            self._begin_run(self.diagnoser.session)
