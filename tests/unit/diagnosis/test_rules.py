"""The cause rules, fed with the kernels that real PyTorch operations dispatch."""

import gc
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from firstfault import _native

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
inf = math.inf


@dataclass
class Kernel:
    name: str
    inputs: list
    outputs: list

    def made_bad_value(self):
        made = torch.cat([torch.zeros(0), *(value.flatten().double() for value in self.outputs)])
        given = [value for _, value in self.inputs if isinstance(value, torch.Tensor)]
        constant = self.name in ("lift_fresh", "masked_fill") or "empty" in self.name
        if constant or any(value.isnan().any() for value in given):
            return False
        return made.isnan().any() or (made.isinf().any() and not any(value.isinf().any() for value in given))

    def call(self, op=None):
        inputs = [
            _native.Operand(name, value, isinstance(value, torch.Tensor) and bool(value.isinf().any()), "model.py:44")
            for name, value in self.inputs
        ]
        return _native.Call(op or self.name, self.name, inputs, [_native.Operand("", value) for value in self.outputs])


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = []
        for index, argument in enumerate(function._schema.arguments):
            value = args[index] if index < len(args) else (kwargs or {}).get(argument.name, argument.default_value)
            if isinstance(value, torch.Tensor):
                inputs.append((argument.name, value.detach().clone()))
            elif isinstance(value, (int, float, list)):
                inputs.append((argument.name, value))
        result = function(*args, **(kwargs or {}))
        outputs = [value.detach().clone() for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        self.seen.append(Kernel(function.overloadpacket.__name__.strip("_"), inputs, outputs))
        return result

    def named(self, name):
        return next(kernel for kernel in self.seen if kernel.name == name)

    def origin(self):
        return next(kernel for kernel in self.seen if kernel.made_bad_value())


def run(function):
    torch.manual_seed(0)
    with Kernels() as kernels:
        function()
    return kernels


def t(*values, dtype=torch.float32):
    return tensor(values, dtype=dtype, requires_grad=True)


def half(*values):
    return t(*values, dtype=torch.float16)


def fused_attention_over_padding():
    attention = torch.nn.MultiheadAttention(4, 2, batch_first=True).eval()
    x = torch.ones(2, 3, 4)
    with torch.no_grad():
        attention(x, x, x, key_padding_mask=tensor([[False, False, True], [True, True, True]]))


def ctc(targets, frames, lengths):
    return F.ctc_loss(torch.zeros(4, 2, 5).log_softmax(2), tensor(targets), frames, lengths)


FORWARD = [
    (lambda: t(1, 0, 0).log(), "FF0101", "log is given 0 at [1] (2 of 3 values)"),
    (lambda: t(-1).log1p(), "FF0101", "given -1;"),
    (lambda: torch.xlogy(t(0, 2), t(0, 0)), "FF0101", "at [1] (1 of 2 values)"),
    (lambda: t(3, -0.5).log10(), "FF0102", "given -0.5 at [1]"),
    (lambda: F.kl_div(t(1, 2), t(0.5, -3), reduction="sum"), "FF0102", "given -3"),
    (lambda: torch.special.xlog1py(t(1), t(-2)), "FF0102", "given -2"),
    (lambda: t(1, 2, -1e-9, 4).view(2, 2).T.sqrt(), "FF0103", "given -1e-9 at [0, 1]"),
    (lambda: t(1, -2)[:, None] ** t(2, 0.5), "FF0104", "raises -2 to the power 0.5 at [1, 1] (1 of 4 values)"),
    (lambda: t(1.0000001).acos(), "FF0105", "given 1.0000001;"),
    (lambda: t(0.5).acosh(), "FF0105", "from 1 upwards"),
    (lambda: t(1.5).logit(), "FF0105", "from 0 to 1"),
    (lambda: t(0).rsqrt(), "FF0106", "1 / sqrt(0)"),
    (lambda: t(0) ** -2, "FF0106", "raises 0 to the power -2"),
    (lambda: t(-1).erfinv(), "FF0106", "given -1;"),
    (lambda: t(-3).lgamma(), "FF0106", "given -3;"),
    (lambda: t(0).digamma(), "FF0106", "pole"),
    (lambda: F.normalize(half(0, 0), dim=0), "FF0107", "divides 0 by 0 at [0] (2 of 2 values)"),
    (lambda: F.layer_norm(t(1, 1), [2], eps=0), "FF0107", "eps is 0"),
    (lambda: t(1, 7) / t(2, 0), "FF0108", "divides 7 by 0 at [1]"),
    (lambda: t(5) % 0, "FF0108", "divides 5 by 0"),
    (lambda: 2 / t(0), "FF0108", "by 0"),
    (lambda: torch.ones(3, 3).logdet(), "FF0109", "its rank is 1"),
    (lambda: torch.linalg.inv_ex(torch.stack([torch.eye(2), torch.ones(2, 2)])), "FF0109", "number 1 of the batch"),
    (lambda: torch.linalg.solve_triangular(t([1, 1], [0, 0]), t([1], [2]), upper=True), "FF0109", "entry 1 is 0"),
    (lambda: F.batch_norm(t([1, 2]), torch.zeros(2), tensor([1, -0.25])), "FF0110", "-0.25 in channel 1"),
    (lambda: t(1, 100).exp(), "FF0201", "given 100 at [1], and overflows float32 beyond 88.72"),
    (lambda: half(12).exp(), "FF0201", "float16 beyond 11.09"),
    (lambda: t(-142).cosh(), "FF0201", "given -142"),
    (lambda: 2 ** t(200), "FF0201", "raises 2 to the power 200"),
    (lambda: torch.full((50,), 10.0).prod(), "FF0201", "50 values of size up to 10"),
    (lambda: t(1, 7e4).half(), "FF0202", "converts 70,000 at [1] to float16; the largest float16 is 65,504"),
    (lambda: half([1, 1], [300, 400]) @ half([1, 300], [1, 400]), "FF0202", "should give 250,000"),
    (lambda: F.linear(half([300]), half([300]), half(8)), "FF0202", "should give 90,008"),
    (lambda: F.conv1d(half([[300, 300]]), half([[200, 200]])), "FF0202", "size up to 300"),
    (lambda: torch.full((70_000,), 1.0).half().sum(), "FF0202", "70,000 values"),
    (lambda: half(300) ** 2, "FF0202", "raises 300 to the power 2"),
    (lambda: half(300) * 300, "FF0202", "300 * 300"),
    (lambda: t([0, -inf], [-inf, -inf]).softmax(-1), "FF0203", "row [1, :] is -inf (masked at model.py:44)"),
    (lambda: t([0, -inf], [-inf, -inf]).log_softmax(0), "FF0203", "row [:, 1]"),
    (fused_attention_over_padding, "FF0203", "row [1, :] is hidden"),
    (lambda: t(1e20, 1e20).norm(), "FF0204", "size up to 1e20"),
    (lambda: t(1e20, -1e20).var(), "FF0204", "the largest float32 is 3.403e38"),
    (lambda: F.mse_loss(t(1e20), t(0)), "FF0204", "mse_loss overflows"),
    (lambda: t(1e300, dtype=torch.float64) * 1e300, "FF0204", "the largest float64"),
    (lambda: t(1e300, dtype=torch.float64).float(), "FF0204", "converts 1e300 to float32"),
    (lambda: t(0, -inf) - t(0, -inf), "FF0205", "-inf - -inf at [1], which is undefined. The infinity is the mask"),
    (lambda: t(0, inf).softmax(0), "FF0205", "largest score"),
    (lambda: F.layer_norm(t(0, -inf), [2]), "FF0205", "infinite mean"),
    (lambda: t([inf, inf]) @ t([1], [-1]), "FF0205", "adds inf to -inf"),
    (lambda: F.cross_entropy(t([1, -inf]), t([1, 0])), "FF0206", "the mask written at model.py:44"),
    (lambda: t(1, 0) * -inf, "FF0206", "0 * -inf at [1]"),
    (lambda: t([1, -inf]) @ t([1], [0]), "FF0206", "multiplies an infinity by 0"),
    (lambda: t(inf) / t(-inf), "FF0207", "inf / -inf"),
    (lambda: torch.ones(0, 3).mean(), "FF0209", "shape [0, 3]"),
    (lambda: F.mse_loss(t(), t()), "FF0209", "no values"),
    (lambda: F.binary_cross_entropy_with_logits(t(), t()), "FF0209", "no values"),
    (lambda: F.cross_entropy(torch.ones(0, 3), torch.ones(0).long()), "FF0209", "no values"),
    (lambda: torch.ones(1, 5).std(0), "FF0210", "over 1 value, and divides by n - 1"),
    (lambda: torch.var_mean(t(1, 2), correction=2), "FF0210", "over 2 values, and divides by n - 2"),
    (lambda: F.cross_entropy(torch.ones(2, 3), tensor([-100, -100])), "FF0211", "(2 in all) is ignore_index, -100"),
    (lambda: F.cross_entropy(torch.ones(1, 3, 1, 2), tensor([[[2, 2]]]), ignore_index=2), "FF0211", "ignore_index, 2"),
    (lambda: F.cross_entropy(t([1, 2]), tensor([1]), tensor([1.0, 0])), "FF0211", "weights of the 1 label"),
    (lambda: ctc([[1, 2, 0], [3, 3, 4]], [4, 3], [2, 3]), "FF0212", "length 3, but its target of length 3 needs 4"),
    (lambda: ctc([1, 2, 2, 3, 4], tensor([4, 2]), tensor([2, 3])), "FF0212", "Sequence 1"),
    (lambda: t(1) * math.nan, "FF0504", "passed NaN as a plain number"),
    (lambda: t(1) + inf, "FF0504", "passed inf"),
    (lambda: torch.special.zeta(tensor(0.5), tensor(1.0)), "FF0001", "self: float32 [], 0.5; other: float32 [], 1"),
]


@pytest.mark.parametrize(("function", "code", "words"), FORWARD, ids=[code for _, code, _ in FORWARD])
def test_forward(function, code, words):
    found = _native.explain(phase="forward", call=run(function).origin().call())
    assert found.code == code, found.cause
    assert words in found.cause


def test_logdet_of_a_negative_determinant():
    found = _native.explain(phase="forward", call=run(lambda: t([1, 0], [0, -1]).logdet()).origin().call("logdet"))
    assert (found.code, "negative" in found.cause) == ("FF0109", True)


@pytest.mark.parametrize(
    ("kernel", "labels", "smoothing", "words"),
    [("nll_loss_forward", [0, 1], 0, "label at [1] is class 1"), ("sum", [0, 0], 0.1, "Label smoothing")],
)
def test_a_loss_picks_up_a_masked_class(kernel, labels, smoothing, words):
    kernels = run(lambda: F.cross_entropy(t([1, 2], [1, -inf]), tensor(labels), label_smoothing=smoothing))
    found = _native.explain(phase="forward", call=kernels.named(kernel).call("cross_entropy"))
    assert found.code == "FF0208"
    assert words in found.cause
    assert "model.py:44" in found.cause


def diagonal(*values):
    return torch.diag(t(*values))


BACKWARD = [
    (lambda: t(4, 0).sqrt(), "sqrt", "FF0301", "sqrt was given 0 at [1] (1 of 2 values)"),
    (lambda: t(0) ** 0.3, "pow", "FF0301", "given 0 and 0.3"),
    (lambda: t(-1) ** t(2), "pow", "FF0301", "negative base"),
    (lambda: t(0.5, -1).acos(), "acos", "FF0301", "given -1 at [1]"),
    (lambda: t(0).log(), "log", "FF0301", "slope is infinite"),
    (lambda: torch.hypot(t(0), t(0)), "hypot", "FF0301", "given 0 and 0"),
    (lambda: torch.atan2(t(0), t(0)), "atan2", "FF0301", "given 0 and 0"),
    (lambda: t(0, 0).norm(), "linalg_vector_norm", "FF0301", "exactly 0"),
    (lambda: t(0, 1).norm(p=0.5), "linalg_vector_norm", "FF0301", "order 0.5"),
    (lambda: t(2, 2).std(), "std", "FF0301", "all equal"),
    (lambda: torch.linalg.qr(t([1, 0], [0, 0]))[0], "linalg_qr", "FF0301", "singular 2 x 2"),
    (lambda: t(-inf, -inf).logsumexp(0), "logsumexp", "FF0203", "model.py:44"),
    (lambda: torch.linalg.eigh(diagonal(1, 3, 3))[1], "linalg_eigh", "FF0303", "Eigenvalues 1 and 2 are both 3"),
    (lambda: torch.linalg.svd(diagonal(2, 2, 1))[0], "linalg_svd", "FF0303", "Singular values 0 and 1 are both 2"),
    (lambda: t(1e-42).log(), "log", "FF0304", "The gradient of log overflows"),
    (lambda: half(1e-3) / half(1e-5), "div", "FF0304", "the largest float16"),
]


@pytest.mark.parametrize(("function", "kernel", "code", "words"), BACKWARD, ids=[case[1] for case in BACKWARD])
def test_backward(function, kernel, code, words):
    with Kernels() as forward:
        loss = function().sum()
    origin = run(loss.backward).origin()
    found = _native.explain(phase="backward", call=origin.call(), forward=forward.named(kernel).call())
    assert found.code == code, found.cause
    assert words in found.cause


def test_the_untaken_branch_of_where():
    x = t(2, 0)
    origin = run(lambda: torch.where(x > 0, x.log(), 0)).origin()
    found = _native.explain(phase="backward", call=origin.call(), hidden_by="where", hidden_at="loss.py:29")
    assert found.code == "FF0302"
    assert "log is given 0 at [1]" in found.cause
    assert "where at loss.py:29" in found.cause


def test_a_custom_backward():
    class LogCosh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].sinh() / ctx.saved_tensors[0].cosh()

    origin = run(LogCosh.apply(t(142)).backward).origin()
    found = _native.explain(
        phase="backward", call=origin.call(), forward=_native.Call("LogCosh", "custom_function", [], [])
    )
    assert found.code == "FF0305"
    assert "LogCosh" in found.cause
    assert "sinh is given 142" in found.cause


