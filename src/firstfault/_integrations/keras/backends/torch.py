"""On PyTorch a step is plain Python, unless `jit_compile` is set."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import torch
from keras.src.optimizers.base_optimizer import BaseOptimizer

from firstfault import _native
from firstfault._integrations import torch as adapter
from firstfault._integrations.keras.backends import torch_loops, torch_statistics
from firstfault._integrations.keras.backends.base import Backend, Hear, Logs, Replace, Take
from firstfault._integrations.keras.checks.state import losses_in
from firstfault._integrations.keras.variables import has_own_step
from firstfault._integrations.torch.compat import survives_fork

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._base.source import Place
    from firstfault._diagnosis.search.symptom import Symptom


class Steps(Backend):
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self.runs_python = self.has_own_code()

    def can_fork(self) -> bool:
        return survives_fork()

    @staticmethod
    def install(replace: Replace) -> None:
        for owner in (BaseOptimizer, keras.optimizers.LossScaleOptimizer):
            replace(owner, "apply", torch_loops.applying)
        replace(keras.layers.BatchNormalization, "call", torch_statistics.noting)

    @staticmethod
    def takes(model: Any) -> bool:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return Backend.takes(model) and not is_distributed and not (has_own_step(model) and adapter.has_optimizers())

    @staticmethod
    @contextlib.contextmanager
    def unwatched() -> Iterator[None]:
        if (tape := _native.outermost_tape()) is None:
            yield
            return
        tape.pause()
        try:
            yield
        finally:
            tape.resume()

    @staticmethod
    def credit(updates: int) -> None:
        adapter.credit(updates)

    def train(self, take: Take, *args: Any) -> Any:
        logs = {}
        for batch in args[0]:
            logs = take(batch)
        return logs

    def step(self, batch: Any) -> Logs:
        return self.function([batch])

    def try_step(self, batch: Any) -> Logs:
        return self.model.train_step(_as_tensors(batch))

    @contextlib.contextmanager
    def hearing_gradients(self, hear: Hear) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for weight in (each.value for each in self.variables.parameters if each.value.requires_grad):
                hooks.enter_context(weight.register_hook(lambda gradient: hear([gradient])))
            yield

    def is_caused_by_nan(self, error: Exception) -> bool:
        """Any may be: the diagnosis tests whether it goes away with the bad value."""
        return True

    def value(self, variable: Any) -> Any:
        """Keras's own property looks up three scopes, which costs more than reading a small tensor does."""
        return variable.value if variable._value is None else variable._value

    def on_host(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.dtype is not torch.bfloat16:
            with contextlib.suppress(TypeError):
                return value.detach().numpy()
        return keras.ops.convert_to_numpy(value)

    def glimpse(self, value: Any) -> Any:
        return self.on_host(value) if _native.is_viewable(value) else super().glimpse(value)

    def generators(self) -> Any:
        return torch.get_rng_state(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def set_generators(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.cuda.set_rng_state(state[1])

    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        from firstfault._integrations.torch.diagnose.foreign import explain_step

        def step(*given: Any) -> Any:
            tensors = iter(given)
            data = [next(tensors) if isinstance(each, torch.Tensor) else each for each in leaves]
            logs = self.model.train_step(keras.tree.pack_sequence_as(batch, data))
            # What spoils the loss often spoils its own derivative afresh, and the earliest origin counts.
            losses = [logs[name] for name in losses_in(logs) if symptom.invalid is None]
            return losses if symptom.variable is None else [*losses, symptom.variable.value]

        leaves = keras.tree.flatten(_as_tensors(batch))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        state = [each.value for each in self.variables.all]
        yield from explain_step(step, tensors, state, symptom, place, self.keep_evidence)


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(lambda each: each if each is None else keras.ops.convert_to_tensor(each), batch)
