"""Hugging Face's `datasets`, map-style and streaming, by hand and under the Trainer."""

import contextlib
import gc
import io
import json
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from verdicts import check, stopped_report
from watched import Net, identical, outcome, seed, table, train

from firstfault._cli import main
from firstfault._diagnosis.streams import lineage
from firstfault._diagnosis.streams.huggingface import identity_of

IDENTITY = "ticket_id='T-23', row 23 of the original table"


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def tickets(value=0.0):
    x, y = table(r23=value).tensors
    return [
        {"ticket_id": f"T-{at}", "raw": x[at].tolist(), "y": y[at].tolist(), "keep": at % 5 != 0} for at in range(64)
    ]


def kept(rows):
    return datasets.Dataset.from_list(rows).filter(lambda row: row["keep"]).shuffle(seed=1)


def position_in(dataset):
    return [row["ticket_id"] for row in dataset].index("T-23")


def encoded(dataset, **options):
    return dataset.map(lambda row: {"x": row["raw"]}, remove_columns=["ticket_id", "raw", "keep"], **options)


def pairs(batches):
    return ((torch.as_tensor(batch["x"]), torch.as_tensor(batch["y"])) for batch in batches)


def blamed(program, tmp_path):
    """The fault, and what `show` prints."""
    fault = stopped_report(program, out=tmp_path / "runs", capsule_limit=1, on_fault="stop")["fault"]
    with contextlib.redirect_stdout(io.TextIOWrapper(shown := io.BytesIO(), "utf-8", write_through=True)):
        main.main(["show", str(tmp_path / "runs")])
        return fault, shown.getvalue().decode()


@pytest.mark.parametrize(
    "change",
    [
        lambda ds: ds,
        lambda ds: ds.select(range(2, len(ds))),
        lambda ds: ds.flatten_indices().select(range(2, len(ds))).rename_column("y", "z").rename_column("z", "y"),
        lambda ds: ds.train_test_split(4, seed=0)["train"],
    ],
)
def test_a_sample_has_its_id_after_map_has_dropped_it(tmp_path, change):
    def program():
        dataset = change(encoded(change(kept(tickets())), batched=True)).with_format("torch")
        train(Net(), pairs(DataLoader(dataset, 8, shuffle=True)))

    fault, shown = blamed(program, tmp_path)
    check(fault, sample=position_in(change(change(kept(tickets())))))
    assert IDENTITY in shown


@pytest.mark.parametrize("formatted", [lambda ds: ds, lambda ds: ds.with_format("torch")])
@pytest.mark.parametrize(
    "batches",
    [lambda ds: (ds[at : at + 8] for at in range(0, len(ds), 8)), lambda ds: ds.iter(8)],
    ids=["slices", "iter"],
)
def test_batches_that_are_cut_from_a_dataset_by_hand(tmp_path, batches, formatted):
    def program():
        dataset = formatted(encoded(kept(tickets())))
        train(Net(), pairs(batches(dataset)))

    fault, shown = blamed(program, tmp_path)
    check(fault, sample=position_in(kept(tickets())))
    assert IDENTITY in shown


def streamed(rows):
    return kept(rows).to_iterable_dataset(num_shards=4).shuffle(seed=2, buffer_size=10)


@pytest.mark.parametrize(
    "batches", [lambda ds: DataLoader(ds.with_format("torch"), 8), lambda ds: ds.iter(8)], ids=["loader", "iter"]
)
def test_a_shuffled_stream_gives_the_row_of_its_table(tmp_path, batches):
    def program():
        dataset = encoded(streamed(tickets()))
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in batches(dataset):
            train(model, pairs([batch]), optimizer)

    fault, shown = blamed(program, tmp_path)
    check(fault, sample=position_in(streamed(tickets())))
    assert IDENTITY in shown


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_of_files_gives_the_file_and_the_line(tmp_path, workers):
    """It is shuffled if there are no workers, and then its files are read on other threads."""
    files = [tmp_path / f"part-{number}.jsonl" for number in range(4)]
    for number, path in enumerate(files):
        path.write_text("".join(json.dumps(row) + "\n" for row in tickets()[16 * number : 16 * number + 16]))
    options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "cache")}
    rows = datasets.load_dataset("json", data_files=list(map(str, files)), **options)
    rows = rows if workers else rows.shuffle(seed=3, buffer_size=20)
    dataset = encoded(rows).with_format("torch")

    fault, shown = blamed(lambda: train(Net(), pairs(DataLoader(dataset, 4, num_workers=workers))), tmp_path)
    check(fault, sample=7 if workers else position_in(rows), data_file="part-1.jsonl")
    assert "ticket_id='T-23', line 8 of part-1.jsonl" in shown


