"""Recognises a sample by its contents, wherever a shuffle has put it."""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Collection, Iterator
from typing import Any

from firstfault._base import debug
from firstfault._diagnosis.quarantine import values

# How a digest begins. Of its floats, an outline has only the places of NaN and Inf, so it outlasts random noise.
EXACT, OUTLINE = "x", "o"
_PLAIN = {int, float, bool, str, bytes, type(None)}
_DEEPEST = 16


def of(sample: object, shared: Collection[int] = (), sort: str = EXACT) -> str:
    """Return the digest of a sample, or "" if it cannot be read. `shared` is what `values.shared_by` gives."""
    with debug.tolerate():  # the sample's own code may run
        hasher = hashlib.blake2b(digest_size=8)
        for piece in _pieces(sample, shared, sort == OUTLINE, _DEEPEST):
            hasher.update(piece)
        return sort + hasher.hexdigest()
    return ""


class Wanted:
    """Tells whether a sample has one of some digests."""

    def __init__(self, digests: Collection[str], dataset: object) -> None:
        self._digests = set(filter(None, digests))
        self._sorts = {digest[0] for digest in self._digests}
        self._shared = values.shared_by(dataset)

    def __contains__(self, sample: object) -> bool:
        return any(of(sample, self._shared, sort) in self._digests for sort in self._sorts)


def _pieces(value: Any, shared: Collection[int], is_outline: bool, depth: int) -> Iterator[Any]:
    if type(value) in _PLAIN:
        yield ascii(value if type(value) is not float or not is_outline else value * 0 != 0).encode() + b","
    elif type(value) is list and (kinds := set(map(type, value))) <= _PLAIN and not (is_outline and float in kinds):
        yield ascii(value).encode()
    elif depth and (parts := values.members(value, shared)) is not None:
        for step, part in parts:
            yield ascii(step).encode()
            yield from _pieces(part, shared, is_outline, depth - 1)
    elif (array := values.as_numpy(value)) is not None:
        numpy = sys.modules["numpy"]
        yield f"{array.dtype}{array.shape}".encode()
        array = numpy.isfinite(array) if is_outline and array.dtype.kind in "fc" else array
        yield numpy.ascontiguousarray(array).reshape(-1).view("u1")
    else:
        yield pickle.dumps(value, protocol=4)
