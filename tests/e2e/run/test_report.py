"""`firstfault report`, and the text of a diagnostic."""

import json
import os
import pty
import shutil
import tarfile

import pytest
from paths import ROOT, STORED
from support import FIRSTFAULT, execute, firstfault, run, script, started

from firstfault._base.findings import Finding, Frame
from firstfault._report import model
from firstfault._report.formats import text
from firstfault._store.serialize import serialize

pytestmark = pytest.mark.quick
SAMPLE = STORED / "run"
SAMPLE_TEXT = (SAMPLE / "report.txt").read_text().replace("= record:", "= sample:") + (
    "To go on past it: --on-fault skip drops each bad step; --on-fault warn only reports it; "
    "--ignore FF0203 accepts this fault.\n"
)


@pytest.fixture
def sample(cwd):
    """A run of format version 1, which every later version must go on reading. Its program no longer exists."""
    with tarfile.open(SAMPLE / "run.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (cwd / member.name).parent.mkdir(parents=True, exist_ok=True)
            (cwd / member.name).write_bytes(archive.extractfile(member).read())
    return cwd / "out/attempt-1"


def shown(location=None, **fields):
    usual = {"code": "FF0201", "kind": "nan", "cause": "why", "fix": "how", "confidence": "observed"}
    return text.diagnostic(serialize(Finding(**{**usual, **fields}, location=location), float("inf")))


def test_the_manual_names_every_field():
    manual = (ROOT / "docs/formats.md").read_text()
    kinds = model.Report, model.FaultEntry, model.Coverage, model.Run, model.Facts
    fields = [name for kind in kinds for name in kind.__annotations__]
    assert [name for name in fields if f"`{name}`" not in manual] == []


def test_the_sample_run_reads_as_it_always_has(cwd, sample):
    assert firstfault("report", "out", cwd=cwd).stdout == SAMPLE_TEXT
    report = json.loads(firstfault("report", "out", "--format", "json", cwd=cwd).stdout)
    stored = json.loads((SAMPLE / "report.json").read_text())
    later = {name: value for name, value in report["fault"].items() if name not in stored["fault"]}
    assert report == {**stored, "fault": stored["fault"] | later, "findings": [], "gaps": []}
    assert not any(later.values())


@pytest.mark.parametrize(
    ("pattern", "harm", "words"),
    [
        ("*.ffrec", lambda data: data[:9000], "cut short"),
        ("*.ffrec", lambda data: b"something else entirely", "not a firstfault event log"),
        ("*.ffrec", lambda data: data.replace(b"softmax", b"softmin"), "fails its checksum"),
        ("*.ffrec", lambda data: data[:8] + b"\x09" + data[9:], "format version 9"),
        ("run.json", lambda data: data[:20], "damaged"),
        ("run.json", lambda data: b'{"schema": 1, "command": 4}', "damaged"),
        ("run.json", lambda data: b'{"schema": 2}', "schema 2"),
    ],
)
def test_damage_gets_one_line(cwd, sample, pattern, harm, words):
    (path,) = sample.glob(pattern)
    path.write_bytes(harm(path.read_bytes()))
    result = firstfault("report", "out", cwd=cwd)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr and path.name in result.stderr


def test_a_run_with_a_damaged_event_log_keeps_its_status_but_is_not_healthy(cwd):
    result = run("from reporting import *; train(); (session().folder / 'process-1.ffrec').touch()", cwd=cwd)
    assert (result.status, result.report["verdict"], result.stderr.count("\n")) == (0, "unwatched", 1)


def test_one_damaged_event_log_does_not_hide_the_fault_in_another(cwd, sample):
    (sample / "process-1.ffrec").write_text("something else entirely")
    result = firstfault("report", "out", cwd=cwd)
    assert (result.status, result.stdout) == (2, SAMPLE_TEXT)
    assert result.stderr.count("\n") == result.stderr.count("process-1.ffrec") == 1


@pytest.mark.parametrize(("redirection", "words"), [(">/dev/full", "No space left"), (">&-", "stdout is closed")])
def test_output_that_cannot_be_written_gets_one_line(cwd, sample, redirection, words):
    result = execute(["sh", "-c", f'"$@" {redirection}', "sh", *FIRSTFAULT, "report", "out"], cwd=cwd)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


def test_a_run_that_is_going_and_then_killed(cwd):
    name = script("import reporting; reporting.train(6); print(flush=True); input()", cwd)
    with started([*FIRSTFAULT, "run", "--out", "out", name], cwd=cwd) as launcher:
        launcher.stdout.readline()
        going = json.loads(firstfault("report", "out", "--format", "json", cwd=cwd).stdout)
    killed = json.loads(firstfault("report", "out", "--format", "json", cwd=cwd).stdout)
    assert (going["verdict"], going["run"]["state"], going["coverage"]["steps"]) == (None, "running", 6)
    assert (killed["verdict"], killed["run"]["state"], killed["coverage"]["steps"]) == ("error", "killed", 6)


def test_the_report_repeats_the_run_after_the_source_is_edited_and_the_folder_moved(cwd):
    result = run("import os; from reporting import *; os.chdir('/'); session().fault(finding())", cwd=cwd)
    assert json.loads(firstfault("report", "out", "--format", "json", cwd=cwd).stdout) == result.report
    said = result.stderr.partition("firstfault: the report as a page")[0]
    script("edited", cwd)
    shutil.move(cwd / "out", cwd / "moved")
    assert firstfault("report", "moved", cwd=cwd).stdout == said.replace("in out", "in moved")


def test_an_edit_during_the_run_is_pointed_out(cwd):
    source = "import os; from reporting import *; os.utime(__file__, (2e10, 2e10)); session().fault(finding())"
    assert "this file changed after the run began" in run(source, cwd=cwd).stderr


@pytest.mark.parametrize(("env", "coloured"), [({"TERM": "xterm"}, True), ({"TERM": "xterm", "NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(cwd, sample, env, coloured):
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as output, open(terminal):
        execute([*FIRSTFAULT, "report", "out"], cwd=cwd, env=env, stdout=terminal)
        assert (b"\x1b[" in output.read(4096)) == coloured


def test_a_reader_that_has_left_causes_no_traceback(cwd, sample):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer):
        result = execute([*FIRSTFAULT, "report", "out"], cwd=cwd, stdout=writer)
    assert (result.status, result.stderr) == (141, "")


@pytest.mark.parametrize(
    ("fields", "headline"),
    [
        ({}, "NaN appeared"),
        ({"kind": "inf", "op": "exp", "step": 0, "phase": "forward"}, "exp made Inf at step 0, in the forward pass"),
        (
            {"op": "sqrt", "phase": "backward", "module": "a"},
            "the gradient of sqrt became NaN, in the backward pass of a",
        ),
        ({"op": "adam", "phase": "optimizer", "tensor": "a.bias"}, "adam made NaN, in the update of a.bias"),
        ({"phase": "input", "step": 2}, "NaN appeared at step 2, in the input"),
        ({"kind": "silent", "phase": "clip"}, "training was silently damaged, in gradient clipping"),
        ({"kind": "crash", "signal": "SIGFPE"}, "the process crashed with SIGFPE"),
    ],
)
def test_headlines(fields, headline):
    assert shown(**fields).splitlines()[0] == f"fault[FF0201]: {headline}"


@pytest.mark.parametrize(
    ("columns", "mark"),
    [((10, 16), "           ^^^^^^"), ((10, 3), "           ^^^^^^^^^^"), ((None, None), "    ^^^^^^^^^^^^^^^^^")],
)
def test_the_mark_lies_under_the_operation(tmp_path, columns, mark):
    path = tmp_path / script("if True:\n\t損失 = log(x) + 1\n", tmp_path)
    assert f" 2 |     損失 = log(x) + 1\n   | {mark} here\n" in shown(Frame("f", str(path), 2, *columns), label="here")


def test_the_users_text_stays_text(tmp_path):
    nasty = "a\x1b[2J\rb\u202e"
    path = tmp_path / f"{nasty}.py"
    path.write_text("x = '\x1b]0;title\x07'\n")
    fields = dict.fromkeys(("op", "module", "tensor", "cause", "fix", "label", "sample_test", "data_file"), nasty)
    output = shown(Frame(nasty, str(path), 1), context={nasty: nasty}, path=[nasty], notes=[nasty], **fields)
    assert output.replace("\n", "").isprintable()
    assert r"a\x1b[2J\rb\u202e" in output and r"\x1b]0;title\x07" in output
