"""`firstfault show` and the page, for samples of every form. No training is needed to store one."""

import base64
import dataclasses
import gc
import io
import itertools
import json
import math
import pickle
import sys
import tarfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stored_runs
import torch
from paths import STORED
from PIL import Image
from support import execute

from firstfault._base.findings import BadValue
from firstfault._base.settings import Settings
from firstfault._cli import main
from firstfault._diagnosis.policy.handler import FaultHandler, Incident
from firstfault._diagnosis.samples import attach
from firstfault._report import live, loading
from firstfault._report.formats import html, markdown, text
from firstfault._runtime.session import Session

LABEL = BadValue("range", noun="label", low=0, high=9, values=(10,), allowed=(-100,))
TOKEN = BadValue("range", noun="token id", low=0, high=4, values=(77,))
MAGENTA = [255, 0, 255]
MARKUP = "</pre><img src=x onerror=document.title='ran'>\x1b[2J\r\n\u202e\ud800"


def blaming(sample, *bad_values, dataset=None, keys=(7,), source="Tickets", **fields):
    found = stored_runs.finding("FF1301", "exception", exception_type="IndexError", sample=7, **fields)
    found = attach(found, sample, source=source, keys=keys, origin="dataset", dataset=dataset)
    found.bad_values = list(bad_values)
    return pickle.loads(pickle.dumps(found))  # as from an isolated child


