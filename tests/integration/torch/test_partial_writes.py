"""Small writes to large tensors: a bad value is found where it is written, and the rest of the tensor is not read."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from verdicts import check
from watched import fault_of, outcome, unharmed

ROWS, WIDTH, STEPS, BAD_STEP = 4096, 24, 6, 4
COLUMNS = torch.arange(WIDTH)


def spread(rows):
    return rows[:, None].expand(-1, WIDTH)


def one_hot(rows):
    return torch.zeros(ROWS, dtype=torch.bool).index_fill_(0, rows, True)


def sparse(rows, values):
    return torch.sparse_coo_tensor(rows[None], values, (ROWS, WIDTH), check_invariants=True)


def add_in_place(table, rows, values):
    table[rows] += values


# Each writes two rows of values, of which the last may be bad, at two adjacent rows of a table.
WRITES = {
    "tensor": lambda table, rows, values: table.__setitem__(rows, values),
    "negative": lambda table, rows, values: table.__setitem__(rows - ROWS, values),
    "int32": lambda table, rows, values: table.__setitem__(rows.int(), values),
    "list": lambda table, rows, values: table.__setitem__(rows.tolist(), values),
    "array": lambda table, rows, values: table.__setitem__(rows.numpy(), values),
    "int": lambda table, rows, values: table.__setitem__(int(rows[1]), values[1]),
    "numpy int": lambda table, rows, values: table.__setitem__(np.int64(rows[1]), values[1]),
    "scalar tensor": lambda table, rows, values: table.__setitem__(rows[1], values[1]),
    "slice": lambda table, rows, values: table.__setitem__(slice(rows[0], rows[1] + 1), values),
    "stepped slice": lambda table, rows, values: table.__setitem__(slice(int(rows[0]), None, ROWS), values[1]),
    "ellipsis": lambda table, rows, values: table.__setitem__((..., None, rows, slice(-2, None)), values[:, -2:]),
    "elements": lambda table, rows, values: table.__setitem__((rows, COLUMNS[-2:]), values[:, -1]),
    "broadcast": lambda table, rows, values: table.__setitem__((rows[:, None], COLUMNS), values),
    "mask": lambda table, rows, values: table.__setitem__(one_hot(rows), values),
    "+=": add_in_place,
    "data": lambda table, rows, values: table.data.__setitem__(rows, values),
    "transposed": lambda table, rows, values: table.T.__setitem__((slice(None), rows), values.T),
    "narrow": lambda table, rows, values: table.narrow(0, int(rows[0]), 2).copy_(values),
    "out": lambda table, rows, values: torch.mul(values, 2, out=table.data[rows[0] : rows[1] + 1]),
    "foreach": lambda table, rows, values: torch._foreach_add_([table[int(row)] for row in rows], list(values)),
    "index_put_": lambda table, rows, values: table.index_put_((rows,), values, accumulate=True),
    "index_copy_": lambda table, rows, values: table.index_copy_(0, rows, values),
    "index_add_": lambda table, rows, values: table.index_add_(dim=-2, index=rows, source=values),
    "index_fill_": lambda table, rows, values: table.index_fill_(0, rows, values[1, -1]),
    "scatter_": lambda table, rows, values: table.scatter_(0, spread(rows), values),
    "scatter_add_": lambda table, rows, values: table.scatter_add_(0, spread(rows).contiguous(), values),
    "scatter_reduce_": lambda table, rows, values: table.scatter_reduce_(0, spread(rows), values, "sum"),
    "put_": lambda table, rows, values: table.put_(spread(rows) * WIDTH + COLUMNS, values),
    "sparse": lambda table, rows, values: table.add_(sparse(rows, values)),
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def rows_of(step):
    return torch.tensor([0, 1]) + 100 + 611 * step


def values_of(step, bad_step):
    given = torch.ones(2, WIDTH)
    given[1, -1] = -1 if step == bad_step else 1
    return given.sqrt()


class Bank(nn.Module):
    """Never reads what it stores, so only the check of its buffer can find a bad value there."""

    def __init__(self, write, bad_step=None):
        super().__init__()
        self.linear, self.write, self.bad_step = nn.Linear(4, 1), write, bad_step
        self.register_buffer("bank", torch.zeros(ROWS, WIDTH))

    def forward(self, x, step):
        self.write(self.bank, rows_of(step), values_of(step, self.bad_step))
        return self.linear(x)


def train(model, between=lambda step: None):
    optimizer = torch.optim.SGD(model.linear.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(torch.ones(2, 4), step).square().mean().backward()
        optimizer.step()
        between(step)
    return model


def hide_nan(table):
    """Write where no call and no version shows it, so that only a read of the whole table finds it."""
    table.detach().numpy()[ROWS - 1, 0] = math.nan


@every_write
def test_a_bad_value_in_a_buffer(write):
    fault = fault_of(lambda: train(Bank(write, BAD_STEP)))
    check(fault, step=BAD_STEP, op="sqrt", tensor="bank", line="given.sqrt()")


@every_write
def test_the_rest_of_a_buffer_is_not_read(write):
    def program():
        model = Bank(write)
        train(model, lambda step: step == 2 and hide_nan(model.bank))
        model.bank.numpy()[ROWS - 1] = 0
        return model

    unharmed(program, steps=STEPS)


@every_write
def test_a_skipped_step_is_taken_out_of_a_buffer(write):
    model, report = outcome(lambda: train(Bank(write, BAD_STEP)), on_fault="skip", capsule_limit=0)
    wanted = torch.zeros(ROWS, WIDTH)
    for step in set(range(STEPS)) - {BAD_STEP}:
        write(wanted, rows_of(step), values_of(step, None))
    assert torch.equal(model.bank, wanted)
    assert report["fault"]["step"] == BAD_STEP


@every_write
def test_a_bad_value_in_a_parameter(write):
    def program():
        model = Bank(lambda *_: None)
        model.table = nn.Parameter(torch.zeros(ROWS, WIDTH))
        train(model, torch.no_grad()(lambda step: write(model.table, rows_of(step), values_of(step, BAD_STEP))))

    check(fault_of(program), step=BAD_STEP + 1, op="sqrt", line="given.sqrt()")


@pytest.mark.parametrize("name", ["int", "slice", "narrow"])
def test_a_parameter_that_overflows_at_some_rows(name):
    def program():
        model = Bank(lambda *_: None)
        model.table = nn.Parameter(torch.zeros(ROWS, WIDTH, dtype=torch.half))

        @torch.no_grad()
        def between(step):
            WRITES[name](model.table, rows_of(step), torch.full((2, WIDTH), 7e4 if step == BAD_STEP else 1.0))

        train(model, between)

    check(fault_of(program), kind="inf", step=BAD_STEP + 1)


@every_write
def test_a_bad_value_in_a_plain_table_is_traced_when_it_is_read(write):
    def program():
        table, model = torch.zeros(ROWS, WIDTH), nn.Linear(WIDTH, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(STEPS):
            write(table, rows_of(step), values_of(step, 2))
            optimizer.zero_grad()
            model(table[rows_of(max(step - 2, 0))]).square().mean().backward()
            optimizer.step()

    check(fault_of(program), op="sqrt", line="given.sqrt()")


@pytest.mark.parametrize(
    "write",
    [
        lambda table, rows, values: torch.ops.aten.index_copy_(table, 0, rows, values),
        lambda table, rows, values: (table.data[0].zero_(), torch.ops.aten.index_copy_(table, 0, rows, values)),
        lambda table, rows, values: (torch.ops.aten.index_copy_(table, 0, rows, values), table[0].zero_()),
    ],
)
def test_a_write_that_only_the_version_shows(write):
    check(fault_of(lambda: train(Bank(write, BAD_STEP))), tensor="bank")


def test_such_a_write_to_a_huge_buffer_is_found_before_it_is_saved():
    saved = []

    def program():
        model = Bank(lambda table, rows, values: torch.ops.aten.index_copy_(table, 0, rows - 1, values), STEPS - 1)
        model.bank = torch.zeros(100 * ROWS, WIDTH)
        saved.append(train(model).state_dict())

    check(fault_of(program), tensor="bank")
    assert saved == []


@pytest.mark.parametrize("spoil", [hide_nan, lambda table: table[5].fill_(math.nan)])
def test_a_buffer_that_is_spoiled_after_the_last_call(spoil):
    kept = []

    def program():
        kept.append(train(Bank(WRITES["tensor"])))
        spoil(kept[0].bank)

    check(fault := fault_of(program), code="FF0603", tensor="bank", step=None)
    assert (fault["location"] is None) == (spoil is hide_nan)


def test_a_buffer_that_is_replaced_twice_in_a_call():
    def program():
        def write(table, rows, values):
            for _ in range(2):
                model.bank.data = model.bank + values[1]

        train(model := Bank(write, BAD_STEP))

    check(fault_of(program), step=BAD_STEP, op="sqrt")


def test_a_cache_under_inference_mode():
    @torch.inference_mode()
    def program():
        model = Bank(WRITES["slice"], BAD_STEP)
        for step in range(STEPS):
            model(torch.ones(2, 4), step)

    check(fault_of(program), op="sqrt", tensor="bank", line="given.sqrt()")


def test_a_mask_in_a_buffer_does_not_hide_a_later_nan():
    def write(table, rows, values):
        table[rows - 50] = -math.inf
        table[rows] = values

    unharmed(lambda: train(Bank(write)), steps=STEPS)
    check(fault_of(lambda: train(Bank(write, BAD_STEP))), step=BAD_STEP, tensor="bank")


def test_a_table_of_placeholders_is_not_blamed_once_it_is_filled():
    def program():
        table, model = torch.full((STEPS, 2048), math.nan), nn.Linear(2048, 1)
        for row in range(STEPS):
            for part in range(32):
                table[row, 64 * part : 64 * part + 64] = torch.ones(64)
        table[3, :WIDTH] = values_of(0, 0)[1]
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
        for row in range(STEPS):
            model(table[row]).sum().backward()
            optimizer.step()

    check(fault_of(program), op="sqrt", line="given.sqrt()")


OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "momentum": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.5),
    "SparseAdam": torch.optim.SparseAdam,
    "Adagrad": torch.optim.Adagrad,
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def embed(make, before=lambda step, table, optimizer: None, bad_step=None):
    table = nn.Embedding(ROWS, WIDTH, sparse=True)
    optimizer = make(table.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        (table(rows_of(step)).clamp(-3e38, 3e38) * values_of(step, bad_step)).mean().backward()
        before(step, table, optimizer)
        optimizer.step()
    return table


@every_optimizer
def test_a_bad_sparse_gradient(make):
    check(fault_of(lambda: embed(make, bad_step=BAD_STEP)), step=BAD_STEP, op="sqrt", line="given.sqrt()")


@every_optimizer
def test_a_sparse_step_that_spoils_its_rows(make):
    def before(step, table, optimizer):
        optimizer.param_groups[0]["lr"] = math.inf if step == BAD_STEP else 0.01

    check(fault_of(lambda: embed(make, before)), step=BAD_STEP, phase="optimizer", line="optimizer.step()")


@every_optimizer
def test_a_sparse_step_does_not_read_other_rows(make):
    def before(step, table, optimizer):
        if step == 3:
            hide_nan(table.weight)

    unharmed(lambda: embed(make, before), steps=STEPS)


def test_a_sparse_step_that_also_writes_other_rows():
    class Decaying(torch.optim.SGD):
        steps = 0

        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data[7] /= BAD_STEP - self.steps
            self.steps += 1

    check(fault_of(lambda: embed(Decaying)), step=BAD_STEP, phase="optimizer")
