"""Runs the checks in PyTorch."""

from collections.abc import Callable
from typing import Any, ClassVar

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


def _lstm(x: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    state = x.new_zeros(1, len(x), len(u))
    weights = [w.T.contiguous(), u.T.contiguous(), bias, torch.zeros_like(bias)]
    # As nn.LSTM calls it: with biases, one layer, no dropout, in training, one direction, batch first.
    return torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, True)[0]


class Driver(Base):
    """Calls the kernels that PyTorch's modules call, in its own layout of images."""

    version = str(torch.__version__)
    ops: ClassVar = {
        "convolution": lambda x, w: _on_planes(functional.conv2d, x, w.permute(3, 2, 0, 1).contiguous(), padding=1),
        "max_pool": lambda x: _on_planes(functional.max_pool2d, x, 2),
        "avg_pool": lambda x: _on_planes(functional.avg_pool2d, x, 2),
        "matmul": torch.matmul,
        "batch_norm": lambda x, *affine: _on_planes(functional.batch_norm, x, None, None, *affine, True, eps=NORM_EPS),
        "layer_norm": lambda x, scale, shift: functional.layer_norm(x, scale.shape, scale, shift, NORM_EPS),
        "softmax": lambda x: torch.softmax(x, -1),
        "lstm": _lstm,
    }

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
        return torch.tensor(values.tolist(), dtype=getattr(torch, precision)).to(self.device)

    def arrays(self, *tensors: Tensor) -> list[Array]:
        return super().arrays(*(tensor.tolist() for tensor in tensors))

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        gradient, *operands = self.tensors(case)
        result = function(*(operand.requires_grad_() for operand in operands))
        return self.arrays(result, *torch.autograd.grad(result, operands, gradient))

    def adam(self, case: Case) -> list[Array]:
        gradient, weights, mean, square = self.tensors(case)
        # What Adam.step calls. The class would import the compiler, which takes seconds.
        parameters: list[Tensor] = [torch.nn.Parameter(weights, requires_grad=False)]
        settings: dict[str, Any] = {"lr": RATE, "beta1": BETA1, "beta2": BETA2, "eps": ADAM_EPS, "weight_decay": 0.0}
        steps = [torch.tensor(STEP - 1.0)]
        adam(parameters, [gradient], [mean], [square], [], steps, amsgrad=False, maximize=False, **settings)
        return self.arrays(weights, mean, square)
