"""Saves the last good weights and optimizer state of a run that is being stopped."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._base import source
from firstfault._diagnosis.policy import last_good
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.names import Names
from firstfault._native import check_state, tensors_in

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser

FORMAT = 1


def save_last_good(diagnoser: Diagnoser) -> None:
    """Save a checkpoint in the run folder, with the lines that load it."""

    def write(path: Path, shown: str) -> list[str]:
        if not (checkpoint := _Checkpoint(diagnoser)).lines:
            return []
        torch.save(checkpoint.contents, path)
        return [f"saved = torch.load({shown!r})", *checkpoint.lines]

    last_good.save(diagnoser.session, ".pt", write)


class _Checkpoint:
    """Collects the state of all that has been trained, without its damaged parts."""

    def __init__(self, diagnoser: Diagnoser) -> None:
        self.contents: dict[str, Any] = {"format": FORMAT}
        self.lines: list[str] = []
        self._earlier = {tensors.address(now): then for checks in diagnoser.buffers for now, then in checks.earlier()}
        progresses = [progress for progress in (*diagnoser.optimizers.values(), diagnoser.by_hand) if progress.steps]
        trained = {id(p): p for progress in progresses for p in progress.parameters() if p is not None}
        for model in Names().models:
            own = set(map(id, model.parameters()))
            if not own.isdisjoint(trained) and not _is_sharded(model):
                self._add_model(model)
                trained = {key: tensor for key, tensor in trained.items() if key not in own}
        for tensor in trained.values():
            if type(tensor) in (Tensor, torch.nn.Parameter) and not tensors.any_bad([tensor]):
                name = self._add(tensor, "parameter", tensor.detach())
                self.lines.append(f"{name}.data.copy_(saved[{name!r}])")
        for optimizer in list(diagnoser.optimizers) if self.lines else ():
            if not hasattr(optimizer, "stands_in"):  # for one of Keras's
                self._add_optimizer(optimizer)

    def _add_model(self, model: torch.nn.Module) -> None:
        state, left_out = model.state_dict(), []
        for key, value in list(state.items()):
            if isinstance(value, Tensor):
                earlier = self._earlier.get(tensors.address(value))
                state[key] = earlier if earlier is not None and earlier.shape == value.shape else value
                if check_state(key, tensors.stats_of(state[key])) is not None:
                    left_out.append(key)
                    del state[key]
        name = self._add(model, "model", state)
        ending = f", strict=False)  # without the damaged {', '.join(left_out[:3])}" if left_out else ")"
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}]{ending}{', ...' if left_out[3:] else ''}")

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        state = optimizer.state_dict()
        # A parameter with no entry starts its state afresh.
        state["state"] = {key: own for key, own in state["state"].items() if not tensors.any_bad(tensors_in(own))}
        name = self._add(optimizer, "optimizer", state)
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}])")

    def _add(self, owner: object, default: str, state: Any) -> str:
        name = _variable_for(owner) or default
        while name in self.contents:
            name += "_"
        self.contents[name] = state
        return name


def _variable_for(value: object) -> str | None:
    """Return the outermost of the program's names for a value."""
    frames = reversed(list(source.users_frames(sys._getframe())))
    scopes = [vars(sys.modules["__main__"]), *(frame.f_locals for frame in frames)]
    names = (name for scope in scopes for name, held in list(scope.items()) if held is value and name != "self")
    return next(names, None)


def _is_sharded(model: torch.nn.Module) -> bool:
    """Return whether the model is under FSDP. Its state can then be gathered only if every rank asks at once."""
    return any("fsdp" in base.__module__ for module in model.modules() for base in type(module).__mro__)
