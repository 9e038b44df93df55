"""What `firstfault sweep` finds, and how it takes bad input and interrupts."""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios

import pytest
from support import FIRSTFAULT, firstfault, line_of, script, started, wait_until

from firstfault._diagnosis.quarantine import listing
from firstfault._tools.sweep import job


def sweep(source, *options, cwd, name="dataset"):
    script(source, cwd, "data.py")
    result = firstfault("sweep", f"data:{name}", "--format", "json", *options, cwd=cwd)
    assert result.status in (0, 3), result.stderr
    causes = json.loads(result.stdout)["causes"]
    assert result.status == (3 if causes else 0)
    return {sample["record"]: {**cause, **sample} for cause in causes for sample in cause["records"]}


def test_a_crash_in_native_code_names_the_function_and_both_lines(tmp_path):
    (tmp_path / "reader.cpp").write_text(
        '#include <cassert>\nextern "C" int read_scene(int length) {\n  assert(length >= 0);\n  return length;\n}\n'
    )
    subprocess.run(["c++", "-g", "-shared", "-fPIC", "reader.cpp", "-o", "libreader.so"], cwd=tmp_path, check=True)
    source = """
        import ctypes
        library = ctypes.CDLL("./libreader.so")
        def load(path):
            print("loading", path)
            yield 1.0
            yield library.read_scene(int(open(path).read()))
    """
    (tmp_path / "scenes" / "deep").mkdir(parents=True)
    lengths = {"a.txt": "3", "deep/b #1.txt": "-1", "c\x1b[2J\n.txt": "three", "d.txt": "4"}
    for name, length in lengths.items():
        (tmp_path / "scenes" / name).write_text(length)
    found = sweep(source, "--files", "scenes", cwd=tmp_path, name="load")
    assert {name: sample["kind"] for name, sample in found.items()} == {
        "deep/b #1.txt": "crash",
        "c\x1b[2J\n.txt": "raise",
    }
    crash = found["deep/b #1.txt"]
    assert crash["cause"] == f"SIGABRT in read_scene (reader.cpp:3), called at data.py:{line_of(source, 'read_scene')}"
    assert "length >= 0" in crash["detail"]
    assert listing.read(tmp_path / "quarantine.txt").left_out == set(found)

    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfscenes/a.txt \r\n\r\nscenes/gone.txt\r\n")
    assert list(sweep(source, "--files-from", "list", cwd=tmp_path, name="load")) == ["gone.txt"]
    text = firstfault("sweep", "data:load", "--files", "scenes/*.txt", cwd=tmp_path).stdout
    assert "Swept 3 files" in text
    assert text.replace("\n", "").isprintable()


def test_retries_tell_always_from_sometimes_and_keep_a_sample_that_failed_once(tmp_path):
    source = """
        import os
        class Flaky:
            damaged = False
            def __len__(self):
                return 100
            def __getitem__(self, index):
                if index == 20:
                    self.damaged = True
                if index == 30 or (index == 21 and self.damaged):
                    os.abort()
                if index == 40:
                    with open("count", "a") as count:
                        if count.write(".") and count.tell() % 2:
                            raise OSError("try again")
                if index == 60:
                    os._exit(0)
                if index == 70:
                    raise SystemExit("gave up")
                return index
        dataset = Flaky()
    """
    found = sweep(source, "--workers", "1", cwd=tmp_path)
    assert {
        index: (sample["frequency"], sample["failures"], sample["left_out"]) for index, sample in found.items()
    } == {
        21: ("once", 1, False),
        30: ("always", 4, True),
        40: ("sometimes", 2, True),
        60: ("always", 4, True),
        70: ("always", 4, True),
    }
    assert (found[60]["cause"], found[70]["detail"]) == ("the process exited with status 0", "gave up")


def test_values_are_found_in_every_kind_of_sample(tmp_path):
    source = """
        import collections, dataclasses, types
        import numpy as np, pandas as pd, torch
        nan, inf = float("nan"), float("inf")
        Pair = collections.namedtuple("Pair", "left right")
        @dataclasses.dataclass
        class Scene:
            speed: object
        class Handle:
            shared = nan
        loop = [1.0]
        loop += [loop, loop]
        dataset = [
            (torch.ones(3), np.arange(3), "nan", None, b"x", Handle(), loop, np.array(["a"]), torch.tensor(True)),
            np.ma.masked_invalid([1.0, nan]),
            (0, torch.tensor([[1.0, nan]], dtype=torch.bfloat16).t()),
            {"mask": np.array([0, -inf], np.float16)},
            Pair(1, [np.float32(nan)]),
            Scene(complex(0, inf)),
            types.SimpleNamespace(graph=torch.tensor([0, nan]).to_sparse()),
            pd.DataFrame({"name": ["a"], "age": [nan]}),
            np.array([(1, nan)], dtype=[("id", "i4"), ("x", ">f8")]),
            collections.UserDict(scores=np.array([None, nan], object)),
        ]
    """
    causes = {index: sample["cause"] for index, sample in sweep(source, "--retries", "0", cwd=tmp_path).items()}
    assert causes == {
        2: "NaN in sample[1]",
        3: "Inf in sample['mask']",
        4: "NaN in sample.right[...]",
        5: "Inf in sample.speed",
        6: "NaN in sample.graph",
        7: "NaN in sample['age']",
        8: "NaN in sample['x']",
        9: "NaN in sample['scores'][...]",
    }