@pytest.mark.parametrize("rerun", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype", "settings", "code", "words"),
    [
        ("Adam", torch.float16, {"eps": 1e-8}, "FF0401", "Adam's eps of 1e-8 rounds to 0 in float16"),
        ("Adagrad", torch.float16, {"eps": 1e-10}, "FF0401", "update of words.weight"),
        ("Adadelta", torch.float16, {"eps": 1e-9}, "FF0401", "1e-9"),
        ("RMSprop", torch.float32, {"eps": 0}, "FF0401", "eps is 0"),
        ("SGD", torch.float32, {"lr": inf}, "FF0402", "lr is inf"),
        ("SGD", torch.float32, {"lr": 1e38}, "FF0402", "learning rate is 1e38"),
    ],
)
def test_optimizers(name, dtype, settings, code, words, rerun):
    weight = t(1, 1, dtype=dtype)
    weight.grad = tensor([0, 10], dtype=dtype)
    origin = run(getattr(torch.optim, name)([weight], **settings).step).origin()
    found = _native.explain(
        phase="optimizer",
        call=origin.call() if rerun else _native.Call("", "", [], [_native.Operand("", weight.detach())]),
        source="operation" if rerun else "parameter",
        tensor="words.weight",
        optimizer=name,
        settings=settings,
    )
    assert found.code == code, found.cause
    assert words in found.cause


