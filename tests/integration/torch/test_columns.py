"""A bad input gets its column, and the line of pandas that made it."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from verdicts import check
from watched import fault_of

ROWS = 96
FEATURES = ["a", "made", "b"]


def raw():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"a": generator.random(ROWS), "b": 1 + generator.random(ROWS), "zero": 0.0})
    frame["key"], frame["text"] = np.arange(ROWS) % 4, "1.5"
    frame["unused"] = np.where(np.arange(ROWS) % 2, np.nan, 1.0)
    frame.loc[41, ["b", "key", "text"]] = 0.0, 9, "n/a"
    return frame


def train(x):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in x if isinstance(x, DataLoader) else (x[start : start + 16] for start in range(0, len(x), 16)):
        values = batch[FEATURES].to_numpy(copy=True) if isinstance(batch, pd.DataFrame) else batch
        model(torch.as_tensor(values).float()).square().mean().backward()
        optimizer.step()


def divided():
    frame = raw()
    frame["made"] = frame.a / frame.b
    train(frame)


def joined():
    frame = raw().merge(pd.DataFrame({"key": range(4), "made": [0.1, 0.2, 0.3, 0.4]}), on="key", how="left")
    frame[FEATURES] = (frame[FEATURES] - frame[FEATURES].mean()) / frame[FEATURES].std()
    train(frame)


def mapped():
    frame = raw()
    frame["level"] = frame["key"].map({0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4})
    frame = frame.rename(columns={"level": "made"})
    frame["made"] = frame["made"] * 2
    train(frame)


def coerced():
    def load():
        frame = raw()
        frame["made"] = pd.to_numeric(frame["text"], errors="coerce")
        return torch.tensor(frame[FEATURES].to_numpy())

    x = load()
    train(x)


def shifted():
    frame = raw()
    frame["made"] = frame["a"].shift(1)
    x = frame[FEATURES].to_numpy(np.float32, copy=True)
    del frame
    train(x)


def repaired_and_spoiled_again():
    frame = raw()
    frame["made"] = frame["a"].shift(1)
    frame["made"] = frame["made"].fillna(1)
    frame["made"] = frame["made"] / frame["b"]
    train(frame)


def spoiled_twice():
    frame = raw()
    frame["made"] = frame["a"].shift(-1)
    frame["made"] = frame["made"] + frame["key"].map({0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4})
    train(frame)


class Rows(Dataset):
    def __init__(self):
        frame = raw()
        frame["made"] = frame.a.div(frame.b)
        self.x = frame[FEATURES].to_numpy(copy=True)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index]


def in_a_dataset():
    data = Rows()
    train(DataLoader(data, batch_size=16, shuffle=True))


@pytest.mark.parametrize(
    ("program", "op", "line", "sample"),
    [
        (divided, "div", "frame.a / frame.b", 41),
        (joined, "merge", "raw().merge(", 41),
        (mapped, "map", 'frame["level"] =', 41),
        (coerced, "to_numeric", "pd.to_numeric", 41),
        (shifted, "shift", "shift(1)", 0),
        (repaired_and_spoiled_again, "div", '/ frame["b"]', 41),
        (spoiled_twice, "map", ".map(", 41),
        (in_a_dataset, "div", "frame.a.div", 41),
    ],
)
def test_the_line_and_the_column(program, op, line, sample):
    fault = fault_of(program)
    check(fault, phase="input", op=op, line=line, sample=sample)
    assert fault["cause"].startswith("Column 'made' of "), fault["cause"]


def test_a_constant_column_that_is_standardised():
    def program():
        frame = raw().assign(made=3.0)[FEATURES]
        centre, spread = frame.mean(), frame.std()
        frame = (frame - centre) / spread
        train(frame)

    fault = fault_of(program)
    check(fault, code="FF0506", step=0, line="/ spread", sample=None, sample_test=None, commands=[])
    assert fault["cause"].startswith("Column 'made' of frame is NaN in every row, so no sample is to blame.")
    assert "drop" not in fault["fix"]


def test_an_infinity_that_spoils_its_column_is_the_origin():
    def program():
        frame = raw()
        frame["made"] = frame.a / frame.b
        frame = frame[FEATURES]
        frame = (frame - frame.mean()) / frame.std()
        train(frame)

    with np.errstate(all="ignore"):
        check(fault_of(program), code="FF0506", line="frame.a / frame.b", sample=None)


def test_a_column_of_an_array_is_named_by_its_position():
    def program():
        x = np.random.random((ROWS, 3))
        x[:, 1] = np.nan
        train(x)

    fault = fault_of(program)
    check(fault, code="FF0506", sample=None)
    assert fault["cause"].startswith("Column 1 of x is NaN in every row")


def test_a_column_that_is_bad_in_one_batch_is_not_bad_in_every_row():
    def program():
        x = np.random.random((ROWS, 3))
        x[16:32, 1] = np.nan
        train(x)

    check(fault_of(program), code="FF0502", step=1, sample=None)


def test_an_empty_cell_is_no_fault_of_the_arithmetic_after_it(tmp_path):
    frame = raw().assign(made=0.5)
    frame.loc[20, "made"] = np.nan
    frame.to_csv(tmp_path / "rows.csv")

    def program():
        frame = pd.read_csv(tmp_path / "rows.csv")
        frame["made"] = frame["made"] / frame["a"]
        train(frame)

    fault = fault_of(program)
    check(fault, line="torch.as_tensor", sample=20)
    assert f"column 'made' of frame is NaN in 1 of {ROWS} rows" in fault["notes"]


def test_preparing_the_table_again_leaves_no_trace(tmp_path):
    calls = []

    def load():
        calls.append(1)
        with open(tmp_path / "log", "a") as log:
            log.write("loaded\n")
        return raw().assign(made=lambda frame: frame.a / frame.b)

    def program():
        frame = load()
        train(frame)

    check(fault_of(program), line="frame.a / frame.b", sample=41)
    assert (calls, (tmp_path / "log").read_text()) == ([1], "loaded\n")
