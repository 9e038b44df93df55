"""Exceptions that depend on a batch which is not only tensors: texts, lengths, or records that the loop collates."""

import heapq
import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset
from verdicts import check
from watched import fault_of, stays_an_error

from firstfault._base import isolation
from firstfault._diagnosis.exceptions.loop_body import Rerun
from firstfault._integrations.torch.checks import batch_errors

CLASSES = {"cat": 0, "dog": 1}


def records(**odd):
    """Record 27 has these fields."""
    rows = [{"id": f"pet-{at}", "size": [at / 64, 1.0], "kind": ("cat", "dog")[at % 2]} for at in range(64)]
    rows[27] |= odd
    return rows


class Learner:
    def __init__(self):
        self.model = nn.Linear(2, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, x, y):
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(x), y).backward()
        self.optimizer.step()

    def step_on(self, chunk):
        x = torch.tensor([row["size"] for row in chunk])
        self.step(x, torch.tensor([CLASSES[row["kind"]] for row in chunk]))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("wrap", [list, lambda rows: Subset(rows, range(3, 64)), Stream])
def test_a_text_from_a_loader_that_the_loop_looks_up(wrap):
    def program():
        learner, loader = Learner(), DataLoader(wrap(records(kind="Dog")), 8)
        for _number, batch in enumerate(loader):
            batch = (torch.stack(batch["size"], 1).float(), batch["kind"])
            learner.step(batch[0], torch.tensor([CLASSES[kind] for kind in batch[1]]))

    check(fault_of(program), code="FF1301", sample=27, step=3, exception_type="KeyError", line="CLASSES[kind]")


def test_a_batch_from_next():
    def program():
        learner, batches = Learner(), iter(loader := DataLoader(records(size=None), 8, collate_fn=list))
        for _ in loader.batch_sampler:
            chunk = next(batches)
            learner.step_on(chunk)

    fault = fault_of(program)
    check(fault, sample=27, step=3, line='row["size"]')
    assert "None" in fault["cause"]


