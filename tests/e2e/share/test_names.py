"""A name is shared only if the source has it. Those from the data are spelt backwards here, and so are not in it."""

import json

import pytest
import support
import torch
import watched
from torch import nn

import firstfault
from firstfault import load_shared
from firstfault._cli import main
from firstfault._report.share import store
from firstfault._store import source_names

COLUMN, SITE = "sutats_vih"[::-1], "7_draw_ycrem"[::-1]


class Towers(nn.Module):
    def __init__(self, key, how):
        super().__init__()
        tower = nn.Sequential(nn.Identity(), watched.Net())
        if how == "dictionary":
            self.towers = nn.ModuleDict({key: tower})
        else:
            self.towers = nn.Module()
            self.towers.add_module(key, tower)

    def forward(self, x):
        return next(self.towers.children())(x)


def shared_both_ways(program, tmp_path, on_fault="stop"):
    """The shared reports of an ordinary run and of a private one, and all the text of their files."""
    for out, private in (("ordinary", False), ("private", True)):
        try:
            with firstfault.watch(on_fault, tmp_path / out, private=private, capsule_limit=0):
                program()
        except firstfault.Fault:
            pass
    assert main.main(["share", str(tmp_path / "ordinary"), "--out", str(tmp_path / "sent")]) == 0
    files = [*(tmp_path / "sent").iterdir(), *(tmp_path / "private").rglob("*.*")]
    return [load_shared(tmp_path / name) for name in ("sent", "private")], "".join(path.read_text() for path in files)


@pytest.mark.parametrize(
    ("key", "how", "shown"),
    [
        (COLUMN, "dictionary", "<hidden>"),
        (SITE, "added", "<hidden>"),
        (f"tower_{4 * 12071}", "added", "<hidden>"),
        (f"{SITE} east", "dictionary", "<hidden>"),
        (str(3 * 139), "dictionary", "<hidden>"),
        ("spelt-out", "dictionary", "spelt-out"),
        (f"tower{2}", "added", "tower2"),
    ],
    ids=lambda _: "",
)
def test_a_modules_name(tmp_path, key, how, shown):
    reports, text = shared_both_ways(lambda: watched.train(Towers(key, how), watched.batches(r9=0.0)), tmp_path)
    assert support.read_report(tmp_path / "ordinary")["fault"]["module"] == f"towers.{key}.1.features"
    for shared in reports:
        assert shared["fault"]["module"] == f"towers.{shown}.1.features"
        assert shared["fault"]["path"][0] == "log"
    assert (f".{key}." in text) == (key == shown)


def test_a_parameters_name(tmp_path):
    def program():
        scales = nn.ParameterDict({COLUMN: nn.Parameter(torch.ones(4))})
        optimizer = torch.optim.SGD(scales.parameters(), lr=0.1)
        (scales[COLUMN] * 1e25).sum().backward()
        nn.utils.clip_grad_norm_(scales.parameters(), 1.0)
        optimizer.step()

    reports, text = shared_both_ways(program, tmp_path)
    assert support.read_report(tmp_path / "ordinary")["fault"]["tensor"] == COLUMN
    assert [shared["fault"]["tensor"] for shared in reports] == ["<hidden>"] * 2 and COLUMN not in text


def test_the_names_that_libraries_give_are_kept():
    layers = nn.TransformerEncoderLayer(2, 1, 2), nn.LSTM(1, 1, bidirectional=True), nn.BatchNorm1d(1)
    names = [name for layer in layers for name in layer.state_dict()]
    assert set(source_names.written_parts([*names, COLUMN], [])) == {part for name in names for part in name.split(".")}


def test_a_keras_layers_name(tmp_path):
    program = """
        import sys, keras, numpy as np
        inner = keras.layers.Lambda(keras.ops.log)
        model = keras.Sequential([keras.Input((4,)), keras.Sequential([inner], name=sys.argv[1])])
        model.add(keras.layers.Dense(1))
        model.compile("sgd", "mse")
        model.train_on_batch(np.zeros((2, 4), "float32"), np.ones((2, 1)))
    """
    run = support.run(program, "--capsule-limit", "0", cwd=tmp_path, args=[COLUMN], env={"KERAS_BACKEND": "torch"})
    assert COLUMN in run.fault["module"]
    shared = store.build(run.report)
    assert shared["fault"]["module"] == run.fault["module"].replace(COLUMN, "<hidden>")
    assert COLUMN not in json.dumps(shared)
    assert files_beside_the_report(tmp_path / "out") == set()


def files_beside_the_report(run_folder):
    files = {path.name for path in (run_folder / "attempt-1").iterdir() if path.suffix != ".ffrec"}
    return files - {".gitignore", "lock", "memory.jsonl", "run.json", "report.json", "report.html"}


@pytest.mark.parametrize("policy", ["auto", "stop", "skip", "warn"])
def test_a_capsule_limit_of_0_saves_nothing(tmp_path, policy):
    for out, limit in (("none", 0), ("some", "1GB")):
        try:
            with firstfault.watch(policy, tmp_path / out, capsule_limit=limit):
                watched.train(watched.Net(), watched.batches(r9=0.0))
        except firstfault.Fault:
            pass
    assert files_beside_the_report(tmp_path / "some") and not files_beside_the_report(tmp_path / "none")


def test_findings_are_shared_as_a_fault_is(tmp_path):
    def program():
        for value in (-1.0, 1.0):  # a search whose first trial fails
            watched.train(Towers(COLUMN, "dictionary"), watched.batches(r9=value))

    reports, text = shared_both_ways(program, tmp_path, "auto")
    full, private = (support.read_report(tmp_path / name) for name in ("ordinary", "private"))
    assert (full["verdict"], COLUMN in full["findings"][0]["module"]) == ("suspect", True)
    for shared in (*reports, private):
        (finding,) = shared["findings"]
        assert (shared["verdict"], shared["fault"], finding["op"]) == ("suspect", None, "log")
        assert finding["module"] == "towers.<hidden>.1.features"
    assert COLUMN not in text
    assert "Finding: <strong>log made NaN" in (tmp_path / "sent" / "share.html").read_text()
