"""Says how the tape treats each PyTorch function, and what its user would call it."""

from __future__ import annotations

from typing import Any

from firstfault._native import Trait

_IGNORED = """
    size dim ndimension numel nelement stride storage_offset element_size untyped_storage storage get_device
    is_contiguous is_floating_point is_complex is_pinned is_shared is_inference is_signed is_conj is_neg has_names
    retain_grad record_stream share_memory_ set_grad_enabled device
    _set_grad_enabled _parse_to _has_compatible_shallow_copy_type _record_function_enter_new _record_function_exit
    _record_function_enter result_type __len__ __hash__ __dir__ __deepcopy__ __reduce_ex__ __setstate__ __dlpack__
    __dlpack_device__ __array_wrap__ __contains__ _is_view _typed_storage module_load
"""
_ALIASES = """
    detach view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose permute narrow select
    expand expand_as diagonal unbind split chunk ravel __getitem__ data T mT real imag
"""
_RANDOM = """
    rand_like randn_like randint_like normal normal_ bernoulli bernoulli_ multinomial poisson binomial uniform_ random_
    exponential_ cauchy_ log_normal_ geometric_ _standard_gamma _sample_dirichlet gumbel_softmax rrelu rrelu_ dropout
    dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout scaled_dot_product_attention
    multi_head_attention_forward fractional_max_pool2d fractional_max_pool3d svd_lowrank pca_lowrank lobpcg
"""
_IN_PLACE = """
    __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__
"""
_MOVES = """
    clone copy_ to type type_as float double half bfloat16 cpu contiguous cat concat as_tensor tensor __setitem__
    mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __itruediv__ __idiv__
"""
_ALLOCATES = """
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full
    full_like new_full
"""
_DIVIDES = """
    div div_ divide divide_ true_divide true_divide_ __truediv__ __itruediv__ __idiv__ addcdiv addcdiv_ _foreach_div
    _foreach_div_ _foreach_addcdiv _foreach_addcdiv_
"""
_BY_NAME = {
    Trait.IGNORED: _IGNORED,
    Trait.ALIASES: _ALIASES,
    Trait.RANDOM: _RANDOM,
    Trait.WRITES: _IN_PLACE,
    Trait.MOVES: _MOVES,
    Trait.MARKS: "requires_grad_ detach_",
    Trait.ZEROES: "zero_ _foreach_zero_",
    Trait.READS_OUT: "item tolist numpy __array__ __float__ __int__ __bool__ __index__ __format__ __repr__",
    Trait.INSPECTS: "isnan isinf isfinite isneginf isposinf nan_to_num nan_to_num_ nanmean nansum nanmedian",
    Trait.LOSS: "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div",
    Trait.BACKWARD: "backward",
    Trait.DIFFERENTIATES: "grad",
    Trait.ALLOCATES: _ALLOCATES,
    Trait.EXPOSES: "data_ptr",
    Trait.HOOKS: "register_hook register_post_accumulate_grad_hook",
    Trait.MULTIPLIES: "mul mul_ multiply multiply_ __mul__ __rmul__ __imul__ _foreach_mul _foreach_mul_",
    Trait.DIVIDES: _DIVIDES,
    Trait.INVERTS: "__rdiv__ __rtruediv__ reciprocal reciprocal_ rsqrt rsqrt_",
    Trait.RAISES: "pow pow_ __pow__",
}
_GETTERS = {"grad": Trait.GETS_GRADIENT, "_grad": Trait.GETS_GRADIENT} | dict.fromkeys(
    ("data", "T", "mT", "H", "mH", "real", "imag"), Trait.ALIASES
)
_SETTERS = {
    "grad": Trait.WRITES | Trait.SETS_GRADIENT,
    "_grad": Trait.WRITES | Trait.SETS_GRADIENT,
    "data": Trait.WRITES | Trait.MOVES,
    "requires_grad": Trait.MARKS,
}
_OPERATORS = {"truediv": "div", "getitem": "index", "setitem": "index_put"}
_REFLECTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")


def property_of(function: Any) -> str | None:
    """Return the name of the tensor attribute that this function gets or sets, if any."""
    if getattr(function, "__name__", "") not in ("__get__", "__set__", "__delete__"):
        return None
    descriptor = getattr(function, "__self__", None)
    return str(getattr(getattr(descriptor, "fget", descriptor), "__name__", ""))


def traits_of(function: Any) -> int:
    """Return the function's `Trait` bits."""
    name = _name(function)
    if (attribute := property_of(function)) is not None:
        return int((_GETTERS if name == "__get__" else _SETTERS).get(attribute, Trait.IGNORED))
    traits = sum(int(trait) for trait, names in _BY_NAME.items() if name in names.split())
    if name.endswith("_") and not name.endswith("__") and not traits & (Trait.MARKS | Trait.IGNORED):
        traits |= Trait.WRITES
    if name.endswith("_loss"):
        traits |= Trait.LOSS
    return int(traits)


def allocates(name: str) -> bool:
    """Tell whether the function or kernel of this name gives new memory for something else to fill."""
    return name in _ALLOCATES.split()


def op_name(function: Any) -> str:
    """Return the name of the operation in a report, such as "div" for `__itruediv__`."""
    name = property_of(function) or _name(function)
    operator = name.startswith("__")
    name = name.strip("_").removeprefix("foreach_").removeprefix("linalg_").removeprefix("special_")
    if operator and name[:1] in ("r", "i") and name[1:] in _REFLECTED:
        name = name[1:]
    return _OPERATORS.get(name, name).lower()


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
