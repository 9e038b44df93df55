"""The record behind a fault, when the batches come from an IterableDataset or a generator."""

import csv
import gzip
import inspect
import itertools
import json
import math
import os
import queue
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from verdicts import check, stopped_report
from watched import Net, fault_of, outcome, table, train, unharmed

from firstfault._base import isolation
from firstfault._diagnosis.streams import reading


class Stream(IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return iter(self.records())


def rows(value=0.0, at=53, count=100):
    x, y = table(count, **{f"r{at}": value}).tensors
    return list(zip(x, y, strict=True))


def shards(folder, value=0.0, suffix=".jsonl"):
    """Four files of 25 records. Record 53 is the fourth of the third file."""
    paths = [folder / f"part-{number}{suffix}" for number in range(4)]
    events = [{"id": f"ticket-{at}", "x": x.tolist(), "y": y.item()} for at, (x, y) in enumerate(rows(value))]
    for number, path in enumerate(paths):
        with (gzip.open if suffix.endswith(".gz") else open)(path, "wt") as file:
            file.writelines(json.dumps(event) + "\n" for event in events[25 * number : 25 * number + 25])
    return paths


def events_in(paths):
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            for line in file:
                yield json.loads(line)  # parses


def as_tensors(event):
    return torch.tensor(event["x"]), torch.tensor([event["y"]])


def shuffled(records, generator, size=30):
    buffer = []
    for record in records:
        buffer.append(record)
        if len(buffer) > size:
            yield buffer.pop(generator.randrange(len(buffer)))
    yield from buffer


def in_batches(records, size=8):
    records = iter(records)
    while batch := list(itertools.islice(records, size)):
        yield default_collate(batch)


def is_bad(record):
    return not record[0][0] > 0


def position_of_bad(records):
    return next(at for at, record in enumerate(records) if is_bad(record))


def fault_in(dataset, batch_size=8, epochs=1, **options):
    return fault_of(lambda: train(Net(), DataLoader(dataset, batch_size, **options), epochs=epochs))


def marked_line(fault):
    return inspect.getsource(inspect.getmodule(marked_line)).splitlines()[fault["location"]["line"] - 1]


def notes(fault):
    return " ".join(fault["notes"])


@pytest.mark.parametrize("value", [0.0, math.nan])
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 1}, {"batch_size": None}, {"collate_fn": lambda found: default_collate(found[::-1])}]
)
def test_the_record_is_named_by_its_position(value, options):
    fault = fault_in(Stream(lambda: rows(value)), **options)
    check(fault, sample=53, data_file=None)
    assert fault["sample_test"].startswith("53 of Stream; ")


def test_the_last_batch_may_be_short():
    check(fault_in(Stream(lambda: rows(at=98))), sample=98, step=12)


def test_an_endless_stream_is_read_only_as_far_as_the_batch():
    check(fault_in(Stream(lambda: itertools.cycle(rows()))), sample=53)


@pytest.mark.parametrize("options", [{}, {"prefetch_factor": 1, "persistent_workers": True}])
def test_positions_count_in_the_pass_of_one_worker_when_another_has_ended(tmp_path, options):
    paths = shards(tmp_path)

    def own_shard():
        return map(as_tensors, events_in([[paths[0]], [paths[1], paths[3], paths[2]]][get_worker_info().id]))

    fault = fault_in(Stream(own_shard), num_workers=2, **options)
    check(fault, sample=53, data_file=str(paths[2]))
    assert fault["sample_test"].startswith("53 of Stream in worker 1, at line 4; ")


