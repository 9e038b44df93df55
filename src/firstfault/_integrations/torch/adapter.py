"""The one object per process that the native tape calls back, and that gives each thread its tape."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from firstfault import _native
from firstfault._base import isolation, notes, source
from firstfault._base.errors import Fault
from firstfault._diagnosis.randomness import HostGenerators
from firstfault._integrations.torch import distributed, hooks, traits
from firstfault._integrations.torch.checks import hook_steps
from firstfault._integrations.torch.checks.checker import Sentinel
from firstfault._integrations.torch.checks.judge import Diagnoser
from firstfault._integrations.torch.diagnose.plan import Hole
from firstfault._runtime import integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_HIDDEN_STEPS = "optimizer steps inside a backward pass or a compiled function"
_AUTOCAST_DEVICES = [each for each in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(each)]


class TapeMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.__torch_function__ = types.MethodType(_native.make_function_handler(), self)  # type: ignore[method-assign]


class _Attachment:
    """Lives in a thread's local storage, so that the thread's tape is closed when the thread ends."""

    def __init__(self, tape: _native.Tape) -> None:
        self.tape = tape

    def __del__(self) -> None:
        self.tape.close()


class Adapter:
    hole = Hole
    fault_type = Fault
    notes = notes
    loop_variables = staticmethod(source.loop_variables)
    traits_of = staticmethod(traits.traits_of)

    def __init__(self) -> None:
        self.judge: Diagnoser
        self.generators = HostGenerators()
        self.context = _native.TapeContext(self)
        self.context.generators = [torch.default_generator]
        self.context.regions = self.generators.regions
        self.context.generator_region = _region_of_default_generator()
        self.context.install()
        self._local = threading.local()
        self._sentinels: weakref.WeakSet[Sentinel] = weakref.WeakSet()
        self._installed = False
        self._inherited: list[object] = []

    def start(self, session: Session) -> None:
        self.judge = Diagnoser(session, self.context)
        if not self._installed:
            self._installed = True
            hooks.install(self)
            os.register_at_fork(after_in_child=self._after_fork)
        self._forget_run()
        self.context.enabled = True
        self.find_generators()
        _native.outermost_tape()
        distributed.start(self)

    def examine(self, error: BaseException) -> None:
        if (tape := _native.outermost_tape()) is not None:
            tape.pause()
            try:
                tape.hooks.examine(error)
            finally:
                tape.resume()
        distributed.examine(self, error)

    def stop(self) -> None:
        watching, self.context.enabled = self.context.enabled, False
        try:
            for sentinel in list(self._sentinels) if watching else ():
                sentinel.finish()
            if (
                watching
                and self.judge.has_compiled
                and self.context.has_optimizer
                and not self.context.optimizer_stepped
            ):
                self.judge.session.unwatched(_HIDDEN_STEPS)
        finally:
            distributed.leave(self)
            self._local.__dict__.clear()
            self.context.forget_origins()
            for sentinel in self._sentinels:
                sentinel.tape.clear()

    def let_go(self) -> None:
        """Drop every reference to the program's tensors, weak ones too."""
        for sentinel in self._sentinels:
            sentinel.tape.clear()
        for progress in (*self.judge.optimizers.values(), *self.judge.recent, self.judge.by_hand):
            progress.let_go()
        for damage in self.judge.session.damage.past:
            getattr(damage.model, "let_go", bool)()
        self.context.forget_origins()
        for other in integration.loaded():
            other.release()

    def nested_step(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """An optimizer steps where the tape is paused. That is in order only inside another optimizer's step."""
        attachment = getattr(self._local, "attachment", None)
        in_order = attachment.tape.stepping if attachment else isolation.is_diagnosing()
        if self.context.enabled and not in_order:
            self.judge.session.unwatched(_HIDDEN_STEPS)
            if attachment and optimizer is not None:
                attachment.tape.hooks.safely(hook_steps.check, attachment.tape.hooks, optimizer)

    def rest(self) -> None:
        """Watch nothing more in this process."""
        self.context.enabled = False
        self._local.__dict__.clear()

    def broke(self, error: object) -> None:
        from firstfault._integrations.torch.device import failures

        self.context.enabled = False
        if self.judge.peers is not None:
            self.judge.peers.rest()
        for sentinel in list(self._sentinels):
            sentinel.leave_device()
        attachment = getattr(self._local, "attachment", None)
        if attachment and isinstance(error, BaseException) and failures.is_kernel_failure(error):
            # Ours was merely the first call to hear of it. The program's next one will.
            failures.report(attachment.tape.hooks, error)
            return
        self.judge.session.failed(f"torch from step {self.context.steps} on", error, blind=True)

    def attach_thread(self) -> _native.Tape | None:
        # Autograd's own threads inherit the modes of whichever thread they are working for.
        if isolation.is_diagnosing() or torch._C._current_graph_task_id() != -1:
            return None
        tape = _native.Tape(self.context, TapeMode())
        tape.pause()
        tape.hooks = sentinel = Sentinel(self, tape)
        self._sentinels.add(sentinel)
        self._local.attachment = _Attachment(tape)
        tape.resume()
        return tape

    def is_this_threads(self, tape: _native.Tape) -> bool:
        return tape is getattr(getattr(self._local, "attachment", None), "tape", None)

    def open_record(self) -> _native.EventLogWriter | None:
        return self.judge.session.record("torch")

    def find_generators(self) -> None:
        if self.generators.refresh():
            self.context.regions = self.generators.regions
        if len(self.context.generators) == 1 and torch.cuda.is_initialized():
            self.context.generators.append(torch.cuda.default_generators[torch.cuda.current_device()])

    @staticmethod
    def autocast_state() -> dict[str, Any]:
        return {each: torch.get_autocast_dtype(each) for each in _AUTOCAST_DEVICES if torch.is_autocast_enabled(each)}

    def _forget_run(self) -> None:
        context = self.context
        context.forget_run()
        self.judge.reset_calm()
        context.steps = 0
        context.has_optimizer = context.optimizer_stepped = context.has_backward = False
        for sentinel in self._sentinels:
            sentinel.reset()

    def _after_fork(self) -> None:
        self._inherited += self.judge.behind  # to free pinned memory or an event, a child would have to call CUDA
        if isolation.is_forking():
            self.context.enabled = False
        elif self.context.enabled:
            self.judge = Diagnoser(self.judge.session, self.context)
            self._forget_run()


def _region_of_default_generator() -> tuple[int, int]:
    """Its Mersenne Twister, with the position before it and the cached normal samples after. Empty if not found."""
    seed, words, before, after = 0x5EED1234, 624 * 4, 24, 28
    probe = torch.Generator().manual_seed(seed)
    start = struct.pack("=II", seed, (1812433253 * (seed ^ (seed >> 30)) + 1) % 2**32)
    offset = ctypes.string_at(probe._cdata, 256).find(start)  # type: ignore[attr-defined]
    address = torch.default_generator._cdata + offset - before  # type: ignore[attr-defined]
    return (address, before + words + after) if offset >= before else (0, 0)
