"""What a healthy program may do with PyTorch, none of which watching may change."""

import contextlib
import copy
import gc
import io
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, identical, outcome, seed, table, train, unharmed

import firstfault
from firstfault import _native

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def through_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


EXAMPLE = (torch.ones(8, 4),)
CONVERSIONS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": through_save,
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, EXAMPLE).module(),
    "parametrize": lambda model: nn.utils.parametrizations.spectral_norm(model.head) and model,
    "data parallel": nn.DataParallel,
}
if hasattr(torch.jit, "script"):  # PyTorch 2.16 has no TorchScript
    CONVERSIONS |= {"script": torch.jit.script, "trace": lambda model: torch.jit.trace(model, EXAMPLE)}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_model(name):
    unharmed(lambda: train(CONVERSIONS[name](train(Net(), batches())), batches()), steps=16)


OPTIMIZERS = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]


@pytest.mark.parametrize("kind", [kind for kind in OPTIMIZERS if kind.__name__ not in ("Optimizer", "LBFGS")])
def test_every_optimizer(kind):
    def program():
        model = nn.Embedding(4, 4, sparse=kind is torch.optim.SparseAdam)
        data = [(x.long()[:, 0], x) for x, _ in batches()]
        return train(model, data, kind(model.parameters(), lr=0.01))

    unharmed(program, steps=8)


def test_the_inference_fast_path_is_still_taken():
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
        padding = torch.arange(5) >= torch.tensor([[5], [2]])
        with torch.no_grad():
            return [encoder(torch.randn(2, 5, 8), src_key_padding_mask=padding)]

    unharmed(program)


def test_lazy_meta_complex_and_sparse_tensors():
    def program():
        with torch.device("meta"), torch.no_grad():
            nn.BatchNorm1d(4)(torch.empty(3, 4))
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))
        model(torch.randn(2, 4))
        phase = nn.Parameter(torch.ones(1, dtype=torch.cfloat))
        optimizer = torch.optim.Adam([*model.parameters(), phase])
        mixing = torch.eye(8).to_sparse()
        train(lambda x: (torch.sparse.mm(mixing, model(x)) * phase).abs(), batches(), optimizer)
        return [*model.state_dict().values(), torch.view_as_real(phase)]

    unharmed(program, steps=8)


def test_function_transforms():
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def loss(weights, x, y):
            return F.mse_loss(torch.func.functional_call(model, weights, (x,)), y)

        for x, y in batches():
            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
            for name, parameter in model.named_parameters():
                parameter.grad = gradients[name].mean(0)
            optimizer.step()
        return model

    unharmed(program, steps=8)


def test_swapping_parameters():
    def program():
        model = train(Net(), batches())
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.double().float().load_state_dict(model.state_dict())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        return train(model, batches())

    unharmed(program, steps=16)


def test_the_programs_own_modes_see_what_they_would_have():
    class Listing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def program():
        model, data = Net(nn.BatchNorm1d(8)), batches()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.set_default_device("cpu")
        try:
            with Listing():
                train(model, data, optimizer)
        finally:
            torch.set_default_device(None)

    seen = []
    program()
    plain, seen = seen, []
    outcome(program)
    assert [name for name in seen if name != "__get__"] == [name for name in plain if name != "__get__"]
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("what", ["module", "in place", "function", "decorator"])
def test_compiling_adds_no_graph_and_keeps_the_diagnosis(what):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def program(data):
        torch._dynamo.reset()
        model, options = Net(), {"backend": backend, "fullgraph": True}
        if what == "in place":
            model.compile(**options)
        compiled = {
            "module": lambda: torch.compile(model, **options),
            "in place": lambda: model,
            "function": lambda: torch.compile(lambda x: model(x) * 2, **options),
            "decorator": lambda: torch.compile(**options)(lambda x: model(x) * 2),
        }[what]()
        train(compiled, data, torch.optim.SGD(model.parameters(), lr=0.1))
        return model

    unharmed(lambda: program(batches()), steps=8)
    assert len(graphs) == 2
    check(fault_of(lambda: program(batches(r20=-1.0))), step=2, op="log", module="features", line="torch.log(x)")


