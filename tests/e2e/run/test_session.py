"""What becomes of a fault once an integration has reported it."""

import resource

import pytest
from support import FIRSTFAULT, read_report, run, script, started


def test_stop_passes_except_exception_and_runs_finally(cwd):
    source = """
        from reporting import *
        try:
            session().fault(finding(weights_intact=True))
        except Exception:
            print("caught")
        finally:
            print("stopped", session().stopped, file=sys.stderr)
            session().stop_again()
            print("saved", file=sys.stderr)
    """
    result = run(source, cwd=cwd)
    assert (result.status, result.stdout, result.report["stopped"]) == (3, "", True)
    assert result.stderr.startswith("stopped True\nsaved\nfault[FF0201]")
    assert "Stopped before the weights changed" in result.stderr
    assert (result.fault["location"]["file"], result.fault["location"]["line"]) == ("train.py", 3)


def test_a_program_that_swallows_the_stop_is_ended(cwd):
    source = """
        from reporting import *
        try:
            session().fault(finding())
        except BaseException:
            print("swallowed")
        session().stop_again()
        print("went on")
    """
    result = run(source, cwd=cwd)
    assert (result.status, result.stdout) == (3, "swallowed\n")


def test_a_fault_in_one_thread_stops_another_gently(cwd):
    source = """
        import threading
        from reporting import *
        thread = threading.Thread(target=lambda: session().fault(finding()))
        thread.start()
        thread.join()
        try:
            session().stop_again()
        finally:
            print("cleaned up")
    """
    result = run(source, cwd=cwd)
    assert (result.status, result.stdout) == (3, "cleaned up\n")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("policy", "how", "own", "status"),
    [
        ("warn", "", 0, 0),
        ("warn", "", 5, 5),
        ("warn", "ending=True", 0, 0),
        ("warn", "fatal=True", 1, 3),
        ("warn", "fatal=True", 0, 0),  # in a thread or a child, and the program survived it
        ("stop", "ending=True", 0, 3),
        ("stop", "fatal=True", 1, 3),
    ],
)
def test_faults_that_do_not_raise(cwd, policy, how, own, status):
    source = f"from reporting import *; session().fault(finding(), {how}); print('on'); sys.exit({own})"
    result = run(source, "--on-fault", policy, cwd=cwd)
    assert (result.status, result.stdout, result.report["verdict"]) == (status, "on\n", "fault")
    assert result.stderr.count("fault[FF0201]") == 1


def test_under_warn_the_first_fault_is_shown_while_the_program_runs(cwd):
    source = """
        from reporting import *
        session().fault(finding(step=4, weights_intact=True))
        session().fault(finding(step=5))
        input()
    """
    with started([*FIRSTFAULT, "run", "--out", "out", "--on-fault", "warn", script(source, cwd)], cwd=cwd) as launcher:
        assert launcher.stderr.readline().startswith("fault[FF0201]: log made NaN at step 4")
        assert read_report(cwd / "out")["run"]["state"] == "running"
        launcher.stdin.close()
        rest = launcher.stderr.read()
    assert "fault[" not in rest
    assert "Stopped" not in rest


def test_skips_are_all_reported_with_the_fault_that_ends_them(cwd):
    source = """
        from reporting import *
        for step in range(int(sys.argv[1])):
            if session().skips == session().max_skips:
                session().fault(finding(step=step, code="FF0202"))
            session().skipped(finding(step=step, notes=["long " * 5000]))
    """
    options = ["--on-fault", "skip", "--max-skips", "200"]
    within = run(source, *options, args=["200"], cwd=cwd)
    assert (within.status, within.fault["step"], within.report["stopped_by"]) == (0, 0, None)
    assert [skip["step"] for skip in within.report["skips"]] == list(range(200))
    assert "skipped 200 bad steps (at 0, 1, 2," in within.stderr
    beyond = run(source, *options, args=["300"], cwd=cwd)
    assert (beyond.status, beyond.fault["step"], beyond.report["stopped_by"]["step"]) == (3, 0, 200)
    assert "Then this fault ended the run:\n\nfault[FF0202]" in beyond.stderr


def test_the_earliest_fault_of_any_process_is_first_and_forks_keep_their_own_event_logs(cwd):
    source = """
        import os
        from reporting import *
        train(5)
        inherited = session().record("torch")
        for faulty in (False, True):
            if not os.fork():
                inherited.steps += 100
                if faulty:
                    train(2)
                    session().fault(finding(op="child"))
                os._exit(0)
            os.wait()
        session().fault(finding(op="parent"))
    """
    result = run(source, "--on-fault", "warn", cwd=cwd)
    assert result.fault["op"] == "child"
    assert (result.report["coverage"]["processes"], result.report["coverage"]["steps"]) == (2, 7)
    assert len(list(cwd.glob("out/*/*.ffrec"))) == 2