def test_a_shard_that_worker_init_fn_cuts_out_is_cut_only_once(tmp_path):
    class Files(IterableDataset):
        paths = None

        def __iter__(self):
            return map(as_tensors, events_in(self.paths))

    def cut(number):
        dataset = get_worker_info().dataset
        dataset.paths = dataset.paths[number::2]

    dataset = Files()
    dataset.paths = shards(tmp_path)
    check(fault_in(dataset, num_workers=2, worker_init_fn=cut), sample=28, data_file=str(dataset.paths[2]))


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_the_file_is_the_records_own_and_not_the_one_being_read_into_a_shuffle_buffer(tmp_path, suffix):
    paths = shards(tmp_path, suffix=suffix)

    def records():
        return map(as_tensors, shuffled(events_in(paths), random.Random(5)))

    assert position_of_bad(records()) + 30 >= 75  # the last file is open by then
    fault = fault_in(Stream(records))
    check(fault, sample=position_of_bad(records()), data_file=str(paths[2]))
    assert ", at line 4; " in fault["sample_test"]


class Reshuffled(IterableDataset):
    """Has its bad record only from the third pass on, and counts the passes itself."""

    def __init__(self, generator):
        self.passes, self.generator = 0, generator

    def __iter__(self):
        self.passes += 1
        yield from shuffled(rows(0.0 if self.passes >= 3 else 1.0), self.generator or random)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("generator", [lambda: None, lambda: random.Random(3)])
def test_a_later_pass_is_read_with_the_state_that_it_began_with(options, generator):
    seen = []

    def noting(loader):
        for x, y in loader:
            seen.extend(x[:, 0].tolist())
            yield x, y

    def program():
        loader, model = DataLoader(Reshuffled(generator()), 8, **options), Net()
        for _ in range(3):
            seen.clear()
            train(model, noting(loader))

    check(fault_of(program), sample=seen.index(0.0))


def test_a_dataset_that_batches_itself_has_its_rows_counted(tmp_path):
    paths = shards(tmp_path)

    def batches():
        for path in paths:  # the last batch of each file has one row
            yield from in_batches(map(as_tensors, events_in([path])), 12)

    def program():
        train(Net(), DataLoader(Stream(batches), batch_size=None))

    fault = fault_of(program)
    check(fault, sample=53, step=6, data_file=str(paths[2]))
    assert ", at line 4; " in fault["sample_test"]


@pytest.mark.parametrize("as_batch", [lambda x: x[None], lambda x: x.unsqueeze(0)])
def test_the_steps_of_one_sequence_are_not_taken_for_a_batch(as_batch):
    def program():
        loader = DataLoader(Stream(lambda: ((torch.stack([x + 1, x, x + 1]), y.repeat(3, 1)) for x, y in rows())), None)
        train(Net(), ((as_batch(x), as_batch(y)) for x, y in loader))

    check(fault_of(program), sample=53)


def test_padded_sequences_get_their_record():
    def records():
        return ((x.repeat(1 + at % 5, 1), y) for at, (x, y) in enumerate(rows()))

    def pad(found):
        return pad_sequence([x for x, _ in found], True, 1.0), torch.stack([y for _, y in found])

    def program():
        train(Net(), DataLoader(Stream(records), 8, collate_fn=pad), loss=lambda out, y: (out[:, 0] - y).sum())

    check(fault_of(program), sample=53)


def test_a_shuffle_without_a_seed_gives_the_row_and_the_file_and_no_sample(tmp_path):
    paths, seeds = shards(tmp_path), itertools.count()  # every pass has another order

    def records():
        return map(as_tensors, shuffled(events_in(paths), random.Random(next(seeds))))

    row = position_of_bad(map(as_tensors, shuffled(events_in(paths), random.Random(0)))) % 8
    fault = fault_in(Stream(records))
    check(fault, sample=None, data_file=str(paths[2]))
    assert f"the fault is in row {row} of the batch" in notes(fault)


def test_a_stream_that_can_be_read_once_is_not_consumed():
    source = iter(rows())
    fault = fault_in(Stream(lambda: source))
    check(fault, sample=None)
    assert "the fault is in row 5 of the batch" in notes(fault)
    assert len(list(source)) == 100 - 56


