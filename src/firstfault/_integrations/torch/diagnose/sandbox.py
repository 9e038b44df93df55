"""Puts back whatever a replay changes in the program's own objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from firstfault._base import debug
from firstfault._base.isolation import guard
from firstfault._diagnosis.randomness import HostState
from firstfault._integrations.torch import compat, generators, tensors
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.recorder import Recorder


class Sandbox(contextlib.ExitStack):
    """Restores, when it exits, all that its `keep_` methods were given."""

    def __init__(self) -> None:
        super().__init__()
        self._leaves: dict[int, Tensor] = {}
        self._saved: set[Any] = set()

    def __exit__(self, *error: Any) -> Any:
        if (watching := guard.current()) is not None:  # its values were noted later, so they are put back first
            watching.undo_log.undo()
        return super().__exit__(*error)

    def keep_random_state(self) -> None:
        """Save the states of Python's, NumPy's and PyTorch's generators."""
        self.callback(HostState.now().restore)
        self.enter_context(generators.restored())

    def keep_modules(self, roots: Iterable[torch.nn.Module]) -> None:
        """Save the attributes of these modules and their parts, and their tensors' version counters."""
        for module in {id(part): part for root in roots for part in root.modules()}.values():
            self._keep_attributes(vars(module))
            if (forward := compat.forward_without_graph(module)) is not None:  # a graph hides its operations
                vars(module)["forward"] = forward
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._keep_attributes(vars(tensor))  # Opacus keeps its per-sample gradients there
                if not torch.nn.parameter.is_lazy(tensor) and not tensor.is_inference():
                    # A graph that the program has yet to differentiate checks this counter.
                    self.enter_context(compat.preserve_version_counter(tensor))

    def _keep_attributes(self, attributes: dict[str, Any]) -> None:
        for container in (attributes, *attributes.values()):
            if isinstance(container, dict | list | set):
                contents = dict(container) if isinstance(container, dict) else [*container]
                self.callback(_tolerantly, _refill, container, contents)
            elif isinstance(container, torch.Generator):
                self.callback(container.set_state, container.get_state())

    def keep_values(self, tensor: Tensor) -> None:
        """Save a tensor's values, unless that has been done."""
        key = (tensors.address(tensor), tensor.data_ptr() if tensor.layout == torch.strided else 0, tensor.shape)
        if key not in self._saved:
            if (watching := guard.current()) is not None and tensor.is_cpu:
                watching.check_address(key[1])
            self._saved.add(key)
            self.callback(_tolerantly, _put_back, tensor.data, tensor.detach().clone())

    def set_gradient_aside(self, leaf: Tensor, *, clear: bool) -> None:
        """Save a leaf's gradient, and with `clear` remove it."""
        if id(leaf) not in self._leaves:
            self._leaves[id(leaf)] = leaf
            self.callback(setattr, leaf, "grad", leaf.grad)
            if clear:
                leaf.grad = None

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors whose gradients were set aside."""
        return list(self._leaves.values())


class Collective(RuntimeError):
    """Raised in place of an operation that would talk to other ranks."""


class GuardedRecorder(Recorder):
    """Copies memory that it did not allocate before it is written to, and talks to no other process."""

    def __init__(self, sandbox: Sandbox, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own: set[int] = set()
        self._sandbox = sandbox

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        if kernel.collective:
            raise Collective("a replay cannot take part in a collective operation")
        for target in targets:
            self._protect(target)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not targets and not func.is_view:
            shared = any(isinstance(arg, Tensor) and tensors.address(arg) == tensors.address(result) for arg in args)
            self.own.update(() if shared else [tensors.address(result)])
        return result

    def sanitize(self, tensor: Tensor) -> None:
        self._protect(tensor)
        super().sanitize(tensor)

    def _protect(self, tensor: Tensor) -> None:
        if tensors.address(tensor) not in self.own:
            self._sandbox.keep_values(tensor)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled kernels hide their operations. Asking costs an import, so only a program that has paid for it asks."""
    compiles = hasattr(torch.compiler, "set_stance") and "_dynamo" in vars(torch)
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield


def _put_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(values)


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) != _identities(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _tolerantly(action: Callable[..., object], *arguments: object) -> None:
    with debug.tolerate():
        action(*arguments)
