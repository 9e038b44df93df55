"""Tapes the calls of modules and custom autograd functions, and leaves their housekeeping off the tape."""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from firstfault import _native
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.checks import exceptions, loading
from firstfault._integrations.torch.hooks.wrapping import around, replace, taped_whole, untaped
from firstfault._native import Kind
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager


def install(tapes: TapeManager) -> None:
    """Patch modules, autograd functions and `sys.exit`."""
    # A module calls this attribute in place of its own `_call_impl` whenever it is not None.
    Module._compiled_call_impl = _native.make_gate(Kind.module, None)
    apply = vars(compat.FunctionBase)["apply"]
    # From PyTorch 2.14 on, this native method is itself `Function.apply`; before, that calls it through `super`.
    function = torch.autograd.Function
    owner = function if vars(function)["apply"] is apply else torch.autograd.function._SingleLevelFunction
    patch(owner, "apply", lambda _: _native.make_gate(Kind.compound, apply))
    dispatcher = _native.make_function_dispatcher(torch.overrides.handle_torch_function)
    for users in (torch.nn.functional, compat.tensor_module):
        patch(users, "handle_torch_function", lambda _: dispatcher)
    replace(torch.nn.utils.stateless, "_functional_call", taped_whole)
    replace(Module, "state_dict _apply", untaped())
    replace(Module, "zero_grad", untaped(lambda checker, model: checker.gradients.zeroed(model.parameters)))
    replace(Module, "load_state_dict", _loading)
    replace(torch.utils, "swap_tensors", untaped())
    # It refuses a tensor that anything else refers to, even weakly.
    replace(torch.utils, "swap_tensors", around(tapes.guard, lambda *_, **__: tapes.release()))
    replace(sys, "exit", around(tapes.guard, _before_exit))
    for attention in (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder):
        patch(attention, "forward", _taped_as_module)


def install_flushes(tapes: TapeManager) -> None:
    """Patch whatever saves, replaces or frees weights, so that the checks deferred on a device are made first."""
    flushing = around(tapes.guard, _flush)
    replace(Module, "state_dict load_state_dict _apply", flushing)
    replace(torch.optim.Optimizer, "state_dict load_state_dict", flushing)
    replace(torch, "save", flushing)
    replace(torch.utils, "swap_tensors", flushing)
    replace(torch.cuda, "empty_cache", flushing)  # a check holds its model, which the program may just have deleted


def _flush(*args: Any, **kwargs: Any) -> None:
    if (tape := _native.outermost_tape()) is not None and tape.hooks.diagnoser.behind:
        with tape.paused:
            tape.hooks.diagnoser.flush()


def _loading(load: Function) -> Function:
    def wrapper(self: Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := _native.outermost_tape()) is None:
            return load(self, *args, **kwargs)
        checker = tape.hooks
        with tape.paused:
            before = checker.guarded(loading.bad_state_of, self)
            state = args[0] if args else kwargs.get("state_dict")
            if checker.guarded(loading.is_refused, checker, self, state, before):
                return torch.nn.modules.module._IncompatibleKeys([], [])
            result = load(self, *args, **kwargs)
            checker.guarded(loading.after_load, checker, self, before)
            return result

    return wrapper


def _before_exit(status: object = None, *args: Any, **kwargs: Any) -> None:
    if status and (tape := _native.outermost_tape()) is not None and tape.hooks.evaluation.reading is not None:
        with tape.paused:
            exceptions.examine_exit(tape.hooks)


def _taped_as_module(forward: Function) -> Function:
    """Wrap an attention module's `forward`, so that a direct call keeps the inference fast path as the module's does.

    They leave that path under any function mode, such as the tape's, and the slow path rounds differently.
    """
    is_compiling, find_tape, call_on = is_dynamo_compiling, _native.outermost_tape, _call_on

    def wrapper(self: Module, *args: Any, **kwargs: Any) -> Any:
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


def _call_on(tape: Any, forward: Function, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(type(module).forward, "__wrapped__", None) is not forward:  # a subclass has called its base
        return tape.call(forward, (module, *args), kwargs)
    return tape.call_as(Kind.module, types.MethodType(forward, module), module, args, kwargs, False)