def test_a_sample_of_the_users_own_class_is_searched_but_not_what_it_shares_with_the_dataset(tmp_path):
    source = """
        import numpy as np
        class Box:
            __slots__ = ("size",)
        class Sample:
            def __init__(self, owner, index):
                self.owner, self.table, self.row, self.box = owner, owner.table, owner.table[index], Box()
                self.box.size = np.inf if index == 3 else 1.0
        class dataset:
            def __init__(self):
                self.table = np.ones((5, 2))
                self.table[1, 0] = np.nan
            def __len__(self):
                return 5
            def __getitem__(self, index):
                return {"sample": Sample(self, index)}
    """
    causes = {index: sample["cause"] for index, sample in sweep(source, "--retries", "0", cwd=tmp_path).items()}
    assert causes == {1: "NaN in sample['sample'].row", 3: "Inf in sample['sample'].box.size"}


def test_check_adds_a_rule_and_allow_removes_one(tmp_path):
    source = """
        import numpy as np
        def dataset():
            return [np.array(row, float) for row in ([1, 2], [1, -2], [], [7], [np.inf], [np.nan])]
        def positive(lengths):
            assert len(lengths), "it is empty"
            return "unlucky" if 7 in lengths else lengths > 0
    """
    found = sweep(source, "--check", "data.py:positive", "--allow", "inf", cwd=tmp_path)
    assert {index: (sample["kind"], sample["detail"]) for index, sample in found.items()} == {
        1: ("check", "it returned False"),
        2: ("check", "it is empty"),
        3: ("check", "unlucky"),
        5: ("nonfinite", "sample is NaN"),
    }


def test_a_limit_on_memory_names_the_line(tmp_path):
    source = """
        import time
        class Greedy(list):
            def __getitem__(self, index):
                return (b"x" * 200_000_000, time.sleep(60)) if index == 1 else 0
        dataset = Greedy(range(100))
    """
    found = sweep(source, "--memory-limit", "50MB", "--retries", "0", cwd=tmp_path)
    assert {index: sample["cause"] for index, sample in found.items()} == {1: "over the memory limit at data.py:4"}


def test_a_new_sweep_keeps_the_old_list_and_what_was_added_by_hand(tmp_path):
    assert list(sweep("dataset = [1.0] * 50 + [float('nan')]", cwd=tmp_path)) == [50]
    with open(tmp_path / "quarantine.txt", "a") as file:
        file.write("7  # mislabelled\n")
    edited = (tmp_path / "quarantine.txt").read_text()
    script("dataset = [1.0] * 51", tmp_path, "data.py")
    assert firstfault("sweep", "data:dataset", cwd=tmp_path).status == 0
    assert listing.read(tmp_path / "quarantine.txt").entries == {7: listing.Entry(note="mislabelled")}
    assert (tmp_path / "quarantine.txt.old").read_text() == edited


def test_progress_and_an_interrupt_that_leaves_nothing_running(tmp_path):
    source = """
        import subprocess, time
        class Slow(list):
            def __getitem__(self, index):
                if index == 1:
                    print(subprocess.Popen(["sleep", "600"]).pid, file=open("child", "w"), flush=True)
                return time.sleep(0.01)
        dataset = Slow(range(100_000))
    """
    script(source, tmp_path, "data.py")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with started(
        [*FIRSTFAULT, "sweep", "data:dataset"], cwd=tmp_path, stderr=terminal, env={"TERM": "xterm"}
    ) as process:
        shown = b""
        while not re.search(rb"\d/100000 .*samples/s, 0 failed", shown):
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    os.close(screen)
    os.close(terminal)
    assert listing.read(tmp_path / "quarantine.txt.partial").checked
    status = f"/proc/{int((tmp_path / 'child').read_text())}/cwd"
    wait_until(lambda: not os.path.exists(status), timeout=10)


BAD_INPUT = """
    dataset = [1.0]
    empty = []
    number = 1
    def broken():
        raise KeyError("root")
    class Hopeless(list):
        def __getitem__(self, index):
            raise OSError("not mounted")
    hopeless = Hopeless(range(1000))
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a dataset"),
        (["data"], "as module:name"),
        (["gone.py:dataset"], "there is no file gone.py"),
        (["gone:dataset"], "cannot import gone: ModuleNotFoundError"),
        (["data:other"], "data has no other"),
        (["data:empty"], "has no samples"),
        (["data:number"], "has no samples to load"),
        (["data:broken"], "KeyError: 'root' (at data.py:5)"),
        (["data:hopeless", "--retries", "0"], "not mounted; if the samples are to blame, add --keep-going"),
        (["data:dataset", "--check", "data:empty"], "not a function"),
        (["data:broken", "--files", "*.npy"], "no file matches *.npy"),
        (["data:dataset", "--shard", "2/2"], "I from 0 to N-1"),
        (["data:dataset", "--timeout", "nan"], "give a number from"),
        (["data:dataset", "--out", "data.py"], "it will not be replaced"),
        (["data:dataset", "--out", "gone/list.txt"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, arguments, message):
    script(BAD_INPUT, tmp_path, "data.py")
    result = firstfault("sweep", *arguments, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == ["data.py"]


def test_progress_in_a_log_is_an_occasional_line(monkeypatch, capsys):
    monkeypatch.setattr(job, "FIRST_LINE_SECONDS", 0)
    with job._progress(1000, 200) as show:
        show(250, 3)
    assert re.fullmatch(r"firstfault: +25% 250/1000 \[.*<.* samples/s, 3 failed\]\n", capsys.readouterr().err)
