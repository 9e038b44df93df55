"""Two real PyTorch runs, which differ in one thing."""

import contextlib
import importlib
import itertools
import json
import shutil
import sys

import pytest
import torch
from paths import ROOT
from torch import nn
from torch.utils.data import DataLoader
from watched import Net, seed, table

import firstfault


def program(*, width=8, rows=64, epochs=3, at_step=None, start=None, dtype=torch.float32, poison=None):
    model = Net(nn.Linear(8, width), nn.Linear(width, 8)).to(dtype)
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters()}]
    optimizer, steps = torch.optim.SGD(groups, lr=0.05), itertools.count()
    if start:
        start(model)
    for _ in range(epochs):
        for x, y in DataLoader(table(rows, **poison or {}), batch_size=8):
            if at_step and next(steps) == at_step[0]:
                with torch.no_grad():
                    at_step[1](model, optimizer, x)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to(dtype)), y.to(dtype)).backward()
            optimizer.step()


@pytest.fixture
def recorded(tmp_path):
    numbers = itertools.count()

    def watch(run=program, **changes):
        seed()
        with contextlib.suppress(firstfault.Fault), firstfault.watch(out=(out := tmp_path / f"run-{next(numbers)}")):
            run(**changes)
        return out

    return watch


def lead(comparison):
    assert not comparison["same"]
    return comparison["differences"][0]


def topics(comparison):
    return [found["topic"] for found in comparison["differences"] if found["matters"] and found["topic"] != "timings"]


def test_the_same_run_twice(recorded, compared, command):
    a, b = recorded(), recorded()
    comparison = compared(a, b)
    assert topics(comparison) == [] and "the numbers of 24 steps" in comparison["alike"]
    assert compared(a, a)["same"] and command("compare", a, a)[1].startswith("No difference was found.\n")


def rate_of(group):
    return lambda model, optimizer, x: optimizer.param_groups[group].update(lr=0.01)


def hooked(model, optimizer, x):
    model.body[1].weight.register_hook(lambda gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("change", "step", "layer", "words"),
    [
        (rate_of(0), 13, None, "learning rate is 0.05 in A and 0.01 in B"),
        (rate_of(1), 14, "head", "changed that layer differently"),
        (hooked, 13, "body.1", "backward pass"),
        (lambda model, optimizer, x: x.mul_(1.5), 13, ..., "another batch"),
        (lambda model, optimizer, x: model.body[2].weight.data.mul_(1.1), 13, "body.2", ""),
    ],
)
def test_the_first_step_and_layer(recorded, compared, change, step, layer, words):
    found = lead(compared(recorded(), recorded(at_step=(13, change))))
    assert (found["topic"], found["step"], found["last_step"]) == ("numbers", step, step)
    assert layer in (..., found["layer"]) and words in (found["cause"] or "")


def test_one_layer_that_starts_with_other_weights(recorded, compared):
    found = lead(compared(recorded(), recorded(start=lambda model: nn.init.zeros_(model.body[1].weight))))
    assert (found["step"], found["layer"]) == (0, "body.1")


def test_a_longer_run_agrees_as_far_as_the_shorter_goes(recorded, compared):
    comparison = compared(recorded(), recorded(epochs=20))
    assert topics(comparison) == ["length"] and "the numbers of 24 steps" in comparison["alike"]


def test_shapes_and_types_come_before_the_numbers_that_they_change(recorded, compared):
    usual = recorded()
    assert lead(compared(usual, recorded(width=5)))["summary"] == (
        "body.1.weight is float32 [8, 8] in A and float32 [5, 8] in B"
    )
    assert topics(compared(usual, recorded(dtype=torch.float64)))[:2] == ["model", "inputs"]


def test_a_fault_leads_and_the_shorter_run_is_no_news(recorded, compared):
    comparison = compared(recorded(), bad := recorded(poison={"r20": -1.0}))
    found = lead(comparison)
    assert (topics(comparison), found["step"], found["layer"]) == (["outcome"], 2, "features")
    assert found["summary"].startswith("A is healthy; B has fault FF0102: log made NaN at step 2")
    assert found["cause"].startswith("In B: ") and found["fix"] and found["location"]["file"].endswith("watched.py")
    assert topics(compared(bad, recorded(poison={"r20": -1.0}))) == []


