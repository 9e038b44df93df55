"""The sample is still found when a step makes more small calls than the tape can keep."""

import functools
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, fault_of, outcome, table

from firstfault import _native

stop_of = functools.partial(fault_of, on_fault="stop")
CALLS = 14_000  # the tape makes room after about 4,000


def prepared(prepare, **poison):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x, y = next(iter(loader := DataLoader(table(**poison), 32)))
    F.mse_loss(model(prepare(x)), y).backward()
    optimizer.step()
    return loader


def count_aside(x):
    kept = x * 2
    kept[:, 1].add_(1)
    total = x.sum()
    for _ in range(CALLS):
        total = total + 1
    return kept


def write_in_a_loop(x):
    kept = x.clone()
    for _ in range(900):
        kept[0, 1] = torch.ones(1 << 17).mean()  # the tape holds these, and so makes room sooner
    return kept


@pytest.mark.parametrize(("value", "op"), [(math.nan, None), (-1.0, "log")])
def test_a_value_made_before_many_other_calls_keeps_its_sample(value, op):
    check(stop_of(lambda: prepared(count_aside, r13=value)), sample=13, op=op)


def test_a_bad_row_is_recognised_after_a_chain_that_is_too_long_to_keep():
    check(stop_of(lambda: prepared(write_in_a_loop, r13=math.nan)), code="FF0501", sample=13)


def test_the_tape_stays_bounded():
    def program():
        x, _ = next(iter(DataLoader(table(), 32)))
        count_aside(count_aside(x))
        return len(_native.outermost_tape().entries())

    assert outcome(program)[0] < 9_000
