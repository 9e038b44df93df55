"""`sweep` on samples that would break collation, on streams, and on a program's own data."""

import json
import os
import runpy
import signal
import sys

import pytest
from support import FIRSTFAULT, firstfault, script, started, wait_until

from firstfault import quarantined
from firstfault._diagnosis.quarantine import listing

DATA = """
    import itertools, os
    import numpy as np

    def sample(index):
        odd = {7: np.zeros((1, 4), "f4"), 40: np.zeros((3, 4), "f8"), 55: None}
        fields = {"image": odd.get(index, np.zeros((3, 4), "f4")), "ids": [index] * (1 + index % 5), "weight": 1.0}
        return fields | ({"weight": 1} if index == 60 else {}) | ({} if index == 90 else {"label": index})

    images = [sample(index) for index in range(200)]
    def pad(samples):
        return np.concatenate([sample["image"] for sample in samples]), [sample["label"] for sample in samples]

    def stream():
        yield from map(sample, range(200))
    def endless():
        return ([float("nan") if index in (3, 70) else 0.5, index] for index in itertools.count())
    def raises():
        yield from ([1 / (50 - index)] for index in range(100))
    def crashes():
        yield from ([index] if index < 50 else os.abort() for index in range(100))
"""


def sweep(tmp_path, *arguments):
    script(DATA, tmp_path, "data.py")
    result = firstfault("sweep", *arguments, "--format", "json", "--retries", "0", cwd=tmp_path)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    found = {entry["record"]: cause["cause"] for cause in report["causes"] for entry in cause["records"]}
    return result.status, found, report


ODD = {
    7: "sample['image'] has another shape than the rest",
    40: "sample['image'] has another dtype than the rest",
    55: "sample['image'] is None",
    90: "sample['label'] is missing",
}


@pytest.mark.parametrize("target", ["data:images", "data:stream"])
def test_samples_that_differ_from_the_majority_are_listed_and_a_length_that_varies_is_not(tmp_path, target):
    status, found, report = sweep(tmp_path, target)
    assert (status, found, report["checked"], report.get("unread", [])) == (3, ODD, 200, [])


def test_the_collate_function_decides_and_allow_turns_the_check_off(tmp_path):
    assert sweep(tmp_path, "data:images", "--collate", "data:pad")[1] == {key: ODD[key] for key in (40, 55, 90)}
    assert sweep(tmp_path, "data:images", "--allow", "shape")[:2] == (0, {})


def test_an_endless_stream_is_read_to_the_limit_and_never_called_fine(tmp_path):
    status, found, report = sweep(tmp_path, "data:endless", "--limit", "3")
    assert (status, found, report["checked"]) == (2, {}, 3)
    assert report["unread"] == ["all from record 3, as the stream is longer than --limit 3"]
    assert sweep(tmp_path, "data:endless", "--limit", "100")[:2] == (3, dict.fromkeys([3, 70], "NaN in sample[0]"))
    kept = quarantined(runpy.run_path(str(tmp_path / "data.py"))["endless"](), tmp_path / "quarantine.txt")
    assert [next(kept)[1] for _ in range(80)] == sorted(set(range(82)) - {3, 70})


@pytest.mark.parametrize(("target", "cause"), [("raises", "ZeroDivisionError at data.py:"), ("crashes", "SIGABRT")])
def test_a_stream_that_fails_says_what_was_not_read(tmp_path, target, cause):
    status, found, report = sweep(tmp_path, f"data:{target}")
    assert (status, list(found), found[50].startswith(cause), report["checked"]) == (3, [50], True, 50)
    assert report["unread"][0].startswith("all from record 50, as a")
    assert report["causes"][0]["records"][0]["left_out"] is False


ROWS = """
    import os, shutil
    import numpy as np

    def main():
        shutil.rmtree("checkpoints")
        os.mkdir("checkpoints")
        X, y = np.ones((30, 2)), np.arange(30) % 3
        y[[4, 17]] = 3
        for start in range(0, 30, 10):
            print("trained", X[start : start + 10], y[start : start + 10])
    main()
"""
LIST = """firstfault quarantine 1
dataset: X
source: rows
records: 30
valid: sample['y'] from 0 to 2
variable: X
variable: y
line: train.py:10
[raise] IndexError
4
9
"""


def test_rows_are_swept_at_the_line_of_the_fault_and_the_programs_files_stay(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best.pt").write_text("weights")
    (tmp_path / "fault.txt").write_text(LIST)
    result = firstfault(
        "sweep",
        "--like",
        "fault.txt",
        "--",
        "sh",
        "-c",
        f"$PYTHON {script(ROWS, tmp_path)}",
        cwd=tmp_path,
        env={"PYTHON": sys.executable},
    )
    assert "breaks `sample['y'] from 0 to 2`  (2 rows)" in result.stdout, result.stderr
    assert "Others like a listed row that passed these checks would pass too" in result.stdout
    assert "trained" not in result.stdout + result.stderr
    assert (tmp_path / "checkpoints/best.pt").read_text() == "weights"
    assert quarantined(list(range(30)), tmp_path / "quarantine.txt") == sorted(set(range(30)) - {4, 9, 17})


def test_a_program_that_never_reads_data_is_an_error(tmp_path):
    result = firstfault("sweep", script("raise SystemExit(5)", tmp_path), "--epochs", "3", cwd=tmp_path)
    assert (result.status, result.stdout, os.listdir(tmp_path)) == (2, "", ["train.py"])
    assert "train.py --epochs 3 ended with status 5 before it iterated a DataLoader" in result.stderr


@pytest.mark.parametrize(("every", "left_out"), [(500, [0, 500]), (125, [500])])
def test_samples_that_only_resemble_a_faults_are_left_out_if_they_are_few(tmp_path, every, left_out):
    script(f"rows = [[0.0, float(index % {every})] for index in range(1000)]", tmp_path, "data.py")
    header = "firstfault quarantine 1\ndataset: list\nrecords: 1000\n"
    (tmp_path / "fault.txt").write_text(f"{header}guess: sample[0] from 1 to 2\nguess: sample not constant\n500")
    result = firstfault("sweep", "--like", "fault.txt", "data:rows", "--retries", "0", cwd=tmp_path)
    assert f"alike: breaks `sample not constant`  ({1000 // every} samples)" in result.stdout, result.stderr
    assert sorted(listing.read(tmp_path / "quarantine.txt").left_out) == left_out


STUCK = """
    import os, sys, time

    def records():
        print(os.getpid(), file=sys.stderr, flush=True)
        time.sleep(600)
        yield 1

    for record in records():
        pass
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_of_a_program_outlives_its_sweep(tmp_path, ending):
    (tmp_path / "fault.txt").write_text("firstfault quarantine 1\ndataset: records\nsource: stream\nline: train.py:8")
    with started([*FIRSTFAULT, "sweep", "--like", "fault.txt", script(STUCK, tmp_path)], cwd=tmp_path) as process:
        worker = int(process.stderr.readline())
        process.send_signal(ending)
        wait_until(lambda: not os.path.exists(f"/proc/{worker}/cwd"), timeout=20)
