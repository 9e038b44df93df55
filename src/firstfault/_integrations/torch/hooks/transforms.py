"""Tapes each outermost call of a torch.func transform as one entry, so that a replay runs the whole transform again.

The tensors inside a transform mean nothing once it has returned, so its operations cannot be taped one by one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CellType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from firstfault._base import source
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.compiler import exempt
from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._native import Kind, holds_borrowed_memory, note_differentiation, outermost_tape
from firstfault._runtime.patch import Function

_MOST_FUNCTIONS = 16
_LONGEST_CONTAINER = 1024
_Variable = tuple[str, CellType | dict[str, Any], str]  # a key that lasts, the cell or the globals, and the name


def install() -> None:
    """Patch the functions beneath vmap, grad, vjp and jvp, and those that combine them."""
    eager = compat.functorch_transforms
    replace(compat.functorch_apis, "vmap_impl", _taped)
    replace(eager, "_jvp_with_argnums", _taped)
    replace(eager, "grad_and_value_impl _vjp_with_argnums", lambda transform: _taped(_differentiating(transform)))
    # These make several transforms in a row, which hand each other functions.
    replace(torch.func, "jacrev jacfwd hessian", _making_taped)


def run_transform(
    transform: Function, function: Function, captured: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Replay a transform, with the replay's tensors in the closure and the globals of its function."""
    with contextlib.ExitStack() as undo:
        for key, holder, name in _variables_of(function):
            if key in captured:
                undo.callback(_assign, holder, name, _read(holder, name))
                _assign(holder, name, captured[key])
        return transform(function, *args, **kwargs)


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the transform of a function that is already transformed."""
    return function(*args, **kwargs)


def _taped(transform: Function) -> Function:
    def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return transform(function, *args, **kwargs)
        tape.finish_manual_update()
        captured = tape.hooks.guarded(_captured_by, function) or {}
        replayed = functools.partial(run_transform, transform, function)
        run = functools.partial(_run_now, transform, function)
        return tape.call_as(Kind.compound, run, replayed, (captured, *args), kwargs, holds_borrowed_memory(captured))

    return wrapper


@exempt
def _run_now(transform: Function, function: Function, captured: object, /, *args: Any, **kwargs: Any) -> Any:
    return transform(function, *args, **kwargs)


def _differentiating(transform: Function) -> Function:
    @exempt
    @functools.wraps(transform)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            note_differentiation()
        return transform(*args, **kwargs)

    return wrapper


def _making_taped(make: Function) -> Function:
    taped_call = exempt(_taped(call))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        if is_dynamo_compiling():
            return made

        def transformed(*args: Any, **kwargs: Any) -> Any:
            return taped_call(made, *args, **kwargs)

        return functools.wraps(made)(transformed)

    return wrapper


def _captured_by(function: Function) -> dict[str, Any]:
    """Return the tensors that a function reads without being given them, as in `lambda w: loss(w, batch)`."""
    values = ((key, _read(holder, name)) for key, holder, name in _variables_of(function))
    return {key: value for key, value in values if _is_tensors(value)}


def _is_tensors(value: Any) -> bool:
    if type(value) in (tuple, list, dict) and len(value) <= _LONGEST_CONTAINER:
        value = next(iter(value.values() if type(value) is dict else value), None)
    return issubclass(type(value), Tensor)


def _variables_of(function: Any) -> list[_Variable]:
    """List the closure variables and the globals of the program's function, and of its functions that those hold."""
    found: list[_Variable] = []
    functions = [function]
    for current in functions:
        reached: list[Any]
        if type(current) is functools.partial:
            reached = [current.func]
        elif inspect.ismethod(current):
            reached = [current.__func__]
        elif not inspect.isfunction(current):
            continue
        elif source.is_users(current.__code__.co_filename):
            found += (own := list(_own_variables(current)))
            reached = [value for _, holder, name in own if inspect.isfunction(value := _read(holder, name))]
        else:
            reached = [vars(current).get("__wrapped__")]
        functions += [other for other in reached if other not in functions][: _MOST_FUNCTIONS - len(functions)]
    return found


def _own_variables(function: Any) -> Iterator[_Variable]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield f"{code.co_name}:{code.co_firstlineno}:{name}", cell, name
    for name in code.co_names:
        if name in function.__globals__:
            yield f"{function.__module__}:{name}", function.__globals__, name


def _read(holder: CellType | dict[str, Any], name: str) -> Any:
    if isinstance(holder, dict):
        return holder.get(name)
    try:
        return holder.cell_contents
    except ValueError:  # it is not bound yet
        return None


def _assign(holder: CellType | dict[str, Any], name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    else:
        holder.cell_contents = value
