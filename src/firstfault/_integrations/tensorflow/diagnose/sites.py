"""Says where an operation came from: the user's line, the function that was called there, the layer and the pass."""

from __future__ import annotations

import functools
import linecache
import re
from typing import Any

import tensorflow as tf

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._base.source import Place
from firstfault._diagnosis.line_trace import SPELLINGS
from firstfault._diagnosis.search.recording import Site
from firstfault._integrations.tensorflow import functions, kernels
from firstfault._integrations.tensorflow.compat import ops
from firstfault._integrations.tensorflow.tape import Entry, Tape

# The files of the functions that a user calls by name.
_LIBRARY = re.compile(
    r"/tensorflow/python/ops/(?!weak_tensor|resource_var|variables|custom_grad|cond|while|control_flow|tensor_math)"
    r"|/keras/src/(ops/(?!operation|function)|losses/losses|activations/)|/tf_keras/src/(losses|backend|activations)"
)
_MACHINERY = ("wrapper", "call", "decorated", "convert_to_tensor", "compute_output_spec", "cond", "while_loop", "rnn")
_DIFFERENTIATES = ("imperative_grad", "_GradientsHelper")
_CUSTOM = ("tape_grad_fn", "actual_grad_fn")
_SPELLINGS = {
    **SPELLINGS,
    **dict.fromkeys(("truediv", "real_div"), "div"),
    **dict.fromkeys(("mat_mul", "batch_mat_mul"), "matmul"),
    **dict.fromkeys(("add_n", "bias_add"), "add"),
    "select": "where",
    "strided_slice": "index",
}
_KERNELS = {
    "inv": "reciprocal",
    "floor_mod": "remainder",
    "l2_loss": "norm",
    "squared_difference": "mse_loss",
    "fused_batch_norm": "batch_norm",
    "self_adjoint_eig": "eigh",
    "matrix_inverse": "inv",
    "euclidean_norm": "norm",
    "matrix_determinant": "det",
    "assign_add_variable_op": "add",
    "assign_sub_variable_op": "sub",
    "unsorted_segment_sum": "scatter_add",
    "segment_sum": "scatter_add",
    "log_matrix_determinant": "slogdet",
}


