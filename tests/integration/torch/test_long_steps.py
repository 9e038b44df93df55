"""The sample is still found when a step makes more small calls than the tape can keep."""

import functools
import math
import os
import threading
import weakref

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


def test_a_loop_of_checked_calls_keeps_a_short_tape():
    def program():
        total = torch.zeros(3)
        for _ in range(CALLS):
            total = total + 1
        return len(_native.outermost_tape().entries())

    assert outcome(program)[0] < 1_000


@pytest.mark.parametrize("later", [0, 100, 300, 1_000])
def test_a_bad_value_in_such_a_loop_keeps_its_origin(later):
    def program():
        model, x = Net(), torch.ones(2, 4)
        for turn in range(CALLS + later + 1):
            x = (x - 3).sqrt() if turn == CALLS else x * 1
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        model(x).sum().backward()
        optimizer.step()

    check(stop_of(program), op="sqrt", line=".sqrt()")


def test_a_long_step_is_still_replayed_for_its_second_optimizer():
    def program():
        weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
        optimizers = [torch.optim.SGD([weight], lr=0.0) for weight in weights]
        for step in range(4):
            total = weights[0] + (weights[1] - (step == 3) * 1.0).sqrt()
            for _ in range(600):
                total = total * 1
            total.sum().backward()
            del total
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    check(stop_of(program), op="sqrt", phase="backward")


def test_a_graph_that_is_too_deep_for_a_threads_stack_is_replayed():
    def program():
        weight = torch.nn.Parameter(torch.eye(8))
        optimizer = torch.optim.SGD([weight], lr=0.05)
        state = torch.ones(8)
        penalty = (state @ weight * 0).sum().sqrt()
        for _ in range(400):
            state = torch.tanh(state @ weight + 0.1)
        (penalty + state.sum()).backward()
        optimizer.step()

    usual = threading.stack_size(256 << 10)  # the usual 8 MB take a graph 32 times as deep
    try:
        fault = stop_of(program)
    finally:
        left = threading.stack_size(usual)
    check(fault, code="FF0301", op="sqrt")
    assert left == 256 << 10


@pytest.mark.parametrize("needs_grad", [False, True])
def test_the_batches_of_a_worker_keep_no_files_open(needs_grad):
    def program():
        model, kept, counts = Net(), [], []
        for x, _ in DataLoader(table(600), 2, num_workers=1):
            with torch.set_grad_enabled(needs_grad):
                kept.append(model(x + 1))
            counts.append(len(os.listdir("/proc/self/fd")))
        return max(counts) - counts[0]

    assert outcome(program)[0] < 20


def test_a_rollout_keeps_its_features_and_not_its_frames():
    def program():
        model, kept, frames = Net(), [], []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for move in range(300):
            frame = torch.full((1 << 16, 4), 2.0 * (move != 7))
            frames.append(weakref.ref(frame))
            kept.append(model(frame.mean(0)))
        assert sum(frame() is not None for frame in frames) < 30
        torch.stack(kept).sum().backward()
        optimizer.step()

    check(stop_of(program), op="log", context={"move": 7})