def test_an_empty_sequence_whose_length_is_in_a_list():
    rows = [torch.ones(0 if at == 27 else 1 + at % 3, 2) for at in range(64)]

    def program():
        model = nn.GRU(2, 2, batch_first=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(rows, 8, collate_fn=lambda batch: (pad_sequence(batch, True), list(map(len, batch))))
        for padded, lengths in loader:
            model(pack_padded_sequence(padded, lengths, True, enforce_sorted=False))[1].sum().backward()
            optimizer.step()

    check(fault_of(program), code="FF1301", sample=27, step=3, line="pack_padded_sequence")


def by_slices(learner, rows):
    for start in range(0, len(rows), 8):
        learner.step_on(rows[start : start + 8])


def by_indices(learner, rows):
    order = np.random.permutation(len(rows))
    for start in range(0, len(rows), 8):
        learner.step_on([rows[at] for at in order[start : start + 8]])


def by_drawing(learner, rows):
    for _ in range(200):
        drawn = random.sample(rows, 8)
        learner.step_on(drawn)


def by_a_generator(learner, rows):
    def batches():
        for chosen in torch.randperm(len(rows)).split(8):
            x = torch.stack([torch.tensor(rows[at]["size"]) for at in chosen])
            yield x, torch.tensor([CLASSES[rows[at]["kind"]] for at in chosen])

    for x, y in batches():
        learner.step(x, y)


def by_pandas(learner, rows):
    table = pd.DataFrame(rows).set_index("id")
    for _ in range(200):
        drawn = table.sample(8)
        learner.step(torch.tensor(drawn["size"].tolist()), torch.tensor([CLASSES[kind] for kind in drawn.kind]))


@pytest.mark.parametrize("odd", [{"size": [1.0, 2.0, 3.0]}, {"kind": "bird"}], ids=["ragged", "unknown"])
@pytest.mark.parametrize("loop", [by_slices, by_indices, by_drawing, by_a_generator, by_pandas])
def test_records_that_the_loop_collates_by_hand(loop, odd, tmp_path):
    check(fault_of(lambda: loop(Learner(), records(**odd)), out=tmp_path), code="FF1301", sample=27)
    (stored,) = tmp_path.glob("attempt-*/sample*.json")
    assert "pet-27" in json.dumps(json.loads(stored.read_text()))


def test_the_odd_shape_is_named():
    fault = fault_of(lambda: by_slices(Learner(), records(size=[1.0, 2.0, 3.0])))
    assert ("size" in fault["cause"], "3" in fault["cause"]) == (True, True), fault["cause"]


def test_a_sample_whose_type_changes_that_of_the_whole_batch():
    rows = [(torch.ones(2, dtype=torch.float64 if at == 27 else torch.float32), at % 2) for at in range(64)]

    def program():
        learner = Learner()
        for x, y in DataLoader(rows, 8):
            learner.step(x, y)

    fault = fault_of(program)
    check(fault, code="FF1301", sample=27, step=3)
    assert "float64" in fault["cause"], fault["cause"]


def test_what_fails_for_every_record_or_by_chance_stays_an_error():
    def unlucky(learner, rows):
        for start in range(0, len(rows), 8):
            chunk = rows[start : start + 8]
            assert all(random.random() > 0.05 for _ in chunk)
            learner.step_on(chunk)

    stays_an_error(lambda: by_slices(Learner(), [row | {"kind": "bird"} for row in records()]), KeyError)
    stays_an_error(lambda: unlucky(Learner(), records()), AssertionError)


def test_running_the_loop_again_has_no_effect(tmp_path):
    log, learner = tmp_path / "log.txt", Learner()

    def program(rows=records(kind="bird")):  # noqa: B008
        torch.optim.SGD(learner.model.parameters())
        for start in range(0, len(rows), 8):
            chunk = rows[start : start + 8]
            learner.step(torch.ones(len(chunk), 2), torch.zeros(8, dtype=torch.long))
            with log.open("a") as file:
                print(learner.model.bias[0].item(), file=file)
            assert all(row["kind"] in CLASSES for row in chunk)

    check(fault_of(program), sample=27)
    logged = log.read_text().split()
    assert (len(logged), float(logged[-1])) == (4, learner.model.bias[0].item())


@pytest.mark.parametrize("each", [False, True], ids=["the model in its header", "the model in its body"])
def test_a_loop_over_the_samples_of_a_validation_batch(each):
    rows = [(torch.ones(2), 5 if at == 27 else at % 2) for at in range(64)]

    def by_batch(model, confusion):
        for x, y in DataLoader(rows, 8):
            for label, guess in zip(y.tolist(), model(x).argmax(1).tolist(), strict=True):
                confusion[label, guess] += 1

    def by_sample(model, confusion):
        for x, y in DataLoader(rows, 8):
            for features, label in zip(x, y.tolist(), strict=True):
                confusion[label, int(model(features).argmax())] += 1

    fault = fault_of(lambda: (by_sample if each else by_batch)(Learner().model, np.zeros((2, 2))))
    check(fault, code="FF1301", sample=27, line="confusion[label")


def test_a_step_that_a_library_calls_with_the_batch():
    def program():
        learner = Learner()

        def training_step(batch):
            y = torch.tensor([CLASSES[kind] for kind in batch["kind"]])
            learner.step(torch.stack(batch["size"], 1).float(), y)
            return 0

        heapq.nlargest(2, iter(DataLoader(records(kind="Dog"), 8)), key=training_step)

    check(fault_of(program), code="FF1301", sample=27, step=3, line="CLASSES[kind]")


@pytest.fixture
def reruns(monkeypatch):
    """Counts each rerun of the program's statements. The search runs in this process, where it can be seen."""
    counted, run = [], Rerun.run
    monkeypatch.setattr(Rerun, "run", lambda *args: (counted.append(1), run(*args)))
    monkeypatch.setattr(
        batch_errors, "isolation", SimpleNamespace(in_child=lambda work: work(), ChildFailed=isolation.ChildFailed)
    )
    monkeypatch.setattr(batch_errors, "reading", SimpleNamespace(within=lambda _, work: work()))
    return counted


def test_a_typo_in_a_step_costs_only_a_few_more_steps(reruns):
    def program():
        learner = Learner()
        for number, chunk in enumerate(DataLoader(records() * 2, 32, collate_fn=list)):
            learner.step_on(chunk)
            if number == 2:
                learner.mispelt()

    stays_an_error(program, AttributeError)
    assert 0 < len(reruns) <= 10


@pytest.mark.parametrize("epochs", [itertools.count, lambda: [0.5]], ids=["numbered", "a sweep"])
def test_an_error_after_an_epoch_does_not_run_the_epoch_again(reruns, epochs, tmp_path):
    steps = []

    def program():
        learner, loader = Learner(), DataLoader(records(), 2, collate_fn=list)
        for _epoch in epochs():
            for chunk in itertools.islice(loader, 30):
                learner.step_on(chunk)
                steps.append(1)
            (tmp_path / "missing" / "weights").touch()

    stays_an_error(program, FileNotFoundError)
    assert len(steps) <= 30 + (0 if epochs is itertools.count else 8)