def test_a_fused_update_that_no_setting_explains():
    weight = t(1, 1)
    optimizer = torch.optim.Adam([weight], fused=True)
    weight.grad = torch.ones(2)
    optimizer.step()
    optimizer.state[weight]["exp_avg_sq"].fill_(-1)
    optimizer.step()
    call = _native.Call("", "", [], [_native.Operand("", weight.detach())])
    found = _native.explain(phase="optimizer", call=call, source="parameter", optimizer="Adam", settings={"eps": 1e-8})
    assert (found.code, "wrote NaN into a float32 parameter" in found.cause) == ("FF0403", True)


@pytest.mark.parametrize(("source", "code"), [("batch", "FF0501"), ("tensor", "FF0502"), ("parameter", "FF0503")])
def test_a_value_that_was_already_bad(source, code):
    call = _native.Call("", "", [], [_native.Operand("", tensor([[1, inf], [2, 3]], dtype=torch.bfloat16).T)])
    found = _native.explain(phase="input", source=source, tensor="table", call=call)
    assert found.code == code
    assert "table already holds 1 Inf among its 4 values, at [1, 0]" in found.cause


def test_a_call_keeps_its_arrays_alive():
    call = _native.Call("", "", [], [_native.Operand("", np.array([[1.0, 2.0], [np.nan, 4.0]]).repeat(50_000, 1))])
    gc.collect()
    found = _native.explain(phase="input", source="batch", call=call)
    assert found.cause == "The batch already holds 50,000 NaN among its 200,000 values, the first at [1, 0]."


def test_a_path_that_is_not_utf8_is_spelled_out():
    mask = _native.Operand("self", tensor([-inf]), True, "caf\udce9.py:1")
    call = _native.Call("softmax", "softmax", [mask], [_native.Operand("", tensor([math.nan]))])
    assert "caf\\udce9.py:1" in _native.explain(phase="forward", call=call).cause


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="sideways"):
        _native.explain(phase="sideways", call=_native.Call("", "", [], []))
    with pytest.raises(TypeError):
        _native.Operand("self", ["text"])


def test_silent_faults():
    clip = _native.explain_clip(3e20, "torch.float32", [("bias", 1.0), ("weight", 3e20)], zeroed=True)
    assert (clip.code, "weight (3e20)" in clip.cause, "bias" in clip.cause) == ("FF0601", True, False)
    assert "exp_avg_sq for head.weight" in _native.explain_frozen("head.weight", "exp_avg_sq", 1e25, "float32").cause
    assert clip.cause in _native.explain_skipping(30, 2**-14, clip).cause
    assert _native.explain_skipping(30, 1.0).code == "FF0605"
