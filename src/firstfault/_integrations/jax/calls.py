"""Keeps one call of a jitted function, with all that is needed to check it later and to run it again."""

from __future__ import annotations

import functools
import sys
from typing import Any

import jax
import numpy as np

from firstfault import _native
from firstfault._base import notes, source
from firstfault._base.source import Place
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.compat import config
from firstfault._integrations.jax.steps import Handed, Step, step_of

_MOST_FORMS = 64


class Call:
    """Holds the leaves of a call's arguments, and none of the program's containers, which may change."""

    step: Step
    jaxpr: Any
    results: list[Any]
    stack: _native.Stack
    number = 0  # of the updates before it
    training: int | None = None  # the number, in the session's `DamageLog`, of the run of steps that it is in

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        info = function._jit_info
        self.function = function
        self.static: dict[int | str, Any] = {}
        if info.static_argnums or info.static_argnames:
            positions = [at % len(args) for at in info.static_argnums if -len(args) <= at < len(args)]
            self.static = {at: args[at] for at in positions}
            self.static |= {name: kwargs[name] for name in info.static_argnames if name in kwargs}
            args = tuple(None if at in self.static else arg for at, arg in enumerate(args))
            kwargs = {name: None if name in self.static else arg for name, arg in kwargs.items()}
        self.arguments, self.structure = jax.tree_util.tree_flatten((args, kwargs))
        self.form = (self.structure, *self.static.items())
        self.donated: list[int] = []
        if info.donate_argnums or info.donate_argnames:
            given = [args[at] for at in info.donate_argnums if at < len(args)]
            given += [kwargs[name] for name in info.donate_argnames if name in kwargs]
            ids = {id(leaf) for leaf in jax.tree_util.tree_leaves(given) if isinstance(leaf, jax.Array)}
            self.donated = [at for at, leaf in enumerate(self.arguments) if id(leaf) in ids]
        self.given = list(map(id, self.arguments))
        self.originals: list[Any] = []  # of the arguments that were copied, so that their ids stay theirs
        self.extremes: Any = None
        self.is_whole = True  # no argument was lost to donation

    def copy_donated(self) -> dict[int, Any]:
        """Replace the donated arguments with copies, and return those by the ids of their originals."""
        self.originals = [self.arguments[at] for at in self.donated]
        for at, copy in zip(self.donated, arrays.copies(self.originals), strict=True):
            self.arguments[at] = copy
        return {self.given[at]: self.arguments[at] for at in self.donated}

    def learn(self, steps: dict[object, Step | None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
        """Read the `Step` after the call, when its jaxpr is in JAX's cache, so that the function is not run again."""
        try:
            with config.no_tracing(True):
                step = step_of(self.function.trace(*args, **kwargs))
        except RuntimeError:
            step = None
        if len(steps) >= _MOST_FORMS:
            steps.clear()
        steps[self.form] = step
        return step

    def keep(self, step: Step, results: list[Any]) -> None:
        """Keep the results and the stack, and copy the arguments that the program may change or close."""
        self.step, self.results, self.jaxpr = step, results, step.jaxpr()
        self.stack, self.notes = _native.Stack.capture(source.loop_variables), notes.current
        for at, argument in enumerate(self.arguments):
            if isinstance(argument, np.ndarray):
                self.arguments[at] = arrays.unchanging(argument)
            elif borrowed.borrows(argument) and all(at != state.argument for state in step.checked):
                self.arguments[at] = arrays.with_own_memory(argument)
        if not arrays.is_on_host(results[step.checked[0].result]):
            self.extremes = arrays.extremes([results[state.result] for state in step.checked])

    @functools.cached_property
    def place(self) -> Place:
        """Return where the program made the call."""
        return Place.of(self.stack.frames(), self.notes)

    def is_ready(self) -> bool:
        """Return whether the results can be read without waiting."""
        result = self.results[self.step.checked[0].result]
        return bool(result.is_deleted() or result.is_ready())

    def feeds(self, later: Call) -> set[int]:
        """Return the positions of the results that the later call was given."""
        given = set(later.given)
        return {at for at, result in enumerate(self.results) if id(result) in given}

    def handed_to(self, later: Call) -> Handed:
        """Return the positions of this call's gradients, and of their weights, among the later call's arguments."""
        checked = [state for state in self.step.checked if state.role == "gradient"]
        gradients, weights = {id(self.results[e.result]) for e in checked}, {self.given[e.argument] for e in checked}
        leaves = list(enumerate(later.given[: len(later.arguments)]))
        return [at for at, key in leaves if key in gradients], [at for at, key in leaves if key in weights]

    def left_state_alive(self) -> bool:
        """Return whether the program still holds the weights from before this call, and can go back to them."""
        return not self.donated and all(is_shared(self.arguments, weight.argument) for weight in self.step.weights)

    def traced(self) -> Any:
        """Return the jaxpr for the shapes of this call."""
        shapes = [getattr(leaf, "shape", ()) for leaf in self.arguments]
        if self.jaxpr is not None and shapes == [aval.shape for aval in self.step.avals]:
            return self.jaxpr
        args, kwargs = self.assembled(self.structure, self.arguments, self.static)
        return self.function.trace(*args, **kwargs).jaxpr

    @staticmethod
    def assembled(
        structure: Any, leaves: list[Any], static: dict[int | str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Rebuild the positional and keyword arguments from their leaves and the static ones."""
        args, kwargs = jax.tree_util.tree_unflatten(structure, leaves)
        args = tuple(static.get(at, arg) for at, arg in enumerate(args))
        return args, {name: static.get(name, arg) for name, arg in kwargs.items()}


def is_shared(leaves: list[Any], position: int) -> bool:
    """Return whether anything but this list refers to the leaf."""
    alone = [object()]
    return sys.getrefcount(leaves[position]) > sys.getrefcount(alone[0])
