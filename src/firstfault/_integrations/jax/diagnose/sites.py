"""Where an equation came from: the user's line, the function that was called there, and the pass."""

from __future__ import annotations

import functools
import linecache
import os
import re
from types import CodeType
from typing import Any

from firstfault._base import source
from firstfault._base.source import Place
from firstfault._integrations.jax.flow import differentiation

Frames = tuple[tuple[CodeType, int], ...]  # outermost first

# The folders of the functions that a user calls by name.
_LIBRARY = re.compile(r"/(jax/_src/(numpy|nn|scipy|ops|image)|optax/losses)/|/jax/_src/(random|lax/linalg)")
_OPERATORS = ("op", "meth", "wrapper", "wrapped", "deferring_binary_op")
_CUSTOM = f"{os.sep}custom_derivatives.py"
KERNELS = {
    "add_any": "add",
    "convert_element_type": "cast",
    "conv_general_dilated": "conv",
    "dot_general": "matmul",
    "erf_inv": "erfinv",
    "integer_pow": "pow",
    "logistic": "sigmoid",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_prod": "prod",
    "reduce_sum": "sum",
    "rem": "remainder",
    "scatter-add": "scatter_add",
    "select_n": "where",
}
_SPELLINGS = {
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "power": "pow",
    "rewriting_take": "index",
}


class Site:
    """One equation, as it is reached through those that enclose it. It is the same in every round of a loop."""

    def __init__(self, equation: Any = None, outer: Site | None = None, position: int = 0) -> None:
        self.equation, self.outer, self.position = equation, outer, position
        self.primitive: str = "" if equation is None else equation.primitive.name
        self.kernel = KERNELS.get(self.primitive, self.primitive)
        self._inner: dict[object, Site] = {}
        self.differentiated = self.backward = False
        self.scopes: tuple[str, ...] = ()
        if outer is not None:
            parts = equation.source_info.name_stack.stack
            scopes = [part.name for part in parts if type(part).__name__ == "Scope"]
            inside, backward = differentiation(equation)
            self.differentiated = outer.differentiated or inside
            self.backward = (outer.backward or backward) and "rematted_computation" not in scopes
            self.scopes = (*outer.scopes, *(each for each in scopes if each != "rematted_computation"))

    def inner(self, equation: Any, position: int) -> Site:
        if (site := self._inner.get(id(equation))) is None:
            site = self._inner[id(equation)] = Site(equation, self, position)
        return site

    @functools.cached_property
    def frames(self) -> Frames:
        """Those of the program and its libraries, without the machinery of JAX's transformations."""
        if self.outer is None:
            return ()
        traceback = self.equation.source_info.traceback
        own = reversed(list(zip(*traceback.raw_frames(), strict=True))) if traceback else ()
        return (*self.outer.frames, *(each for each in own if _tells(each[0].co_filename)))

    @functools.cached_property
    def custom(self) -> int | None:
        """The number of frames up to the user's call of a function with a derivative of its own."""
        files = [code.co_filename for code, _ in self.frames]
        applies = (at for at in range(1, len(files)) if files[at].endswith(_CUSTOM) and source.is_users(files[at - 1]))
        return next(applies, None)

    @functools.cached_property
    def line(self) -> Frames:
        """What an operation has in common with those that compute its derivative."""
        files = [code.co_filename for code, _ in self.frames]
        return self.frames[: next((at for at, file in enumerate(files) if file.endswith(_CUSTOM)), None)]

    @functools.cached_property
    def function(self) -> str:
        """The function of JAX's that the program called, if it was not an operator."""
        users = [at for at, (code, _) in enumerate(self.frames) if not source.is_plumbing(code.co_filename)]
        called = self.frames[users[-1] + 1 if users else 0 :]
        names = [code.co_name for code, _ in called if _LIBRARY.search(code.co_filename)]
        name = next((each for each in names if each[0] not in "_<" and each not in _OPERATORS), "")
        return _SPELLINGS.get(name, name)

    @property
    def name(self) -> str:
        return self.function or self.kernel

    @property
    def module(self) -> str | None:
        """Flax names a scope after each module. An einsum names one too."""
        return ".".join(each for each in self.scopes if "->" not in each) or None

    def place(self, *, outside_custom: bool = False) -> Place:
        frames = self.frames[: self.custom] if outside_custom else self.frames
        return Place.of((code, offset, {}) for code, offset in reversed(frames))

    def custom_name(self) -> str:
        """As it is spelled where the program calls it."""
        frame = self.place(outside_custom=True).stack[0]
        text = linecache.getline(frame.file, frame.line).encode()[frame.column or 0 :].decode(errors="replace")
        called = re.match(r"([\w.]+)\(", text) if frame.column is not None else None
        return called[1].rpartition(".")[2] if called else "a custom derivative"

    def mentions(self, *words: str) -> bool:
        return any(
            word in code.co_name.lower() + os.path.basename(code.co_filename)
            for code, _ in self.frames
            for word in words
        )


@functools.cache
def _tells(file: str) -> bool:
    is_library = _LIBRARY.search(file) is not None or f"{os.sep}optax{os.sep}" in file
    return is_library or file.endswith(_CUSTOM) or not source.is_hidden(file)
