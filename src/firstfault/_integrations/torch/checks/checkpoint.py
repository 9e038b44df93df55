"""The last good weights and optimizer state of a run that is being stopped."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base import source
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.names import Names

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.judge import Diagnoser

FORMAT = 1


def save_last_good(judge: Diagnoser) -> None:
    """Whatever goes wrong here, the fault must still be reported."""
    path = judge.session.folder / f"last-good-{os.getpid()}.pt"
    try:
        checkpoint = _Checkpoint(judge)
        if checkpoint.lines:
            torch.save(checkpoint.contents, path)
            judge.session.saved("checkpoint", path, [f"saved = torch.load({_shown(path)!r})", *checkpoint.lines])
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        judge.session.warn("FF0003", f"The last good weights could not be saved: {error}")


class _Checkpoint:
    def __init__(self, judge: Diagnoser) -> None:
        self.contents: dict[str, Any] = {"format": FORMAT}
        self.lines: list[str] = []
        self._earlier = {tensors.address(now): then for watch in judge.buffers for now, then in watch.earlier()}
        progresses = [each for each in (*judge.optimizers.values(), judge.by_hand) if each.steps]
        trained = {id(each): each for progress in progresses for each in progress.parameters() if each is not None}
        names = Names()
        for model in names.models:
            if any(id(each) in trained for each in model.parameters()) and not _is_sharded(model):
                self._add_model(model)
                trained = {key: each for key, each in trained.items() if not any(each is p for p in model.parameters())}
        for tensor in trained.values():
            if type(tensor) in (Tensor, torch.nn.Parameter) and not tensors.any_bad([tensor]):
                name = self._add(tensor, "parameter", tensor.detach())
                self.lines.append(f"{name}.data.copy_(saved[{name!r}])")
        for optimizer in list(judge.optimizers) if self.lines else ():
            if not hasattr(optimizer, "stands_in"):  # for one of Keras's
                self._add_optimizer(optimizer)

    def _add_model(self, model: torch.nn.Module) -> None:
        state, left_out = model.state_dict(), []
        for key, value in list(state.items()):
            if isinstance(value, Tensor):
                earlier = self._earlier.get(tensors.address(value))
                state[key] = earlier if earlier is not None and earlier.shape == value.shape else value
                if _native.check_state(key, tensors.stats_of(state[key])) is not None:
                    left_out.append(key)
                    del state[key]
        name = self._add(model, "model", state)
        ending = f", strict=False)  # without the damaged {', '.join(left_out[:3])}" if left_out else ")"
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}]{ending}{', ...' if left_out[3:] else ''}")

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        state = optimizer.state_dict()
        # A parameter with no entry starts its state afresh.
        state["state"] = {
            key: each for key, each in state["state"].items() if not tensors.any_bad(_native.tensors_in(each))
        }
        name = self._add(optimizer, "optimizer", state)
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}])")

    def _add(self, owner: object, default: str, state: Any) -> str:
        name = _variable_for(owner) or default
        while name in self.contents:
            name += "_"
        self.contents[name] = state
        return name


def _variable_for(value: object) -> str | None:
    """The outermost of the program's names for it."""
    scopes = [vars(sys.modules["__main__"])]
    frame: Any = sys._getframe()
    while frame is not None:
        if source.is_users(frame.f_code.co_filename):
            scopes.insert(1, frame.f_locals)
        frame = frame.f_back
    return next(
        (name for scope in scopes for name, each in list(scope.items()) if each is value and name != "self"), None
    )


def _is_sharded(model: torch.nn.Module) -> bool:
    """Its state can be gathered only if every rank asks at once."""
    return any("fsdp" in base.__module__ for module in model.modules() for base in type(module).__mro__)


def _shown(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))
