"""Memory that a tensor only borrows can be closed or resized as soon as it could be unwatched."""

import collections
import dataclasses
import functools
import math
import mmap
import os
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from verdicts import check
from watched import Net, fault_of, outcome, table, train, unharmed

from firstfault import _native

stop_of = functools.partial(fault_of, on_fault="stop")
ROWS = table().tensors[0].numpy()
TARGETS = table().tensors[1]
Pair = collections.namedtuple("Pair", "x weight")


@dataclasses.dataclass
class Fields:
    x: object


@dataclasses.dataclass(slots=True, frozen=True)
class Slots:
    x: object


class Unpacking(Net):
    def forward(self, given):
        x = given["x"] if isinstance(given, dict) else getattr(given, "x", given)
        return super().forward(torch.tensor(np.asarray(x)) if not torch.is_tensor(x) else x)


def viewed(buffer):
    return np.frombuffer(buffer, np.float32, ROWS.size).reshape(ROWS.shape)


BORROWERS = {
    "from_numpy": torch.from_numpy,
    "as_tensor": torch.as_tensor,
    "from_dlpack": torch.from_dlpack,
    "frombuffer": lambda array: torch.frombuffer(array, dtype=torch.float32).view(-1, 4),
    "view": lambda array: torch.from_numpy(array).t().contiguous().t() + torch.from_numpy(array)[:, :1] * 0,
    "with a gradient": lambda array: torch.from_numpy(array).requires_grad_(),
    "array": lambda array: array,
    "memoryview": memoryview,
    "named tuple": lambda array: Pair(torch.from_numpy(array), 1.0),
    "dataclass": lambda array: Fields(torch.from_numpy(array)),
    "slots": lambda array: Slots(torch.from_numpy(array)),
    "ordered dictionary": lambda array: collections.OrderedDict(x=torch.from_numpy(array)),
    "array in a dataclass": Fields,
}


def step_from_mappings(borrow, bad_step=None):
    """Closes each batch's mapping between the backward pass and the update, which is the earliest that it can."""
    model = Unpacking()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        mapping = mmap.mmap(-1, ROWS.nbytes)
        viewed(mapping)[:] = ROWS
        if step == bad_step:
            viewed(mapping)[5, 2] = -3.0
        optimizer.zero_grad()
        F.mse_loss(model(borrow(viewed(mapping))), TARGETS).backward()
        mapping.close()
        optimizer.step()
    return model


@pytest.mark.parametrize("borrow", BORROWERS.values(), ids=BORROWERS)
def test_a_mapping_can_be_closed(borrow):
    unharmed(lambda: step_from_mappings(borrow), steps=3)


@pytest.mark.parametrize("name", ["from_numpy", "view", "array", "named tuple", "slots", "ordered dictionary"])
def test_a_batch_whose_mapping_was_closed_is_still_diagnosed(name):
    fault = stop_of(lambda: step_from_mappings(BORROWERS[name], bad_step=1))
    check(fault, step=1, op="log", module="features", confidence="reproduced")
    assert "-3" in fault["cause"]


def test_a_shared_block_can_be_closed_after_training_through_a_loader():
    def program():
        block = shared_memory.SharedMemory(create=True, size=ROWS.nbytes)
        try:
            viewed(block.buf)[:] = ROWS
            model = train(Net(), DataLoader(TensorDataset(torch.from_numpy(viewed(block.buf)), TARGETS), 16))
            block.close()
        finally:
            block.unlink()
        return model

    unharmed(program, steps=4)


def test_a_function_that_was_mapped_does_not_keep_its_closure_open():
    def fit(x):
        model = Net()
        torch.vmap(lambda scale: model(x * scale))(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return model

    def program():
        mapping = mmap.mmap(-1, ROWS.nbytes)
        viewed(mapping)[:] = ROWS
        model = fit(torch.from_numpy(viewed(mapping)))
        mapping.close()
        return model

    unharmed(program, steps=1)


def test_arrays_can_be_resized():
    def program():
        rows, order, raw = ROWS.copy(), np.arange(8), bytearray(ROWS.tobytes())
        model = train(Net(), [(torch.from_numpy(rows)[order], TARGETS[order])])
        train(model, [(torch.from_numpy(viewed(raw)), TARGETS)])
        rows.resize(3)
        order.resize(99)
        raw.extend(bytes(64))
        return model

    unharmed(program, steps=2)


def test_a_bad_value_that_the_program_handles_keeps_nothing_open():
    def program():
        model, mapping = train(Net(), [table().tensors]), mmap.mmap(-1, ROWS.nbytes)
        viewed(mapping)[:] = -1.0
        assert torch.from_numpy(viewed(mapping)).log().isnan().all()
        loader = DataLoader(TensorDataset(torch.from_numpy(viewed(mapping)), TARGETS), 64)
        assert not any(math.isfinite(F.mse_loss(model(x), y).item()) for x, y in loader)
        del loader
        assert not math.isfinite(model(torch.from_numpy(viewed(mapping))).sum().item())
        mapping.close()
        return mapping.closed

    assert outcome(program)[0] is True


@pytest.mark.parametrize("how", ["closed", "truncated"])
def test_memory_that_goes_before_its_tensor_is_not_read(how, tmp_path):
    def program():
        with open(tmp_path / "rows", "w+b") as file:
            ROWS.tofile(file)
            mapping = mmap.mmap(file.fileno(), 0)
        x = torch.from_numpy(np.ndarray(ROWS.shape, np.float32, mapping))
        model = train(Net(), [(x, TARGETS)])
        mapping.close() if how == "closed" else os.truncate(tmp_path / "rows", 0)
        del x
        return train(model, [table().tensors])

    unharmed(program, steps=2)


@pytest.mark.parametrize(
    "cut",
    [
        lambda array: array[3:9, 2],
        lambda array: array[::7, 1::40],
        lambda array: array.T[5:8],
        lambda array: array.reshape(10, 5, 4, 50)[1::3, :, 2, ::20],
        lambda array: np.lib.stride_tricks.as_strided(array, (30, 6), (0, 400)),
        lambda array: array[4, 4:5].reshape(()),
        lambda array: array.view(np.complex64)[::9, 3:7],
    ],
)
def test_the_copy_of_a_strided_tensor_has_its_values(cut):
    whole = np.arange(10_000, dtype=np.float32).reshape(100, 100)

    def program():
        torch.from_numpy(cut(whole)).sum()
        expected = cut(whole).copy()
        whole[:] = -1
        tape = _native.outermost_tape()
        return tape.entries()[-1].arguments[0].value, expected

    held, expected = outcome(program)[0]
    assert np.array_equal(held.numpy(), expected)


def test_only_borrowed_memory_is_copied():
    shared, small = torch.ones(1 << 16).share_memory_(), torch.ones(3).share_memory_()
    exported = torch.ones(3)
    exported.numpy()
    assert all(_native.with_own_memory(tensor) is tensor for tensor in (shared, exported, nn.Parameter(torch.ones(1))))
    assert _native.with_own_memory(torch.from_numpy(ROWS)).data_ptr() != ROWS.ctypes.data
    assert not _native.with_own_memory(small).is_shared()