def record(out, *findings, policy="stop", private=False):
    """Record a run in which each finding but the last is a step that may be skipped."""
    settings = Settings(policy, max_skips=100, private=private)
    attempt = live.begin(str(out), ["train.py"], settings)
    handler = FaultHandler(Session(attempt.folder, settings))
    for found in findings:
        handler.handle(Incident(found, droppable=found is not findings[-1], fatal=True))
    attempt.finish({"status": 1})
    attempt.publish(attempt.gather()[0])
    attempt.close()
    return out


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    """Returns what `show` prints for a sample, or else for a folder with the expected status."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def show(what, *arguments, status=0, **options):
        is_folder = isinstance(what, Path)
        folder = what if is_folder else record(tmp_path / "out", blaming(what, *arguments, **options))
        capsys.readouterr()
        assert main.main(["show", str(folder), *(arguments if is_folder else ())]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return show


def marked(output):
    """The values that have carets under them, each with its field."""
    found, lines = [], output.splitlines()
    for above, line in itertools.pairwise(lines):
        if above and not above.startswith(" "):
            name = above.split("  ")[0]
        if set(line) == {" ", "^"}:
            values = "".join(char if mark == "^" else " " for char, mark in zip(above, line, strict=False))
            found += [(name, value) for value in values.split()]
    return found


@dataclasses.dataclass
class Scan:
    volume: object
    meta: object


class Own:
    def __init__(self):
        self.weight, self.itself = -math.inf, self


def test_every_container_is_opened_and_each_bad_value_is_marked(show):
    pair = namedtuple("Pair", "left right")(b"\x00raw", [1.0, math.nan])
    row = pd.DataFrame({"age": [math.nan], "town": ["Zoë"]}).iloc[0]
    volume = torch.tensor([[1, math.inf], [3, 4]], dtype=torch.bfloat16)
    output = show({"scan": Scan(volume, (pair, None)), "row": row, "own": Own(), "photo": Image.new("P", (6, 4))})
    assert marked(output) == [
        ("sample['scan'].volume", "inf"),
        ("sample['scan'].meta[0].right", "nan"),
        ("sample['row']['age']", "nan"),
        ("sample['own'].weight", "-inf"),
    ]
    for line in (
        "sample 7 of Tickets",
        "FF1301: log raised IndexError at step 2, because of one sample",
        "sample['scan'].volume  Tensor bfloat16 [2, 2]",
        "bad: 1 of 4 values is infinite, at [0, 1]",
        "sample['scan'].meta[0].left  bytes [4]\n    b'\\x00raw'",
        "sample['scan'].meta[1]  NoneType",
        "sample['row']['town']  str [3]\n    'Zoë'",
        "sample['photo']  Image P [4, 6], all values are 0",
    ):
        assert line in output


@pytest.mark.parametrize(
    ("sample", "bad", "expected"),
    [
        ({"ids": np.arange(20), "y": 10}, LABEL, [("sample['y']", "10")]),
        ((np.full(3, 10.0), np.int64(10)), LABEL, [("sample[1]", "10")]),
        ({"length": 10, "label": 10}, LABEL, [("sample['label']", "10")]),
        ((10, 10), LABEL, []),  # either could be the label
        ({"tags": [1, -100, 10, 2, 3, 11]}, LABEL, [("sample['tags']", "10"), ("sample['tags']", "11")]),
        (([1, 2, 77, 3], [2, 77, 3, 1]), TOKEN, [("sample[0]", "77"), ("sample[1]", "77")]),
        (
            {"x": [3.0], "p": 1.1},
            BadValue("range", None, "target", 0, 1, (float(np.float32(1.1)),)),
            [("sample['p']", "1.1")],
        ),
        ((10, 10), dataclasses.replace(LABEL, field="[1]"), [("sample[1]", "10")]),
    ],
)
def test_a_value_out_of_range_is_marked_only_in_its_own_field(show, sample, bad, expected):
    assert marked(show(sample, bad)) == expected


def test_a_field_that_is_too_long_differs_or_is_missing_says_so(show):
    output = show(
        {"ids": np.ones(600, int), "x": np.ones((2, 3)), "y": "cat"},
        BadValue("length", high=512, values=(600,)),
        BadValue("shape", "['x']", expected="[3, 3]"),
        BadValue("type", "['y']", expected="int"),
        BadValue("missing", "['mask']"),
    )
    fields = {part.split()[0]: part.splitlines()[-1].strip() for part in output.split("\n\n")[1:]}
    assert fields == {
        "sample['ids']": "bad: its length is 600, and the model takes at most 512",
        "sample['x']": "bad: its shape differs from the other samples', which is [3, 3]",
        "sample['y']": "bad: its type differs from the other samples', which is int",
        "sample['mask']": "bad: this field is missing",
    }


def test_a_large_sample_is_abridged_around_its_bad_values(show, tmp_path):
    noise = np.random.default_rng(0).random((3, 600, 500), np.float32)
    spoiled = noise.copy()
    spoiled[2, 311, 257] = np.nan
    many = {f"field {number}": noise[:, :256, :256] if number < 9 else "word " * 9000 for number in range(300)}
    output = show({**many, "last": spoiled, "huge": np.broadcast_to(0.0, (10**6, 10**6))})
    assert marked(output) == [("sample['last']", "nan")]
    assert "[2, 311, 256]" in output and "1 of 900,000 values is NaN, at [2, 311, 257]" in output
    assert "... 43,000 more characters" in output and "... and 242 more fields" in output
    (file,) = tmp_path.glob("out/*/sample-*.json")
    page = html.render(loading.load(str(tmp_path / "out")))
    assert max(file.stat().st_size, len(page)) < 1_200_000 and page.count("<img") == 3


class WordTokenizer:
    calls = 0

    def decode(self, ids):
        self.calls += 1
        return " ".join(["<pad>", "the", "printer", "is", "broken"][token] for token in ids)


def test_token_ids_are_decoded_around_a_bad_one_and_the_tokenizer_is_left_as_it_was(show):
    gc.collect()  # the tokenizers of earlier tests
    tokenizer = WordTokenizer()
    output = show({"input_ids": [1, 2, 77, 3, 4], "attention_mask": [1, 1, 1, 2, 2], "labels": [0, 2, 2]}, TOKEN)
    assert output.count("decoded by WordTokenizer") == 1
    assert "decoded by WordTokenizer: the printer <77> is broken" in output
    assert tokenizer.calls == 0


def test_the_tokenizers_of_hugging_face_are_found(show):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    gc.collect()
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "paper": 1, "jam": 2}, "?"))
    assert "decoded by Tokenizer: paper jam" in show([1, 2])
    outer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    del inner
    output = show([1, 2])
    assert f"decoded by {type(outer).__name__}: paper jam" in output and output.count("paper jam") == 1


class Table:
    def __init__(self, frame):
        self.frame, self.paths, self.order = frame, [f"{number}.png" for number in range(9)], range(8, -1, -1)

    def __getitem__(self, index):
        return self.frame.iloc[index, 1], self.paths[index]


class Reordered(Table):
    def __getitem__(self, index):
        index = self.order[index]
        return self.frame.iloc[index, 1]


def test_the_row_of_the_users_table_is_given_only_where_the_index_selects_it(show):
    frame = pd.DataFrame({"class_id": [0] * 9, "price": np.arange(9.0), "ticket_id": range(100, 109)})
    output = show(None, dataset=Table(frame))
    assert "id:      ticket_id=107" in output and "paths[7]  str [5]\n    '7.png'" in output
    assert "cannot be loaded" in output and "frame.iloc[7]['price']  float64\n    7.0" in output
    assert "id:      index='h'" in show(1.0, dataset=Table(frame.iloc[:, :2].set_axis(list("abcdefghi"))))
    assert "ticket_id" not in show(1.0, dataset=Reordered(frame))


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"a,b\r\n1,\x1b[2J\n" + b"3,4\n" * 99, "The file's first lines:\n    a,b\n    1,\\x1b[2J\n" + "    3,4\n" * 8),
        (b"\x89PNG\0\1", "The file's first bytes:\n    0000  89 50 4e 47 00 01" + " " * 32 + ".PNG..\n"),
        (b"", "(0 bytes)\n\nThe sample cannot be loaded, so it has no fields.\n"),
        (None, "(No such file or directory)\n\nThe sample cannot be loaded, so it has no fields.\n"),
    ],
    ids=["text", "binary", "empty", "missing"],
)
def test_a_sample_that_cannot_be_loaded_shows_the_start_of_its_file(show, tmp_path, contents, expected):
    if contents is not None:
        (tmp_path / "7.dat").write_bytes(contents)
    assert show(None, data_file=str(tmp_path / "7.dat")).endswith(expected)


def test_a_file_is_read_before_the_program_can_delete_it(show, tmp_path):
    (file := tmp_path / "7.csv").write_text("a,b\n" + "1,2\n" * 5000 + "3,oops\n4,5\n")
    found = stored_runs.finding("FF0501", data_file=str(file))
    found = attach(found, [3.0, math.nan], source="Rows", keys=[5000], origin="stream", worker=1, line=5002)
    file.unlink()
    output = show(record(tmp_path / "out", found))
    assert output.startswith("sample 5000 of Rows, counting from 0 in this pass of the stream in worker 1\n")
    assert "(20,015 bytes)" in output and output.endswith("Line 5,002 of the file:\n    3,oops\n")


@pytest.mark.parametrize(("can_skip", "advice"), [(True, "use --on-fault skip"), (None, "apply the fix above")])
def test_skipping_is_advised_only_where_it_works(tmp_path, can_skip, advice):
    found = dataclasses.replace(blaming(None, can_skip_sample=can_skip), code="FF1302", op=None)
    rendered = text.render(loading.load(str(record(tmp_path / "out", found))))
    assert "the dataset raised IndexError at step 2, because of one sample" in rendered and advice in rendered


def picture(tmp_path, sample):
    (file,) = record(tmp_path / "out", blaming(sample)).glob("*/sample-*.json")
    image = json.loads(file.read_text())["fields"][0]["image"]
    return image and np.array(Image.open(io.BytesIO(base64.b64decode(image["png"]))))


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels,
        Image.fromarray,
        lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1) / 255,
        lambda pixels: (pixels.transpose(2, 0, 1) / 255 - 0.45) / 0.22,
    ],
    ids=["HWC", "PIL", "CHW", "normalised"],
)
def test_an_image_is_drawn_as_it_was(tmp_path, convert):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    pixels[0, 0] = 0, 255, 9
    assert np.array_equal(picture(tmp_path, convert(pixels)), pixels.repeat(8, 0).repeat(8, 1))


def test_a_bad_pixel_survives_shrinking_and_other_arrays_are_not_drawn(tmp_path):
    grey = np.full((1, 1024, 512), 0.5)
    grey[0, 401, 203] = np.inf
    drawn = picture(tmp_path, grey)
    assert (drawn.shape, drawn[100, 50].tolist(), drawn[100, 52].tolist()) == ((256, 128, 3), MAGENTA, [128] * 3)
    assert picture(tmp_path / "other", np.ones((40, 3))) is None


def test_a_samples_text_stays_text(show, browse, tmp_path):
    class MarkupTokenizer:
        def decode(self, ids):
            return MARKUP

        def __repr__(self):
            return MARKUP

    sample = {MARKUP: MARKUP, "id": MARKUP, "ids": [2, 3], "object": MarkupTokenizer(), "image": np.eye(8) * np.nan}
    output = show(sample, source=MARKUP, keys=[MARKUP, MARKUP])
    assert output.count(r"\x1b[2J\r\n\u202e\ud800") >= 8 and output.replace("\n", "").isprintable()
    page = html.render(loading.load(str(tmp_path / "out")))
    tab = browse(page, policy=False)
    assert tab.value("document.title") != "ran" and len(tab.each("img")) == 1
    assert "decoded by markuptokenizer" in tab.each(".sample")[0].lower()
    tab = browse(page, width=360)
    assert (tab.complaints(), tab.each("img", "e.naturalWidth")) == ([], [256])
    assert tab.each(".field mark") == ["nan"] * 64 and tab.value("document.documentElement.scrollWidth") <= 360


def test_the_final_fault_comes_first_and_is_stored_after_any_number_of_skips(show, tmp_path):
    out = record(tmp_path / "out", *(blaming(float(key), keys=[key]) for key in range(40)), policy="skip")
    assert show(out).startswith("sample 39 of") and show(out).endswith("32 more samples, which --all prints.\n")
    titles = [line for line in show(out, "--all").splitlines() if line.endswith("of Tickets")]
    assert titles == [f"sample {key} of Tickets" for key in (39, *range(32))]


def test_every_format_gives_the_commands_and_none_but_the_page_the_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = blaming("Qsecret", keys=[7, 9], commands=[{"title": "Find others", "command": "firstfault sweep d:t"}])
    found.step = 4812
    report = loading.load(str(record(tmp_path / "my run", found)))
    assert "fault[FF1301]: log raised IndexError at step 4,812, because of 2 samples" in text.render(report)
    for rendered in (text.render(report), markdown.render(report)):
        assert "See it:        firstfault show 'my run'\nFind others:   firstfault sweep d:t\n" in rendered
    assert "firstfault sweep d:t" in html.render(report) and "Qsecret" in html.render(report)
    assert [path.name[:7] for path in tmp_path.rglob("*.*") if path.is_file() and b"Qsecret" in path.read_bytes()] == [
        "sample-"
    ]
    (tmp_path / "firstfault-runs").mkdir()
    (tmp_path / "firstfault-runs/latest").symlink_to("../my run")
    assert "See it:        firstfault show\n" in text.render(report)


def test_a_run_with_no_sample_says_why(show, tmp_path):
    assert "it has no fault or finding" in show(record(tmp_path / "healthy"), status=2)
    assert "FF0101 blames none" in show(record(tmp_path / "none", stored_runs.finding("FF0101")), status=2)
    private = record(tmp_path / "private", blaming("Qsecret"), private=True)
    assert "a private run keeps nothing of the data" in show(private, status=2)
    with tarfile.open(STORED / "run/run.tar.gz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    (old,) = (tmp_path / "old").rglob("run.json")
    assert "nor has one that an earlier firstfault recorded" in show(old.parent, status=2)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this firstfault reads 1"),
        ('"png": "', '"png": "\\" onerror=', "$.fields[0].image.png"),
        ('"fields"', "", "it is not a JSON object"),
        (None, None, "is no longer in"),
    ],
)
def test_a_damaged_file_is_an_error_and_the_page_does_without_it(show, tmp_path, old, new, error):
    (file,) = (out := record(tmp_path / "out", blaming(np.eye(8)))).glob("*/sample-*.json")
    file.write_text(file.read_text().replace(old, new)) if old else file.unlink()
    assert error in show(out, status=2)
    assert "<img" not in html.render(loading.load(str(out)))


def test_show_needs_no_framework_and_no_pickle(tmp_path):
    record(tmp_path / "out", blaming(torch.ones(3)))
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'PIL', 'pickle', 'cloudpickle']))"
    program = f"{blocked}; from firstfault._cli.main import main; sys.exit(main(['show', 'out']))"
    result = execute([sys.executable, "-c", program], cwd=tmp_path)
    assert (result.status, result.stdout.splitlines()[-1]) == (0, "    1 1 1"), result.stderr
