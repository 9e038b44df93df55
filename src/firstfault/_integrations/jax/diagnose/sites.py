"""Says where an equation came from: the user's line, the function that was called there, and the pass."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
from types import CodeType
from typing import Any

from firstfault._base import source
from firstfault._base.source import Place
from firstfault._diagnosis.line_trace import SPELLINGS
from firstfault._diagnosis.search.recording import Site
from firstfault._integrations.jax.flow import differentiation

Frames = tuple[tuple[CodeType, int], ...]  # outermost first

# The folders of the functions that a user calls by name.
_LIBRARY = re.compile(r"/(jax/_src/(numpy|nn|scipy|ops|image)|optax/losses)/|/jax/_src/(random|lax/linalg)")
_OPERATORS = ("op", "meth", "wrapper", "wrapped", "deferring_binary_op")
_CUSTOM = f"{os.sep}custom_derivatives.py"
_KERNELS = {
    **{f"reduce_{name}": name for name in ("max", "min", "prod", "sum")},
    "add_any": "add",
    "convert_element_type": "cast",
    "conv_general_dilated": "conv",
    "dot_general": "matmul",
    "erf_inv": "erfinv",
    "integer_pow": "pow",
    "logistic": "sigmoid",
    "rem": "remainder",
    "scatter-add": "scatter_add",
    "select_n": "where",
}
_SPELLINGS = {**SPELLINGS, "rewriting_take": "index"}


class JaxSite(Site):
    """Stands for one equation. The outermost site has none, and stands for the call at `call_place`."""

    def __init__(self, call_place: Place, equation: Any = None, outer: JaxSite | None = None) -> None:
        self._call_place, self.equation, self.outer = call_place, equation, outer
        self.kind = "" if equation is None else equation.primitive.name
        self.kernel = _KERNELS.get(self.kind, self.kind)
        self._inner: dict[object, JaxSite] = {}
        self.differentiated = self.backward = False
        self.scopes: tuple[str, ...] = ()
        if outer is not None:
            parts = equation.source_info.name_stack.stack
            scopes = [part.name for part in parts if type(part).__name__ == "Scope"]
            inside, backward = differentiation(equation)
            self.differentiated = outer.differentiated or inside
            self.backward = (outer.backward or backward) and "rematted_computation" not in scopes
            self.scopes = (*outer.scopes, *(scope for scope in scopes if scope != "rematted_computation"))

    def inner(self, equation: Any) -> JaxSite:
        """Return the site of an equation inside this one."""
        if (site := self._inner.get(id(equation))) is None:
            site = self._inner[id(equation)] = JaxSite(self._call_place, equation, self)
        return site

    @functools.cached_property
    def frames(self) -> Frames:
        """Return the frames of the program and its libraries, without the machinery of JAX's transformations."""
        if self.outer is None:
            return ()
        traceback = self.equation.source_info.traceback
        own = reversed(list(zip(*traceback.raw_frames(), strict=True))) if traceback else ()
        return (*self.outer.frames, *(frame for frame in own if _is_relevant(frame[0].co_filename)))

    @functools.cached_property
    def line(self) -> Frames:
        """Return the frames that an operation has in common with those that compute its derivative."""
        return tuple(itertools.takewhile(lambda frame: not frame[0].co_filename.endswith(_CUSTOM), self.frames))

    @functools.cached_property
    def function(self) -> str:
        """Return the function of JAX's that the program called, or "" for an operator."""
        start = max((at for at, (_, file) in enumerate(self.callers, 1) if not source.is_internal(file)), default=0)
        names = [name for name, file in self.callers[start:] if _LIBRARY.search(file)]
        name = next((name for name in names if name[0] not in "_<" and name not in _OPERATORS), "")
        return _SPELLINGS.get(name, name)

    @property
    def name(self) -> str:
        return self.function or self.kernel

    @functools.cached_property
    def callers(self) -> list[tuple[str, str]]:
        return [(code.co_name, code.co_filename) for code, _ in self.frames]

    @functools.cached_property
    def custom_name(self) -> str | None:
        if self._custom_depth is None:
            return None
        frame = self.place(of_custom=True).stack[0]
        text = linecache.getline(frame.file, frame.line).encode()[frame.column or 0 :].decode(errors="replace")
        called = re.match(r"([\w.]+)\(", text) if frame.column is not None else None
        return called[1].rpartition(".")[2] if called else "a custom derivative"

    def place(self, *, of_custom: bool = False) -> Place:
        frames = self.frames[: self._custom_depth] if of_custom else self.frames
        return Place.of((code, offset, {}) for code, offset in reversed(frames)).inside(self._call_place)

    @property
    def _custom_depth(self) -> int | None:
        """Return the number of frames up to the user's call of a function with a derivative of its own."""
        calls = enumerate(itertools.pairwise(file for _, file in self.callers), 1)
        return next((at for at, (outer, inner) in calls if inner.endswith(_CUSTOM) and source.is_users(outer)), None)


@functools.cache
def _is_relevant(file: str) -> bool:
    is_library = _LIBRARY.search(file) is not None or f"{os.sep}optax{os.sep}" in file
    return is_library or file.endswith(_CUSTOM) or not source.is_hidden(file)
