"""The bad sample, and the line of the dataset that spoiled it."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate
from verdicts import check
from watched import Net, fault_of, finding_of, table, train, unharmed


def backwards(samples):
    return default_collate(samples[::-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        pytest.param(
            {"shuffle": True, "num_workers": 2, "in_order": False, "persistent_workers": True},
            marks=pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is new in PyTorch 2.6"),
        ),
        {"collate_fn": backwards},
        {"batch_size": 1},
        {"batch_size": None},
    ],
    ids=" ".join,
)
def test_the_sample_is_found_through_the_loader(options):
    def program():
        data = Subset(Subset(table(r37=-1.0), range(63, -1, -1)), torch.arange(10, 60))
        train(Net(), DataLoader(data, **{"batch_size": 8, **options}))

    check(fault_of(program), op="log", sample=37)


class Doubled(Dataset):
    def __init__(self, inner, partners=None):
        self.inner, self.partners = inner, partners

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return 2 * x, y if self.partners is None else self.partners[0][1]


@pytest.mark.parametrize(
    ("wrap", "sample"),
    [
        (lambda data: ConcatDataset([Subset(data, range(8)), Subset(data, torch.arange(32, 64))]), 37),
        (lambda data: Doubled(Subset(data, range(3, 59))), 37),
        (lambda data: Subset(Doubled(Subset(Doubled(data), range(3, 64))), range(5, 61)), 37),
        (lambda data: ConcatDataset([table(), data]), 64 + 37),
        (lambda data: Doubled(data, partners=Subset(data, [5])), 37),
    ],
    ids=["joined subsets", "wrapped subset", "nested", "joined datasets", "a subset on the side"],
)
def test_the_index_is_followed_through_wrapped_subsets(wrap, sample):
    check(fault_of(lambda: train(Net(), DataLoader(wrap(table(r37=-1.0)), 8))), op="log", sample=sample)


def test_the_longest_sample_of_a_padded_batch_is_found():
    class Flat(nn.Linear):
        def forward(self, x):
            rows, length, _ = x.shape
            return super().forward(x.log().view(rows * length, 4)).view(rows, length).mean(1, keepdim=True)

    def pad(samples):
        return pad_sequence(samples, batch_first=True, padding_value=1.0), torch.ones(len(samples), 1)

    samples = [torch.rand(3 + index % 4, 4) + 1 for index in range(32)]
    samples[19] = -torch.ones(12, 4)
    check(fault_of(lambda: train(Flat(4, 1), DataLoader(samples, 8, collate_fn=pad))), op="log", sample=19)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_same_batches_when_watched(workers):
    unharmed(lambda: train(Net(), DataLoader(table(), 8, shuffle=True, num_workers=workers), epochs=2), steps=16)


def test_two_bad_samples_are_both_named():
    fault = fault_of(lambda: train(Net(), DataLoader(table(r3=-1.0, r20=-1.0), 32)))
    assert fault["sample"] == 3
    assert fault["sample_test"].startswith("3, 20 of TensorDataset")


def test_no_sample_is_blamed_for_what_the_whole_batch_lacks():
    def program():
        data = table()
        data.tensors[1][16:24] = -1
        train(Net(), DataLoader(data, 8), loss=lambda out, y: (out - y)[y > 0].mean())

    check(finding_of(program), code="FF0209", step=2, sample=None)


def test_no_sample_is_blamed_for_a_fault_of_the_weights():
    fault = finding_of(lambda: train(Net(), DataLoader(table(), 1), loss=lambda out, y: (out - 50).log().sum()))
    check(fault, op="log", sample=None)


class Rows(Dataset):
    def __init__(self, load):
        self.rows, self.load = table(r29=0.0).tensors[0].numpy(), load

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        features = self.load(self.rows[index])
        return torch.as_tensor(features), torch.ones(1)


def in_torch(row):
    x = torch.from_numpy(row)
    unused = (x - 9).sqrt()  # noqa: F841
    return x / x.min()


def in_numpy(row):
    gaps = np.where(row > 1.5, np.nan, row)
    filled = np.nan_to_num(gaps, nan=1.5)
    scaled = np.log(filled)
    shifted = scaled + 1
    return shifted


def in_python(row):
    values = [float(value) for value in row]
    values[0] = float("nan" if values[0] == 0 else values[0])
    return np.float32(values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("load", "op", "line"),
    [(in_torch, "div", "x / x.min()"), (in_numpy, "log", "np.log(filled)"), (in_python, None, 'float("nan"')],
)
def test_the_datasets_line_is_found(load, op, line, workers):
    def program():
        train(nn.Linear(4, 1), DataLoader(Rows(load), 8, num_workers=workers))

    check(fault_of(program), step=3, phase="input", sample=29, op=op, line=line, context={"epoch": 0})


def restacked(samples):
    x = torch.stack([sample[0] for sample in samples])
    return x, torch.stack([sample[1] for sample in samples])


def test_a_collate_function_is_not_blamed_for_a_stored_value():
    fault = fault_of(lambda: train(nn.Linear(4, 1), DataLoader(table(r12=math.nan), 8, collate_fn=restacked)))
    assert fault["sample"] == 12
    assert any("stored in the dataset" in note for note in fault["notes"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_collate_function_is_not_blamed_for_the_datasets_line():
    fault = fault_of(lambda: train(nn.Linear(4, 1), DataLoader(Rows(in_numpy), 8, collate_fn=restacked)))
    check(fault, sample=29, op="log", line="np.log(filled)")


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Doubled(Subset(data, range(8, 16)))])
def test_the_file_of_the_sample_is_named(tmp_path, wrap):
    for index, (x, _) in enumerate(table(rows=16, r11=math.inf)):
        np.save(tmp_path / f"{index}.npy", x.numpy())

    class Files(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            x = np.load(tmp_path / f"{index}.npy")
            return x, np.ones(1, "float32")

    fault = fault_of(lambda: train(nn.Linear(4, 1), DataLoader(wrap(Files()), 8)))
    check(fault, kind="inf", sample=11, data_file=str(tmp_path / "11.npy"), line="np.load(")