def test_a_queue_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(reading, "STALL_SECONDS", 0.5)
    waiting = queue.Queue()
    for record in rows(count=60):
        waiting.put(record)
    fault = fault_in(Stream(lambda: iter(waiting.get, None)))
    check(fault, sample=None)
    assert "row 5 of the batch" in notes(fault) and "it waits for data" in notes(fault)
    assert waiting.qsize() == 4 and "did not finish" not in notes(fault)


def test_a_random_transform_is_not_held_against_the_record():
    def records():
        return ((x * (random.random() > 0.02), y + 0) for x, y in rows(1.0))

    fault = fault_in(Stream(records))
    check(fault, sample=None)
    assert "a random transform" in notes(fault)


def test_a_stored_value_is_blamed_under_a_random_transform():
    check(fault_in(Stream(lambda: ((x * (1 + torch.rand(4)), y) for x, y in rows()))), sample=53)


def test_the_file_is_named_under_a_random_transform(tmp_path):
    paths = shards(tmp_path)
    paths[0].write_text("".join(paths[0].read_text().splitlines(keepends=True)[10:]))
    fault = fault_in(Stream(lambda: ((x * (1 + random.random()), y) for x, y in parsed(paths))))
    check(fault, sample=43, data_file=str(paths[2]))


def in_numpy(event):
    x = np.float32(event["x"])
    x = x / x.min()  # makes it
    return torch.from_numpy(x), torch.ones(1)


