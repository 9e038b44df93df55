"""One call of a jitted function: all that is needed to check it later, and to run it again."""

from __future__ import annotations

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
    """It holds the leaves of the arguments, and none of the program's containers, which may change."""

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
            args = tuple(None if at in self.static else each for at, each in enumerate(args))
            kwargs = {name: None if name in self.static else each for name, each in kwargs.items()}
        self.arguments, self.structure = jax.tree_util.tree_flatten((args, kwargs))
        self.form = (self.structure, *self.static.items())
        self.donated: list[int] = []
        if info.donate_argnums or info.donate_argnames:
            given = [args[at] for at in info.donate_argnums if at < len(args)]
            given += [kwargs[name] for name in info.donate_argnames if name in kwargs]
            ids = {id(each) for each in jax.tree_util.tree_leaves(given) if isinstance(each, jax.Array)}
            self.donated = [at for at, each in enumerate(self.arguments) if id(each) in ids]
        self.given = list(map(id, self.arguments))
        self.originals: list[Any] = []  # of the arguments that were copied, so that their ids stay theirs
        self.extremes: Any = None
        self.is_whole = True  # no argument was lost to donation

    def copy_donated(self) -> dict[int, Any]:
        """Returns the copies by the ids of their originals."""
        self.originals = [self.arguments[at] for at in self.donated]
        for at, copy in zip(self.donated, arrays.copies(self.originals), strict=True):
            self.arguments[at] = copy
        return {self.given[at]: self.arguments[at] for at in self.donated}

    def learn(self, steps: dict[object, Step | None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
        """After the call, when its jaxpr is in JAX's cache: the program's function is never run for our sake."""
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
        self.step, self.results, self.jaxpr = step, results, step.jaxpr()
        self.stack, self.notes = _native.Stack.capture(source.loop_variables), notes.current
        for at, argument in enumerate(self.arguments):
            if isinstance(argument, np.ndarray):
                self.arguments[at] = arrays.unchanging(argument)
            elif borrowed.borrows(argument) and all(at != state.argument for state in step.checked):
                self.arguments[at] = arrays.with_own_memory(argument)
        if not arrays.is_on_host(results[step.checked[0].result]):
            self.extremes = arrays.extremes([results[each.result] for each in step.checked])

    @property
    def place(self) -> Place:
        return Place.of(self.stack.frames(), self.notes)

    def is_ready(self) -> bool:
        result = self.results[self.step.checked[0].result]
        return bool(result.is_deleted() or result.is_ready())

    def feeds(self, later: Call) -> set[int]:
        """The results that the later call was given."""
        given = set(later.given)
        return {at for at, each in enumerate(self.results) if id(each) in given}

    def is_applied_by(self, later: Call) -> bool:
        """Whether the later call was given these gradients, and the weights that they are for."""
        return all(self.handed_to(later))

    def handed_to(self, later: Call) -> Handed:
        """The positions among its arguments of this call's gradients, and of their weights."""
        checked = [each for each in self.step.checked if each.role == "gradient"]
        gradients, weights = {id(self.results[e.result]) for e in checked}, {self.given[e.argument] for e in checked}
        leaves = list(enumerate(later.given[: len(later.arguments)]))
        return [at for at, each in leaves if each in gradients], [at for at, each in leaves if each in weights]

    def left_state_alive(self) -> bool:
        """Whether the program still holds the weights from before this call, and so can go back to them."""
        return not self.donated and all(_is_shared(self.arguments, weight.argument) for weight in self.step.weights)

    def result_is_alive(self, position: int) -> bool:
        return _is_shared(self.results, position)

    def traced(self) -> Any:
        """The jaxpr for the shapes of this call."""
        shapes = [getattr(each, "shape", ()) for each in self.arguments]
        if self.jaxpr is not None and shapes == [each.shape for each in self.step.avals]:
            return self.jaxpr
        args, kwargs = self.assembled(self.structure, self.arguments, self.static)
        return self.function.trace(*args, **kwargs).jaxpr

    @staticmethod
    def assembled(
        structure: Any, leaves: list[Any], static: dict[int | str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = jax.tree_util.tree_unflatten(structure, leaves)
        args = tuple(static.get(at, each) for at, each in enumerate(args))
        return args, {name: static.get(name, each) for name, each in kwargs.items()}


def _is_shared(leaves: list[Any], position: int) -> bool:
    """Whether anything but this list refers to the leaf."""
    alone = [object()]
    return sys.getrefcount(leaves[position]) > sys.getrefcount(alone[0])
