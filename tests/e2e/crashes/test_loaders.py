"""Dead and hung DataLoader workers, and the test of the sample that was being loaded."""

import json
import os
import signal
from pathlib import Path

import pytest
from support import FIRSTFAULT, Result, line_of, read_report, started, wait_until

BONES = Path(__file__).with_name("bones.py")
READER = BONES.with_name("reader.cpp")
CALL = line_of(BONES, "reader.read_bone(")
MEASURE = "bones::measure(char, int)"


@pytest.fixture
def launch(tmp_path, reader):
    def start(*run_options, **options):
        command = [*FIRSTFAULT, "run", "--out", "out", *run_options, BONES, json.dumps(options)]
        return started(command, cwd=tmp_path, env={"READER": reader, "TMPDIR": str(tmp_path)})

    return start


@pytest.fixture
def train(launch, tmp_path, survivors):
    def run(*run_options, **options):
        with launch(*run_options, **options) as process:
            stdout, stderr = process.communicate(timeout=180)
            wait_until(lambda: not survivors(), 10)  # before the block's end kills them
        assert not list(tmp_path.glob("out/*/live*"))
        return Result(process.returncode, stdout, stderr, read_report(tmp_path / "out"))

    return run


def blamed(fault):
    return fault["sample"], fault["data_file"] and os.path.basename(fault["data_file"]), fault["location"]["line"]


def test_of_two_workers_that_crash_the_earlier_batch_is_reported(train):
    result = train(bad={"5": "s", "3": "a"}, reversed=True, loader={"num_workers": 2})
    fault = result.fault
    assert (result.status, fault["code"], fault["signal"], fault["phase"]) == (3, "FF0901", "SIGSEGV", "input")
    assert blamed(fault) == (5, "05.bone", CALL)
    assert fault["crash_reason"] == "null-pointer"
    assert (fault["worker"]["id"], fault["context"], fault["confidence"]) == (0, {"epoch": 0}, "reproduced")
    assert (fault["native_function"], fault["native_stack"][0]["line"]) == (MEASURE, line_of(READER, "== 's'"))
    for words in ("null pointer", f"{MEASURE} at ", "3 of 3 times", f"with seed {fault['worker']['seed']}"):
        assert words in result.stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_and_a_batch_that_is_loaded_whole(train, method):
    loader = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    fault = train(bad={"9": "a"}, dataset="shelves", loader=loader).fault
    assert (fault["signal"], fault["native_function"]) == ("SIGABRT", MEASURE)
    assert "Assertion `letter != 'a'' failed" in fault["cause"]
    assert blamed(fault) == (9, "09.bone", CALL)
    assert fault["in_flight"]["batch"] == [8, 9, 10, 11]


def test_a_sample_that_was_only_being_read_is_not_blamed(train):
    result = train(fatal_call=30)
    fault = result.fault
    assert (blamed(fault), fault["native_function"]) == ((None, None, CALL), MEASURE)
    assert (fault["in_flight"]["sample"], fault["context"], fault["step"]) == (5, {"epoch": 1}, 7)
    assert "does not depend on this sample alone" in result.stderr and fault["sample_cleared"]


@pytest.mark.parametrize("workers", [0, 1])
def test_sigkill(train, workers):
    result = train(bad={"13": "k"}, loader={"num_workers": workers})
    assert (result.status, result.fault["code"], result.fault["signal"]) == (3, "FF0902", "SIGKILL")
    assert blamed(result.fault) == (13, "13.bone", CALL)
    assert workers or result.fault["memory"]["history"][-1]["bytes"] > 50e6


LATE = "tested in a copy of the process that was made at the"


@pytest.mark.parametrize(
    ("letter", "code", "options"),
    [
        ("s", "FF0901", {}),
        ("a", "FF0901", {"keeps_gil": True}),
        ("r", "FF0901", {"dataset": "shelves"}),
        ("x", "FF0903", {}),
        ("h", "FF0904", {}),
    ],
)
def test_a_process_that_outgrew_its_copy_is_copied_at_the_fault(train, letter, code, options):
    hang = ["--hang-after", "3"] if letter == "h" else []
    result = train(*hang, bad={"13": letter}, rewrite_at=13, **options)
    assert (result.status, result.fault["code"], result.fault["confidence"]) == (3, code, "reproduced")
    assert blamed(result.fault)[:2] == (13, "13.bone")
    assert LATE in result.stderr