def texts(planted):
    tokens = torch.randint(1, 50, (64, 7), generator=torch.Generator().manual_seed(1)).tolist()
    rows = [{**row, "raw": tokens[at][: 3 + at % 5], "prompt": 2} for at, row in enumerate(tickets())]
    rows[23] |= planted
    return rows


def padded(samples):
    def column(name, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(sample[name]) for sample in samples], True, filler)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


class PerExample(Trainer):
    def compute_loss(self, model, inputs, **options):
        labels = inputs.pop("labels")[:, 1:]
        each = torch.nn.functional.cross_entropy(
            model(**inputs).logits[:, :-1].transpose(1, 2), labels, reduction="none"
        )
        return (each.sum(1) / (labels != -100).sum(1)).mean()


def fit(rows, size, kind=Trainer, **options):
    def encode(row):
        return {"input_ids": row["raw"], "labels": [-100] * row["prompt"] + row["raw"][row["prompt"] :]}

    dataset = kept(rows).to_iterable_dataset().map(encode, remove_columns=list(rows[0]))
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    seed()
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, **options}
    options |= {"max_steps": 52 // (options["gradient_accumulation_steps"] * size) + 1}
    options |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    kind(model, TrainingArguments("trained", **options), train_dataset=dataset, data_collator=padded).train()
    return model


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (4, {}),
        (2, {"gradient_accumulation_steps": 16}),
        (4, {"accelerator_config": {"dispatch_batches": False}}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("planted", "kind", "expected"),
    [({"raw": [7, 8, 50, 9]}, Trainer, "exception"), ({"raw": [7, 8, 9], "prompt": 3}, PerExample, "nan")],
)
def test_the_trainer_on_a_stream_names_and_shows_a_planted_example(tmp_path, planted, kind, expected, size, options):
    fault, shown = blamed(lambda: fit(texts(planted), size, kind, **options), tmp_path)
    check(fault, kind=expected, sample=position_in(kept(tickets())))
    assert IDENTITY in shown
    assert " ".join(map(str, planted["raw"])) in shown


def test_the_trainer_on_a_healthy_stream_is_unharmed():
    model, report = outcome(lambda: fit(texts({}), 4))
    assert report["verdict"] == "healthy"
    assert identical(model, fit(texts({}), 4))


def arrow_bytes():
    gc.collect()
    return pyarrow.total_allocated_bytes()


def test_a_table_that_map_has_replaced_is_freed(tmp_path):
    """The columns of a table that was read from a file are parts of one buffer."""
    datasets.Dataset.from_dict({"id": range(1000), "text": ["x" * 4000] * 1000}).save_to_disk(tmp_path / "saved")

    def program():
        before = arrow_bytes()
        options = {"batched": True, "remove_columns": ["id", "text"], "keep_in_memory": True}
        small = [
            datasets.load_from_disk(tmp_path / "saved", keep_in_memory=in_memory).map(
                lambda rows: {"n": rows["id"]}, **options
            )
            for in_memory in (True, False)
        ]
        return len(small), arrow_bytes() - before, str(tmp_path / "saved") in Path("/proc/self/maps").read_text()

    (_, held, is_mapped), _ = outcome(program)
    assert held < 100_000
    assert not is_mapped


def test_a_table_that_is_made_anew_in_each_epoch_holds_no_more_memory_and_keeps_its_ids():
    def program():
        dataset, held = datasets.Dataset.from_dict({"id": range(5000), "copy": range(5000)}), []
        dataset = dataset.remove_columns("id")
        tracemalloc.start()
        for epoch in range(12):
            dataset = dataset.shuffle(epoch).flatten_indices().select(range(1, len(dataset)))
            held.append(arrow_bytes() + sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.domain))
        tracemalloc.stop()
        return held, dataset[7]["copy"], identity_of(dataset, 7)

    (held, row, identity), _ = outcome(program)
    assert held[-1] <= held[1]
    assert identity == f"id={row}, row {row} of the original table"


def test_too_many_rows_to_keep_give_no_original_row(monkeypatch):
    monkeypatch.setattr(lineage, "_MOST_BYTES", 100)

    def program():
        dataset = kept(tickets()).flatten_indices().select(range(1, 40))
        return dataset[7]["ticket_id"], identity_of(dataset, 7), identity_of(encoded(dataset), 7)

    (own, *identities), _ = outcome(program)
    assert identities == [f"ticket_id={own!r}", None]
