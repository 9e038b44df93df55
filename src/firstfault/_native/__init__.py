"""Exposes the C++ engine. bindings/ defines these names, and the build writes their type stub."""

from firstfault._native._extension import *  # noqa: F403
