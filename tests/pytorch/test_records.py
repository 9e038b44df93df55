"""The guilty record, and the line of the dataset that spoiled it."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate
from watched import Net, check, fault_of, table, train, unharmed


def backwards(records):
    return default_collate(records[::-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 2, "in_order": False, "persistent_workers": True},
        {"collate_fn": backwards},
        {"batch_size": 1},
        {"batch_size": None},
    ],
    ids=str,
)
def test_the_record_is_found_through_the_loader(options):
    def program():
        data = Subset(Subset(table(r37=-1.0), range(63, -1, -1)), torch.arange(10, 60))
        train(Net(), DataLoader(data, **{"batch_size": 8, **options}))

    check(fault_of(program), op="log", sample=37)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_same_batches_when_watched(workers):
    unharmed(lambda: train(Net(), DataLoader(table(), 8, shuffle=True, num_workers=workers), epochs=2), steps=16)


def test_two_guilty_records_are_both_named():
    fault = fault_of(lambda: train(Net(), DataLoader(table(r3=-1.0, r20=-1.0), 32)))
    assert fault["sample"] == 3
    assert fault["sample_test"].startswith("3, 20 of TensorDataset")


def test_no_record_is_blamed_for_what_the_whole_batch_lacks():
    def program():
        data = table()
        data.tensors[1][16:24] = -1
        train(Net(), DataLoader(data, 8), loss=lambda out, y: (out - y)[y > 0].mean())

    check(fault_of(program), code="FF0209", step=2, sample=None)


def test_no_record_is_blamed_for_a_fault_of_the_weights():
    fault = fault_of(lambda: train(Net(), DataLoader(table(), 1), loss=lambda out, y: (out - 50).log().sum()))
    check(fault, op="log", sample=None)


def test_an_iterable_dataset_gets_its_fault_and_no_record():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(table(r12=math.nan))

    check(fault_of(lambda: train(Net(), DataLoader(Stream(), 8))), code="FF0501", step=1, phase="input", sample=None)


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
    values = [float(each) for each in row]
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


def test_the_file_of_the_record_is_named(tmp_path):
    for index, (x, _) in enumerate(table(rows=16, r11=math.inf)):
        np.save(tmp_path / f"{index}.npy", x.numpy())

    class Files(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            x = np.load(tmp_path / f"{index}.npy")
            return x, np.ones(1, "float32")

    fault = fault_of(lambda: train(nn.Linear(4, 1), DataLoader(Files(), 8)))
    check(fault, kind="inf", sample=11, data_file=str(tmp_path / "11.npy"), line="np.load(")