@pytest.mark.parametrize("where", ["compiled", "backward hook"])
def test_steps_that_cannot_be_seen_are_unchanged_and_admitted_to(where, tmp_path):
    def program():
        torch._dynamo.reset()
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y):
            F.mse_loss(model(x), y).backward()
            if where == "compiled":
                optimizer.step(lambda: None)

        if where == "compiled":
            step = torch.compile(step, backend="eager")
        else:
            model.body[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        for x, y in batches():
            step(x, y)
        return model

    seed()
    with firstfault.watch(out=tmp_path) as watch:
        watched = program()
    seed()
    assert identical(watched, program())
    assert watch.report["coverage"]["unwatched"] == ["optimizer steps inside a backward pass or a compiled function"]


def test_what_the_program_deletes_is_freed():
    def program():
        data, model = table(rows=512), Net(nn.BatchNorm1d(8))
        optimizer = torch.optim.Adam(model.parameters())
        train(model, DataLoader(data, 64), optimizer)
        owned = [data, model, optimizer, model.head.weight, model.head.weight.grad, model.body[1].running_var]
        references = [weakref.ref(thing) for thing in owned]
        del data, model, optimizer, owned
        gc.collect()
        return [reference() for reference in references]

    assert outcome(program)[0] == [None] * 6


def test_a_fault_that_the_program_catches_keeps_no_model_alive(tmp_path):
    """Until the model is freed, it holds its memory on a GPU and its process group."""

    def program():
        references.append(weakref.ref(model := Net()))
        train(model, batches(r20=-1.0))

    references = []
    gc.disable()
    try:
        with contextlib.suppress(firstfault.Fault), firstfault.watch("stop", tmp_path, capsule_limit=0):
            program()
        assert references[0]() is None
    finally:
        gc.enable()


def training(model, optimizer, state):
    optimizer.zero_grad()
    (loss := model(1 + torch.rand(8, 4)).square().mean()).backward()
    optimizer.step()
    state += loss.detach()


def evaluating(model, optimizer, state):
    with torch.no_grad():
        state.copy_(0.9 * state + model(1 + torch.rand(8, 4)).mean())


def accumulating(model, optimizer, state):
    model(1 + torch.rand(8, 4)).mean().backward()


@pytest.mark.parametrize("work", [training, evaluating, accumulating])
def test_what_is_kept_does_not_grow_with_steps(work):
    """The tape lets go in waves, so the peaks of two stretches are compared."""

    def peaks(model, optimizer, state):
        calls = 0
        for step in range(1200):
            work(model, optimizer, state)
            calls = max(calls, len(_native.outermost_tape().entries())) if step % 20 == 0 else calls
        return calls

    def program():
        model = Net(nn.BatchNorm1d(8))
        parts = model, torch.optim.SGD(model.parameters(), lr=1e-3), torch.zeros(())
        calls, objects = [], []
        for _ in range(3):
            calls.append(peaks(*parts))
        for _ in range(3):
            peaks(*parts)
            _native.outermost_tape().clear()
            sys._clear_type_cache()  # it keeps thousands of attribute names alive, at random
            gc.collect()
            objects.append(sys.getallocatedblocks())
        return calls, objects

    (calls, objects), _ = outcome(program)
    assert calls[2] <= 1.2 * max(calls[:2]) + 10
    # Half of what one object left behind by each step would come to. A leak would show in both stretches.
    assert min(objects[1] - objects[0], objects[2] - objects[1]) < 600


def test_a_failure_of_ours_turns_watching_off_and_the_program_goes_on(forgiving, monkeypatch, tmp_path):
    monkeypatch.setattr("firstfault._integrations.torch.checks.steps.StepChecks._register", lambda *_: 1 / 0)
    seed()
    with firstfault.watch(out=tmp_path) as watch:
        watched = train(Net(), batches())
    seed()
    assert identical(watched, train(Net(), batches()))
    assert "ZeroDivisionError" in watch.report["coverage"]["unwatched"][0]
    (log,) = tmp_path.glob("*/internal-errors-*.log")
    assert "in before" in log.read_text()
