"""`firstfault.watch` around a block of code."""

import pickle

import numpy as np
import pytest
from support import plain, read_report, run

import firstfault
from firstfault._base import notes

pytestmark = pytest.mark.quick


def test_a_fault_is_raised_with_its_report_and_watch_can_be_used_again(cwd):
    source = """
        import json, threading, firstfault
        from reporting import *
        hooks = list(sys.meta_path), threading.excepthook, sys.excepthook
        try:
            with firstfault.watch(out="first") as watched:
                session().fault(finding(step=7))
        except firstfault.Fault as fault:
            assert fault.report == watched.report == json.load(open("first/report.json"))
            print(fault)
        with firstfault.watch(out="out") as watched:
            train(2)
        assert watched.report["verdict"] == "healthy"
        assert hooks == (sys.meta_path, threading.excepthook, sys.excepthook)
    """
    result = plain(source, cwd=cwd)
    assert (result.status, result.stderr) == (0, "firstfault: healthy: watched 2 steps of torch in 1 process\n")
    assert result.stdout.startswith("fault[FF0201]: log made NaN at step 7, in the forward pass\n  --> train.py:6\n")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("session().fault(finding(), fatal=True); raise ValueError('bad')", "ValueError('bad')"),
        ("session().fault(finding(), ending=True)", "None"),
        ("with contextlib.suppress(Exception): session().fault(finding())", "None"),
    ],
)
def test_a_fault_that_could_not_be_raised_is_raised_on_leaving(cwd, body, cause):
    source = f"""
        import contextlib, firstfault
        from reporting import *
        try:
            with firstfault.watch():
                {body}
        except firstfault.Fault as fault:
            print(repr(fault.__cause__), fault.report["verdict"])
    """
    assert plain(source, cwd=cwd).stdout == f"{cause} fault\n"
    assert read_report(cwd / "firstfault-runs/latest")["verdict"] == "fault"


def test_warn_reports_at_once_and_goes_on(cwd):
    source = """
        import firstfault
        from reporting import *
        with firstfault.watch("warn", "out", notify="ls"):
            session().fault(finding())
            print("went on", file=sys.stderr)
    """
    result = plain(source, cwd=cwd)
    assert (result.status, result.report["verdict"], result.stderr.count("fault[")) == (0, "fault", 1)
    assert result.stderr.index("fault[") < result.stderr.index("went on")
    assert result.stderr.splitlines().count("report.json") == 1


def test_an_ordinary_exception_passes_through(cwd):
    result = plain("import firstfault\nwith firstfault.watch(out='out'): raise KeyError(1)", cwd=cwd)
    assert (result.status, result.report["verdict"], result.report["run"]["exception"]) == (1, "error", "KeyError")
    assert result.stderr.endswith("KeyError: 1\n")


@pytest.mark.parametrize(("before", "inside"), [("import keras", "pass"), ("", "import keras")])
def test_a_framework_is_seen_whenever_it_was_imported(cwd, before, inside):
    (cwd / "keras.py").write_text("__version__ = '2.15.0'")
    result = plain(f"import firstfault\n{before}\nwith firstfault.watch(out='out'): {inside}", cwd=cwd)
    assert result.report["coverage"]["unwatched"] == ["keras 2.15.0 (firstfault needs 3.7 or later)"]


@pytest.mark.parametrize(("caught", "status"), [("firstfault.Fault", 0), ("KeyError", 3)])
def test_inside_a_run_the_block_behaves_the_same_and_the_run_hears_of_it(cwd, caught, status):
    (cwd / "keras.py").write_text("__version__ = '2.15.0'")
    source = f"""
        import contextlib, firstfault
        from reporting import *
        with contextlib.suppress({caught}), firstfault.watch(out="inner"):
            import keras
            train(3)
            session().fault(finding())
        train(1)
    """
    result = run(source, cwd=cwd)
    assert (result.status, result.fault["location"]["line"]) == (status, 6)
    assert result.report["coverage"]["steps"] == (3 if status else 4)
    assert read_report(cwd / "inner")["coverage"]["steps"] == 3


def test_the_off_switch(cwd):
    source = "import firstfault\nwith firstfault.watch(out='out') as w: firstfault.note(a=1)\nprint(w.report)"
    result = plain(source, cwd=cwd, env={"FIRSTFAULT_DISABLE": "1"})
    assert (result.stdout, result.stderr, (cwd / "out").exists()) == ("None\n", "", False)


def test_bad_options(cwd):
    with pytest.raises(ValueError, match="stop, warn or skip"):
        firstfault.watch("panic")
    with pytest.raises(OSError, match="not a folder"), firstfault.watch(out=cwd / "reporting.py"):
        pass


def test_a_fault_crosses_processes_with_its_report():
    copy = pickle.loads(pickle.dumps(firstfault.Fault("text", {"verdict": "fault"})))
    assert (str(copy), copy.report) == ("text", {"verdict": "fault"})


def test_notes_are_replaced_and_hold_only_plain_values(monkeypatch):
    monkeypatch.setattr(notes, "current", {})
    firstfault.note(round=np.int64(3), client="a")
    snapshot = notes.current
    firstfault.note(client=None, shape=[2, 3])
    assert snapshot == {"round": 3, "client": "a"}
    assert notes.current == {"round": 3, "shape": "[2, 3]"}
    assert type(notes.current["round"]) is int
