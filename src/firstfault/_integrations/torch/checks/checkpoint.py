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
from firstfault._integrations.torch.wrappers import is_shard
from firstfault._native import check_state, tensors_in

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser

FORMAT = 1
FROZEN = "left out"  # no variable has this name


class LastGood:
    """Saves the last good weights of one fault, and tells its capsule which tensors that file has."""

    def __init__(self, diagnoser: Diagnoser) -> None:
        self.path: Path | None = None
        self._diagnoser = diagnoser
        self._saved: dict[int, tuple[tuple[str, str], Tensor]] = {}  # by address, which the tensor keeps from reuse

    def save(self) -> None:
        """Save a checkpoint in the run folder, with the lines that load it."""
        last_good.save(self._diagnoser.session, ".pt", self._write)

    def key_of(self, tensor: Tensor) -> tuple[str, str] | None:
        """Return the model and the entry in the file whose storage this tensor lies in."""
        return saved[0] if (saved := self._saved.get(tensors.address(tensor))) else None

    def _write(self, path: Path, shown: str) -> list[str]:
        if not (checkpoint := _Checkpoint(self._diagnoser)).lines:
            return []
        path.unlink(missing_ok=True)  # an earlier capsule may link to it
        torch.save(checkpoint.contents, path)
        entries = [((name, key), it) for name in checkpoint.models for key, it in checkpoint.contents[name].items()]
        # A model's extra state may be anything, and a capsule must not take along what its step does not read.
        if all(type(value) is Tensor for _, value in entries):
            dense = (entry for entry in entries if entry[1].layout == torch.strided)
            self.path, self._saved = path, {tensors.address(value): (key, value) for key, value in dense}
        return [f"saved = torch.load({shown!r})", *checkpoint.lines]


class _Checkpoint:
    """Collects the state of all that has been trained, without its damaged parts and its frozen weights."""

    def __init__(self, diagnoser: Diagnoser) -> None:
        self.contents: dict[str, Any] = {"format": FORMAT}
        self.lines: list[str] = []
        self.models: list[str] = []
        self._frozen = diagnoser.frozen
        self._earlier = {tensors.address(now): then for checks in diagnoser.buffers for now, then in checks.earlier()}
        known = (*diagnoser.optimizers.values(), *diagnoser.recent, diagnoser.by_hand)  # an optimizer may be gone
        progresses = [progress for progress in known if progress.steps]
        trained = {id(p): p for progress in progresses for p in progress.parameters() if p is not None}
        for model in Names().models:
            own = set(map(id, model.parameters()))
            if not own.isdisjoint(trained) and not is_sharded(model):
                self._add_model(model)
            trained = {key: tensor for key, tensor in trained.items() if key not in own}
        for tensor in trained.values():
            if type(tensor) in (Tensor, torch.nn.Parameter) and not is_shard(tensor) and not tensors.any_bad([tensor]):
                name = self._add(tensor, "parameter", tensor.detach())
                self.lines.append(f"{name}.data.copy_(saved[{name!r}])")
        for optimizer in list(diagnoser.optimizers) if self.lines else ():
            has_shards = any(is_shard(p) for group in optimizer.param_groups for p in group["params"])
            if not has_shards and not hasattr(optimizer, "stands_in"):  # for one of Keras's
                self._add_optimizer(optimizer)

    def _add_model(self, model: torch.nn.Module) -> None:
        state, left_out = model.state_dict(), []
        unchanged = {_place(weight) for weight in model.parameters() if self._frozen.has(weight)}
        frozen = [key for key, value in state.items() if unchanged and _place(value) in unchanged]
        for key in frozen:
            del state[key]
        for key, value in list(state.items()):
            if isinstance(value, Tensor):
                earlier = self._earlier.get(tensors.address(value))
                state[key] = earlier if earlier is not None and earlier.shape == value.shape else value
                if check_state(key, tensors.stats_of(state[key])) is not None:
                    left_out.append(key)
                    del state[key]
        name = self._add(model, "model", state)
        self.models.append(name)
        without = [f"the damaged {', '.join(left_out[:3])}{', ...' if left_out[3:] else ''}"] if left_out else []
        if frozen:
            self.contents.setdefault(FROZEN, {})[name] = frozen
            without.append("the frozen weights: make or load those as the program does")
        ending = f", strict=False)  # without {', and '.join(without)}" if without else ")"
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}]{ending}")

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        state = optimizer.state_dict()
        # A parameter with no entry starts its state afresh.
        state["state"] = {key: own for key, own in state["state"].items() if not tensors.any_bad(tensors_in(own))}
        name = self._add(optimizer, "optimizer", state)
        self.lines.append(f"{name}.load_state_dict(saved[{name!r}])")

    def _add(self, owner: object, default: str, state: Any) -> str:
        name = variable_for(owner) or default
        while name in self.contents:
            name += "_"
        self.contents[name] = state
        return name


def _place(value: object) -> object:
    """Return what a weight has in common with its entry in a state dictionary."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    return tensors.address(value), value.storage_offset(), value.shape


def variable_for(value: object) -> str | None:
    """Return the outermost of the program's names for a value."""
    frames = reversed(source.program_frames())
    scopes = [vars(sys.modules["__main__"]), *(frame.f_locals for frame in frames)]
    names = (name for scope in scopes for name, held in list(scope.items()) if held is value and name != "self")
    return next(names, None)


def is_sharded(model: torch.nn.Module) -> bool:
    """Return whether other ranks may hold parts of the model. Each then saves its own, in `distributed/saving.py`."""
    is_fsdp = any("fsdp" in base.__module__ for module in model.modules() for base in type(module).__mro__)
    return is_fsdp or any(map(is_shard, model.parameters()))
