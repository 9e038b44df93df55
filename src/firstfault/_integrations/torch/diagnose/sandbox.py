"""Whatever a replay changes in the program's own objects is put back when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from firstfault._base.isolation import guard
from firstfault._diagnosis.randomness import HostState
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.recorder import Key, Recorder


def generators() -> list[torch.Generator]:
    """In the order in which the tape keeps their states."""
    devices = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *devices]


class Sandbox(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._leaves: dict[int, Tensor] = {}
        self._saved: set[Any] = set()

    def __exit__(self, *error: Any) -> Any:
        if (watching := guard.current()) is not None:  # its values were noted later, so they are put back first
            watching.undo_log.undo()
        return super().__exit__(*error)

    def keep_random_state(self) -> None:
        self.callback(HostState.now().restore)
        for generator in generators():
            self.callback(generator.set_state, generator.get_state())

    def keep_modules(self, roots: Iterable[torch.nn.Module]) -> None:
        for module in {id(each): each for root in roots for each in root.modules()}.values():
            self._keep_attributes(vars(module))
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if not torch.nn.parameter.is_lazy(tensor) and not tensor.is_inference():
                    # A graph that the program has yet to differentiate checks this counter.
                    self.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))  # type: ignore[attr-defined]

    def _keep_attributes(self, attributes: dict[str, Any]) -> None:
        for container in (attributes, *attributes.values()):
            if isinstance(container, dict | list | set):
                self.callback(
                    _quietly, _refill, container, dict(container) if isinstance(container, dict) else [*container]
                )
            elif isinstance(container, torch.Generator):
                self.callback(container.set_state, container.get_state())

    def keep_values(self, tensor: Tensor) -> None:
        key = (tensors.address(tensor), tensor.data_ptr() if tensor.layout == torch.strided else 0, tensor.shape)
        if key not in self._saved:
            if (watching := guard.current()) is not None and tensor.is_cpu:
                watching.check_address(key[1])
            self._saved.add(key)
            self.callback(_quietly, tensor.data.copy_, tensor.detach().clone())

    def set_gradient_aside(self, leaf: Tensor, *, clear: bool) -> None:
        if id(leaf) not in self._leaves:
            self._leaves[id(leaf)] = leaf
            self.callback(setattr, leaf, "grad", leaf.grad)
            if clear:
                leaf.grad = None

    @property
    def leaves(self) -> list[Tensor]:
        return list(self._leaves.values())


class Collective(RuntimeError):
    pass


class GuardedRecorder(Recorder):
    """Copies memory that it did not allocate before it is written to, and talks to no other process."""

    def __init__(
        self,
        sandbox: Sandbox,
        sanitized: Collection[Key] = (),
        kept: Collection[Key] | None = (),
        *,
        places: bool = True,
    ) -> None:
        super().__init__(sanitized, kept, places=places)
        self.own: set[int] = set()
        self._sandbox = sandbox

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        if kernel.collective:
            raise Collective("a replay cannot take part in a collective operation")
        for target in targets:
            self._protect(target)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not targets and not func.is_view:
            shared = any(isinstance(each, Tensor) and tensors.address(each) == tensors.address(result) for each in args)
            self.own.update(() if shared else [tensors.address(result)])
        return result

    def heal(self, tensor: Tensor) -> None:
        self._protect(tensor)
        super().heal(tensor)

    def _protect(self, tensor: Tensor) -> None:
        if tensors.address(tensor) not in self.own:
            self._sandbox.keep_values(tensor)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled kernels hide their operations. Asking costs an import, so only a program that has paid for it asks."""
    compiles = hasattr(torch.compiler, "set_stance") and "_dynamo" in vars(torch)
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) != _identities(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _quietly(action: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(Exception):
        action(*arguments)
