"""The compiler and the exporters, which must not meet the tape's function mode: they would trace it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from firstfault._integrations.torch.hooks.compiled import taped
from firstfault._integrations.torch.hooks.wrapping import Function, replace, untaped

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter


def install(adapter: Adapter) -> None:
    replace(torch, "compile", functools.partial(_compiling, adapter))
    for owner, names in (
        (torch.export, "export export_for_training"),
        (torch.jit, "trace trace_module _get_trace_graph"),
        (torch.fx.Tracer, "trace"),
        (torch, "save load"),
    ):
        for name in names.split():
            replace(owner, name, untaped())


def _compiling(adapter: Adapter, compile_: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiled = untaped()(compile_)(*args, **kwargs)
        given = args[0] if args else kwargs.get("model")
        # A compiled module is taped as any other. With no function yet, the decorator comes back to torch.compile.
        if given is None or compiled is given or isinstance(compiled, torch.nn.Module | type):
            return compiled
        adapter.judge.has_compiled = True
        return taped(compiled)

    return wrapper
