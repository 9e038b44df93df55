"""Finds the program's tokenizer, and decodes a sample's token ids with it."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from firstfault import _native
from firstfault._base import isolation, source
from firstfault._base.debug import tolerate
from firstfault._base.terminal import printable
from firstfault._diagnosis.samples.copying import Field

if TYPE_CHECKING:
    from firstfault._report.model import Decoded, DecodedPart

Decoder = tuple[str, Callable[[list[int]], object]]  # a name, and the function

_CLASS_NAME = re.compile(r"tokeni[sz]er|vocab|sentencepiece|bpe|^Encoding$", re.IGNORECASE)
_NOT_TOKENS = re.compile(r"mask|type|pos|len|seg|tag|offset|index|indices|shape|size", re.IGNORECASE)
_MOST_CLASSES = 64  # labels that stay below this number classes, and are not tokens
_MOST_TOKENIZERS = 3
_HEAD, _AROUND = 256, 32  # tokens from the start, and on each side of the first bad one
_LONGEST_PART = 4000


def holds_tokens(field: Field) -> bool:
    """Return whether a field may be a sequence of token ids."""
    ids = field.value
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu" or ids.size < 2 or ids.size not in ids.shape:
        return False
    least = _MOST_CLASSES if "label" in field.path.lower() else 2
    return not _NOT_TOKENS.search(field.path) and bool(ids.max() >= least)


def decode_all(sequences: Sequence[tuple[Any, Any]]) -> list[list[Decoded]]:
    """Return each sequence, which is its ids and the mask of the bad ones, as each tokenizer decodes it.

    A program may have several, and nothing tells which made a field, so each text is given with its tokenizer's name.
    """
    with tolerate():  # the tokenizer may be the program's own code, so what it changes is put back
        if sequences and (decoders := _decoders()):
            return isolation.guarded(lambda: [_by_each(decoders, *sequence) for sequence in sequences])
    return [[] for _ in sequences]


def _decoders() -> list[Decoder]:
    """Return the living tokenizers, or else a `decode` function that the script has beside an `encode`."""
    classes = [kind for kind in _subclasses() if _CLASS_NAME.search(kind.__name__) and _can_decode(kind)]
    variables = [vars(sys.modules["__main__"]), *(frame.f_globals for frame in source.users_frames(sys._getframe()))]
    named = [value for names in variables for name, value in list(names.items()) if "token" in name.lower()]
    named = [value for value in named if _can_decode(type(value))]
    found = {id(tokenizer): tokenizer for tokenizer in (*named, *_native.find_instances(*classes))}
    wrapped = {id(part) for tokenizer in found.values() for part in getattr(tokenizer, "__dict__", {}).values()}
    decoders: list[Decoder] = [(type(one).__name__, one.decode) for key, one in found.items() if key not in wrapped]
    functions = [names["decode"] for names in variables if "decode" in names and "encode" in names]
    if not decoders:
        decoders += [("decode", function) for function in functions if isinstance(function, FunctionType)][:1]
    return decoders


def _subclasses() -> list[type]:
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        new = {id(kind): kind for kind in below if id(kind) not in found}
        found |= new
        waiting += new.values()
    return list(found.values())


def _can_decode(kind: type) -> bool:
    """Return whether a class has `decode`, and is neither bytes nor a model, such as an autoencoder."""
    names = {name for base in kind.__mro__ for name in vars(base)}
    return "decode" in names and names.isdisjoint(("forward", "call", "build", "hex"))


def _by_each(decoders: list[Decoder], ids: Any, mask: Any) -> list[Decoded]:
    ids = ids.reshape(-1)
    bad = np.zeros(ids.size, bool) if mask is None else mask.reshape(-1)
    texts: dict[str, Decoded] = {}
    for name, decode in decoders[: 4 * _MOST_TOKENIZERS]:
        with tolerate():
            parts = list(_parts(decode, ids.tolist(), bad))
            if any(part["sort"] == "text" and part["text"] for part in parts):
                texts.setdefault(repr(parts), {"tokenizer": printable(name), "parts": parts})
    return list(texts.values())[:_MOST_TOKENIZERS]


def _parts(decode: Callable[[list[int]], object], ids: list[int], bad: Any) -> Iterator[DecodedPart]:
    """Decode the runs of valid ids. A bad id is given as its number, as a tokenizer would drop it or raise."""
    first_bad = int(np.argmax(bad))

    def sort_of(at: int) -> str:
        if at >= _HEAD and abs(at - first_bad) > _AROUND:
            return "gap"
        return "bad" if bad[at] else "gap" if ids[at] < 0 else "text"  # -100 is a position that the loss ignores

    for sort, positions in itertools.groupby(range(len(ids)), sort_of):
        run = [ids[at] for at in positions]
        if sort == "gap":
            yield {"sort": "gap", "text": "..."}
        elif sort == "bad":
            yield {"sort": "bad", "text": "".join(f"<{token}>" for token in run)}
        elif isinstance(text := decode(run), str):
            yield {"sort": "text", "text": printable(text[:_LONGEST_PART])}