FAULT_IN_CHILD = """
import os, signal, time
from reporting import *
if not os.fork():
    session().fault(finding())
os.wait()
"""


def test_a_program_that_outlives_its_fault_is_ended_with_its_children(cwd):
    # Both hold the pipes that `run` reads to their end.
    source = f"{FAULT_IN_CHILD}\nsignal.signal(signal.SIGTERM, signal.SIG_IGN); os.fork(); time.sleep(1000)"
    result = run(source, "--grace", "0.5", cwd=cwd, timeout=60)
    assert (result.status, result.report["run"]["signal"]) == (3, "SIGKILL")


def test_a_program_that_is_saving_may_finish(cwd):
    source = f"""{FAULT_IN_CHILD}
with open("checkpoint", "wb", 0) as file:
    for _ in range(25):
        file.write(bytes(300_000))
        time.sleep(0.1)
print("saved")
"""
    result = run(source, "--grace", "1", cwd=cwd)
    assert (result.status, result.stdout, result.report["run"]["status"]) == (3, "saved\n", 0)


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("fault(finding())", 3), ("fault(finding(), ending=True)", 3)])
def test_without_room_for_an_event_log_training_goes_on_and_a_fault_still_stops_it(cwd, ending, status):
    source = f"from reporting import *; train(); train(); print('trained'); session().{ending or 'policy'}"
    result = run(source, cwd=cwd, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert (result.status, result.stdout, result.stderr.count("cannot write an event log")) == (status, "trained\n", 1)
    assert result.stderr.count("fault[FF0201]") == bool(ending)
    assert result.report["verdict"] != "healthy"
    assert "could not write its event log" in result.report["coverage"]["unwatched"][0]


def test_warnings_are_shown_once_and_bounded(cwd):
    source = """
        from reporting import *
        train()
        for step in range(1000):
            session().warn("FF0401", f"loss is {step}", step=step, location=Frame("f", __file__, 4))
            session().unwatched("this")
        for step in range(1000):
            session().warn("FF0402", f"number {step}")
    """
    result = run(source, cwd=cwd)
    assert (result.report["verdict"], len(result.report["warnings"])) == ("suspect", 50)
    assert result.stderr.startswith("warning[FF0401]: loss is 0 (train.py:4, step 0)\nfirstfault: not watching this\n")
    assert (result.stderr.count("FF0401"), result.stderr.count("not watching")) == (1, 1)
    assert result.report["truncated"] == ["warning"]


def test_a_huge_or_odd_finding_is_recorded_as_strict_json(cwd):
    source = """
        import numpy
        from reporting import *
        deep = [Frame("é" * 5000, "x" * 5000, n) for n in range(5000)]
        operands = [{"min": float("-inf"), "max": numpy.float32("nan"), "shape": (2, 3), "nan": numpy.int64(1)}]
        session().fault(finding(stack=deep, operands=operands, tensor="\\udcff", context={"x": float("inf")}))
    """
    fault = run(source, cwd=cwd).fault
    assert fault["operands"] == [{"min": "-inf", "max": "nan", "shape": [2, 3], "nan": 1}]
    assert (fault["context"], fault["stack"][0]["line"]) == ({"x": "inf"}, 0)
    assert (fault["cause"], fault["location"]["file"]) == ("why", "train.py")


def test_notes_name_the_round_and_the_client(cwd):
    source = """
        import firstfault
        from reporting import *
        firstfault.note(round=4, client=7)
        session().fault(finding(context={"round": 3, "rank": 64}))
    """
    fault = run(source, cwd=cwd, env={"RANK": "2"}).fault
    assert (fault["round"], fault["client"], fault["rank"]) == (3, "7", 2)


def test_what_was_saved_ends_the_report(cwd):
    source = """
        from reporting import *
        session().saved("capsule", session().folder / "capsule", [])
        session().saved("checkpoint", session().folder / "good", ["model.load_state_dict(good)"])
        session().fault(finding(weights_intact=True))
    """
    result = run(source, cwd=cwd)
    assert result.stderr.endswith(
        "Stopped before the weights changed. To reproduce: firstfault replay out\n"
        "To go on past it: --on-fault skip drops each bad step; --on-fault warn only reports it; "
        "--ignore FF0201 accepts this fault.\n"
        "To load the last good weights:\n    model.load_state_dict(good)\n"
        "firstfault: the report as a page: out/attempt-1/report.html\n"
    )
    assert [entry["path"] for entry in result.report["saved"]] == ["out/attempt-1/capsule", "out/attempt-1/good"]
