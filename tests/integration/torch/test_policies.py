"""What each policy does at a fault."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, identical, outcome, report_of, seed, table, train

from firstfault._base import isolation

POISON = {"r10": math.nan, "r27": -1.0, "r50": 0.0}
POISONED_BATCHES = (1, 3, 6)


def adam(data, made=None, optimizers=1):
    model = Net(nn.BatchNorm1d(8))
    groups = [model.parameters()] if optimizers == 1 else [model.head.parameters(), model.body.parameters()]
    adams = [torch.optim.Adam(group, lr=0.01) for group in groups]
    if made is not None:
        made += [model, *adams]
    for x, y in data:
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for optimizer in adams:
            optimizer.step()
    return model


@pytest.fixture(params=["forked", "in process"])
def either_way(request, monkeypatch):
    """A process that uses a GPU cannot fork, and diagnoses on a thread."""
    monkeypatch.setattr(isolation, "can_fork", lambda: request.param == "forked")


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("optimizers", [1, 2])
def test_skip_ends_as_a_run_that_never_had_the_bad_batches(optimizers):
    ours, theirs = [], []
    _, report = outcome(lambda: adam(batches(**POISON), ours, optimizers), on_fault="skip")
    seed()
    adam([batch for index, batch in enumerate(batches()) if index not in POISONED_BATCHES], theirs, optimizers)
    assert identical(ours[0], theirs[0])
    for one, other in zip(ours[1:], theirs[1:], strict=True):
        torch.testing.assert_close(one.state_dict()["state"], other.state_dict()["state"], rtol=0, atol=0)
    assert [skip["step"] for skip in report["skips"]] == [step * optimizers for step in (1, 2, 4)]
    assert (report["verdict"], report["stopped"]) == ("fault", False)


def test_skip_undoes_the_statistics_of_a_step_whose_gradient_is_bad():
    def program(steps):
        model = Net(nn.BatchNorm1d(8))
        optimizer = torch.optim.Adam(model.parameters())
        for step in steps:
            optimizer.step(lambda: (model(batches()[step][0]) * (step != 2)).abs().sqrt().sum().backward())  # noqa: B023
            optimizer.zero_grad()
        return model

    skipped, report = outcome(lambda: program(range(5)), on_fault="skip")
    seed()
    assert identical(skipped, program([0, 1, 3, 4]))
    assert [skip["op"] for skip in report["skips"]] == ["sqrt"]


def test_skip_gives_a_hand_written_update_gradients_of_zero():
    def program(data):
        model = Net()
        for x, y in data:
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        return model

    skipped, report = outcome(lambda: program(batches(**POISON)), on_fault="skip")
    seed()
    assert identical(skipped, program(batch for at, batch in enumerate(batches()) if at not in POISONED_BATCHES))
    assert len(report["skips"]) == 3


def test_skip_stops_after_its_limit():
    report = report_of(lambda: adam(batches(**POISON)), on_fault="skip", max_skips=2)
    assert (len(report["skips"]), report["stopped_by"]["code"]) == (2, "FF0101")


@pytest.mark.usefixtures("either_way")
def test_warn_lets_the_run_go_on_exactly_as_it_would_have(capsys):
    class Talkative(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = []

        def forward(self, x):
            print("called")
            self.seen.append(torch.rand(1))
            return x

    def program():
        model = Net(nn.Dropout(0.2), nn.BatchNorm1d(8), talkative := Talkative())
        # The loss is infinite and the gradients are not, so the weights still tell two runs apart.
        train(model, DataLoader(table(), 8, shuffle=True), loss=lambda out, y: F.mse_loss(out, y) + y.sum() / 0)
        return [*model.state_dict().values(), *talkative.seen, *(p.grad for p in model.parameters())]

    watched, report = outcome(program, on_fault="warn")
    check(report["fault"], op="div", step=0)
    assert (capsys.readouterr().out, report["coverage"]["steps"]) == ("called\n" * 8, 8)
    seed()
    assert identical(watched, program())


def test_stop_saves_the_last_good_weights_with_the_lines_that_load_them(tmp_path):
    report = report_of(lambda: adam(batches(r27=-1.0), optimizers=1), out=tmp_path)
    (lines,) = [saved["lines"] for saved in report["saved"] if saved["kind"] == "checkpoint"]
    model = Net(nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    exec("\n".join(lines), {"torch": torch, "model": model, "optimizer": optimizer})
    seed()
    adam(batches()[:3], expected := [])
    assert identical(model, expected[0])
    torch.testing.assert_close(optimizer.state_dict()["state"], expected[1].state_dict()["state"], rtol=0, atol=0)


def test_an_ignored_fault_does_not_hide_the_next():
    def program():
        train(Net(), batches(r43=-1.0), loss=lambda out, y: F.mse_loss(out, y) + y.sum() / 0)

    report = report_of(program, on_fault="stop", ignore="FF0108")
    check(report["fault"], step=5, op="log")
    assert report["ignored"]["count"] == 5


def test_a_diagnosis_that_dies_still_reports_what_was_seen():
    import os

    parent = os.getpid()

    class Fragile(nn.Module):
        def forward(self, x):
            if os.getpid() != parent:
                os._exit(1)
            return x

    fault = fault_of(lambda: train(Net(Fragile()), batches(r27=-1.0)))
    check(fault, code="FF0002", kind="nan", step=3, confidence="observed", line=".backward()")


def test_a_step_dropped_for_its_gradient_alone_does_not_drop_the_next():
    def program():
        weights = [nn.Parameter(torch.ones(())) for _ in range(2)]
        optimizers = [torch.optim.SGD([weight], lr=0.125) for weight in weights]
        for step in range(4):
            for optimizer in optimizers:
                optimizer.zero_grad()
            (sum(weights) + (weights[0] * 0).sqrt() if step == 1 else sum(weights)).backward()
            for optimizer in optimizers:
                optimizer.step()
        return [weight.item() for weight in weights]

    weights, report = outcome(program, on_fault="skip")
    assert (weights, len(report["skips"])) == ([0.625, 0.625], 1)