class TapeSite(Site):
    """Stands for an entry of the tape, or for the operation `op` inside the function that the entry called."""

    def __init__(self, tape: Tape, entry: Entry, op: Any = None, outer: TapeSite | None = None) -> None:
        self.tape, self.entry, self.op, self.outer = tape, entry, op, outer
        is_call = op is None and not isinstance(entry.kind, str | bytes)
        self.kind = op.type if op is not None else "Call" if is_call else tf.compat.as_str(entry.kind)
        self.kernel = _kernel_of(self.kind)
        self.count = len(entry.outputs if op is None else op.outputs)
        self._inner: dict[object, TapeSite] = {}

    def inner(self, op: Any) -> TapeSite:
        """Return the site of an operation inside this one."""
        return self._inner.get(op) or self._inner.setdefault(op, TapeSite(self.tape, self.entry, op, self))

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Return the operation's attributes by name."""
        if self.op is not None:
            return kernels.settings_of(self.op)
        attrs = self.entry.attrs or ()
        return {name: value for name, value in zip(attrs[::2], attrs[1::2], strict=True) if value is not None}

    @functools.cached_property
    def constant(self) -> Any:
        """Return the tensor of a `Const` operation."""
        return kernels.constant_of(self.op)

    def run(self, inputs: list[Any], **changes: Any) -> list[Any]:
        """Run the operation's kernel on these tensors, with changes to its attributes."""
        return kernels.run(self.kind, inputs, self.settings | changes, self.count)

    @functools.cached_property
    def frames(self) -> list[Frame]:
        """Return the frames, outermost first and with the framework's own."""
        if self.outer is None:
            return [source.frame_at(code, offset) for code, offset, _ in reversed(self.entry.stack.frames())]
        traced = [Frame(frame.name, frame.filename, frame.lineno) for frame in self.op.traceback or ()]
        starts = [at for at, frame in enumerate(traced) if frame.function == "func_graph_from_py_func"]
        # The gradient of a function that an eager tape has called is built in another way.
        starts = starts or [at for at, frame in enumerate(traced) if frame.function == "_GradientsHelper"]
        return [*self.outer.frames, *traced[starts[-1] if starts else len(traced) :]]

    @functools.cached_property
    def backward(self) -> bool:
        if self.outer is None:
            return any(code.co_name in _DIFFERENTIATES for code, _, _ in self.entry.stack.frames())
        if self.outer.backward or functions.is_backward(self.op.name):
            return True
        # Sums of gradients and custom gradients have ordinary names.
        return self.op.graph in functions.marks and any(frame.name in _DIFFERENTIATES for frame in self.op.traceback)

    @functools.cached_property
    def differentiates(self) -> frozenset[str]:
        """Return the kinds of operation whose gradient this may be part of."""
        known = _gradient_functions()
        start = max((at for at, frame in enumerate(self.frames) if frame.function in _DIFFERENTIATES), default=0)
        return next((known[caller] for caller in self.callers[start:] if caller in known), frozenset())

    @functools.cached_property
    def callers(self) -> list[tuple[str, str]]:
        return [(frame.function, frame.file) for frame in self.frames]

    @functools.cached_property
    def custom_name(self) -> str | None:
        if not (starts := [at for at, frame in enumerate(self.frames) if frame.function in _CUSTOM]):
            return None
        frame = next((frame for frame in self.frames[starts[-1] :] if not source.is_internal(frame.file)), None)
        lines = linecache.getlines(frame.file)[: frame.line] if frame else []
        decorated = re.findall(r"custom_gradient\s+def (\w+)", "".join(lines))
        return decorated[-1] if decorated else "a custom function"

    def forward_name(self) -> str | None:
        return _kernel_of(min(self.differentiates, key=len)) if self.differentiates else None

    @functools.cached_property
    def name(self) -> str:
        start = max((at for at, frame in enumerate(self.frames, 1) if _is_callers(frame)), default=0)
        called = (frame.function for frame in self.frames[start:] if _LIBRARY.search(frame.file))
        name = next((name for name in called if name[0] not in "_<" and name not in _MACHINERY), "")
        return _spelled(name.removeprefix("reduce_").removesuffix("_wrapper")) or self.kernel

    @property
    def scopes(self) -> list[str]:
        """Return the name scopes around the operation, outermost first."""
        if self.outer is None:
            return self.entry.scope.split("/")
        own = self.op.name.split("/")[:-1]
        return own if own and own[0] in self.outer.scopes else [*self.outer.scopes, *own]

    def place(self, *, of_custom: bool = False) -> Place:
        stack: list[Frame] = []
        inside_branch = False
        for frame in self.frames:
            inside_branch |= "control_flow" in frame.file
            if not source.is_hidden(frame.file) and "__autograph_generated" not in frame.file:
                if inside_branch and stack and (stack[0].function, stack[0].file) == (frame.function, frame.file):
                    del stack[0]  # AutoGraph made a function of the body of an `if` or a loop
                stack.insert(0, frame)
                inside_branch = False
        return Place(stack, self.tape.place_of(self.entry).context)


def _is_callers(frame: Frame) -> bool:
    return not source.is_internal(frame.file) or (frame.function == "call" and "/layers/" in frame.file)


@functools.cache
def _kernel_of(kind: str) -> str:
    """Return the name by which the engine's rules know an operation."""
    name = _spelled(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])|(?<=L2)", "_", kind).lower())
    return _KERNELS.get(name, re.sub(r"_grad$", "_backward", name))


def _spelled(name: str) -> str:
    name = re.sub(r"_v\d$", "", name)
    return _SPELLINGS.get(name, name)


@functools.cache
def _gradient_functions() -> dict[tuple[str, str], frozenset[str]]:
    known: dict[tuple[str, str], frozenset[str]] = {}
    for kind in ops._gradient_registry.list():
        if (code := getattr(ops._gradient_registry.lookup(kind), "__code__", None)) is not None:
            key = (code.co_name, code.co_filename)
            known[key] = known.get(key, frozenset()) | {kind}
    return known
