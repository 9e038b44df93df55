"""Follows the models that a program was left to repair, and tells the fault handler what becomes of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import damage

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.judge import Diagnoser
    from firstfault._runtime.damage import Damage

_LARGEST_KEPT = 1 << 16  # values


class DamagedModel:
    """The parameters of a damaged model, and the modules that hold its buffers."""

    def __init__(self, judge: Diagnoser, parameters: list[Tensor], optimizer: Optimizer | None) -> None:
        own = set(map(id, parameters))
        self._judge = judge
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        self._modules = [weakref.ref(m) for m in judge.models.values() if not own.isdisjoint(map(id, m.parameters()))]
        self.optimizer = weakref.ref(optimizer) if optimizer is not None else None
        self.step = judge.context.steps  # the one that damages it, which may not have been taken yet
        self.needs_load = False  # its values are finite, so they cannot show that it has been repaired
        self.was_sound = False  # when it was last loaded
        self.is_replaced = False  # the program has turned to a sound copy of it
        self._shapes = [parameter.shape for parameter in parameters]
        # Shows at the end whether the model was repaired, even if the program has deleted it.
        self._witness: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        return [parameter for reference in self._parameters if (parameter := reference()) is not None]

    def has_any_of(self, others: Iterable[Tensor | None]) -> bool:
        return not set(map(id, self.parameters())).isdisjoint(map(id, others))

    def is_sound(self) -> bool:
        with torch._C.DisableTorchFunction():
            parameters = self.parameters()
            if self._witness is None:
                small = (each for each in sorted(parameters, key=Tensor.numel) if each.numel() <= _LARGEST_KEPT)
                self._witness = next((each for each in small if is_bad([each])), None)
            if len(parameters) < max(len(self._parameters), 1) and self._witness is None:
                return self.was_sound
            return not self.needs_load and not is_bad(parameters) and not self._has_invalid_buffer()

    def is_repaired(self) -> bool:
        """Return whether it is sound, or the program has put a sound copy in its place."""
        return self.is_replaced or self.is_sound()

    def is_sound_copy(self, module: Module) -> bool:
        with torch._C.DisableTorchFunction():
            theirs = [each for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]
            is_alike = [each.shape for each in theirs if each.requires_grad] == self._shapes != []
            return is_alike and not self.has_any_of(theirs) and not is_bad(theirs)

    def let_go(self) -> None:
        self.was_sound = self.is_sound()
        self._parameters, self._witness = [], None

    def _has_invalid_buffer(self) -> bool:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        stored = (pair for module in modules for pair in damage.stored_in(module) if not pair[1].requires_grad)
        return any(
            damage.is_invalid(name, tensor) and not any(watch.was_placeholder(tensor) for watch in self._judge.buffers)
            for name, tensor in stored
        )


def is_bad(weights: Iterable[Tensor]) -> bool:
    """Return whether these hold NaN or +Inf. A weight of -inf may be a mask."""
    return tensors.any_bad(weights, allow_negative_infinity=True)


def before_update(judge: Diagnoser, parameters: list[Tensor], optimizer: Optimizer | None) -> None:
    """Tell the handler whether the model that is about to be updated is sound. It may stop the run."""
    handler, known = judge.handler, _damage_of(judge, parameters)
    if known is None and optimizer is None and judge.session.damage.is_muted and is_bad(parameters):
        # An update by hand may make new tensors in place of writing to the old ones.
        known = next((each for each in handler.damages(DamagedModel)[:1] if each.model.optimizer is None), None)
        if known is not None:
            known.model.needs_load = True  # the old tensors stay finite
    if known is None:
        # A copy of a damaged model shows in its weights.
        if not (judge.session.damage.is_muted and is_bad(parameters) and handler.copied()):
            handler.sound_step()
        return
    model: DamagedModel = known.model
    if model.step == judge.context.steps and optimizer is None:
        return
    state = [] if optimizer is None else [value for _, _, value in damage.state_of(optimizer)]
    if model.is_sound() and not is_bad([*state, *parameters]):
        handler.sound_step(known)
    else:
        model.was_sound = model.is_replaced = False
        is_new = model.optimizer is not None and optimizer is not None and model.optimizer() is not optimizer
        handler.damaged_step(known, carried=is_new and not _is_companion(judge, known, optimizer))


def loaded(judge: Diagnoser, module: Module) -> None:
    """Judge a load into a model, made while this thread reports nothing."""
    known = _damage_of(judge, module.parameters())
    stored = list(damage.stored_in(module))
    is_invalid = any(damage.is_invalid(name, tensor) for name, tensor in stored)
    if known is not None:
        known.model.needs_load = False
        known.model.was_sound = known.model.is_sound()
        known.is_carried |= not known.model.was_sound
    elif is_invalid and judge.session.damage.is_muted and is_bad(tensor for _, tensor in stored):
        judge.handler.copied()


def met(judge: Diagnoser, module: Module) -> None:
    """Note the first call of a module, which may be a copy that was kept from before the damage."""
    for known in judge.handler.damages(DamagedModel)[:1]:
        known.model.is_replaced |= known.model.is_sound_copy(module)


def written(judge: Diagnoser, targets: list[Tensor]) -> None:
    """Judge a bad value that was written to parameters between steps, while this thread reports nothing."""
    known = judge.handler.damages(DamagedModel)
    damaged = {tensors.address(parameter) for each in known for parameter in each.model.parameters()}
    if any(tensors.address(target) not in damaged and is_bad([target]) for target in targets):
        judge.handler.copied()


def _damage_of(judge: Diagnoser, parameters: Iterable[Tensor]) -> Damage | None:
    parameters = list(parameters)
    return next((known for known in judge.handler.damages(DamagedModel) if known.model.has_any_of(parameters)), None)


def _is_companion(judge: Diagnoser, known: Damage, optimizer: Optimizer | None) -> bool:
    """Return whether this optimizer already existed at the damage, as the other one of a pair does."""
    progress = None if optimizer is None else judge.optimizers.get(optimizer)
    return progress is not None and progress.made < known.began
