"""Modules and custom autograd functions: their calls are taped, and their housekeeping is not."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from firstfault import _native
from firstfault._integrations.torch.checks import damage, exceptions, loading
from firstfault._integrations.torch.hooks.wrapping import Function, replace, taped_whole, untaped
from firstfault._native import Kind

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter


def install(adapter: Adapter) -> None:
    # A module calls this attribute in place of its own `_call_impl` whenever it is not None.
    Module._compiled_call_impl = _native.make_gate(Kind.module, None)
    apply = vars(torch._C._FunctionBase)["apply"]
    # From PyTorch 2.14 on, this native method is itself `Function.apply`; before, that calls it through `super`.
    function = torch.autograd.Function
    owner: Any = function if vars(function)["apply"] is apply else torch.autograd.function._SingleLevelFunction
    owner.apply = _native.make_gate(Kind.compound, apply)
    dispatcher = _native.make_function_dispatcher(torch.overrides.handle_torch_function)
    for users in (torch.nn.functional, torch._tensor):
        users.handle_torch_function = dispatcher  # type: ignore[attr-defined]
    replace(torch.nn.utils.stateless, "_functional_call", taped_whole)
    replace(Module, "state_dict", untaped())
    replace(Module, "zero_grad", untaped(lambda sentinel, model: sentinel.gradients.zeroed(model.parameters)))
    replace(Module, "_apply", untaped())
    replace(Module, "load_state_dict", _loading)
    replace(torch.utils, "swap_tensors", lambda original: _letting_go(adapter, untaped()(original)))
    replace(sys, "exit", _exit)


def _letting_go(adapter: Adapter, swap: Function) -> Function:
    """PyTorch refuses to swap a tensor that anything else refers to, even weakly."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        adapter.let_go()
        return swap(*args, **kwargs)

    return wrapper


def _loading(load: Function) -> Function:
    def wrapper(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := _native.outermost_tape()) is None:
            return load(self, *args, **kwargs)
        sentinel = tape.hooks
        tape.pause()
        try:
            before = sentinel.safely(damage.bad_state_of, self)
            state = args[0] if args else kwargs.get("state_dict")
            if sentinel.safely(loading.is_refused, sentinel, self, state, before):
                return torch.nn.modules.module._IncompatibleKeys([], [])
            result = load(self, *args, **kwargs)
            sentinel.safely(loading.after_load, sentinel, self, before)
            return result
        finally:
            tape.resume()

    return wrapper


def _exit(original: Function) -> Function:
    def exit(status: Any = None, /) -> Any:
        if status and (tape := _native.outermost_tape()) is not None and tape.hooks.evaluation.reading is not None:
            untaped(lambda sentinel, _: exceptions.examine_exit(sentinel))(lambda: None)()
        return original(status)

    return exit
