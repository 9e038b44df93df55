"""Shows a weight as float64 without a copy. Each kernel that reads it gets one of its own, which is then freed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firstfault._integrations.torch.compat import tree_leaves, tree_map
from firstfault._integrations.torch.diagnose.kernels import kernel_of


class Widened(Tensor):
    """A read-only tensor that autograd and the program take for float64. Its values are those of `narrow_values`."""

    narrow_values: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor) -> Widened:
        """Wrap a tensor that has no history."""
        form = {"strides": values.stride(), "storage_offset": values.storage_offset(), "device": values.device}
        wide: Widened = Tensor._make_wrapper_subclass(cls, values.shape, dtype=torch.float64, **form)  # type: ignore[arg-type]
        wide.narrow_values = values
        return wide

    @classmethod
    def of_parameter(cls, parameter: Tensor) -> Widened:
        """Return a leaf that passes for a `Parameter`."""
        wide = cls(parameter.detach())
        wide.requires_grad, vars(wide)["_is_param"] = parameter.requires_grad, True
        return wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError("only a replay in float64 can read this tensor")


def with_narrow_values(run: Callable[[Any, Any], Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `run` with the values behind each widened argument. A view of one is widened too, and a write raises."""
    if not any(isinstance(item, Widened) for item in tree_leaves((args, kwargs))):
        return run(args, kwargs)
    kernel = kernel_of(func)
    bound = kernel.bind(args, kwargs)
    written = tree_leaves([bound[name] for name in (*kernel.written, *kernel.statistics(bound))])
    if any(isinstance(item, Widened) for item in written) or func is torch.ops.aten.view.dtype:
        raise NotImplementedError("a widened tensor has no memory of its own")
    result = run(*tree_map(lambda item: item.narrow_values if isinstance(item, Widened) else item, (args, kwargs)))
    return tree_map(Widened, result) if func.is_view and isinstance(args[0], Widened) else result
