"""Describes each of PyTorch's kernels, for the walk from a symptom back to its origin."""

from __future__ import annotations

import functools
from typing import Any

import torch

_KEEPS_MASKS = """
    clone to_copy copy cat stack index index_select index_put index_put_impl index_fill index_copy gather scatter take
    masked_fill masked_scatter masked_select where fill full full_like new_full scalar_tensor lift_fresh lift_fresh_copy
    triu tril diag_embed fill_diagonal constant_pad_nd repeat flip roll unsafe_view unsafe_split slice_scatter
    select_scatter embedding add sub rsub neg abs mul div addmm baddbmm cumsum cummax cummin sort topk max min amax amin
    maximum minimum clamp clamp_min clamp_max log_softmax logsumexp logaddexp logcumsumexp max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d scatter_reduce
"""
_SELECTS = """
    where masked_fill masked_select masked_scatter index index_select index_put index_put_impl gather nan_to_num nansum
    slice select
"""
# They replace what `self` held, or read only its shape.
_IGNORES_SELF = """
    copy fill zero normal uniform random exponential cauchy log_normal geometric resize empty_like zeros_like ones_like
    full_like rand_like randn_like randint_like new_empty new_empty_strided new_zeros new_ones new_full
"""
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Kernel:
    """Describes what an operator overload reads and writes, and how it treats masks and bad values."""

    def __init__(self, function: Any) -> None:
        namespace, _, name = function._schema.name.partition("::")
        self.name = name = name.strip("_").removeprefix("foreach_").removeprefix("linalg_").removeprefix("special_")
        arguments, reshapes = function._schema.arguments, torch.Tag.inplace_view in function.tags
        self._defaults = {given.name: given.default_value for given in arguments}
        written = {given.name for given in arguments if given.alias_info is not None and given.alias_info.is_write}
        self.written = set() if reshapes else written
        self.unread = {given.name for given in arguments if given.kwarg_only and given.name in written}
        self.unread |= {"self"} if name in _IGNORES_SELF.split() else set()
        self.moves = function.is_view or reshapes or name in ("clone", "to_copy", "unsafe_view")
        self.draws = torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name
        self.collective = "c10d" in namespace
        self.graph_flags = {
            "keeps_masks": function.is_view or reshapes or name in _KEEPS_MASKS.split(),
            "selects": name in _SELECTS.split(),
            "scratch_outputs": ("ctc_loss" in name or "attention" in name) and "backward" not in name,
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call by name, with their defaults."""
        bound = {name: kwargs.get(name, default) for name, default in self._defaults.items()}
        bound.update(zip(bound, args, strict=False))
        return bound

    def statistics(self, bound: dict[str, Any]) -> tuple[str, ...]:
        """Return the arguments that a batch norm in training writes undeclared, and does not read."""
        trains = "running_var" in bound and bound.get("training", bound.get("train", "no_" not in self.name))
        return _RUNNING_STATISTICS if trains else ()


kernel_of = functools.cache(Kernel)
