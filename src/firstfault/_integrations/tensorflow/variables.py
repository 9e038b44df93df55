"""The program's variables, known by their handles, and the part that each plays."""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from firstfault._diagnosis.search.symptom import holds_squares
from firstfault._integrations.tensorflow import tensors

_STATISTIC = re.compile(r"(moving|running)_(mean|var|variance|stddev)$")
_COUNTER = re.compile(r"(^|/)(iter|iteration)$")
_LOSS_SCALE = re.compile(r"(^|/)(dynamic_scale|current_loss_scale)$")

known: dict[int, Variable] = {}  # by the id that TensorFlow gives the handle


class Variable:
    """It holds neither the variable nor its handle, so what the program deletes is freed."""

    def __init__(self, variable: Any) -> None:
        handle = variable._handle
        self.key: int = handle._id
        self.name: str = str(variable._handle_name).removesuffix(":0")
        self.dtype, self.shape, self.device = variable._dtype, variable._shape, handle.device
        self.enum: int = self.dtype.as_datatype_enum
        self.is_float: bool = self.dtype.is_floating
        self.trainable: bool = variable._trainable
        self.is_parameter = False  # a gradient has been taken with respect to it
        self.handle = weakref.ref(handle, functools.partial(known.pop, self.key))

    @functools.cached_property
    def squares(self) -> bool:
        """It may not be negative."""
        return not self.trainable and holds_squares(self.name)

    @functools.cached_property
    def is_statistic(self) -> bool:
        return not self.trainable and _STATISTIC.search(self.name) is not None

    @functools.cached_property
    def is_counter(self) -> bool:
        """An optimizer's count of its updates."""
        return bool(self.dtype.is_integer and self.shape.rank == 0 and _COUNTER.search(self.name))

    @functools.cached_property
    def is_loss_scale(self) -> bool:
        return _LOSS_SCALE.search(self.name) is not None

    @property
    def looks_trained(self) -> bool:
        """For a function traced before the watching began. A running total is a nameless scalar, and `trainable`."""
        return self.trainable and self.is_float and (self.shape.rank != 0 or not self.name.startswith("Variable"))

    def read(self, handle: Any) -> Any:
        return tensors.run("ReadVariableOp", [handle], ("dtype", self.enum))[0]


def notice(variable: Any) -> Variable | None:
    handle = getattr(variable, "_handle", None)
    if not tensors.is_tensor(handle) or handle is None:
        return None
    if (found := known.get(handle._id)) is None and hasattr(variable, "_handle_name") and not handle.is_packed:
        found = known[handle._id] = Variable(variable)
    return found