def test_a_late_copy_tests_a_stream(train):
    result = train(bad={"10": "s"}, rewrite_at=10, dataset="dig")
    assert blamed(result.fault) == (None, "10.bone", CALL) and LATE in result.stderr


def test_a_late_copy_clears_a_sample_that_was_only_being_read(train):
    fault = train(fatal_call=14, rewrite_at=13).fault
    assert (fault["sample"], fault["in_flight"]["sample"], fault["sample_cleared"]) == (None, 13, True)


@pytest.mark.parametrize(("bad", "why"), [({"12": "d", "1": "i"}, "did not load"), ({"13": "f"}, "memory allocator")])
def test_a_late_copy_that_may_be_damaged_blames_no_sample(train, bad, why):
    fault = train(bad=bad, rewrite_at=13).fault
    assert (fault["sample"], fault["sample_cleared"], fault["in_flight"]["dataset"]) == (None, None, "Bones")
    assert why in fault["sample_test"]


def test_a_copy_that_left_is_made_again_and_serves_after_sigkill(train):
    result = train(bad={"21": "k"}, rewrite_at=2, pause=0.02, time_to_copy=True)
    assert blamed(result.fault) == (21, "21.bone", CALL) and LATE not in result.stderr


def test_a_stream_is_tested_by_its_file(train):
    fault = train(bad={"10": "x"}, dataset="dig", loader={"num_workers": 1}).fault
    assert (fault["code"], fault["in_flight"]["position"]) == ("FF0903", 2)
    assert blamed(fault) == (None, "10.bone", CALL)


def test_a_stream_that_crashes_whatever_it_reads(train):
    fault = train(fatal_call=11, dataset="dig", loader={"num_workers": 1}).fault
    assert blamed(fault) == (None, None, CALL)
    assert fault["in_flight"]["data_file"].endswith("10.bone")


def test_a_copy_does_not_wait_in_the_programs_hook_for_before_a_fork(train):
    assert blamed(train(bad={"5": "s"}, stuck_hook="before").fault) == (5, "05.bone", CALL)


def test_a_copy_that_is_stuck_from_the_start_does_not_stay(launch, survivors):
    with launch(stuck_hook="after_in_child") as launcher:
        assert launcher.wait(180) == 0
        wait_until(lambda: not survivors())


def test_a_hang(train):
    result = train("--hang-after", "3", bad={"6": "h"}, loader={"num_workers": 2, "multiprocessing_context": "fork"})
    fault = result.fault
    assert (result.status, fault["kind"], fault["native_function"], fault["step"]) == (3, "hang", MEASURE, 1)
    assert fault["hang_limit"] == 3 and "Repair or remove the sample" in fault["fix"]
    assert blamed(fault) == (6, "06.bone", CALL)
    assert [process["state"] for process in fault["processes"]] == ["loading", "waiting", "waiting"]
    assert all(process["python_stack"] and process["native_stack"] for process in fault["processes"])


def test_skip_drops_the_samples_and_no_others(train):
    loader = {"num_workers": 2, "persistent_workers": True}
    result = train("--on-fault", "skip", bad={"2": "s", "7": "k", "21": "a"}, loader=loader)
    rest = [index for index in range(24) if index not in (2, 7, 21)]
    assert (result.status, result.stdout) == (0, f"0 {rest}\n1 {rest}\n")
    assert sorted(skip["sample"] for skip in result.report["skips"]) == [2, 7, 21]
    assert "skipped 3 bad " in result.stderr


@pytest.mark.parametrize("method", [None, "fork", "forkserver"])
def test_nothing_outlives_a_launcher_that_is_killed(launch, survivors, method):
    with launch(
        bad={"0": "h"}, loader={"num_workers": 1, "multiprocessing_context": method} if method else {}
    ) as launcher:

        def has_loaded(pid):
            try:
                return "libreader" in Path(f"/proc/{pid}/maps").read_text()
            except OSError:
                return False

        wait_until(lambda: any(map(has_loaded, survivors())))
        launcher.send_signal(signal.SIGKILL)
        wait_until(lambda: not survivors(), 10)
