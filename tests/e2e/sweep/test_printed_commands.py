"""The commands that a fault prints, pasted into a shell."""

import re
import shlex

from support import FIRSTFAULT, execute, firstfault, run, script

from firstfault._diagnosis.quarantine import listing


def paste(result, label, cwd):
    (command,) = re.findall(rf"^{label}: +firstfault (.*)$", result.stderr + result.stdout, re.MULTILINE)
    return execute(["sh", "-c", f"{shlex.join(FIRSTFAULT)} {command}"], cwd=cwd)


def left_out(path):
    return sorted(listing.read(path).left_out)


TICKETS = """
    import argparse, torch
    from torch.utils.data import DataLoader, Dataset, Subset

    class Tickets(Dataset):
        def __init__(self):
            self.x, self.y = torch.randn(60, 4), torch.arange(60) % 10
            self.y[[20, 41, 50]] = torch.tensor([10, 11, -100])
        def __len__(self):
            return 60
        def __getitem__(self, index):
            if index == 9:
                raise OSError("truncated")
            return {"tokens": self.x[index].repeat(1 + index % 3, 1), "label": self.y[index], "index": index}

    def pad(samples):
        tokens = torch.nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
        return tokens, torch.stack([sample["label"] for sample in samples]), [sample["index"] for sample in samples]

    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("--log", required=True)
        torch.manual_seed(0)
        log = open(parser.parse_args().log, "w", buffering=1)
        model = torch.nn.Sequential(torch.nn.Linear(4, 10), torch.nn.BatchNorm1d(10))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for tokens, labels, indices in DataLoader(Subset(Tickets(), range(60)), batch_size=4, collate_fn=pad):
            torch.nn.functional.cross_entropy(model(tokens.sum(1)), labels).backward()
            optimizer.step()
            print(*indices, file=log)

    main()
"""


def test_the_lists_accumulate_and_the_sweep_finds_the_rest_without_touching_the_log(tmp_path):
    log = tmp_path / "it's a log"
    first = firstfault("run", "--max-skips", "7", script(TICKETS, tmp_path), "--log", log.name, cwd=tmp_path)
    second = paste(first, "Train past it", tmp_path)
    assert (first.status, second.status, "--max-skips=7" in second.stderr) == (3, 3, True)
    assert left_out(tmp_path / "firstfault-runs/latest/quarantine.txt") == [9, 20]
    written = log.read_text()
    swept = paste(second, "Find others", tmp_path)
    assert (swept.status, left_out(tmp_path / "quarantine.txt")) == (3, [9, 20, 41]), swept.stderr
    assert log.read_text() == written != ""
    last = paste(swept, "To train without them", tmp_path)  # 57 samples would leave BatchNorm a batch of one
    assert last.status == 0, last.stderr
    assert list(map(int, log.read_text().split())) == sorted(set(range(60)) - {9, 20, 41})


READINGS = """
    import random, torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Readings(IterableDataset):
        def __iter__(self):
            numbers = list(range(get_worker_info().id, 48, 2))
            random.shuffle(numbers)
            for number in numbers:
                x = torch.rand(3)
                x[1] = torch.nan if number in (11, 30) else x[1]
                yield x, number

    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        for x, numbers in DataLoader(Readings(), batch_size=4, num_workers=2):
            model(x).square().mean().backward()
            optimizer.step()
            print(*numbers.tolist())
"""


def test_a_shuffled_stream_with_noise_and_workers_is_swept_and_filtered(tmp_path):
    first = run(READINGS, cwd=tmp_path)
    (record,) = left_out(tmp_path / "out/quarantine.txt")
    assert (record.position, bool(record.digest)) == (first.fault["sample"], True)
    swept = paste(first, "Find others", tmp_path)
    assert "Swept 48 records of Readings: 2 failed." in swept.stdout, swept.stderr
    assert record.digest in [found.digest for found in left_out(tmp_path / "quarantine.txt")]
    last = paste(swept, "To train without them", tmp_path)
    assert last.status == 0, last.stderr
    assert sorted(map(int, last.stdout.split())) == sorted(2 * list(set(range(48)) - {11, 30}))
    assert "out of a stream 4 times" in last.stderr


UNSEEDED = """
    import os, random, sys, torch
    from torch.utils.data import DataLoader, Dataset

    class Scenes(Dataset):
        def __init__(self):
            self.names = random.sample(range(1000, 1040), 40)
        def __len__(self):
            return 40
        def __getitem__(self, index):
            name = self.names[index]
            if name == 1007 and sys.argv[1] == "crash":
                os.abort()
            return torch.tensor([name, name if name in (1007, 1030) and sys.argv[1] == "blank" else 0]).float(), name

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(Scenes(), batch_size=4)
    for x, names in loader:
        model((x - x.mean(1, True)) / x.std(1, keepdim=True)).mean().backward()
        optimizer.step()
        print(*names.tolist())
"""


