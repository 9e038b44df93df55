"""Decides whether a bad value that the tape has seen is a fault, and hands it to the diagnosis and the policy."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute until the block ends."""
    outer = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, outer)
