"""torch.compile of a model, of an optimizer's step, and of a whole training step."""

import pytest
import support
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, fault_of, identical, outcome, report_of, seed, table, unharmed

PARTS = ("model", "optimizer", "backward", "step")


class Rooted(Net):
    """Its gradient is not finite for a feature of 0.5."""

    def __init__(self):
        super().__init__(nn.Dropout(0.1), nn.BatchNorm1d(8))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x) + (self.gain * (x[:, :1] - 0.5)).abs().sqrt()


def fit(part, data, backend="eager", model=Rooted, scale=1.0, kind=torch.optim.SGD):
    torch._dynamo.reset()
    model = model()
    optimizer = kind(model.parameters(), lr=0.01)

    def compiled(name):
        return torch.compile(backend=backend) if part == name else lambda function: function

    forward = compiled("model")(model)

    @compiled("backward")
    def differentiate(x, y):
        loss = F.mse_loss(forward(x), y) * scale
        loss.backward()
        return loss

    @compiled("optimizer")
    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    @compiled("step")
    def step(x, y):
        optimizer.zero_grad()
        loss = differentiate(x, y)
        update()
        return loss

    for number, (x, y) in enumerate(DataLoader(data, batch_size=8)):  # noqa: B007
        step(x, y).item()
    return model


def test_no_graph_break_frame_or_recompile_is_added(tmp_path):
    """In processes of their own, because this one has our hooks in PyTorch whether or not it watches."""
    source = """
        import torch
        from torch._dynamo.utils import counters

        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()

        def backend(graph, inputs):
            print("a graph of", len(graph.graph.nodes))
            return graph.forward

        for name, function in (("model", model), ("step", step), ("optimizer", optimizer.step)):
            torch._dynamo.reset()
            counters.clear()
            compiled = torch.compile(function, backend=backend, fullgraph=name == "model")
            for _ in range(4):
                x = torch.ones(8, 4).cumsum(0)
                if name == "step":
                    compiled(x)
                else:
                    (compiled if name == "model" else model)(x).sum().backward()
                    (compiled if name == "optimizer" else optimizer.step)()
                schedule.step()
            print(name, dict(counters["frames"]), sum(counters["graph_break"].values()))
    """
    plain, watched = support.plain(source, cwd=tmp_path), support.run(source, cwd=tmp_path)
    assert (plain.status, watched.status, watched.stdout) == (0, 0, plain.stdout), watched.stderr
    assert plain.stdout.count("a graph of") >= 4
    assert (watched.report["coverage"]["steps"], watched.report["coverage"]["unwatched"]) == (12, [])


@pytest.mark.parametrize("part", PARTS)
def test_a_healthy_run_is_unchanged(part, recwarn):
    unharmed(lambda: fit(part, table(32), "aot_eager" if part == "step" else "eager"), steps=4)
    assert [str(seen.message) for seen in recwarn if "firstfault/_integrations" in str(seen.message)] == []


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (-1.0, {"phase": "forward", "op": "log", "module": "features", "line": "torch.log(x)"}),
        (0.5, {"phase": "backward", "op": "sqrt", "line": ".sqrt()"}),
        (float("nan"), {"phase": "input", "code": "FF0501"}),
    ],
)
def test_a_fault_is_named(part, value, expected):
    report = report_of(lambda: fit(part, table(r20=value)))
    check(report["fault"], step=2, sample=20, context={"number": 2}, weights_intact=True, **expected)
    assert report["warnings"] == []


def test_a_whole_step_under_inductor():
    fault = fault_of(lambda: fit("step", table(r20=-1.0), "inductor", Net))
    check(fault, step=2, op="log", line="torch.log(x)", sample=20, confidence="reproduced")


def test_a_whole_step_goes_on_under_skip_and_warn():
    model, report = outcome(lambda: fit("step", table(32, r20=-1.0)), on_fault="skip")
    assert (report["fault"]["sample"], report["coverage"]["steps"]) == (20, 3)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    model, report = outcome(lambda: fit("step", table(32, r20=0.5)), on_fault="warn")
    seed()
    assert (report["fault"]["sample"], identical(model, fit("step", table(32, r20=0.5)))) == (20, True)


def test_a_clip_that_overflows_inside_a_graph():
    check(fault_of(lambda: fit("step", table(), scale=1e25)), code="FF0601", step=0, phase="clip")


def test_a_fault_in_a_compiled_optimizer():
    def adam(parameters, lr):
        return torch.optim.Adam(parameters, lr, eps=0)

    check(fault_of(lambda: fit("step", table(), model=Net, scale=0.0, kind=adam)), step=0, phase="optimizer")


def test_an_update_by_hand_inside_the_function():
    def program(data):
        torch._dynamo.reset()
        model = Net()

        @torch.compile(backend="eager")
        def step(x, y):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.05 * parameter.grad

        for x, y in DataLoader(data, batch_size=8):
            step(x, y)
        return model

    unharmed(lambda: program(table(32)), steps=4)
    check(fault_of(lambda: program(table(r20=-1.0))), step=2, op="log", sample=20, weights_intact=False)


def test_a_step_that_the_function_discards_is_healthy():
    def program():
        torch._dynamo.reset()
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

        @torch.compile(backend="eager")
        def step(x, y):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            if loss.isfinite():
                optimizer.step()
            for parameter in model.parameters():
                parameter.grad = None

        for x, y in DataLoader(table(32, r10=-1.0), batch_size=8):
            step(x, y)
        return model

    unharmed(program, steps=3)


class Soft(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return F.softplus(self.gain * x[:, :1])


def rewriting(replacement):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = replacement if node.target is F.softplus else node.target
        graph.recompile()
        return graph.forward

    return backend


def naive(x):
    return (1 + x.exp()).log()


def guarded(x):
    return torch.where(x > 20, x, naive(x))


@pytest.mark.parametrize(
    ("part", "replacement", "phase", "line"),
    [("model", naive, "forward", "forward(x)"), ("step", guarded, "backward", "step(x, y)")],
)
def test_a_fault_that_exists_only_when_compiled_is_said_to(part, replacement, phase, line):
    report = report_of(lambda: fit(part, table(r20=200.0), rewriting(replacement), Soft))
    check(report["fault"], code="FF0004", step=2, phase=phase, line=line, op=None)
    assert "only when compiled" in report["fault"]["cause"]
    assert report["warnings"] == []


def test_a_fault_that_no_replay_brings_back_is_not_blamed_on_the_compiler():
    class Counting(Soft):
        def __init__(self):
            super().__init__()
            self.calls = torch.zeros(())

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / (self.calls - 3)

    check(fault_of(lambda: fit("model", table(), model=Counting)), code="FF0002", step=2)
