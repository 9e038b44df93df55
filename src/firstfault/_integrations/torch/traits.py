"""Says how the tape treats each PyTorch function, and what its user would call it."""

from __future__ import annotations

import os
from typing import Any

import torch

from firstfault._native import Entry, Kind, Trait

_IGNORED = """
    size dim ndimension numel nelement stride storage_offset element_size untyped_storage get_device retain_grad
    record_stream result_type _parse_to from_numpy frombuffer embedding_renorm_ _fix_weakref _use_count _is_view
"""
_IGNORED_PREFIXES = ("is_", "has_", "_has_", "sym_", "_functionalize_", "_record_function")
_ALIASES = """
    detach view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose permute narrow select
    expand expand_as diagonal unbind split chunk split_with_sizes ravel as_subclass __getitem__ real imag
"""
_RANDOM = """
    rand_like randn_like randint_like normal normal_ bernoulli bernoulli_ multinomial poisson binomial uniform_ random_
    exponential_ cauchy_ log_normal_ geometric_ _standard_gamma _sample_dirichlet rrelu rrelu_ rrelu_with_noise
    rrelu_with_noise_ dropout dropout_ native_dropout feature_dropout feature_dropout_ alpha_dropout alpha_dropout_
    feature_alpha_dropout feature_alpha_dropout_ scaled_dot_product_attention lstm gru rnn_tanh rnn_relu
"""
_IN_PLACE = """
    __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__
"""
_MOVES = """
    clone copy_ to type type_as float double half bfloat16 cpu contiguous cat concat as_tensor tensor __setitem__
    mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __itruediv__ __idiv__ index_select gather take
    index_put_ index_copy_ index_fill_ put_ scatter_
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
    Trait.WRITES_PART: "__setitem__ index_put_ index_copy_ index_add_ index_fill_ put_ scatter_ scatter_add_",
    Trait.MOVES: _MOVES,
    Trait.MARKS: "requires_grad_ detach_",
    Trait.ZEROES: "zero_ _foreach_zero_",
    Trait.READS_OUT: "item tolist numpy __float__ __int__ __bool__ __index__ __repr__",
    Trait.INSPECTS: "isnan isinf isfinite isneginf isposinf nan_to_num nan_to_num_ nanmean nansum nanmedian",
    Trait.LOSS: "binary_cross_entropy binary_cross_entropy_with_logits kl_div nll_loss_nd",
    Trait.REFUSES_NAN: "binary_cross_entropy BCELoss multinomial bernoulli poisson",
    Trait.BACKWARD: "backward",
    Trait.ALLOCATES: _ALLOCATES,
    Trait.EXPOSES: "data_ptr",
    Trait.MULTIPLIES: "mul mul_ multiply multiply_ __mul__ __rmul__ __imul__ _foreach_mul _foreach_mul_",
    Trait.DIVIDES: _DIVIDES,
    Trait.INVERTS: "reciprocal reciprocal_ rsqrt rsqrt_",
    Trait.RAISES: "pow pow_",
    Trait.WRITES_AT_SUBSCRIPT: "__setitem__ index_put_ _index_put_impl_ embedding_renorm_",
    Trait.WRITES_ALONG_AXIS: "index_add_ index_copy_ index_fill_ index_reduce_ scatter_ scatter_add_ scatter_reduce_",
    Trait.WRITES_AT_POSITIONS: "put_",
    Trait.ADDS: "add_ sub_ subtract_ __iadd__ __isub__",
}
_OF_NAME: dict[str, int] = {}
for _trait, _names in _BY_NAME.items():
    _OF_NAME |= {name: _OF_NAME.get(name, 0) | int(_trait) for name in _names.split()}
_WRITES, _LOSS, _NO_WRITE = int(Trait.WRITES), int(Trait.LOSS), int(Trait.MARKS | Trait.IGNORED)
GETTERS = {"grad": Trait.GETS_GRADIENT, "_grad": Trait.GETS_GRADIENT} | dict.fromkeys(
    ("data", "T", "mT", "H", "mH", "real", "imag"), Trait.ALIASES
)
SETTERS = {
    "grad": Trait.WRITES | Trait.SETS_GRADIENT,
    "_grad": Trait.WRITES | Trait.SETS_GRADIENT,
    "data": Trait.WRITES | Trait.MOVES,
    "requires_grad": Trait.MARKS,
    "_backward_hooks": Trait.HOOKS,
    "_post_accumulate_grad_hooks": Trait.HOOKS,
}
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OPERATORS = {"truediv": "div", "getitem": "index", "setitem": "index_put"}
_REFLECTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")


def property_of(function: Any) -> str | None:
    """Return the name of the tensor attribute that this function gets or sets, if any."""
    if getattr(function, "__name__", "") not in ("__get__", "__set__", "__delete__"):
        return None
    descriptor = getattr(function, "__self__", None)
    return str(getattr(getattr(descriptor, "fget", descriptor), "__name__", ""))


def traits_of(function: Any) -> int:
    """Return the `Trait` bits of a function that is in no method table, such as an operator."""
    return of_name(_name(function))


def of_name(name: str) -> int:
    """Return the `Trait` bits of the function or method of this name."""
    if name.startswith(_IGNORED_PREFIXES):
        return int(Trait.IGNORED)
    traits = _OF_NAME.get(name, 0)
    if name.endswith("_") and not name.endswith("__") and not traits & _NO_WRITE:
        traits |= _WRITES
    return traits | _LOSS if name.endswith("_loss") else traits


def allocates(name: str) -> bool:
    """Tell whether the function or kernel of this name gives new memory for something else to fill."""
    return name in _ALLOCATES.split()


def op_name(function: Any) -> str:
    """Return the name of the operation in a report, such as "div" for `__itruediv__`."""
    return _plain(property_of(function) or _name(function))


def op_of(entry: Entry) -> str:
    """Return the name of a taped call's operation, as the program wrote it."""
    return enclosing_op(entry) or op_name(entry.callable)


def enclosing_op(entry: Entry) -> str:
    """Return the name of the function that the program called, if that is written in Python and this is a part of it.

    Such functions, like those of `torch.nn.functional`, are the ones that offer themselves to `__torch_function__`.
    """
    name = inner = ""
    is_plain_call = entry.kind is Kind.function and not entry.traits & Trait.DIFFERENTIATES
    for code, _, _ in entry.stack.frames() if is_plain_call else ():
        if not code.co_filename.startswith(_TORCH_FOLDER) or code.co_name in ("backward", "grad"):
            break
        if "handle_torch_function" in code.co_names:
            name = inner if code.co_name == "wrapped" else code.co_name  # the decorator of reflected operators
        inner = code.co_name
    return _plain(name)


def _plain(name: str) -> str:
    operator = name.startswith("__")
    name = name.strip("_").removeprefix("foreach_").removeprefix("linalg_").removeprefix("special_")
    if operator and name[:1] in ("r", "i") and name[1:] in _REFLECTED:
        name = name[1:]
    return _OPERATORS.get(name, name).lower()


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
