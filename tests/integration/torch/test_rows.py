"""The sample of a batch that no DataLoader gave is its row in the program's own array, table or list."""

import collections
import dataclasses
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from verdicts import check
from watched import Net, fault_of

ROWS, SIZE, BAD = 160, 16, 93


def data(value=0.0, rows=(BAD,)):
    """Features in (1, 2) and three classes. `Net` takes a logarithm, so it fails for a 0."""
    generator = np.random.default_rng(1)
    x, y = 1 + generator.random((ROWS, 4)), generator.integers(3, size=ROWS)
    x[list(rows), 2] = value
    return x, y


def stepper(model=None):
    model = model or Net()
    model.head = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.as_tensor(x).float()), torch.as_tensor(y)).backward()
        optimizer.step()

    return step


def linear():
    model = Net()
    model.features = nn.Identity()
    return model


def permuted(x, y, step):
    x, y = torch.tensor(x).float(), torch.tensor(y)
    order = torch.randperm(ROWS)
    for start in range(0, ROWS, SIZE):
        step(x[order[start : start + SIZE]], y[order[start : start + SIZE]])


def sliced(x, y, step):
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    for start in range(0, ROWS, SIZE):
        step(x[start : start + SIZE], y[start : start + SIZE])


def split(x, y, step):
    for xb, yb in zip(torch.tensor(x).split(SIZE), torch.tensor(y).chunk(ROWS // SIZE), strict=True):
        step(xb, yb)


def selected(x, y, step):
    x, y = torch.tensor(x), torch.tensor(y)
    for rows in torch.randperm(ROWS).split(SIZE):
        step(x.index_select(0, rows), y.gather(0, rows))


def one_array(x, y, step):
    table = np.column_stack([x, y])
    del x, y
    for _ in range(200):
        batch = torch.tensor(table[np.random.randint(ROWS, size=SIZE)])
        step(batch[:, :4], batch[:, 4].long())


def from_a_generator(x, y, step):
    def batches(arrays):
        order = np.random.permutation(ROWS)
        shuffled = {name: array[order] for name, array in arrays.items()}
        for start in range(0, ROWS, SIZE):
            yield {name: array[start : start + SIZE] for name, array in shuffled.items()}

    for batch in batches({"x": x, "y": y}):
        step(**batch)


def shuffled_copy(x, y, step):
    for _ in range(2):
        order = np.random.permutation(ROWS)
        xs, ys = x[order], y[order]
        for start in range(0, ROWS, SIZE):
            step(xs[start : start + SIZE], ys[start : start + SIZE])


def micro_batches(x, y, step):
    for rows in np.random.permutation(ROWS).reshape(-1, 2 * SIZE):
        xs, ys = torch.tensor(x[rows]), torch.tensor(y[rows])
        for xb, yb in zip(xs.chunk(2), ys.chunk(2), strict=True):
            step(xb, yb)


def one_at_a_time(x, y, step):
    x, y = torch.tensor(x), torch.tensor(y)
    for row in range(BAD - 3, ROWS):
        step(x[row], y[row])


def batches_of_one(x, y, step):
    for row in range(BAD - 3, ROWS):
        step(x[row : row + 1], y[row : row + 1])


@pytest.mark.parametrize(
    ("loop", "problem"),
    [
        *((loop, problem) for loop in (permuted, one_array, one_at_a_time) for problem in ("zero", "nan", "label")),
        *((loop, "nan") for loop in (sliced, selected, from_a_generator, batches_of_one)),
        *((loop, "label") for loop in (split, shuffled_copy, micro_batches)),
    ],
)
def test_row_of_an_array(loop, problem):
    def program():
        x, y = data({"zero": 0.0, "nan": np.nan, "label": 1.5}[problem])
        y[BAD] = 7 if problem == "label" else y[BAD]
        loop(x, y, stepper())

    kind = {"zero": "inf", "nan": "nan", "label": "exception"}[problem]
    check(fault_of(program), kind=kind, sample=BAD)


def test_the_text_names_the_array_and_the_row_of_the_batch():
    def program():
        features, labels = data()
        sliced(features, labels, stepper())

    check(
        fault_of(program), sample_test=f"{BAD} of x, which is row 13 of the batch; the same batch without it is healthy"
    )


Transition = collections.namedtuple("Transition", "state action")


@dataclasses.dataclass
class Example:
    x: list
    y: int


@pytest.mark.parametrize(
    ("item", "collate"),
    [
        (lambda x, y: (torch.tensor(x), y), lambda batch: (torch.stack([x for x, _ in batch]), [y for _, y in batch])),
        (lambda x, y: Transition(x, y), lambda batch: map(np.stack, zip(*batch, strict=True))),
        (
            lambda x, y: Transition(torch.tensor(x)[None], torch.tensor([y])),
            lambda batch: map(torch.cat, zip(*batch, strict=True)),
        ),
        (lambda x, y: {"x": x.tolist(), "y": y}, lambda batch: ([one[key] for one in batch] for key in "xy")),
        (lambda x, y: Example(x.tolist(), y), lambda batch: ([one.x for one in batch], [one.y for one in batch])),
    ],
    ids=["stack", "numpy", "cat", "dicts", "objects"],
)
def test_item_of_a_list(item, collate):
    def program():
        memory, step = collections.deque(map(item, *data()), maxlen=ROWS), stepper()
        for _ in range(200):
            step(*collate(random.sample(memory, SIZE)))

    check(fault_of(program), op="log", sample=BAD)


@pytest.mark.parametrize("library", [np, torch])
def test_row_of_a_replay_buffer_that_has_wrapped_around_and_is_drawn_twice(library):
    class Buffer:
        def __init__(self):
            self.states, self.actions = library.ones((40, 4)), library.zeros(40, dtype=library.int64)

        def sample(self, newest):
            rows = np.random.randint(40, size=8)
            rows[[2, 5]] = newest
            return self.states[rows], self.actions[rows]

    def program():
        buffer, step = Buffer(), stepper()
        for time, (x, y) in enumerate(zip(*map(library.asarray, data()), strict=True)):
            buffer.states[time % 40], buffer.actions[time % 40] = x, y
            if time > BAD - 4:
                step(*buffer.sample(time % 40))

    fault = fault_of(program)
    check(fault, op="log", sample=BAD % 40)
    assert fault["sample_test"].startswith(f"{BAD % 40} of buffer.states, which is rows 2, 5 ")


@pytest.mark.parametrize(
    "scale",
    [
        lambda part, whole: (part - np.nanmean(whole, 0)) / np.nanstd(whole, 0),
        lambda part, whole: (part - np.nanmin(whole, 0)) / (np.nanmax(whole, 0) - np.nanmin(whole, 0)),
        lambda part, whole: (part / 255 - 0.5) / 0.3,
        lambda part, whole: part.astype(np.float16),
    ],
    ids=["standardised", "to the unit range", "by constants", "cast"],
)
def test_row_that_is_scaled_after_indices_that_are_gone(scale):
    def program():
        (x, y), step = data(np.nan), stepper(linear())

        def draw():
            rows = np.random.randint(ROWS, size=2 * SIZE)
            return scale(x[rows], x), y[rows]

        for _ in range(200):
            step(*draw())

    check(fault_of(program), phase="input", sample=BAD)


def test_row_under_noise_is_blamed_and_noise_is_not():
    def program(value, noise):
        (x, y), step = data(value), stepper()
        for rows in np.random.permutation(ROWS).reshape(-1, SIZE):
            step(x[rows] * noise(), y[rows])

    check(fault_of(lambda: program(-1.0, lambda: np.random.uniform(0.5, 1.5, (SIZE, 4)))), op="log", sample=BAD)
    check(fault_of(lambda: program(1.5, lambda: np.random.random((SIZE, 4)) > 0.01)), op="log", sample=None)


def test_noise_that_pytorch_adds_is_no_samples_fault():
    def program():
        (x, y), step = map(torch.tensor, data(1.5)), stepper()
        for rows in torch.randperm(ROWS).split(SIZE):
            step(x[rows] * (torch.rand(SIZE, 1) > 0.03), y[rows])

    check(fault_of(program), op="log", sample=None, sample_test=None)


def test_of_two_samples_that_are_mixed_the_bad_one_is_blamed():
    def program():
        (x, y), step = map(torch.tensor, data(np.nan)), stepper()
        for start in range(0, 64, SIZE):
            partners = torch.arange(start, start + SIZE) + 80
            step((x[start : start + SIZE] + x[partners]) / 2, y[start : start + SIZE])

    check(fault_of(program), sample=BAD)


def test_array_that_is_replaced_by_a_shuffled_one():
    def program(late):
        (x, y), step = data(1.5 if late else 0.0), stepper()
        for epoch in range(2):
            order = np.random.permutation(ROWS)
            x, y = x[order], y[order]
            x[5, 0] *= epoch == 0
            for start in range(0, ROWS, SIZE):
                step(x[start : start + SIZE], y[start : start + SIZE])

    check(fault_of(lambda: program(False)), sample=BAD)
    fault = fault_of(lambda: program(True))
    check(fault, sample=None)
    assert "now 5 of x, which the program has shuffled" in fault["sample_test"]


def test_list_that_is_shuffled_in_place_has_no_lasting_index():
    def program():
        pairs, step = list(zip(*data(), strict=True)), stepper()
        for _ in range(2):
            random.shuffle(pairs)
            for start in range(0, ROWS, SIZE):
                step(*map(np.stack, zip(*pairs[start : start + SIZE], strict=True)))

    check(fault_of(program), op="log", sample=None)


def test_the_number_of_a_stored_batch_is_no_sample():
    def program():
        batches = [(x.copy(), y.copy()) for x, y in zip(*(np.split(part, 20) for part in data()), strict=True)]
        step = stepper()
        for x, y in batches:
            step(x, y)

    check(fault_of(program), op="log", sample=None)


def test_a_split_is_the_array_that_the_batch_was_cut_from():
    def program():
        (x, y), step = data(), stepper()
        x_train, y_train = x[::-1][:128].copy(), y[::-1][:128].copy()
        for start in range(0, 128, SIZE):
            step(x_train[start : start + SIZE], y_train[start : start + SIZE])

    check(fault_of(program), sample=ROWS - 1 - BAD)


def test_equal_rows_are_told_apart_only_by_their_indices():
    def program(keeps_indices):
        (x, y), step = data(), stepper()
        x[7], y[7] = x[BAD], y[BAD]
        drawn = [np.random.permutation(np.arange(80, 96))]
        step(x[drawn[0]], y[drawn[0] if keeps_indices else drawn.pop()])

    check(fault_of(lambda: program(True)), sample=BAD)
    check(fault_of(lambda: program(False)), sample=None)


def test_training_on_all_rows_at_once():
    def program():
        x, y = map(torch.tensor, data())
        step = stepper()
        for _ in range(3):
            step(x, y)

    check(fault_of(program), step=0, sample=BAD)


def test_a_large_memory_map_is_read_only_at_the_indices(tmp_path):
    def program():
        x, step = np.memmap(tmp_path / "x", np.float32, "w+", shape=(1 << 33, 4)), stepper()
        rows = np.random.randint(1 << 32, 1 << 33, size=SIZE)
        x[rows] = data(rows=[3])[0][:SIZE]
        found.append(rows[3])
        step(x[rows], np.zeros(SIZE, np.int64))

    found = []
    check(fault_of(program), sample=found[0])


@pytest.mark.parametrize("take", ["iloc", "loc", "sample"])
def test_row_of_a_table_by_its_position(take):
    def program():
        (x, y), step = data(), stepper()
        frame = pd.DataFrame(x, columns=list("abcd")).assign(label=y, name="some text")
        frame.index = [f"r{row}" for row in range(ROWS)]
        del x, y
        for _ in range(20):
            for start in range(0, ROWS, SIZE):
                batch = (
                    frame.loc[frame.index[start : start + SIZE]] if take == "loc" else frame.iloc[start : start + SIZE]
                )
                batch = frame.sample(SIZE) if take == "sample" else batch
                step(batch[list("dcba")].to_numpy(copy=True), batch["label"].to_numpy(copy=True))

    check(fault_of(program), op="log", sample=BAD)


def test_table_that_is_replaced_by_a_shuffled_one():
    def program():
        frame, step = pd.DataFrame(data()[0]), stepper()
        for _ in range(2):
            frame = frame.sample(frac=1)
            for start in range(0, ROWS, SIZE):
                step(frame.iloc[start : start + SIZE].to_numpy(copy=True), [0] * SIZE)

    check(fault_of(program), op="log", sample=BAD)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_token_id_out_of_range(is_ragged):
    def program():
        lengths = np.random.randint(3, 17, ROWS) if is_ragged else [17] * ROWS
        texts = [np.random.randint(1, 20, length).tolist() for length in lengths]
        texts[BAD][1] = 20
        texts = texts if is_ragged else np.array(texts, np.uint16)
        model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def draw():
            rows = [list(map(int, texts[row])) for row in np.random.randint(ROWS, size=SIZE)]
            padded = np.array([row + [0] * (17 - len(row)) for row in rows])
            return torch.tensor(padded[:, :-1]), torch.tensor(padded[:, 1:])

        for _ in range(200):
            x, y = draw()
            nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
            optimizer.step()

    check(fault_of(program), kind="exception", op="embedding", sample=BAD)


def test_windows_of_a_series_name_its_bad_row():
    def program():
        series, step = data(np.nan)[0][:, 2].copy(), stepper()
        for _ in range(200):
            step(np.stack([series[at : at + 4] for at in np.random.randint(ROWS - 4, size=SIZE)]), [0] * SIZE)

    check(fault_of(program), phase="input", sample=BAD)


def test_a_token_out_of_range_in_windows_of_a_stream_of_tokens():
    def program():
        tokens = torch.randint(20, (600,))
        tokens[311] = 20
        model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(200):
            starts = torch.randint(len(tokens) - SIZE, (SIZE,))
            x, y = (torch.stack([tokens[at + shift : at + shift + SIZE] for at in starts]) for shift in (0, 1))
            nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
            optimizer.step()

    check(fault_of(program), kind="exception", sample=311)


def test_transition_whose_values_are_all_common():
    """Many rows have this action, and most states hold a 0, as the bad transition's duration does."""

    def program():
        states = np.random.randint(3, size=(ROWS + 1, 4)).astype(np.float32) / 5
        buffer = {"state": states[:-1], "next": states[1:], "action": np.random.randint(3, size=ROWS)}
        buffer |= {"gain": np.random.randint(2, size=ROWS) * 1.0, "seconds": np.random.uniform(1, 2, ROWS)}
        buffer["gain"][BAD], buffer["seconds"][BAD] = 1, 0
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def draw():
            rows = np.random.randint(ROWS, size=SIZE)
            return [torch.as_tensor(column[rows]) for column in buffer.values()]

        for _ in range(200):
            state, following, action, gain, seconds = draw()
            target = gain / seconds + model(following).amax(1).detach()
            (model(state).gather(1, action[:, None])[:, 0] - target).square().mean().backward()
            optimizer.step()

    check(fault_of(program), op="div", sample=BAD)


def test_windows_of_a_table_name_the_row_that_is_bad_and_not_where_they_begin():
    def program():
        (series, _), model = data(), nn.Linear(32, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(200):
            starts = np.random.randint(ROWS - 9, size=SIZE)
            x = torch.tensor(np.stack([series[at : at + 8] for at in starts])).float()
            (model(x.log().flatten(1)) - torch.tensor(series[starts + 8, :1])).square().mean().backward()
            optimizer.step()

    check(fault_of(program), op="log", sample=BAD)


def test_sequences_that_are_padded_with_time_first():
    def program():
        texts, model = (
            [torch.randint(1, 20, (length,)) for length in np.random.randint(3, 12, ROWS)],
            nn.Embedding(20, 2),
        )
        texts[BAD][0] = 20
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(200):
            model(nn.utils.rnn.pad_sequence(random.sample(texts, SIZE))).square().mean().backward()
            optimizer.step()

    check(fault_of(program), kind="exception", sample=BAD)


def test_labels_that_are_shifted_on_the_way():
    def program():
        (x, y), step = data(1.5), stepper()
        y += 1
        y[BAD] = 0

        def draw():
            rows = np.random.randint(ROWS, size=2 * SIZE)
            return x[rows], y[rows] - 1

        for _ in range(200):
            step(*draw())

    check(fault_of(program), kind="exception", sample=BAD)


def test_batch_that_is_changed_in_place():
    def program():
        (x, y), step = map(torch.tensor, data()), stepper(linear())
        for rows in torch.randperm(ROWS).split(SIZE):
            batch = x[rows]
            batch[:, 2] = batch[:, 2].log()
            batch -= 1
            step(batch, y[rows])

    check(fault_of(program), op="log", sample=BAD)


def test_a_model_that_is_a_bare_tensor():
    def program():
        x, weight = torch.tensor(data()[0]), torch.ones(4, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for rows in torch.randperm(ROWS).split(SIZE):
            (x[rows].log() @ weight).square().mean().backward()
            optimizer.step()

    check(fault_of(program), op="log", sample=BAD)


def test_show_prints_the_row_of_each_array_and_its_id_in_the_table(tmp_path):
    def program():
        (features, labels), step = data(np.nan), stepper()
        frame = pd.DataFrame(features, [f"r{row}" for row in range(ROWS)])
        frame = frame.assign(stop_id=list(np.zeros((ROWS, 2))), city_id=3, tripId=np.arange(ROWS) + 7000)
        for rows in np.random.permutation(ROWS).reshape(-1, SIZE):
            step(features[rows], labels[rows])
        return frame

    fault_of(program, out=tmp_path, capsule_limit=1)
    shown = subprocess.check_output([sys.executable, "-m", "firstfault", "show", tmp_path], text=True)
    for wanted in (f"row {BAD} of features", f"tripId={7000 + BAD}, index 'r{BAD}'", "['features']", "['labels']"):
        assert wanted in shown