def test_a_crash_is_left_out_although_the_next_run_has_another_order(tmp_path):
    first = run(UNSEEDED, cwd=tmp_path, args=["crash"])
    assert left_out(tmp_path / "out/quarantine.txt") == [first.fault["sample"]]
    last = paste(first, "Train past it", tmp_path)
    assert (last.status, sorted(map(int, last.stdout.split()))) == (0, sorted(set(range(1000, 1040)) - {1007}))
    assert firstfault("clean", "out", "--keep", "0", "--older-than", "0", cwd=tmp_path).status == 0
    assert not (tmp_path / "out").exists()


def test_a_finite_sample_is_found_again_by_what_sets_it_apart(tmp_path):
    swept = paste(run(UNSEEDED, cwd=tmp_path, args=["blank"]), "Find others", tmp_path)
    assert "alike: breaks `sample[0] not constant`  (2 samples)" in swept.stdout, swept.stderr
    assert sorted(re.findall(r"all are (\d+)", swept.stdout)) == ["1007", "1030"]


def test_a_private_run_writes_no_list(tmp_path):
    result = run(UNSEEDED, "--private", cwd=tmp_path, args=["blank"])
    assert (result.status, result.fault["code"]) == (3, "FF0107") and "--quarantine" not in result.stderr
    assert list(tmp_path.rglob("*quarantine*")) == []


BATCHES = """
    import torch
    import numpy as np
    from torch.utils.data import DataLoader, IterableDataset

    def batches(size, *, count):
        for start in range(0, count, size):
            numbers = np.arange(start, min(start + size, count))
            yield {"x": np.float32(np.outer(numbers, [1, 2]) / 99), "label": np.where(np.isin(numbers, (6, 21)), 3, 0)}

    class Batches(IterableDataset):
        def __iter__(self):
            return batches(4, count=24)

    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in SOURCE:
        x, labels = torch.as_tensor(batch["x"]), torch.as_tensor(batch["label"])
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        print(*(x[:, 0] * 99).round().long().tolist())
"""


def test_rows_are_taken_out_of_a_stream_of_whole_batches_one_fault_after_another(tmp_path):
    first = run(BATCHES.replace("SOURCE", "DataLoader(Batches(), batch_size=None)"), cwd=tmp_path)
    last = paste(paste(first, "Train past it", tmp_path), "Train past it", tmp_path)
    assert (last.status, list(map(int, last.stdout.split()))) == (0, sorted(set(range(24)) - {6, 21})), last.stderr
    assert [record.position for record in left_out(tmp_path / "out/quarantine.txt")] == [6, 21]


def test_a_bare_generator_is_swept_and_gets_no_command_that_could_not_work(tmp_path):
    first = run(BATCHES.replace("SOURCE", "batches(4, count=24)"), cwd=tmp_path)
    assert "Train past it" not in first.stderr
    swept = paste(first, "Find others", tmp_path)
    assert "Swept 24 records of batches: 2 failed." in swept.stdout, swept.stderr
    assert [record.position for record in left_out(tmp_path / "quarantine.txt")] == [6, 21]


def test_a_table_that_pandas_reads_in_chunks_is_swept(tmp_path):
    (tmp_path / "table.csv").write_text(
        "a,b\n" + "".join(f"{at},{'' if at in (6, 21) else at / 7}\n" for at in range(24))
    )
    program = """
        import pandas as pd, torch

        model = torch.nn.Linear(len(pd.read_csv("table.csv", nrows=1).columns), 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for chunk in pd.read_csv("table.csv", chunksize=4):
            model(torch.tensor(chunk.values).float()).mean().backward()
            optimizer.step()
    """
    swept = paste(run(program, cwd=tmp_path), "Find others", tmp_path)
    assert "Swept 24 records of read_csv: 2 failed." in swept.stdout, swept.stderr
    assert [record.position for record in left_out(tmp_path / "quarantine.txt")] == [6, 21]


FIT = """
    import os
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    import numpy as np

    x, y = np.random.default_rng(0).random((40, 2), "f4"), np.zeros(40, "f4")
    x[[5, 18]], x[30, 0] = np.nan, np.inf
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, y, sample_weight=np.ones(40), batch_size=4, shuffle=False, verbose=0)
"""


def test_keras_fits_without_the_rows_and_their_copies_and_a_later_row_keeps_its_number(tmp_path):
    second = paste(run(FIT, cwd=tmp_path), "Train past it", tmp_path)
    assert (second.fault["sample"], left_out(tmp_path / "out/quarantine.txt")) == (30, [5, 30])
    last = paste(second, "Train past it", tmp_path)
    assert (last.status, "leaving out 3 samples" in last.stderr) == (0, True), last.stderr
