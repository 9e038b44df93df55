"""Defines the base of the drivers. Each framework has a module here, named after it, with a `Driver` class."""

import abc
import os
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.environment import Cuda
from firstfault._tools.doctor.references import Array

# With these, oneDNN rounds float32 factors on a CPU too.
_FAST_MATH = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "TF_SET_ONEDNN_FPMATH_MODE")


class Base(abc.ABC):
    """Runs checks in one framework."""

    version: str
    # Each operation of `references` but `adam`, as a function from the framework's tensors to one tensor.
    ops: ClassVar[dict[str, Callable[..., Any]]]
    device = "cpu"

    @abc.abstractmethod
    def devices(self) -> dict[str, str | None]:
        """Return the model of each device by its name, with "cpu" first."""

    @abc.abstractmethod
    def cuda(self) -> Cuda | None:
        """Return what the framework knows of its build and its GPUs, or None for a build without CUDA."""

    @abc.abstractmethod
    def tensor(self, values: Array, precision: str) -> Any:
        """Copy values to the device, in this precision."""

    @abc.abstractmethod
    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        """Return the function's result on this device, and the gradient of each operand."""

    @abc.abstractmethod
    def adam(self, case: Case) -> list[Array]:
        """Return the weights and both moments after one step of Adam."""

    def tensors(self, case: Case) -> list[Any]:
        """Copy a check's gradient and then its operands to the device."""
        return [self.tensor(values, case.precision) for values in (case.gradient, *case.operands)]

    def arrays(self, *tensors: Any) -> list[Array]:
        """Copy results back, as float64."""
        return [np.asarray(tensor).astype(np.float64) for tensor in tensors]

    def use(self, device: str) -> None:
        """Select the device for the checks that follow."""
        self.device = device

    def products(self) -> str:
        """Return the narrowest precision to which a sound device may round the factors of a float32 product."""
        if any(os.environ.get(name, "").upper() not in ("", "STRICT") for name in _FAST_MATH):
            return "bfloat16"
        kind = self.device.partition(":")[0]
        return "float32" if kind == "cpu" else "bfloat16" if kind == "tpu" else "tfloat32"

    def run(self, case: Case) -> list[Array]:
        """Run one check, and return what the reference returns."""
        return self.adam(case) if case.op == "adam" else self.differentiate(self.ops[case.op], case)
