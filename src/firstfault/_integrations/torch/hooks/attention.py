"""Keeps the inference fast path of PyTorch's attention modules when the program calls their `forward` directly.

They leave that path under any function mode, and the slow path rounds differently. A call of the module turns the
tape's mode off; these wrappers do the same for a call of its `forward`.
"""

from __future__ import annotations

import types
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from firstfault._native import Kind, outermost_tape
from firstfault._runtime.patch import Function, patch


def install() -> None:
    """Patch `forward` in the three modules that have a fast path."""
    for owner in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        patch(owner, "forward", _taped_as_module)


def _taped_as_module(forward: Function) -> Function:
    is_compiling, find_tape, call_on = is_dynamo_compiling, outermost_tape, _call_on

    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self.training or (tape := find_tape()) is None:
            return forward(self, *args, **kwargs)
        return call_on(tape, forward, self, args, kwargs)

    # TorchScript looks the names of the wrapped function up in the wrapper's globals, and Dynamo decides from the file
    # of a module's `forward` how to compile it. So the wrapper takes both from PyTorch's function.
    original = forward.__code__
    code = wrapper.__code__.replace(
        co_filename=original.co_filename, co_firstlineno=original.co_firstlineno, co_name=original.co_name
    )
    return types.FunctionType(code, forward.__globals__, closure=wrapper.__closure__)


def _call_on(tape: Any, forward: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(type(module).forward, "__wrapped__", None) is not forward:  # a subclass has called its base
        return tape.call(forward, (module, *args), kwargs)
    return tape.call_as(Kind.module, types.MethodType(forward, module), module, args, kwargs, False)
