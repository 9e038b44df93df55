"""One module per framework, named after it. Each defines a `Driver` on the class below."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable
from typing import Any

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.environment import Cuda
from firstfault._tools.doctor.references import Array

# With these, oneDNN rounds float32 factors on a CPU too.
_FAST_MATH = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "TF_SET_ONEDNN_FPMATH_MODE")


class Base(abc.ABC):
    """A driver also has a method for each operation but `adam`, which maps the framework's tensors to one tensor."""

    version: str
    device = "cpu"

    @abc.abstractmethod
    def devices(self) -> dict[str, str | None]:
        """The model of each device by its name, with "cpu" first."""

    @abc.abstractmethod
    def cuda(self) -> Cuda | None:
        """What the framework knows of its build and its GPUs. None for a build without CUDA."""

    @abc.abstractmethod
    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        """The function's result on this device, and the gradient of each operand."""

    @abc.abstractmethod
    def adam(self, case: Case) -> list[Array]: ...

    def use(self, device: str) -> None:
        self.device = device

    def products(self) -> str:
        """The narrowest precision to which a sound device may round the factors of a float32 product."""
        if any(os.environ.get(name, "").upper() not in ("", "STRICT") for name in _FAST_MATH):
            return "bfloat16"
        kind = self.device.partition(":")[0]
        return "float32" if kind == "cpu" else "bfloat16" if kind == "tpu" else "tfloat32"

    def run(self, case: Case) -> list[Array]:
        return self.adam(case) if case.op == "adam" else self.differentiate(getattr(self, case.op), case)
