"""Tells an exception that the data causes from one that follows from how well the model does on it.

A failed test of the accuracy, or a mistake in code that runs at a new best loss, also goes away with other samples.
Unlike a bad sample's exception, it comes and goes with the weights.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook

_MODELS = 4


def depends_on_weights(bad: Callable[[], bool | None], good: Callable[[], bool | None]) -> bool:
    """Return whether a model with other weights passes the `bad` trial, or fails the `good` one.

    A trial returns True if the exception comes, False if none does, and None if another does.
    """
    for seed in range(_MODELS):
        with _random_signs(seed):
            if bad() is False or good() is True:
                return True
    return False


@contextlib.contextmanager
def _random_signs(seed: int) -> Iterator[None]:
    """Give the output of each layer with weights random signs. Its shape, its zeros and its outliers stay."""
    thread, generator = threading.get_ident(), torch.Generator().manual_seed(seed)

    def hook(module: Module, inputs: Any, output: Any) -> Any:
        is_layer = not any(True for _ in module.children()) and any(True for _ in module.parameters())
        if threading.get_ident() != thread or not is_layer or type(output) is not torch.Tensor:
            return None
        if not output.is_floating_point() or output.layout != torch.strided or output.is_nested:
            return None
        flipped = torch.rand(output.shape, generator=generator, device="cpu") < 0.5
        return torch.where(flipped.to(output.device), -output, output)

    with register_module_forward_hook(hook):
        yield