def in_torch(event):
    x = torch.tensor(event["x"])
    x = x / x.min()  # makes it
    return x, torch.ones(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("transform", [in_numpy, in_torch])
@pytest.mark.parametrize("from_files", [True, False])
def test_a_value_made_before_a_shuffle_buffer_gets_its_line(tmp_path, transform, from_files):
    paths = shards(tmp_path)
    events = list(events_in(paths))

    def records():
        return shuffled(map(transform, events_in(paths) if from_files else events), random.Random(5), 80)

    fault = fault_in(Stream(records))
    check(fault, sample=position_of_bad(records()), op="div", phase="input")
    assert "# makes it" in marked_line(fault)


def test_a_value_in_a_file_gets_the_line_that_parses_it(tmp_path):
    paths = shards(tmp_path, math.nan)
    fault = fault_in(Stream(lambda: map(as_tensors, events_in(paths))))
    check(fault, sample=53, data_file=str(paths[2]))
    assert "# parses" in marked_line(fault)


def test_a_table_with_a_header_and_a_file_of_settings(tmp_path):
    (tmp_path / "scale.json").write_text('{\n"scale": 2\n}')
    with open(tmp_path / "all.csv", "w", newline="") as file:
        csv.writer(file).writerows([list("abcdy"), *([*x.tolist(), y.item()] for x, y in rows())])

    def records():
        with open(tmp_path / "all.csv") as file:
            for row in csv.DictReader(file):
                scale = json.loads((tmp_path / "scale.json").read_text())["scale"]
                yield torch.tensor([float(row[name]) for name in "abcd"]) * scale, torch.tensor([float(row["y"])])

    fault = fault_in(Stream(records))
    check(fault, sample=53, data_file=str(tmp_path / "all.csv"))
    assert ", at line 55; " in fault["sample_test"]


def test_of_two_files_for_a_record_the_one_with_the_bad_value_is_named(tmp_path):
    x, y = table(100, r53=math.nan).tensors
    for number in range(4):
        np.save(tmp_path / f"x-{number}.npy", x[25 * number : 25 * number + 25])
        np.save(tmp_path / f"y-{number}.npy", y[25 * number : 25 * number + 25])

    def records():
        for number in range(4):
            yield from zip(*(np.load(tmp_path / f"{name}-{number}.npy") for name in "xy"), strict=True)

    check(fault_in(Stream(records)), sample=53, data_file=str(tmp_path / "x-2.npy"))


def test_the_archive_of_a_record_is_named(tmp_path):
    for number, shard in enumerate(shards(tmp_path)):
        with tarfile.open(tmp_path / f"shard-{number}.tar", "w") as archive:
            archive.add(shard, "events")

    def records():
        for path in sorted(tmp_path.glob("*.tar")):
            with tarfile.open(path) as archive:
                yield from map(as_tensors, map(json.loads, archive.extractfile("events")))

    check(fault_in(Stream(records)), sample=53, data_file=str(tmp_path / "shard-2.tar"))


def test_a_file_that_native_code_opens_is_found_in_the_datasets_list(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    class Tables(IterableDataset):
        def __init__(self, paths):
            self.paths = paths

        def __iter__(self):
            for path in self.paths:
                yield from map(as_tensors, pq.ParquetFile(path).read(use_threads=False).to_pylist())

    paths = [str(tmp_path / f"{name}.parquet") for name in ("north", "east", "south", "west")]
    for path, shard in zip(paths, shards(tmp_path), strict=True):
        pq.write_table(pa.Table.from_pylist(list(events_in([shard]))), path)
    check(fault_in(Tables(paths)), sample=53, data_file=paths[2])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_healthy_stream_is_unharmed(options):
    def program():
        return train(Net(), DataLoader(Stream(lambda: shuffled(rows(1.0), random)), 8, **options), epochs=2)

    unharmed(program)


def in_arrays(paths, size=8):
    for batch in in_batches(map(as_tensors, events_in(paths)), size):
        yield tuple(part.numpy().astype(float) for part in batch)


def stacked(records, size=8):
    batch = []
    for record in records:
        batch.append(record)
        if len(batch) == size:
            yield torch.stack([x for x, _ in batch]) * 2, torch.stack([y for _, y in batch])
            batch = []


def parsed(paths):
    for event in events_in(paths):
        yield as_tensors(event)


class Reader:
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        yield from in_batches(parsed(self.paths))


def stepper(loss=torch.nn.functional.mse_loss):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step(x, y):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return step


def in_the_for_statement(paths, step):
    for _, (x, y) in enumerate(in_arrays(paths)):
        step(torch.tensor(x, dtype=torch.float32), torch.from_numpy(y).float())


def as_an_argument(paths, step):
    train(Net(), stacked(parsed(paths)))


def by_next(paths, step):
    batches = iter(Reader(paths))
    while True:
        step(*next(batches))


def from_an_object(paths, step):
    reader = Reader(paths)
    for x, y in reader:
        step(x, y)


def batched_by_the_loop(paths, step):
    events = events_in(paths)
    while batch := list(itertools.islice(events, 8)):
        step(torch.tensor([event["x"] for event in batch]), torch.tensor([[event["y"]] for event in batch]))


def one_at_a_time(paths, step):
    for x, y in parsed(paths):
        step(x, y)


def one_sequence_at_a_time(paths, step):
    for x, y in ((torch.stack([y.expand(4), x, y.expand(4) + 1]), y[0]) for x, y in parsed(paths)):
        step(x, y.expand(3, 1))


def in_parts(paths, step):
    for batch in Reader(paths):
        for x, y in (pair for pair in [batch]):
            step(x, y)


def from_an_expression(paths, step):
    for x, y in (batch for batch in in_batches(parsed(paths))):
        step(x, y)


@pytest.mark.parametrize(
    ("loop", "value"),
    [
        *((loop, math.nan) for loop in (in_the_for_statement, as_an_argument, one_at_a_time, one_sequence_at_a_time)),
        *((loop, 0.0) for loop in (by_next, from_an_object, batched_by_the_loop, in_parts, from_an_expression)),
    ],
)
def test_a_generator_is_run_again_for_its_record(tmp_path, loop, value):
    paths = shards(tmp_path, value)
    fault = fault_of(lambda: loop(paths, stepper()))
    check(fault, sample=53, data_file=str(paths[2]))
    assert ", at line 4; " in fault["sample_test"]


def test_a_generator_that_an_exception_has_closed_is_made_again(tmp_path):
    paths = shards(tmp_path, 1.0)

    def labelled():
        for event in events_in(paths):
            yield torch.tensor(event["x"]), torch.tensor(7 * (event["id"] == "ticket-53"))

    def program():
        step = stepper(torch.nn.functional.cross_entropy)
        for x, y in in_batches(labelled()):
            step(x, y)

    check(stopped_report(program, capsule_limit=0)["fault"], code="FF1301", sample=53, data_file=str(paths[2]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_a_generator_makes_gets_its_line_and_its_record(tmp_path):
    paths = shards(tmp_path)

    def batches():
        for x, y in in_arrays(paths):
            scaled = x / x.min(1, keepdims=True)
            yield torch.tensor(scaled).float(), torch.tensor(y).float()

    check(fault_of(lambda: train(Net(), batches())), sample=53, op="div", line="x / x.min(")


def normalised(paths):
    for x, y in in_batches(parsed(paths)):
        yield x / x.min(1, keepdim=True).values, y


def in_the_loop(batches):
    step = stepper()
    for x, y in batches():
        step(x, y)


def through_next(batches):
    step, found = stepper(), batches()
    while True:
        step(*next(found))


@pytest.mark.parametrize("loop", [in_the_loop, through_next, lambda batches: train(Net(), batches())])
@pytest.mark.parametrize("made_in", ["batch", "record", "only record"])
def test_a_value_that_a_generator_makes_in_pytorch_gets_its_record(tmp_path, made_in, loop):
    paths = shards(tmp_path)

    def records():
        for event in events_in(paths):
            yield in_torch(event)

    batches = {"batch": lambda: normalised(paths), "record": lambda: stacked(records()), "only record": records}
    check(fault_of(lambda: loop(batches[made_in])), sample=53, op="div", data_file=str(paths[2]))


def test_many_rows_of_a_whole_batch_are_blamed_if_each_raises():
    labels = torch.zeros(100, dtype=torch.long).index_fill(0, torch.arange(41, 60, 3), 7)
    dataset = Stream(lambda: zip(table(100).tensors[0].split(20), labels.split(20), strict=True))

    def program():
        step = stepper(torch.nn.functional.cross_entropy)
        for x, y in DataLoader(dataset, None):
            step(x, y)

    check(stopped_report(program, capsule_limit=0)["fault"], code="FF1301", sample=41)


def test_a_record_may_have_another_dtype_than_its_neighbours():
    def records():
        return ((torch.tensor([1, 2, 3 + at, 0.0 if at == 53 else 4]), torch.ones(1)) for at in range(100))

    def program():
        step = stepper()
        for x, y in DataLoader(Stream(records), 8):
            step(x.float(), y)

    check(fault_of(program), sample=53)


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_a_table_that_pandas_reads_in_chunks(tmp_path, value):
    x, y = table(100, r53=value).tensors
    columns, path = list("abcd"), tmp_path / "table.csv"
    pd.DataFrame(x.numpy(), columns=columns).assign(id=[f"t{at}" for at in range(100)], y=y.numpy()).to_csv(
        path, index=False
    )

    def program():
        step = stepper()
        for chunk in pd.read_csv(path, chunksize=8):
            step(torch.tensor(chunk[columns].values).float(), torch.tensor(chunk[["y"]].values).float())

    del x, y
    fault = fault_of(program)
    check(fault, sample=53, data_file=str(path))
    assert ", at line 55; " in fault["sample_test"]


def test_a_batch_of_columns_is_not_taken_for_the_record_with_its_label():
    def batches():
        generator = np.random.default_rng(0)
        for start in range(0, 400, 8):
            labels = np.where(np.arange(start, start + 8) == 203, 7, 0)
            yield {"a": generator.random(8) + 1, "b": generator.random(8) + 1, "label": labels}

    def program():
        step = stepper(torch.nn.functional.cross_entropy)
        for batch in batches():
            step(torch.tensor(np.stack([batch[name] for name in "abab"], 1)).float(), torch.tensor(batch["label"]))

    check(stopped_report(program, capsule_limit=0)["fault"], code="FF1301", sample=203)


def test_a_chunk_that_a_generator_has_loaded_is_not_taken_for_the_whole_table(tmp_path):
    x, y = table(96, r53=0.0).tensors
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", x=x[32 * number : 32 * number + 32], y=y[32 * number : 32 * number + 32])

    def batches():
        for number in range(3):
            with np.load(tmp_path / f"{number}.npz") as chunk:
                features, targets = torch.from_numpy(chunk["x"]), torch.from_numpy(chunk["y"])
            for start in range(0, 32, 8):
                yield features[start : start + 8], targets[start : start + 8]

    check(fault_of(lambda: train(Net(), batches())), sample=53, data_file=str(tmp_path / "1.npz"))


def test_a_generator_that_cuts_an_array_leaves_the_sample_as_its_row():
    x, y = table(r53=0.0).tensors

    def batches():
        for taken in torch.randperm(64, generator=torch.Generator().manual_seed(2)).split(8):
            yield x[taken], y[taken]

    check(fault_of(lambda: train(Net(), batches())), sample=53)


def test_a_generator_that_trains_is_not_run_again(tmp_path):
    paths, step = shards(tmp_path), stepper()

    def steps():
        if isolation.is_diagnosing():
            os._exit(1)  # the diagnosis would end here, with no sample
        for x, y in Reader(paths):
            yield step(x, y)

    def program():
        for _ in steps():
            pass

    check(fault_of(program), sample=53)


def from_an_argument(paths, start):
    while True:
        yield default_collate(list(itertools.islice(parsed(paths), start, start + 8)))
        start += 8


class Cursor:
    def __init__(self, paths):
        self.paths, self.start = paths, 0

    def __iter__(self):
        while self.start < 96:
            yield default_collate(list(itertools.islice(parsed(self.paths), self.start, self.start + 8)))
            self.start += 8


@pytest.mark.parametrize(
    "batches",
    [
        lambda paths: from_an_argument(paths, 0),
        Cursor,
        lambda paths: in_batches(shuffled(parsed(paths), random)),
        lambda paths: in_batches(shuffled_files(paths)),
    ],
)
def test_a_generator_that_does_not_start_as_it_did_gives_no_position(tmp_path, batches):
    paths = shards(tmp_path)
    fault = fault_of(lambda: train(Net(), batches(paths)))
    check(fault, sample=None)
    assert fault["sample_test"].startswith("row ")


def shuffled_files(paths):
    yield from parsed(random.sample(paths, len(paths)))


def in_a_temporary_folder(batches):
    def labelled(paths):
        return ((torch.tensor(event["x"]), 7 * (event["id"] == "ticket-53")) for event in events_in(paths))

    with tempfile.TemporaryDirectory() as folder:
        paths, step = shards(Path(folder), 1.0), stepper(torch.nn.functional.cross_entropy)
        for x, y in batches(Stream(lambda: labelled(paths))):
            step(x, y)


@pytest.mark.parametrize("batches", [lambda stream: DataLoader(stream, 8), in_batches])
def test_the_record_is_found_before_an_exception_deletes_its_folder(batches):
    fault = fault_of(lambda: in_a_temporary_folder(batches))
    check(fault, code="FF1301", sample=53)
    assert Path(fault["data_file"]).name == "part-2.jsonl"


def test_such_an_exception_is_no_fault_if_the_program_catches_it():
    def program():
        with pytest.raises(IndexError):
            in_a_temporary_folder(in_batches)

    assert outcome(program)[1]["verdict"] == "healthy"
