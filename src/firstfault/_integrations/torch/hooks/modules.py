"""Tapes the calls of modules and custom autograd functions, and leaves their housekeeping off the tape."""

from __future__ import annotations

import sys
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
    from firstfault._integrations.torch.checks.checker import ThreadChecker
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
    replace(torch.nn.utils.stateless, "_functional_call", taped_whole)
    replace(Module, "_apply", untaped())
    replace(Module, "state_dict", untaped(_check_rest_of_buffers))
    replace(Module, "zero_grad", untaped(lambda checker, model: checker.gradients.zeroed(model.parameters)))
    replace(Module, "load_state_dict", _loading)
    replace(torch.utils, "swap_tensors", untaped())
    # It refuses a tensor that anything else refers to, even weakly.
    replace(torch.utils, "swap_tensors", around(tapes.guard, lambda *_, **__: tapes.release()))
    replace(sys, "exit", around(tapes.guard, _before_exit))


def install_flushes(tapes: TapeManager) -> None:
    """Patch whatever saves, replaces or frees weights, so that the checks deferred on a device are made first."""
    flushing = around(tapes.guard, _flush)
    replace(Module, "state_dict load_state_dict _apply", flushing)
    replace(torch.optim.Optimizer, "state_dict load_state_dict", flushing)
    replace(torch, "save", flushing)
    replace(torch.utils, "swap_tensors", flushing)
    # A check holds its model, which the program may just have deleted to make room for another.
    replace(torch.cuda, "empty_cache", flushing)
    replace(Module, "register_parameter", flushing)


def _check_rest_of_buffers(checker: ThreadChecker, _: Module) -> None:
    for buffer_checks in list(checker.diagnoser.buffers):
        buffer_checks.check_rest(checker, ending=False)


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
