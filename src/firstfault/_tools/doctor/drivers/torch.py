"""Runs the checks in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.drivers import Base
from firstfault._tools.doctor.environment import Cuda, version_of
from firstfault._tools.doctor.references import ADAM_EPS, BETA1, BETA2, NORM_EPS, RATE, STEP, Array


def _on_planes(function: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return function(x.permute(0, 3, 1, 2).contiguous(), *arguments, **options).permute(0, 2, 3, 1)


class Driver(Base):
    """Calls the kernels that PyTorch's modules call, in its own layout of images."""

    version = str(torch.__version__)

    def devices(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {"cpu": None}
        for kind in ("cuda", "xpu"):
            if (module := getattr(torch, kind, None)) is not None and module.is_available():
                found |= {f"{kind}:{index}": module.get_device_name(index) for index in range(module.device_count())}
        return found

    def cuda(self) -> Cuda | None:
        if torch.version.cuda is None:
            return None
        cuda = Cuda(version_of(torch.version.cuda), architectures=torch.cuda.get_arch_list())
        if self.device.startswith("cuda"):
            cuda.capability = torch.cuda.get_device_capability(self.device)
        if (cudnn := getattr(torch._C, "_cudnn", None)) is not None:
            cuda.cudnn_built = tuple(cudnn.getCompileVersion()[:2])
        return cuda

    def use(self, device: str) -> None:
        super().use(device)
        if device.startswith("cuda"):
            torch.cuda.set_device(device)

    # Values travel as lists, which works even if this PyTorch was built for another NumPy.
    def tensor(self, values: Array, precision: str) -> Tensor:
        """Copy values to the device, in this precision."""
        return torch.tensor(values.tolist(), dtype=getattr(torch, precision)).to(self.device)

    def array(self, tensor: Tensor) -> Array:
        """Copy a result back, as float64."""
        return np.array(tensor.tolist(), np.float64)

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        operands = [self.tensor(values, case.precision).requires_grad_() for values in case.operands]
        result = function(*operands)
        gradients = torch.autograd.grad(result, operands, self.tensor(case.gradient, case.precision))
        return [self.array(tensor) for tensor in (result, *gradients)]

    def adam(self, case: Case) -> list[Array]:
        gradient, weights, mean, square = (
            self.tensor(values, case.precision) for values in (case.gradient, *case.operands)
        )
        # What Adam.step calls. The class would import the compiler, which takes seconds.
        adam(
            [torch.nn.Parameter(weights, requires_grad=False)],
            [gradient],
            [mean],
            [square],
            [],
            [torch.tensor(STEP - 1.0)],
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=RATE,
            weight_decay=0.0,
            eps=ADAM_EPS,
            maximize=False,
        )
        return [self.array(tensor) for tensor in (weights, mean, square)]

    def convolution(self, x: Tensor, w: Tensor) -> Tensor:
        """Convolve NHWC images with HWIO filters, keeping their size."""
        return _on_planes(functional.conv2d, x, w.permute(3, 2, 0, 1).contiguous(), padding=1)

    def max_pool(self, x: Tensor) -> Tensor:
        """Take the maximum of each 2 by 2 window."""
        return _on_planes(functional.max_pool2d, x, 2)

    def avg_pool(self, x: Tensor) -> Tensor:
        """Take the mean of each 2 by 2 window."""
        return _on_planes(functional.avg_pool2d, x, 2)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiply two matrices."""
        return a @ b

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Normalize each channel over the batch."""
        return _on_planes(functional.batch_norm, x, None, None, scale, shift, training=True, eps=NORM_EPS)

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Normalize each row."""
        return functional.layer_norm(x, scale.shape, scale, shift, NORM_EPS)

    def softmax(self, x: Tensor) -> Tensor:
        """Take the softmax of each row."""
        return torch.softmax(x, -1)

    def lstm(self, x: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
        """Run the fused LSTM."""
        state = x.new_zeros(1, len(x), len(u))
        weights = [w.T.contiguous(), u.T.contiguous(), bias, torch.zeros_like(bias)]
        # As nn.LSTM calls it: with biases, one layer, no dropout, in training, one direction, batch first.
        return torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, True)[0]
