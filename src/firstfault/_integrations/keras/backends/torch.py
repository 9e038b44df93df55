"""Runs Keras steps on PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations import torch as pytorch
from firstfault._integrations.keras.backends import torch_loops
from firstfault._integrations.keras.backends.base import Backend, Listener, Logs, Take
from firstfault._integrations.keras.checks.state import losses_in
from firstfault._integrations.keras.variables import has_own_step
from firstfault._integrations.torch import generators
from firstfault._integrations.torch.compat import survives_fork


class TorchBackend(Backend):
    """Runs steps that are plain Python, unless `jit_compile` is set."""

    install, credit = staticmethod(torch_loops.install), staticmethod(pytorch.credit)

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self.runs_python = self.has_own_code()

    def can_fork(self) -> bool:
        return survives_fork()

    @staticmethod
    def supports(model: Any) -> bool:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return Backend.supports(model) and not is_distributed and not (has_own_step(model) and pytorch.has_optimizers())

    @staticmethod
    def unwatched() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if (tape := _native.outermost_tape()) is None else tape.paused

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
    def observing_gradients(self, listener: Listener) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for weight in (variable.value for variable in self.variables.parameters if variable.value.requires_grad):
                hooks.enter_context(weight.register_hook(lambda gradient: listener([gradient])))
            yield

    def may_come_from_nan(self, error: Exception) -> bool:
        return True

    def value(self, variable: Any) -> Any:
        # Keras's own property looks up three scopes, which costs more than reading a small tensor does.
        return variable.value if variable._value is None else variable._value

    def on_host(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.dtype is not torch.bfloat16:
            with contextlib.suppress(TypeError):
                return value.detach().numpy()
        return keras.ops.convert_to_numpy(value)

    def free_view(self, value: Any) -> Any:
        return self.on_host(value) if _native.is_viewable(value) else value if type(value) is np.ndarray else None

    def generators(self) -> Any:
        return generators.default_states()

    def set_generators(self, state: Any) -> None:
        generators.load_states(state)

    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        from firstfault._integrations.torch.diagnose.foreign import explain_step

        def step(*given: Any) -> Any:
            tensors = iter(given)
            data = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            logs = self.model.train_step(keras.tree.pack_sequence_as(batch, data))
            # What spoils the loss often spoils its own derivative afresh, and the earliest origin counts.
            losses = [self._loss_tensor(name, logs[name]) for name in losses_in(logs) if symptom.invalid is None]
            return losses if symptom.variable is None else [*losses, symptom.variable.value]

        leaves = keras.tree.flatten(_as_tensors(batch))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        state = [variable.value for variable in self.variables.all]
        yield from explain_step(step, tensors, state, symptom, place, self.keep_evidence)

    def _loss_tensor(self, name: str, logged: Any) -> Any:
        """Return the tensor behind an entry of the logs. Before Keras 3.14 a step logs plain numbers."""
        tracker = None if isinstance(logged, torch.Tensor) else self.variables.tracker(name)
        return logged if tracker is None else tracker.result()


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else keras.ops.convert_to_tensor(leaf), batch)