def test_an_edited_file_is_named_as_the_reason(recorded, compared, tmp_path, monkeypatch):
    def edited(folder, source):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "schedule.py").write_text(source)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / folder)
            change = importlib.import_module("schedule").change
            try:
                return recorded(at_step=(9, change))
            finally:
                del sys.modules["schedule"]

    a = edited("a", "def change(model, optimizer, x):\n    pass\n")
    b = edited("b", "def change(model, optimizer, x):\n    model.head.bias.data += 1\n")
    assert lead(compared(a, b))["cause"] == "The reason may be that the code differs in schedule.py."


def test_runs_and_shared_reports_in_any_mix(recorded, compared, command, tmp_path):
    small, large = recorded(), recorded(rows=1000, epochs=1)
    for run, out in ((small, "small"), (large, "large")):
        assert command("share", run, "--out", tmp_path / out)[0] == 0
    forms = [tmp_path / "large", tmp_path / "large/share.json", tmp_path / "large/share.html"]
    for a, b in itertools.product([small, small / "report.json", tmp_path / "small"], forms):
        comparison = compared(a, b)
        assert lead(comparison)["summary"] == "the dataset has 10 to 99 samples in A and 1,000 to 9,999 in B"
        assert comparison["alike"] == ["the code", "the versions"]
    assert compared(small, tmp_path / "small")["differences"] == []
    assert command("share", small, "--strict", "--out", tmp_path / "strict")[0] == 0
    for other in (small, tmp_path / "small"):
        assert compared(tmp_path / "strict", other)["same"] and compared(other, tmp_path / "strict")["same"]
    assert lead(compared(tmp_path / "small", recorded(dtype=torch.float64)))["b"].endswith("8 tensors of float64")
    assert not (tmp_path / "state").exists()


def test_names_stay_text(recorded, command, tmp_path):
    nasty = "<script>\x1b[2J"

    def named(scale):
        model = nn.ModuleDict({nasty: nn.Linear(2, 1)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.forward = lambda x: model[nasty](x)
        (scale * model(torch.ones(3, 2)).sum()).backward()
        optimizer.step()

    a, b = recorded(named, scale=1), shutil.move(recorded(named, scale=2), tmp_path / nasty)
    text, page = (command("compare", a, b, "--format", form)[1] for form in ("text", "html"))
    assert text.count(r"<script>\x1b[2J") >= 2 and text.replace("\n", "").isprintable()
    assert "<script" not in page and "\x1b" not in page and page.count("&lt;script&gt;") >= 2


def test_the_manual_names_every_field(recorded, compared):
    manual = (ROOT / "docs/compare.md").read_text()
    comparison = compared(recorded(), recorded(width=5))
    assert [name for name in (*comparison, *comparison["a"], *lead(comparison)) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("missing", None, "no file or folder"),
        ("empty/nothing", "", "holds no firstfault run"),
        ("share.json", "{", "damaged"),
        ("share.json", "[]", "not a share.json"),
        ("share.json", json.dumps({"format": "firstfault-share", "schema": 99}), "schema 99"),
        ("share.json", json.dumps({"format": "firstfault-share", "schema": 1, "run": 4}), "damaged"),
        ("share.html", "<html>", "share.json that was sent with it"),
    ],
)
def test_bad_input_gets_one_line(recorded, command, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    status, output, errors = command("compare", recorded(epochs=1), tmp_path / name.partition("/")[0])
    assert (status, output, errors.count("\n")) == (2, "", 1) and words in errors


def test_an_event_log_that_is_cut_short_gets_one_line(recorded, command):
    a, b = recorded(), recorded()
    (log,) = b.glob("*/*.ffrec")
    log.write_bytes(log.read_bytes()[:600_000])
    status, output, errors = command("compare", a, b)
    assert (status, output, errors.count("\n")) == (2, "", 1) and log.name in errors
