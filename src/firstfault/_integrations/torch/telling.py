"""Tensors and places, in the terms of the engine's rules and of a finding."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from firstfault import _native
from firstfault._integrations.torch import tensors
from firstfault._native import Explanation


def operand(name: str, value: Any, *, mask: bool = False, made_at: str = "") -> _native.Operand:
    if isinstance(value, Tensor) and not _native.is_viewable(value):
        values = tensors.values_of(value)
        value = (value.detach() if values is None else values).cpu().resolve_neg()
        value = value if _native.is_viewable(value) else []
    return _native.Operand(name, value, mask, made_at)


def already_bad(value: Tensor, origin: str, name: str | None = None, **evidence: Any) -> Explanation:
    call = _native.Call("", "", [], [operand("", value)])
    return _native.explain(**{"phase": "input", **evidence}, call=call, source=origin, tensor=name or "")
