"""Carries an edit of `__init__` over to a trained module, which keeps its weights and what the program did to it."""

from __future__ import annotations

import copy
import re
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from firstfault._diagnosis.capsule.edits import Key, constructors_of
from firstfault._diagnosis.capsule.literals import MARK
from firstfault._diagnosis.capsule.program import Program
from firstfault._diagnosis.capsule.replayer import Rebuilder
from firstfault._diagnosis.capsule.unpacking import Absent
from firstfault._integrations.torch.wrappers import unwrap

_MISSING = object()
_DEEPEST = 6
_MEMBERS = ("_parameters", "_buffers", "_modules")


class Rebuild(Rebuilder):
    """Applies the difference between two constructions to a trained module and its parts."""

    kinds = (Module,)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._given: set[int] = set()  # the ids of the modules that constructors were given

    def _give_up(self, trained: Module, changes: set[Key]) -> None:
        self.unapplied |= changes.intersection(constructors_of(type(trained)))  # its parts may yet be rebuilt

    def _apply(self, trained: Module, base: Module, edited: Module, changes: set[Key], ran: set[Key]) -> None:
        self._differences = self._conflicts = 0
        self._merge(trained, base, edited)
        if self._differences:
            (self.unapplied if self._conflicts else self.applied).update(ran)

    def _construct(self, program: Program, number: int) -> Module:
        copies: dict[int, Any] = {}
        args, kwargs = copy.deepcopy(program.unpacker.unpack(self._objects["constructors"][number]), copies)
        self._given.update(id(given) for given in copies.values() if isinstance(given, Module))
        torch.manual_seed(0)
        module: Module = type(program.unpacker.shared(number))(*args, **kwargs)
        return module

    def _merge(self, trained: Module, base: Module, edited: Module) -> None:
        if id(trained) in self._done or id(edited) in self._given:
            return
        self._done.add(id(trained))
        merged = self._merge_values(_attributes(trained), _attributes(base), _attributes(edited))
        merged["_buffers"] = self._merge_values(trained._buffers, base._buffers, edited._buffers, _device_of(trained))
        merged["_parameters"] = self._merge_weights(trained, base, edited)
        merged["_modules"] = self._merge_parts(trained, base, edited)
        vars(trained).clear()
        vars(trained).update(merged)
        edited.__dict__ = vars(trained)  # a lambda made in the new constructor holds that object

    def _merge_values(
        self, trained: dict[str, Any], base: dict[str, Any], edited: dict[str, Any], device: torch.device | None = None
    ) -> dict[str, Any]:
        merged = dict(trained)
        for name in {**base, **edited}:
            now, before, after = (table.get(name, _MISSING) for table in (trained, base, edited))
            if name.startswith("_flat_weight") or _same(before, after):
                continue
            is_known = isinstance(after, Tensor) or not MARK.search(_text(after, _DEEPEST))
            if not is_known or not (isinstance(now, Absent) or _same(now, before)):
                # It comes from withheld text, it was drawn at random, or the program has since set it.
                self._conflicts += not isinstance(now, Tensor)
                continue
            self._differences += 1
            if after is _MISSING:
                del merged[name]
            else:
                merged[name] = after.to(device) if isinstance(after, Tensor) and device else after
        return merged

    def _merge_weights(self, trained: Module, base: Module, edited: Module) -> dict[str, Any]:
        merged = dict(trained._parameters)
        for name in {**base._parameters, **edited._parameters}:
            now, before, after = (module._parameters.get(name) for module in (trained, base, edited))
            if before is not None and after is not None and _shape(before) == _shape(after):
                if now is not None and (before.dtype, before.requires_grad) != (after.dtype, after.requires_grad):
                    self._differences += 1
                    now.data = now.data.to(now.dtype if before.dtype == after.dtype else after.dtype)
                    now.requires_grad_(after.requires_grad)
            elif before is not None or after is not None:
                self._differences += 1
                if after is not None:
                    (self.untrained if now is None else self.lost).append(type(trained).__name__)
                    after.data = after.data.to(_device_of(trained))
                merged[name] = after
        return merged

    def _merge_parts(self, trained: Module, base: Module, edited: Module) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        left = dict(base._modules)
        gained = False
        for name, part in edited._modules.items():
            if (old := _counterpart(name, part, left, edited)) is None:
                self._differences += 1
                merged[name] = None if part is None else part.to(_device_of(trained)).train(trained.training)
                if part is not None and [*part.parameters()]:
                    gained = True
                    self.untrained.append(type(part).__name__)
                continue
            before, merged[name] = left.pop(old), trained._modules.get(old)
            now = None if merged[name] is None else unwrap(merged[name])
            if now is not None and part is not None and before is not None and _kind(now) == _kind(part):
                self._merge(now, before, part)
        self._differences += len(left)
        self.lost += [type(gone).__name__ for gone in left.values() if gained and gone and [*gone.parameters()]]
        later = {name: part for name, part in trained._modules.items() if name not in base._modules}
        return merged | later


def _attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MEMBERS}


def _counterpart(name: str, part: Module | None, left: dict[str, Module | None], owner: Module) -> str | None:
    """Return the old name of a part. In a sequence, one that is inserted moves all that follow."""
    alike = [key for key, old in left.items() if _kind(old) == _kind(part)]
    if name.isdigit():
        return next((key for key in alike if _shapes(left[key]) == _shapes(part)), name if name in alike else None)
    renamed = (key for key in alike if key not in owner._modules and _shapes(left[key]) == _shapes(part))
    return name if name in alike else next(renamed, None)


def _kind(module: Module | None) -> str:
    return type(module).__qualname__


def _shape(tensor: Tensor) -> torch.Size | None:
    return None if torch.nn.parameter.is_lazy(tensor) else tensor.shape


def _shapes(module: Module | None) -> list[torch.Size | None]:
    return [] if module is None else [_shape(held) for name, held in module.named_parameters() if "bias" not in name]


def _device_of(module: Module) -> torch.device:
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), torch.device("cpu"))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (_shape(one), one.dtype) != (_shape(other), other.dtype):
            return False
        return _shape(one) is None or torch.equal(*(tensor.cpu().to_dense().nan_to_num() for tensor in (one, other)))
    return (one is _MISSING) == (other is _MISSING) and _text(one, _DEEPEST) == _text(other, _DEEPEST)


def _text(value: Any, depth: int) -> str:
    """Return text by which to compare a value. The old and new programs have different classes, so `==` fails."""
    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if isinstance(value, Module) or not depth:
        return type(value).__name__
    if isinstance(value, types.FunctionType):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        return _text([code.co_code, code.co_names, code.co_consts, value.__defaults__, cells], depth)
    if isinstance(value, dict):  # the keys of hooks are numbers from a counter
        return str([(None if callable(item) else key, _text(item, depth - 1)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return str([_text(item, depth - 1) for item in value])
    if isinstance(value, types.MethodType | type):
        return value.__qualname__
    if repr(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return _text(vars(value), depth)
    return re.sub(r" at 0x\w+.*?>|__main__|__replayed__", "", repr(value))
