"""Keeps one call of a jitted function, with all that is needed to check it later and to run it again."""

from __future__ import annotations

import functools
import gc
import sys
from typing import Any

import jax

from firstfault import _native
from firstfault._base.source import Place
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.compat import core
from firstfault._integrations.jax.steps import Handed, Step


class Call:
    """Adds what a check and a diagnosis need to C++'s record of a call, and shares its lists of leaves."""

    training: int | None = None  # the number, in the session's `DamageLog`, of the run of steps that it is in
    extremes: Any = None  # of its checked results, if they are on a device

    def __init__(self, record: _native.JitCall) -> None:
        self.record, self.function, self.jaxpr = record, record.function, record.jaxpr
        self.static: dict[int | str, Any] = record.static
        self.structure, self.donated = record.structure, record.donated
        self.arguments: list[Any] = record.arguments
        self.results: list[Any] = record.results
        self.given, self.made = record.given, record.made  # the ids of the originals
        self.step: Step = record.step
        self.number, self.is_whole = record.number, record.is_whole

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Take apart the arguments of a call that is not watched."""
        return cls(_native.JitForms(function._jit_info).take_apart(function, args, kwargs))

    def copy_donated(self) -> dict[int, Any]:
        """Replace the donated arguments with copies, and return those by the ids of their originals."""
        originals = [self.arguments[at] for at in self.donated]
        self.substitute(copies := dict(zip(map(id, originals), arrays.copies(originals), strict=True)))
        return copies

    def substitute(self, others: dict[int, Any]) -> None:
        """Put these arrays in the places of those that have their keys as ids."""
        originals = self.record.originals = self.record.originals or []
        for leaves in (self.arguments, self.results or []) if others else ():
            originals += [leaf for leaf in leaves if id(leaf) in others]
            leaves[:] = [others.get(id(leaf), leaf) for leaf in leaves]

    def begin_check(self) -> None:
        """Have a device find the extremes of the results, so that only those leave it."""
        if self.extremes is None and not arrays.is_on_host(self.results[self.step.checked[0].result]):
            self.extremes = arrays.extremes([self.results[state.result] for state in self.step.checked])

    @functools.cached_property
    def frames(self) -> list[Any]:
        """Return the stack of the call."""
        return self.record.stack.frames()

    @functools.cached_property
    def place(self) -> Place:
        """Return where the program made the call."""
        return Place.of(self.frames, self.record.notes)

    def is_ready(self) -> bool:
        """Return whether the results can be read without waiting."""
        result = self.results[self.step.checked[0].result]
        return bool(result.is_deleted() or result.is_ready())

    def feeds(self, later: Call) -> set[int]:
        """Return the positions of the results that the later call was given."""
        given = set(later.given)
        return {at for at, key in enumerate(self.made) if key in given}

    def shares_weights_with(self, later: Call) -> bool:
        """Return whether a later call was given the same weights."""
        return self.record.shares_weights_with(later.record)

    def handed_to(self, later: Call) -> Handed:
        """Return the positions of this call's gradients, and of their weights, among the later call's arguments."""
        checked = [state for state in self.step.checked if state.role == "gradient"]
        gradients, weights = {self.made[e.result] for e in checked}, {self.given[e.argument] for e in checked}
        leaves = list(enumerate(later.given))
        return [at for at, key in leaves if key in gradients], [at for at, key in leaves if key in weights]

    def left_state_alive(self) -> bool:
        """Return whether the program still holds the weights from before this call, and can go back to them."""

        def is_alive() -> bool:
            return not self.donated and all(is_shared(self.arguments, weight.argument) for weight in self.step.weights)

        if is_alive():
            gc.collect()  # a finished save leaves cycles that refer to what it has written
        return is_alive()

    def traced(self) -> Any:
        """Return the jaxpr for the shapes and types of this call."""
        given = [(aval.shape, aval.dtype) for aval in map(core.shaped_abstractify, self.arguments)]
        if self.jaxpr is not None and given == [(aval.shape, aval.dtype) for aval in self.step.avals]:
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
