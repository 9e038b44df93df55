"""An exception in a dataset or a collate function gets its sample, but only if that sample causes it."""

import contextlib
import functools
import json
import os
import random
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import support
import torch
import verdicts
import watched
from PIL import Image
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)
from verdicts import check, fault_of
from watched import Net, table, train

import firstfault
from firstfault._integrations.torch.checks import loader_errors

X, Y = table().tensors
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}


class Rows(Dataset):
    """64 samples. Those in `bad` are what `spoil(x, y)` returns."""

    def __init__(self, bad=(), spoil=lambda x, y: (x, y)):
        self.bad, self.spoil = bad, spoil

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.spoil(X[index], Y[index]) if index in self.bad else (X[index], Y[index])


class InBatches(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ByLists(Rows):
    def __getitem__(self, indices):
        return default_collate([Rows.__getitem__(self, index) for index in indices])


class ByName(Rows):
    def __getitem__(self, name):
        return super().__getitem__(int(name[1:]))


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def unreadable(x, y):
    raise OSError("secret words")


def short(x, y):
    return x[:3], y


def training(dataset, batch_size=8, epochs=1, **options):
    return lambda: train(Net(), DataLoader(dataset, batch_size, **options), epochs=epochs)


def error_of(program, kind, **options):
    """The report of a run that ends in its own exception, with no fault."""
    with tempfile.TemporaryDirectory() as out, pytest.raises(kind), firstfault.watch(out=out, **options) as watch:
        program()
    assert (watch.report["verdict"], watch.report["fault"], watch.report["skips"]) == ("error", None, [])
    return watch.report


LOADERS = {
    "plain": lambda spoil: DataLoader(Rows([29], spoil), 8),
    "workers": lambda spoil: DataLoader(Rows([29], spoil), 8, **FORK, prefetch_factor=3),
    "persistent": lambda spoil: DataLoader(Rows([29], spoil), 8, **FORK, persistent_workers=True),
    "subset": lambda spoil: DataLoader(Subset(Rows([29], spoil), range(2, 64)), 8),
    "wrapped subset": lambda spoil: DataLoader(Wrapper(Subset(Rows([29], spoil), range(2, 64))), 8),
    "concatenated": lambda spoil: DataLoader(ConcatDataset([Rows([29], spoil), Rows()]), 8),
    "getitems": lambda spoil: DataLoader(InBatches([29], spoil), 8),
    "lists": lambda spoil: DataLoader(ByLists([29], spoil), None, sampler=BatchSampler(range(64), 8, False)),
    "own sampler": lambda spoil: DataLoader(Rows([29], spoil), batch_sampler=np.arange(64).reshape(8, 8)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_sample_that_raises_is_named_with_the_line_in_the_dataset(loader):
    fault = fault_of(lambda: train(Net(), LOADERS[loader](unreadable)))
    check(fault, code="FF1302", kind="exception", exception_type="OSError", step=3, sample=29, line="raise OSError")
    check(fault, context={"epoch": 0}, cause="The error was: secret words.", ended_by_program=True)
    assert (fault["worker"] or {}).get("id") == (1 if loader in ("workers", "persistent") else None)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_sample_of_another_shape_is_named(loader):
    fault = fault_of(lambda: train(Net(), LOADERS[loader](short)))
    check(fault, code="FF1303", step=3, sample=29)
    assert "3], and in the other samples it has [" in fault["cause"]


@pytest.mark.parametrize("spoil", [unreadable, short])
@pytest.mark.parametrize(
    ("bad", "batch_size", "step"), [([0], 8, 0), ([9, 12, 14], 8, 1), ([8], 2, 4), ([9], 2, 4), (range(8, 15), 8, 1)]
)
def test_the_bad_samples_are_named_wherever_they_are_and_however_many(spoil, bad, batch_size, step):
    fault = fault_of(training(Rows(bad, spoil), batch_size))
    check(fault, step=step, sample=bad[0])
    assert fault["sample_test"].startswith(f"{', '.join(map(str, bad))} of Rows;")


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_sample_that_comes_alone_is_compared_with_others(batch_size):
    check(fault_of(training(Rows([5], unreadable), batch_size)), step=5, sample=5)
    names = [f"r{index}" for index in range(64)]
    fault = fault_of(training(ByName([5], unreadable), batch_size, sampler=names))
    assert (fault["sample"], fault["sample_test"][:15]) == (None, "'r5' of ByName;")


def records(**changes):
    rows = [{"x": x, "y": y, "weight": 1.0} for x, y in zip(X, Y, strict=True)]
    rows[changes.pop("at", 13)].update(changes)
    return [{name: value for name, value in row.items() if value is not ...} for row in rows]


def train_on_records(loader):
    return train(Net(), ((batch["x"], batch["y"]) for batch in loader))


def popping(rows):
    weights = torch.tensor([row.pop("weight") for row in rows])
    return default_collate(rows) | {"weight": weights}


@pytest.mark.parametrize(
    ("changes", "options", "sample", "cause"),
    [
        ({"weight": None}, {}, 13, "sample['weight'] is None, and in the other samples it is of type float."),
        ({"weight": "1"}, {}, 13, "sample['weight'] is of type str, and in the other samples it is of type float."),
        ({"weight": ..., "at": 9}, {}, 9, "sample['weight'] is missing, and the other samples have it."),
        ({"note": 1, "at": 8}, {}, 8, "sample['note'] is in this sample, and not in the others."),
        ({"weight": ...}, {"collate_fn": popping, **FORK}, 13, "sample['weight'] is missing, and the other samples"),
        ({"y": Y[0].long(), "at": 8}, FORK, 8, "sample['y'] is int64, and in the other samples it is float32."),
    ],
)
def test_the_field_that_differs_is_explained(changes, options, sample, cause):
    fault = fault_of(lambda: train_on_records(DataLoader(records(**changes), 8, **options)))
    check(fault, code="FF1303", sample=sample)
    assert fault["cause"].startswith(cause)


def test_a_value_that_a_collate_function_refuses_is_found_among_padded_samples():
    words = [["a", "b"] * (1 + index % 5) for index in range(64)]
    words[21] = ["a", "zebra"]

    def padded(samples):
        ids = [torch.tensor([{"a": 1.0, "b": 2.0}[word] for word in sample]) for sample in samples]
        return nn.utils.rnn.pad_sequence(ids, True).sum(1, keepdim=True).expand(-1, 4), Y[: len(samples)]

    fault = fault_of(training(words, collate_fn=padded))
    check(fault, code="FF1303", sample=21, line="for word in sample", exception_type="KeyError")
    assert fault["cause"].startswith("The key 'zebra' is not in")


def test_samples_that_nothing_pads_get_no_blame():
    unpadded = [(torch.ones(3 + index * 7 % 11), Y[index]) for index in range(64)]
    fault = fault_of(training(unpadded), on_fault="skip")
    check(fault, code="FF1305", sample=None, sample_test=None, line="for x, y in loader")
    assert "shape of sample[0], and nothing pads it: sample[0] is [3], then [10]" in fault["cause"]


def test_of_the_fields_that_vary_the_one_that_is_not_padded_is_named():
    def padding_one(samples):
        ids = nn.utils.rnn.pad_sequence([sample["ids"] for sample in samples], True)
        return ids, torch.stack([sample["labels"] for sample in samples])

    rows = [dict.fromkeys(("ids", "labels"), torch.ones(3 + index % 7)) for index in range(64)]
    assert "shape of sample['labels'], and nothing" in fault_of(training(rows, collate_fn=padding_one))["cause"]


def test_a_sample_in_the_wrong_bucket_is_named_although_other_buckets_differ():
    lengths = [4 + index // 8 for index in range(64)]
    lengths[3] = 9
    check(fault_of(training([(torch.ones(length), Y[0]) for length in lengths])), code="FF1303", sample=3)


def test_a_collate_function_that_assumes_the_size_gets_no_sample():
    def fixed(samples):
        x, y = default_collate(samples)
        return x.view(12, 4), y

    check(fault_of(training(Rows(), 12, collate_fn=fixed)), code="FF1304", step=5, sample=None, line="view(12, 4)")


def test_a_sample_that_fails_only_under_some_random_transforms_is_named():
    def sometimes(x, y):
        return unreadable(x, y) if random.random() < 0.3 else (x, y)

    check(fault_of(training(Rows([29], sometimes), epochs=40)), code="FF1302", sample=29)


def failing_when(condition):
    return Rows(range(64), lambda x, y: unreadable(x, y) if condition() else (x, y))


def after(count, only=False):
    calls = iter(range(10**9))
    return lambda: next(calls) == count if only else next(calls) >= count


@pytest.mark.parametrize("policy", ["auto", "skip"])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: failing_when(lambda: True), {}),
        (lambda: failing_when(lambda: True), FORK),
        (lambda: failing_when(after(20)), {}),
        (lambda: failing_when(after(20, only=True)), {}),
        (lambda: failing_when(after(20, only=True)), FORK),
        (lambda: failing_when(lambda: random.random() < 0.05), {}),
        (lambda: failing_when(lambda: os.urandom(1)[0] < 8), {"epochs": 40}),
        (Rows, {"collate_fn": lambda samples: unreadable(*samples[0])}),
        (Rows, {"worker_init_fn": lambda number: unreadable(0, 0), **FORK}),
    ],
    ids=["all", "all in workers", "disk gone", "once", "once in a worker", "random", "flaky", "collate", "start"],
)
def test_an_error_that_no_sample_causes_is_no_fault(make, options, policy):
    watched.seed()
    error_of(training(make(), **options), OSError, on_fault=policy)


def test_a_sample_that_has_to_be_downloaded_is_not_blamed_for_failing_in_isolation():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, has_failed = server.getsockname(), []

        def downloading(x, y):
            with contextlib.suppress(OSError), socket.create_connection(address):
                if has_failed:
                    return x, y
            has_failed.append(True)
            return unreadable(x, y)

        error_of(training(Rows([29], downloading)), OSError)


def test_an_error_before_any_training_is_no_fault():
    error_of(lambda: list(DataLoader(Rows([29], unreadable), 8)), OSError)


def test_a_program_that_catches_the_exception_is_not_changed():
    def program():
        model, batches = Net(), iter(DataLoader(Rows([5], unreadable), 8, shuffle=True))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(8):
            with contextlib.suppress(OSError):
                train(model, [next(batches)], optimizer)
        return model

    watched.unharmed(program, steps=7)


def test_once_caught_exceptions_have_used_up_their_time_the_experiments_wait_for_an_uncaught_one(monkeypatch):
    monkeypatch.setattr(loader_errors, "_FREE_SECONDS", -1000)
    investigated, investigate = [], loader_errors.investigate
    monkeypatch.setattr(loader_errors, "investigate", lambda *given: investigated.append(1) or investigate(*given))

    def program():
        with contextlib.suppress(OSError):
            training(Rows([5], unreadable))()
        training([*table(), None])()

    check(fault_of(program), code="FF1303", sample=64)
    assert investigated == [1]


def test_an_exception_that_the_program_passes_on_is_a_fault_and_another_in_its_handler_is_not():
    def program(handler):
        try:
            training(Rows([29], unreadable))()
        except OSError:
            handler()

    def passing_on():
        raise RuntimeError("training failed") from None

    check(fault_of(lambda: program(passing_on)), sample=29, exception_type="OSError")
    error_of(lambda: program(lambda: {}["log"]), KeyError)


def test_an_exception_from_a_prefetching_thread_has_the_step_at_which_it_ends_the_run():
    def program():
        batches = iter(DataLoader(Rows([29], unreadable), 8))
        optimizer = torch.optim.SGD((model := Net()).parameters())
        with ThreadPoolExecutor(1) as pool:
            ahead = [pool.submit(next, batches) for _ in range(8)]
        train(model, (future.result() for future in ahead), optimizer)

    check(fault_of(program), step=3, sample=29, context={"epoch": 0})


def test_a_validation_loader_gets_its_sample_and_the_weights_are_saved(tmp_path):
    model = Net()

    def program():
        train(model, DataLoader(Rows(), 8), optimizer := torch.optim.SGD(model.parameters()))
        optimizer.zero_grad()
        with torch.no_grad():
            return [model(x) for x, _ in DataLoader(Rows([29], unreadable), 8)]

    report = verdicts.stopped_report(program, out=tmp_path)
    check(report["fault"], step=8, sample=29)
    (saved,) = (file["path"] for file in report["saved"] if file["kind"] == "checkpoint")
    assert torch.equal(torch.load(saved)["model"]["head.weight"], model.head.weight)


class Files(Dataset):
    def __init__(self, folder, read):
        self.paths, self.read = [Path(folder, f"f{index}") for index in range(24)], read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.full((4,), float(self.read(self.paths[index]))), Y[index]


def write_array(path):
    with path.open("wb") as file:
        np.save(file, np.ones(100))


def write_table(path):
    import h5py  # not every Python has a build of it

    with h5py.File(path, "w") as file:
        file["x"] = np.ones(100)


def read_table(path):
    import h5py

    with h5py.File(path) as file:
        return file["x"][0]


def write_pair(path):
    path.write_text("1.5")
    path.with_suffix(".other").write_text("1")


TEXT = write_pair, lambda path: float(path.read_text(encoding="utf-8"))
PAIR = write_pair, lambda path: sum(map(float, [path.read_text(), path.with_suffix(".other").read_text()]))
JSON = lambda path: path.write_text('{"price": 2}'), lambda path: 1 + json.loads(path.read_text())["price"]
IMAGE = lambda path: Image.effect_noise((32, 32), 50).save(path, "PNG"), lambda path: np.array(Image.open(path)).max()
ARRAY, TABLE = (write_array, lambda path: np.load(path)[0]), (write_table, read_table)


def cut(path):
    path.write_bytes(path.read_bytes()[:-300])


def holding(contents):
    return lambda path: path.write_bytes(contents)


@pytest.mark.parametrize(
    ("sort", "damage", "cause"),
    [
        (TEXT, Path.unlink, "f13 does not exist."),
        (TABLE, Path.unlink, "f13 does not exist."),
        (IMAGE, holding(b""), "The file f13 is empty."),
        (IMAGE, cut, "The file f13 is cut short"),
        (ARRAY, cut, "The file f13 is cut short: it ends after 628 bytes, and one that loads has 928."),
        (TABLE, cut, "The file f13 is cut short"),
        (IMAGE, holding(b"<html>404"), "not in the expected format. It has 9 bytes, and begins b'<html>404'."),
        (TEXT, holding(b"caf\xe9 1"), "not valid utf-8: it holds the byte 0xe9."),
        (PAIR, holding(b"1,5"), "The text '1,5' is not a number."),
        (JSON, holding(b'{"price": 2'), "The file f13 is cut short"),
        (JSON, holding(b'{"cost": 2}'), "The sample has no field 'price'."),
        (JSON, holding(b'{"price": null}'), "is None for this sample."),
    ],
)
def test_a_bad_file_is_named_and_explained_although_the_program_deletes_it(sort, damage, cause):
    def program():
        with tempfile.TemporaryDirectory() as folder:
            files = Files(folder, sort[1])
            for path in files.paths:
                sort[0](path)
            damage(files.paths[13])
            training(files)()

    fault = fault_of(program)
    check(fault, code="FF1302", sample=13)
    assert cause in fault["cause"]
    assert Path(fault["data_file"]).name == "f13"


class Listings(Dataset):
    def __init__(self, rows, length=64):
        self.rows, self.length = rows, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = self.rows[index]
        return row["x"] * float(row["weight"]), row["y"]


def test_a_none_is_named_by_its_field():
    fault = fault_of(training(Listings(records(weight=None))))
    check(fault, sample=13, cause="The sample's field 'weight' is None.", line="float(row")


def test_an_index_past_the_end_of_the_data_is_explained_and_never_dropped():
    report = verdicts.stopped_report(training(Listings(records(), 66)), on_fault="skip", capsule_limit=0)
    check(report["fault"], sample=64, cause="The index 64 is past the end of the dataset's data.")
    assert (report["skips"], report["fault"]["can_skip_sample"]) == ([], False)


def test_a_private_run_has_nothing_of_the_message(tmp_path, monkeypatch):
    recorded = []
    monkeypatch.setattr("firstfault._runtime.session.Session._announce", lambda session: None)
    monkeypatch.setattr("firstfault._store.event_writer.EventWriter.write", lambda *given: recorded.append(given[2]))
    with pytest.raises(ValueError, match="secret"), firstfault.watch(out=tmp_path, private=True):
        training(Listings(records(weight="secret")))()
    (fault,) = (event["fault"] for event in recorded if event["type"] == "fault")
    check(fault, code="FF1302", sample=13, exception_type="ValueError")
    assert "secret" not in json.dumps(fault)


def seen_under_skip(make, epochs=1, **options):
    """The rows of each batch that was trained on, and the report."""
    batches, model, loader = [], Net(), make()
    model.register_forward_pre_hook(lambda _, given: batches.append((given[0][:, None] == X).all(2).nonzero()[:, 1]))
    _, report = watched.outcome(functools.partial(train, model, loader, epochs=epochs), on_fault="skip", **options)
    return [batch.tolist() for batch in batches], report


@pytest.mark.parametrize("spoil", [unreadable, short])
@pytest.mark.parametrize("loader", ["plain", "workers", "persistent", "getitems", "lists"])
def test_skip_drops_the_sample_and_counts_it_once_however_many_epochs_there_are(loader, spoil):
    batches, report = seen_under_skip(lambda: LOADERS[loader](spoil), epochs=2, max_skips=1)
    assert batches == [[row for row in range(start, start + 8) if row != 29] for start in range(0, 64, 8)] * 2
    assert [(skip["step"], skip["sample"]) for skip in report["skips"]] == [(3, 29)]


@pytest.mark.parametrize("options", [{}, FORK])
def test_skip_drops_samples_of_both_sorts_from_one_batch(options):
    both = Rows([9, 10, 12], lambda x, y: short(x, y) if torch.equal(x, X[10]) else unreadable(x, y))
    batches, report = seen_under_skip(lambda: DataLoader(both, 8, **options))
    assert batches[1] == [8, 11, 13, 14, 15]
    assert [(skip["code"], skip["sample"]) for skip in report["skips"]] == [
        ("FF1302", 9),
        ("FF1302", 12),
        ("FF1303", 10),
    ]


@pytest.mark.parametrize("options", [{}, FORK])
def test_skip_leaves_out_a_batch_of_which_nothing_remains(options):
    batches, _ = seen_under_skip(lambda: DataLoader(Rows([5, 6, 63], unreadable), 1, **options))
    assert batches == [[row] for row in range(63) if row not in (5, 6)]


def test_skip_keeps_the_size_that_drop_last_promises():
    batches, _ = seen_under_skip(lambda: DataLoader(Rows([9], unreadable), 8, drop_last=True))
    assert batches[1] == [8, 10, 11, 12, 13, 14, 15, 8]


def test_past_max_skips_the_exception_ends_the_run():
    report = verdicts.stopped_report(training(Rows([9, 29], unreadable)), on_fault="skip", max_skips=1, capsule_limit=0)
    assert ([skip["sample"] for skip in report["skips"]], report["stopped_by"]["sample"]) == ([9], 29)


def test_a_nan_in_what_remains_of_a_batch_still_gets_its_sample():
    both = Rows([9, 12], lambda x, y: (-x, y) if torch.equal(x, X[12]) else unreadable(x, y))
    _, report = watched.outcome(training(both), on_fault="skip", capsule_limit=0)
    assert [(skip["kind"], skip["sample"]) for skip in report["skips"]] == [("exception", 9), ("nan", 12)]


def test_skip_lets_an_interrupt_through():
    def interrupt(x, y):
        raise KeyboardInterrupt

    with (
        tempfile.TemporaryDirectory() as out,
        pytest.raises(KeyboardInterrupt),
        firstfault.watch(out=out, on_fault="skip"),
    ):
        training(Rows([9], interrupt))()


class Lines(IterableDataset):
    """Reads four files of 16 lines, in each of which is a row's number. Line 6 of the third is `bad`."""

    def __init__(self, folder, bad="37", shuffled=False, after=lambda: None):
        self.paths, self.shuffled, self.after = [folder / f"part-{part}.txt" for part in range(4)], shuffled, after
        for part, path in enumerate(self.paths):
            path.write_text("".join(f"{bad if row == 37 else row}\n" for row in range(16 * part, 16 * part + 16)))

    def __iter__(self):
        info = get_worker_info()
        for path in self.paths if info is None else self.paths[info.id :: info.num_workers]:
            lines = path.read_text().split()
            for line in random.sample(lines, len(lines)) if self.shuffled else lines:
                row = int(line)
                yield (X[row], Y[row]) if row >= 0 else short(X[0], Y[0])
        self.after()


@pytest.mark.parametrize(("bad", "code"), [("x37", "FF1302"), ("-1", "FF1303")])
@pytest.mark.parametrize(("options", "position"), [({}, 37), (FORK, 21)])
def test_a_record_of_a_stream_is_named_with_its_file_and_line(tmp_path, bad, code, options, position):
    fault = fault_of(training(Lines(tmp_path, bad), **options))
    check(
        fault,
        code=code,
        step=4,
        sample=position,
        data_file=str(tmp_path / "part-2.txt"),
        can_skip_sample=code == "FF1303",
    )
    assert "the record is line 6 of its file" in fault["notes"]


def test_a_shuffled_stream_that_raises_gets_its_file(tmp_path):
    fault = fault_of(training(Lines(tmp_path, "x37", shuffled=True)))
    check(
        fault, data_file=str(tmp_path / "part-2.txt"), cause="The text 'x37' is not a whole number.", line="int(line)"
    )


def test_a_stream_that_raises_after_its_last_record_or_by_chance_has_no_fault(tmp_path):
    class Flaky(IterableDataset):
        def __iter__(self):
            for pair in zip(X, Y, strict=True):
                yield unreadable(*pair) if random.random() < 0.05 else pair

    error_of(training(Lines(tmp_path, after=lambda: unreadable(0, 0))), OSError)
    watched.seed()
    error_of(training(Flaky()), OSError)


@pytest.mark.parametrize("options", [{}, FORK])
def test_skip_drops_a_record_of_a_stream_that_breaks_collation(tmp_path, options):
    batches, report = seen_under_skip(lambda: DataLoader(Lines(tmp_path, "-1"), 8, **options))
    assert (sorted(row for batch in batches for row in batch), len(report["skips"])) == (
        [*range(37), *range(38, 64)],
        1,
    )


PROGRAM = """
    import torch
    from torch.utils.data import DataLoader, Dataset

    class Prices(Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return torch.tensor([float("n/a" if index == 13 else index)])

    if __name__ == "__main__":
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for batch in DataLoader(Prices(), 4, num_workers=1, multiprocessing_context="spawn"):
            model(batch).sum().backward()
            optimizer.step()
"""


def test_a_run_with_a_spawned_worker_prints_its_traceback_and_says_why_it_has_no_capsule(tmp_path):
    result = support.run(PROGRAM, cwd=tmp_path)
    assert (result.status, result.fault["sample"], result.fault["step"]) == (3, 13, 3), result.stderr
    assert result.fault["location"]["line"] == support.line_of(PROGRAM, "n/a")
    traceback, _, diagnostic = result.stderr.partition("fault[FF1302]")
    assert "Caught ValueError in DataLoader worker process 0" in traceback
    assert os.path.dirname(firstfault.__file__) not in traceback
    assert "--on-fault skip" in diagnostic
    replayed = support.firstfault("replay", "out", cwd=tmp_path)
    assert (replayed.status, "came while the batch was loaded" in replayed.stderr) == (2, True), replayed.stderr
