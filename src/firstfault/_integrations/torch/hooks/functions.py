"""Sends the PyTorch functions that a program calls between its modules to the tape."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from firstfault import _native
from firstfault._integrations.torch import compat, traits
from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._native import Kind, Trait
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

# One function from each table. If it is not there, PyTorch has moved that table.
_EXPECTED = ("add_", "addmm", "linear", "linalg_inv", "special_expit", "fft_fft", "sparse_sampled_addmm")
_MOST_NAMED = 5


def install(session: Session) -> None:
    """Hook PyTorch's method tables, and list what is not as expected in `coverage.unwatched`."""
    if missed := list(_hook_tables()):
        names = ", ".join(missed[:_MOST_NAMED]) + (" and others" if len(missed) > _MOST_NAMED else "")
        what = f"calls of PyTorch's {names} outside modules (the installed version's method tables are not as expected)"
        session.unwatched(what, "missing-hook", framework="torch")
    for kind in compat.callable_classes():
        kind.__call__ = _native.make_gate(Kind.function, vars(kind)["__call__"])  # type: ignore[method-assign]
    replace(torch._tensor_str, "_str", _printing)
    replace(Tensor, "__deepcopy__", _copying)


def _hook_tables() -> Iterator[str]:
    """Hook all that the tape needs, and yield the name of whatever cannot be hooked."""
    ignored, tracked, seen = int(Trait.IGNORED), int(Trait.WRITES_AT_SUBSCRIPT), set()
    for name, function in _functions():
        seen.add(name)
        hook = _native.hook_method if type(function) is types.MethodDescriptorType else _native.hook_function
        is_needed = not (bits := traits.of_name(name)) & ignored or bits & tracked
        if is_needed and not hook(function, bits):
            yield name
    yield from (name for name in _EXPECTED if name not in seen)
    members = vars(compat.TensorBase)
    for name in traits.GETTERS.keys() | traits.SETTERS.keys():
        if not _native.hook_attribute(
            members.get(name), traits.GETTERS.get(name, ignored), traits.SETTERS.get(name, ignored)
        ):
            yield name
    if not _native.hook_indexing(compat.TensorBase, traits.of_name("__getitem__"), traits.of_name("__setitem__")):
        yield "indexing"
    if not _native.hook_engine(
        vars(compat.EngineBase).get("run_backward"), torch.autograd.backward, torch.autograd.grad
    ):
        yield "backward"


def _functions() -> Iterator[tuple[str, Any]]:
    """Yield the functions that PyTorch generates from its operators. The rest of these tables is housekeeping."""
    for name, member in vars(compat.TensorBase).items():
        if type(member) is types.MethodDescriptorType:
            yield name, member
    for name, member in vars(type(compat.variable_functions)).items():
        if type(member) is staticmethod:
            yield name, member.__func__
    for module in compat.function_modules():
        for name, member in vars(module).items():
            if type(member) is types.BuiltinFunctionType and member.__self__ is module:
                yield name, member


def _printing(to_text: Function) -> Function:
    """Wrap the printing of a tensor as one call. Its parts would look like a program that tests for NaN."""

    def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := _native.outermost_tape()) is None:
            return to_text(tensor, *args, **kwargs)
        return tape.call_as(Kind.function, to_text, Tensor.__repr__, (tensor, *args), kwargs, False)

    return wrapper


def _copying(deepcopy: Function) -> Function:
    """Wrap `__deepcopy__`, which copies storages where no replay can follow. The copy has the same origin."""

    def wrapper(self: Tensor, memo: dict[int, Any]) -> Any:
        if is_dynamo_compiling() or (tape := _native.outermost_tape()) is None:
            return deepcopy(self, memo)
        with tape.paused:
            copy = deepcopy(self, memo)
            tape.hooks.guarded(tape.hooks.context.pass_on_origin, self, copy)
            return copy

    return wrapper
