"""Knows the program's variables by their handles, and the role of each."""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from firstfault import _native
from firstfault._diagnosis.search.symptom import holds_squares
from firstfault._integrations.tensorflow import tensors

_STATISTIC = re.compile(r"(moving|running)_(mean|var|variance|stddev)$")
_COUNTER = re.compile(r"(^|/)(iter|iteration)$")  # an optimizer's count of its updates
_LOSS_SCALE = re.compile(r"(^|/)(dynamic_scale|current_loss_scale)$")
_LEAST_TABLE_BYTES = 256 << 10  # a smaller variable is as cheap to read whole as by rows

known: dict[int, Variable] = {}  # by the id that TensorFlow gives the handle
_device_numbers = {tensors.HOST: 0}


class Variable(_native.TfVariable):
    """Describes a variable. It holds neither the variable nor its handle, so what the program deletes is freed."""

    def __init__(self, variable: Any) -> None:
        super().__init__()
        handle = variable._handle
        self.key, self.handle = handle._id, weakref.ref(handle, functools.partial(known.pop, handle._id))
        self.name: str = str(variable._handle_name).removesuffix(":0")
        self.dtype, self.shape = variable._dtype, variable._shape
        self.device_number = _device_numbers.setdefault(handle.device, len(_device_numbers))
        self.enum, self.is_float = self.dtype.as_datatype_enum, self.dtype.is_floating
        self.is_scalar = not self.shape.rank
        self.size: int = (self.shape.num_elements() or 0) * self.dtype.size if self.dtype.is_numeric else 0
        if self.size >= _LEAST_TABLE_BYTES and tensors.is_on_host(handle.device):
            self.table_shape = self.shape.as_list()
        self.trainable: bool = variable._trainable
        self.squares = not self.trainable and holds_squares(self.name)  # it may not be negative
        self.is_statistic = not self.trainable and _STATISTIC.search(self.name) is not None
        self.is_counter = bool(self.dtype.is_integer and self.shape.rank == 0 and _COUNTER.search(self.name))
        self.is_loss_scale = _LOSS_SCALE.search(self.name) is not None
        # For a function traced before the watching began. A running total is a nameless scalar, and `trainable`.
        is_total = self.shape.rank == 0 and self.name.startswith("Variable")
        self.looks_trained = self.trainable and self.is_float and not is_total

    def read(self) -> Any:
        """Return its present value, or None if the program has deleted it."""
        handle = self.handle()
        return None if handle is None else tensors.run("ReadVariableOp", [handle], ("dtype", self.enum))[0]

    def assign(self, value: Any) -> None:
        """Write a value, unless the program has deleted the variable."""
        if (handle := self.handle()) is not None:
            tensors.assign(handle, value)
            self.forget()


def notice(variable: Any) -> Variable | None:
    """Return the `Variable` for one of TensorFlow's, or None if it has no eager handle of its own."""
    handle = getattr(variable, "_handle", None)
    if handle is None or not tensors.is_tensor(handle):
        return None
    if (found := known.get(handle._id)) is None and hasattr(variable, "_handle_name") and not handle.is_packed:
        found = known[handle._id] = Variable(variable)
    return found
