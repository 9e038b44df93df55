"""Holds every import of JAX's private modules."""

from typing import Any

from jax._src import api, array, config, core, lib, pjit, source_info_util, stages, traceback_util

__all__ = ["api", "array", "config", "core", "hide_frames", "lib", "pjit", "runs_compiled", "stages", "usual_settings"]


def hide_frames(file: str) -> None:
    """Keep JAX from taking this file for the user's, in its errors or in what it compiles."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def runs_compiled() -> bool:
    """Return whether a jitted function that is called now runs compiled, on real values."""
    return bool(core.trace_state_clean() and not config.disable_jit.value)


def usual_settings() -> list[tuple[Any, Any]]:
    """Return settings, and values of theirs that together mean `runs_compiled`, so that C++ need not call it.

    The list is empty if this version of JAX keeps its current trace elsewhere.
    """
    try:
        trace = core.trace_state_strong_ref
        with core.set_current_trace(probe := core.EvalTrace()):
            holds_trace = trace.value is probe
        usual = [(trace, core.eval_trace), (core.axis_env_state, core.top_axis_env), (config.disable_jit, False)]
    except AttributeError:
        return []
    return usual if holds_trace else []
