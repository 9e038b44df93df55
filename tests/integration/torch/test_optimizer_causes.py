"""Faults that show in the optimizer, in a clip or in a division, and what is really behind them."""

import functools

import pytest
import torch
import watched
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from verdicts import check
from watched import table, train

fault_of = functools.partial(watched.fault_of, on_fault="stop", capsule_limit=0)


def fitted(data, optimizer, clip=False, gain=lambda step: 1):
    model = nn.Linear(4, 1)
    optimizer = optimizer(model.parameters(), lr=1e-3)
    for step, (x, y) in enumerate(DataLoader(data, 8)):
        optimizer.zero_grad()
        (F.l1_loss(model(x), y) * gain(step)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_the_sample_that_overflows_an_optimizers_state_is_named(optimizer):
    check(fault_of(lambda: fitted(table(r21=1e25), optimizer)), code="FF0602", step=2, sample=21)


def test_the_sample_that_overflows_a_clip_is_named():
    check(fault_of(lambda: fitted(table(r21=1e25), torch.optim.SGD, clip=True)), code="FF0601", step=2, sample=21)


@pytest.mark.parametrize(("clip", "code"), [(False, "FF0602"), (True, "FF0601")])
def test_no_sample_is_named_for_a_loss_that_is_too_large_for_all(clip, code):
    fault = fault_of(lambda: fitted(table(r21=30.0), torch.optim.Adam, clip, lambda step: 1e25 if step == 2 else 1))
    check(fault, code=code, step=2, sample=None)


def minimized(loss):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.LBFGS([weight], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(weight)).backward()
        return value

    optimizer.step(closure)


def test_a_nan_that_a_line_search_makes_is_the_optimizers():
    fault = fault_of(lambda: minimized(lambda w: ((120 * w).exp() - 300 * w).sum()))
    check(fault, code="FF0403", kind="nan", phase="optimizer", line="optimizer.step(closure)")
    assert "line search" in fault["cause"]


def test_a_loss_that_fails_at_a_trial_point_is_still_blamed():
    fault = fault_of(lambda: minimized(lambda w: ((400 * w).exp() - 900 * w).sum()))
    check(fault, kind="inf", phase="forward", op="exp")


def tagged(loss, batch_size):
    tokens = torch.arange(96).view(16, 6) % 5
    labels = tokens.clone()
    labels[10] = -100
    model = nn.Embedding(5, 5)
    train(model, DataLoader(TensorDataset(tokens, labels), batch_size), loss=lambda out, y: loss(out.mT, y))


def summed(scores, labels):
    return F.cross_entropy(scores.mT.flatten(0, 1), labels.flatten(), reduction="sum") / (labels >= 0).sum()


def per_sequence(scores, labels):
    return (F.cross_entropy(scores, labels, reduction="none").sum(1) / (labels >= 0).sum(1)).mean()


def masked(scores, labels):
    losses = -scores.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * (labels != -100)).sum() / (labels != -100).sum()


def beside_another_ratio(scores, labels):
    return F.cross_entropy(scores, labels, reduction="sum") + scores[labels[:, 0] >= 0].sum() / (labels >= 0).sum()


@pytest.mark.parametrize(
    ("loss", "batch_size", "code"),
    [(summed, 1, "FF0211"), (masked, 1, "FF0211"), (per_sequence, 4, "FF0211"), (beside_another_ratio, 1, "FF0107")],
)
def test_a_summed_loss_over_no_labels_is_told_from_other_divisions(loss, batch_size, code):
    check(fault_of(lambda: tagged(loss, batch_size)), code=code, op="div", sample=10)
