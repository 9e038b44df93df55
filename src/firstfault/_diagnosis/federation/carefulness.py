"""Tells whether a server that aggregates for itself may be about to leave out a bad update."""

from __future__ import annotations

import functools

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._base.source import Place
from firstfault._diagnosis.policy import nan_tests
from firstfault._diagnosis.policy.program import Program, sites_of


def server_tests_for_nan() -> bool:
    """Return whether a running file of the user's, or a function that the running ones can call, looks for NaN."""
    frames = _native.Stack.capture(source.loop_variables).frames()
    return nan_tests.file_tests_for_nan(frames) or _calls_a_test(tuple(Place.of(frames).stack))


@functools.lru_cache(maxsize=32)
def _calls_a_test(stack: tuple[Frame, ...]) -> bool:
    sites = sites_of(list(stack))
    program = Program.loaded(sites)
    return nan_tests.any_test(program, program.reached((site.script, site.scope) for site in sites[:1]))
