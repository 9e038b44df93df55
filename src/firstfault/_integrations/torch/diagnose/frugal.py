"""Keeps a replay from holding a second set of gradients, or activations that no backward pass will read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn

import torch
from torch import Tensor

from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.diagnose.plan import Plan, Sign
from firstfault._integrations.torch.diagnose.sandbox import Sandbox
from firstfault._integrations.torch.diagnose.widened import Widened
from firstfault._native import Kind, Trait

LEAST_BYTES = 64 << 10  # a smaller weight is not worth saving memory on
_CANNOT_OVERFLOW = 2**-12  # of its dtype's range: a gradient below this makes no sum overflow


def is_large(tensor: Tensor) -> bool:
    """Return whether this is an ordinary floating-point tensor that is worth saving memory on."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter, Widened) and tensor.layout == torch.strided
    return is_plain and not tensor.is_nested and tensor.is_floating_point() and tensor.nbytes >= LEAST_BYTES


def only_accumulates(plan: Plan) -> bool:
    """Return whether nothing in the plan, neither a call nor a hook, can read a gradient once it has been stored."""
    if any(call.from_gradient or call.updates or call.kind == Kind.compound.name for call in plan.calls):
        return False
    modules = [part for root in plan.modules() for part in root.modules()]
    weights = [*plan.parameters, *(weight for module in modules for weight in module.parameters(recurse=False))]
    return not (
        any(call.traits & (Trait.GETS_GRADIENT | Trait.SETS_GRADIENT) for call in plan.calls)
        or any(module._backward_hooks or module._backward_pre_hooks for module in modules)
        or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    )


def drop_gradients(sandbox: Sandbox, leaves: Iterable[Tensor], read: Callable[[Tensor, Tensor], object]) -> None:
    """Until the sandbox exits, give each large gradient to `read` with its leaf as soon as it is stored, and free it.

    One that is finite and huge stays, as a later pass may make it overflow.
    """

    def stored(leaf: Tensor) -> None:
        with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
            if (gradient := leaf.grad) is None or not is_large(gradient):
                return
            if not tensors.norms_of([gradient])[0] > torch.finfo(gradient.dtype).max * _CANNOT_OVERFLOW:
                read(leaf, gradient)
                leaf.grad = None

    for leaf in leaves:
        if leaf.requires_grad and leaf.is_leaf and is_large(leaf) and not leaf._post_accumulate_grad_hooks:
            sandbox.enter_context(leaf.register_post_accumulate_grad_hook(stored))


def needs_no_graph(plan: Plan) -> bool:
    """Return whether no call of the plan is known to differentiate. A module may still do so."""
    return not plan.error and not any(
        call.traits & (Trait.BACKWARD | Trait.DIFFERENTIATES) or call.kind == Kind.compound.name
        for call in plan.calls[: -1 if plan.sign is Sign.INPUT else None]
    )


def halves_of_batch(plan: Plan) -> list[dict[int, Tensor]]:
    """Return the substitutes that leave each half of the batch, or none if its tensors have no length in common."""
    held = [given.value for given in plan.held() if given.batch and given.value is not None]
    lengths = {len(t) if t.layout == torch.strided and not t.is_nested and t.dim() else 0 for t in held}
    middle = lengths.pop() // 2 if len(lengths) == 1 else 0
    halves = (slice(middle), slice(middle, None)) if middle else ()
    return [{id(tensor): tensor.detach()[rows] for tensor in held} for rows in halves]


class DroppedActivations(torch.autograd.graph.saved_tensors_hooks):
    """Saves nothing for a backward pass. If one comes after all, it fails, and `were_needed` is set."""

    def __init__(self) -> None:
        super().__init__(lambda tensor: None, self._refuse)
        self.were_needed = False

    def _refuse(self, nothing: None) -> NoReturn:
        self.were_needed = True
        raise RuntimeError("this replay kept no activations")
