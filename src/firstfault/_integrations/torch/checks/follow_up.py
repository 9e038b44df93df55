"""Follows the models that a program was left to repair, and tells the fault handler what becomes of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.checks import damage

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser
    from firstfault._runtime.damage import Damage

_LARGEST_KEPT = 1 << 16  # values


class DamagedModel:
    """The parameters of a damaged model, and the modules that hold its buffers."""

    def __init__(self, diagnoser: Diagnoser, parameters: list[Tensor], optimizer: Optimizer | None) -> None:
        own = set(map(id, parameters))
        self._diagnoser = diagnoser
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        owners = (model for model in diagnoser.models.values() if not own.isdisjoint(map(id, model.parameters())))
        self._modules = [weakref.ref(model) for model in owners]
        self.optimizer = weakref.ref(optimizer) if optimizer is not None else None
        self.step = diagnoser.context.steps  # the one that damages it, which may not have been taken yet
        self.needs_load = False  # its values are finite, so they cannot show that it has been repaired
        self.was_sound = False  # when it was last loaded
        self.is_replaced = False  # the program has turned to a sound copy of it
        self._shapes = [parameter.shape for parameter in parameters]
        # Shows at the end whether the model was repaired, even if the program has deleted it.
        self._probe: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        """Return those that are still alive."""
        return [parameter for reference in self._parameters if (parameter := reference()) is not None]

    def has_any_of(self, others: Iterable[Tensor | None]) -> bool:
        """Return whether one of these tensors is a parameter of the model."""
        return not set(map(id, self.parameters())).isdisjoint(map(id, others))

    def is_sound(self) -> bool:
        """Return whether its weights and buffers are valid again."""
        with compat.DisableTorchFunction():
            parameters = self.parameters()
            if self._probe is None:
                small = (tensor for tensor in sorted(parameters, key=Tensor.numel) if tensor.numel() <= _LARGEST_KEPT)
                self._probe = next((tensor for tensor in small if is_bad([tensor])), None)
            if len(parameters) < max(len(self._parameters), 1) and self._probe is None:
                return self.was_sound
            return not self.needs_load and not is_bad(parameters) and not self._has_invalid_buffer()

    def is_repaired(self) -> bool:
        """Return whether it is sound, or the program has put a sound copy in its place."""
        return self.is_replaced or self.is_sound()

    def is_sound_copy(self, module: Module) -> bool:
        """Return whether this is another model of the same shapes, with valid weights."""
        with compat.DisableTorchFunction():
            theirs = [tensor for tensor in module.parameters() if not torch.nn.parameter.is_lazy(tensor)]
            is_alike = [tensor.shape for tensor in theirs if tensor.requires_grad] == self._shapes != []
            return is_alike and not self.has_any_of(theirs) and not is_bad(theirs)

    def release(self) -> None:
        """Drop the references to its tensors."""
        self.was_sound = self.is_sound()
        self._parameters, self._probe = [], None

    def _has_invalid_buffer(self) -> bool:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        stored = (pair for module in modules for pair in damage.stored_in(module) if not pair[1].requires_grad)
        return any(damage.is_invalid(*pair) and not self._diagnoser.was_placeholder(pair[1]) for pair in stored)


def is_bad(weights: Iterable[Tensor]) -> bool:
    """Return whether these hold NaN or +Inf. A weight of -inf may be a mask."""
    return tensors.any_bad(weights, allow_negative_infinity=True)


def before_update(diagnoser: Diagnoser, parameters: list[Tensor], optimizer: Optimizer | None) -> None:
    """Tell the handler whether the model that is about to be updated is sound. It may stop the run."""
    handler, known = diagnoser.handler, _damage_of(diagnoser, parameters)
    if known is None and optimizer is None and diagnoser.session.damage.is_muted and is_bad(parameters):
        # An update by hand may make new tensors in place of writing to the old ones.
        known = next((past for past in handler.damages(DamagedModel)[:1] if past.model.optimizer is None), None)
        if known is not None:
            known.model.needs_load = True  # the old tensors stay finite
    if known is None:  # a copy of a damaged model shows in its weights
        handler.follow_up(None, not (diagnoser.session.damage.is_muted and is_bad(parameters)))
    elif (model := known.model).step != diagnoser.context.steps or optimizer is not None:
        state = [] if optimizer is None else [value for _, _, value in damage.state_of(optimizer)]
        if not (is_sound := model.is_sound() and not is_bad([*state, *parameters])):
            model.was_sound = model.is_replaced = False
        is_new = model.optimizer is not None and optimizer is not None and model.optimizer() is not optimizer
        progress = None if optimizer is None else diagnoser.optimizers.get(optimizer)
        is_companion = progress is not None and progress.made < known.began  # as the other one of a pair is
        handler.follow_up(known, is_sound, carried=is_new and not is_companion)
    diagnoser.reset_calm()


def loaded(diagnoser: Diagnoser, module: Module) -> None:
    """Check a load into a model, made while this thread reports nothing."""
    known = _damage_of(diagnoser, module.parameters())
    stored = list(damage.stored_in(module))
    is_invalid = any(damage.is_invalid(name, tensor) for name, tensor in stored)
    if known is not None:
        known.model.needs_load = False
        known.model.was_sound = known.model.is_sound()
        known.is_carried |= not known.model.was_sound
    elif is_invalid and diagnoser.session.damage.is_muted and is_bad(tensor for _, tensor in stored):
        diagnoser.handler.copied()


def met(diagnoser: Diagnoser, module: Module) -> None:
    """Note the first call of a module, which may be a copy that was kept from before the damage."""
    for known in diagnoser.handler.damages(DamagedModel)[:1]:
        known.model.is_replaced |= known.model.is_sound_copy(module)


def written(diagnoser: Diagnoser, targets: list[Tensor]) -> None:
    """Check a bad value that was written to parameters between steps, while this thread reports nothing."""
    known = diagnoser.handler.damages(DamagedModel)
    damaged = {tensors.address(parameter) for past in known for parameter in past.model.parameters()}
    if any(tensors.address(target) not in damaged and is_bad([target]) for target in targets):
        diagnoser.handler.copied()


def _damage_of(diagnoser: Diagnoser, parameters: Iterable[Tensor]) -> Damage | None:
    parameters, damages = list(parameters), diagnoser.handler.damages(DamagedModel)
    return next((known for known in damages if known.model.has_any_of(parameters)), None)
