"""Holds every import of JAX's private modules."""

from jax._src import api, array, config, core, lib, pjit, source_info_util, stages, traceback_util

__all__ = ["api", "array", "config", "core", "hide_frames", "lib", "pjit", "stages"]


def hide_frames(file: str) -> None:
    """Keep JAX from taking this file for the user's, in its errors or in what it compiles."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)
