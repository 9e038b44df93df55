"""A run as Markdown, and as TensorBoard reads it."""

import sys
from types import ModuleType

import pytest
from support import firstfault, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from firstfault._report.formats import _tensorboard, markdown, text

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_tensorflow(monkeypatch):
    """TensorBoard's own switch. TensorFlow is slow to import, and every later `watch` would see it."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", ModuleType("notf"))


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def account(events):
    (event,) = events.Tensors("firstfault/report")
    assert events.SummaryMetadata("firstfault/report").plugin_data.plugin_name == "text"
    return event.step, event.tensor_proto.string_val[0].decode()


def test_the_bug_report_has_the_diagnostic_and_the_versions(runs):
    report = runs["nan"]
    written = markdown.render(report)
    assert written.startswith("## The program divided zero by zero\n")
    assert text.diagnostic(report["fault"]).rstrip() in written
    assert f"torch {report['facts']['versions']['torch']}" in written


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("crash", "read at train.py:3"),
        ("skips", "### The fault that ended"),
        ("rounds", "late: site-1"),
        ("killed", "was killed"),
    ],
)
def test_the_bug_report_of_other_runs(runs, name, words):
    assert words in markdown.render(runs[name])


def test_tensorboard_reads_the_history_and_the_fault_once_however_often_they_are_written(runs):
    history, folder = runs["nan"]["history"][0], runs.folder / "nan"
    for _ in range(2):
        assert firstfault("report", "out", "--tensorboard", "board", cwd=folder).status == 0
    events = read(folder / "board")
    for tag, values in (("loss", history["loss"]), ("layers/1", history["layers"]["1"])):
        scalars = events.Scalars(f"firstfault/{tag}")
        assert [scalar.step for scalar in scalars] == history["steps"] == list(range(30))
        assert [scalar.value for scalar in scalars] == pytest.approx(values)
    step, words = account(events)
    assert step == 30 and "div made NaN at step 30" in words


def test_each_further_optimizer_is_a_run_of_its_own(runs, tmp_path):
    report = runs["healthy"]
    report["history"].append({**report["history"][0], "rank": 1, "steps": [0, 1], "loss": [1e300, "nan"]})
    _tensorboard.write(report, str(tmp_path))
    assert [str(scalar.value) for scalar in read(tmp_path / "optimizer-2-rank-1").Scalars("firstfault/loss")] == [
        "inf",
        "nan",
    ]


@pytest.mark.parametrize(("options", "source_shown"), [((), True), (("--private",), False)])
def test_run_writes_it_at_the_end(tmp_path, options, source_shown):
    result = run("import ctypes; ctypes.string_at(0)  # secret", "--tensorboard", "board", *options, cwd=tmp_path)
    _, words = account(read(tmp_path / "board"))
    assert (result.status, "SIGSEGV" in words, "secret" in words) == (3, True, source_shown)


def test_a_folder_that_cannot_be_made_is_refused_before_the_run(tmp_path):
    result = run("print('ran')", "--tensorboard", "train.py/board", cwd=tmp_path)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
