"""Computes again the arrays that later steps were donated, from the one copy of the state that a queue holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from firstfault import _native
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.compat import config, core

Arrays = dict[int, Any]  # by the ids of the arrays that they stand for
_SHORTEST_STRIDE = 4


def take_calls(queue: _native.JitQueue, clear: Callable[[int, Arrays], bool]) -> Iterator[Call]:
    """Empty the queue, and yield its calls with their arguments and results.

    `clear` takes so many of the oldest calls out of the queue if they are ordinary. Those are not yielded.
    """
    known: Arrays = queue.copies
    compiled = functools.cache(lambda jaxpr: jax.jit(core.jaxpr_as_fun(jaxpr)))
    # The search for the first bad step halves the window, and copies and scans the state once for each half.
    stride = queue.length // 2 if known else 0
    while stride >= _SHORTEST_STRIDE:
        calls, trial = [Call(record) for record in queue.calls[:stride]], dict(known)
        for call in calls:
            _run_again(call, trial, known, compiled)
        if clear(stride, trial):
            donated = {call.given[at] for call in calls for at in call.donated}
            known = {key: array for key, array in trial.items() if key not in donated}
        stride //= 2
    records = queue.calls[::-1]
    queue.reset()
    while records:
        call = Call(records.pop())
        _run_again(call, known, known, compiled)
        call.substitute(known)
        for at in call.donated:
            known.pop(call.given[at], None)
        yield call


def _run_again(call: Call, known: Arrays, spared: Collection[int], compiled: Callable[[Any], Any]) -> None:
    """Add to `known` those of the call's results that are gone. What it donates leaves `known`, unless `spared`."""
    lost = [at for at, result in enumerate(call.results) if arrays.is_gone(result) and id(result) not in known]
    if not lost or not call.step.is_repeatable:
        return
    leaves = [known.get(id(leaf), leaf) for leaf in call.arguments]
    if any(map(arrays.is_gone, leaves)):
        return
    copied = [at for at in call.donated if call.given[at] in spared or call.given[at] not in known]
    for at, copy in zip(copied, arrays.copies([leaves[at] for at in copied]) if copied else (), strict=True):
        leaves[at] = copy
    for at in set(call.donated).difference(copied):
        del known[call.given[at]]
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        args, kwargs = Call.assembled(call.structure, leaves, call.static)
        try:
            with config.no_tracing(True):
                results = jax.tree_util.tree_leaves(call.function(*args, **kwargs))
        except RuntimeError:  # the program has left the settings that the call was made under
            results = compiled(call.traced())(*leaves)
    known.update((call.made[at], results[at]) for at in lost)
