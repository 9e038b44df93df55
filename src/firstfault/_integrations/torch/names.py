"""Finds what the program calls its modules and tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.wrappers import plain_name, unwrap
from firstfault._native import find_instances


def names_within(models: Iterable[Module], parameters: list[Tensor]) -> list[str]:
    """Name parameters quickly, by the models that have been called. With several, a name begins with its model's."""
    wanted, owned = set(map(id, parameters)), []
    members = [(model, [*model.named_parameters()]) for model in map(unwrap, models) if _is_built(model)]
    for model, named in sorted(members, key=lambda member: -len(member[1])):
        if own := {id(p): plain_name(name) for name, p in named if id(p) in wanted}:
            owned.append((type(model).__name__, own))
            wanted -= own.keys()
    kinds, names = [kind for kind, _ in owned], dict[int, str]()
    for position, (kind, own) in enumerate(owned):
        prefix = f"{kind}#{kinds[: position + 1].count(kind)}." if kinds.count(kind) > 1 else f"{kind}."
        names |= {key: (prefix if len(owned) > 1 else "") + name for key, name in own.items()}
    return [names.get(id(p), f"parameter {position}") for position, p in enumerate(parameters)]


class Names:
    """Names any module or tensor. It walks the heap, so make one only when there is a fault to report."""

    @functools.cached_property
    def models(self) -> list[Module]:
        """Return the modules that are not part of another, largest first."""
        alive = [module for module in find_instances(Module) if _is_built(module)]
        plain = [module for module in alive if unwrap(module) is module]
        parts = {id(unwrap(child)) for module in plain for child in module.children()}
        parts |= {id(layer) for owner in plain if isinstance(owner, _keras_layer()) for layer in vars(owner)["_layers"]}
        roots = (module for module in plain if id(module) not in parts)
        return sorted(roots, key=lambda module: -len([*module.modules()]))

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for name, value in list(vars(sys.modules["__main__"]).items()):
            if issubclass(type(value), Tensor) and value.requires_grad and value.is_leaf:
                names.setdefault(id(value), name)  # a later name for it is a loop variable
        for model in reversed(self.models):
            for name, member in (*model.named_modules(), *model.named_parameters(), *model.named_buffers()):
                names[id(member)] = name = plain_name(name)
                if isinstance(member, Tensor) and not torch.nn.parameter.is_lazy(member):
                    names[tensors.address(member)] = name
        return names | _keras_paths(self.models)

    def module(self, module: Module | None) -> str | None:
        """Return a module's path in its model, or None for a whole model."""
        return None if module is None else self._names.get(id(module)) or None

    def tensor(self, tensor: Tensor) -> str | None:
        """Return the name of a parameter or a buffer, or of the one that a tensor shares its memory with."""
        name = self._names.get(id(tensor)) or self._names.get(tensors.address(tensor))
        if name is not None and hasattr(tensor, "_fqns"):  # FSDP1 has joined several of the program's parameters
            from firstfault._integrations.torch.distributed.flat import worst_member

            return plain_name(name.removesuffix("_flat_param") + (worst_member(tensor) or "_flat_param"))
        return name

    def parameter(self, tensor: Tensor) -> str:
        """Return a parameter's name, or else a description of it."""
        return self.tensor(tensor) or f"the parameter of shape {list(tensor.shape)}"


def _keras_layer() -> Any:
    """Return Keras's Layer, if it is imported. It hides its parts from PyTorch, and has its own names for them."""
    return getattr(sys.modules.get("keras"), "Layer", ())


def _keras_paths(models: list[Module]) -> dict[int, str]:
    paths: dict[int, str] = {}
    roots: list[Any] = [part for model in models for part in model.modules() if isinstance(part, _keras_layer())]
    for root in roots:
        paths |= {id(layer): layer.path or layer.name for layer in root._flatten_layers(include_self=False)}
        for variable in (v for v in root.variables if isinstance(v._value, Tensor)):
            paths[id(variable._value)] = paths[tensors.address(variable._value)] = variable.path
    return paths


def _is_built(module: Module) -> bool:
    return "_modules" in vars(module)
