"""What work can and cannot do in an isolated child, and on a guarded thread."""

import collections
import ctypes
import fcntl
import gc
import itertools
import logging
import mmap
import multiprocessing
import os
import queue
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from firstfault import _native
from firstfault._base import isolation, linux
from firstfault._integrations.torch.diagnose.sandbox import Sandbox

libc = ctypes.CDLL(None)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    yield
    assert not list((tmp_path / "temporary").glob("firstfault-*"))


def files():
    return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in Path().rglob("*")}


def abandoned(function):
    with pytest.raises(isolation.NotRepeatable, match="abandoned") as caught:
        isolation.guarded(function)
    return str(caught.value)


def test_a_child_reads_on_from_the_programs_offset_without_moving_it():
    Path("data").write_bytes(b"0123456789")
    with open("data", "rb", buffering=0) as reader, open("data", "r+b", buffering=0) as editor:
        reader.read(2)
        editor.seek(5)

        def work():
            editor.write(b"x")
            editor.seek(4)
            return reader.read(3), editor.read(3)

        assert isolation.in_child(work) == (b"234", b"4x6")
        assert (reader.read(2), editor.read()) == (b"23", b"56789")


def test_a_child_sees_its_own_changes_to_files_and_nobody_else_does():
    for name in ("kept", "moved", "removed"):
        Path(name).write_text(name)
    os.symlink("kept", "link")
    before = files()

    def work():
        os.makedirs("cache/deep")
        np.save("cache/deep/part.npy", np.arange(3))
        os.replace("cache/deep/part.npy", "cache/whole.npy")
        with open("link", "a") as file:
            file.write("+")
        os.rename("moved", "cache/moved")
        os.remove("removed")
        os.chmod("kept", 0o400)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            shutil.copy("kept", folder)
            inside = os.listdir(folder)
        there = [name for name in ("moved", "removed", "cache/moved", folder) if os.path.exists(name)]
        return np.load("cache/whole.npy").tolist(), Path("kept").read_text(), inside, there

    assert isolation.in_child(work) == ([0, 1, 2], "kept+", ["kept"], ["cache/moved"])
    assert files() == before


def test_a_file_too_large_to_copy_is_read_and_mapped_and_left_alone():
    with open("large", "wb") as file:
        file.write(b"abc")
        file.truncate(1 << 30)

    def work():
        table = np.memmap("large", np.uint8, "r+")
        table[0] = 0
        with open("large", "r+b") as file:
            file.write(b"zzz")
        return table[:3].tobytes()

    assert isolation.in_child(work) == b"\0bc"
    with open("large", "rb") as file:
        assert file.read(3) == b"abc"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_child_uses_the_programs_database_and_changes_no_row(journal):
    database = sqlite3.connect("rows.db", isolation_level=None)
    database.executescript(f"pragma journal_mode={journal}; create table seen (row); insert into seen values (0)")

    def work():
        for row in range(1, 4):
            database.execute("insert into seen values (?)", (row,))
        return database.execute("select count(*) from seen").fetchone()[0]

    before = files()
    assert isolation.in_child(work) == 4
    assert files() == before
    assert work() == 4
    database.close()


def test_a_child_writes_to_its_own_copy_of_shared_memory():
    tensor, value, anonymous = torch.ones(4).share_memory_(), multiprocessing.Value("i", 1), mmap.mmap(-1, 4)
    table, lock = np.memmap("table", np.uint8, "w+", shape=4), multiprocessing.Lock()
    table[0] = anonymous[0] = 1

    def work():
        lock.acquire()
        tensor[0] += 1
        value.value += 1
        anonymous[0] += 1
        table[0] += 1
        return tensor[0].item(), value.value, anonymous[0], int(table[0])

    assert isolation.in_child(work) == (2, 2, 2, 2)
    assert (tensor[0].item(), value.value, anonymous[0], table[0], lock.acquire(False)) == (1, 1, 1, 1, True)


def test_a_child_takes_nothing_from_a_pipe_and_sends_nothing_to_a_socket():
    jobs, (near, far) = multiprocessing.SimpleQueue(), socket.socketpair()
    jobs.put("first")
    with near, far, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind("server")

        def work():
            jobs.put("second")
            near.sendall(b"hello")
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
                client.sendto(b"hello", "server")
                return jobs.get(), client.connect_ex("server") != 0

        assert isolation.in_child(work) == ("first", True)
        assert (jobs.get(), jobs.empty()) == ("first", True)
        for end in (far, server):
            with pytest.raises(BlockingIOError):
                end.recv(8, socket.MSG_DONTWAIT)


def test_a_childs_commands_run_and_are_isolated_too():
    Path("clip").write_text("frames")
    before = files()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as helper, open("clip") as clip:
        fcntl.flock(clip, fcntl.LOCK_EX)

        def work():
            os.kill(helper.pid, signal.SIGKILL)
            os.write(helper.stdin.fileno(), b"twice")
            fcntl.flock(clip, fcntl.LOCK_EX)
            subprocess.run(f"tr a-z A-Z < clip > decoded; rm clip; kill {helper.pid}", shell=True, check=True)
            return subprocess.check_output(["cat", "decoded"])

        assert isolation.in_child(work) == b"FRAMES"
        assert helper.communicate(b"once")[0] == b"once"
    assert files() == before


@pytest.mark.parametrize("fork", [True, False])
def test_work_may_write_only_in_the_folder_that_it_is_given(fork):
    def work():
        Path("capsule").mkdir()
        Path("capsule/part").write_text("kept")
        yield True
        Path("capsule-other").write_text("lost")

    with isolation.may_write(Path("capsule")):
        assert isolation.run(work, fork=fork).result
    assert (os.listdir(), Path("capsule/part").read_text()) == (["capsule"], "kept")


def test_without_the_kernels_help_python_still_cannot_write(monkeypatch):
    """A process can have one seccomp listener, so inside a released guard the kernel refuses ours."""
    failures = []

    def under_a_listener():
        _native.WriteGuard([]).release()
        for fork in (True, False):
            failures.append(isolation.run(lambda: iter([Path("log").write_text("twice")]), fork=fork).failure)

    (thread := threading.Thread(target=under_a_listener)).start()
    thread.join()
    assert [f"write to {Path('log').absolute()}" in failure for failure in failures] == [True, True]
    assert files() == {}


def test_a_thread_is_abandoned_before_a_system_call_with_an_effect():
    Path("data").write_bytes(b"0123")
    data, (reader, writer) = os.open("data", os.O_RDWR), os.pipe()
    os.write(writer, b"job")
    before = files()

    def try_for_ever():
        while libc.write(data, b"x", 1) < 0:
            pass

    assert f"write to {Path('new').absolute()}" in abandoned(lambda: Path("new").touch())
    assert "read from pipe" in abandoned(lambda: os.read(reader, 1))
    assert "start a process" in abandoned(lambda: os.system("touch new"))
    for attempt in (try_for_ever, lambda: os.read(data, 1), lambda: os.remove("data"), lambda: os.write(writer, b"x")):
        abandoned(attempt)
    assert isolation.guarded(lambda: Path("data").read_bytes()) == b"0123"
    assert (files(), os.read(data, 9), os.read(reader, 9)) == (before, b"0123", b"job")
    for descriptor in (data, reader, writer):
        os.close(descriptor)


def test_a_thread_is_abandoned_before_a_write_that_makes_no_system_call():
    jobs, counter, value = queue.Queue(), itertools.count(), multiprocessing.RawValue("i")
    table, tensor = np.memmap("table", np.uint8, "w+", shape=4), torch.zeros(1).share_memory_()
    database = sqlite3.connect(":memory:", check_same_thread=False)
    with open("log", "w") as log:
        holder = collections.UserDict(logs=[log])
        put = jobs.put

        def write_while_unwinding():
            try:
                jobs.put(1)
            finally:
                log.write("twice")

        assert "use a queue (test_isolation.py:" in abandoned(write_while_unwinding)
        abandoned(lambda: print("twice", file=holder.data["logs"][0]))
        abandoned(lambda: put(1))
        abandoned(lambda: next(counter))
        abandoned(lambda: table.fill(1))
        abandoned(lambda: setattr(value, "value", 1))
        abandoned(lambda: database.execute("create table seen (row)"))
        abandoned(lambda: threading.Timer(0, print).start())
        abandoned(lambda: Sandbox().keep_values(tensor))
    assert (Path("log").read_text(), jobs.qsize(), next(counter), table.sum(), value.value) == ("", 0, 0, 0, 0)
    assert database.execute("select * from sqlite_master").fetchall() == []
    database.close()


calls = 0


def test_a_thread_puts_back_the_objects_that_it_changed(capfd, caplog):
    class Meter:
        made = 0

    meter, seen, recent, counts, total = Meter(), {"losses": [1]}, collections.deque([1], 1), np.zeros(2), 0
    python, numpy, own = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)

    def step():
        global calls
        nonlocal total
        calls += 1
        total += 1
        type(meter).made += 1
        meter.last = 2
        seen["losses"].append(2)
        recent.append(2)
        counts[1] += 1
        print("twice", flush=True)
        logging.getLogger("model").warning("twice")
        layers = iter([python.random(), numpy.random(), torch.rand(1, generator=own).item()])
        return [next(layers), *layers]

    drawn = isolation.guarded(step)
    assert (calls, total, Meter.made, vars(meter)) == (0, 0, 0, {})
    assert (seen, list(recent), counts.sum()) == ({"losses": [1]}, [1], 0)
    assert (capfd.readouterr().out, caplog.records) == ("", [])
    assert drawn == [python.random(), numpy.random(), torch.rand(1, generator=own).item()]


def test_what_another_thread_changes_meanwhile_is_kept():
    progress, losses = {"uploaded": 0}, []
    has_read, has_uploaded = threading.Lock(), threading.Lock()

    def upload():
        with has_read:
            progress["uploaded"] = 1
            has_uploaded.release()

    def step():
        uploaded = progress["uploaded"]
        losses.append(uploaded)
        has_read.release()
        has_uploaded.acquire()

    has_read.acquire()
    has_uploaded.acquire()
    (idle := threading.Timer(60, print)).start()  # a thread that outlives the replay
    (thread := threading.Thread(target=upload)).start()
    isolation.guarded(step)
    idle.cancel()
    thread.join()
    assert (progress, losses) == ({"uploaded": 1}, [])


def test_an_import_and_the_programs_finalizers_are_let_through(monkeypatch):
    class Journal:
        def __del__(self):
            Path("journal").write_text("flushed")

    Path("late_module.py").write_text("import pathlib; pathlib.Path('imported').touch()")
    monkeypatch.syspath_prepend(Path().absolute())

    def step():
        import late_module  # noqa: F401

        journal = Journal()
        journal.itself = journal
        del journal
        gc.collect(1)

    isolation.guarded(step)
    del sys.modules["late_module"]
    assert (Path("imported").exists(), Path("journal").read_text()) == (True, "flushed")


def test_a_guarded_thread_loads_samples_in_a_child_and_leaves_no_thread_behind():
    def load():
        Path("cache").write_text("sample")
        return Path("cache").read_text()

    assert isolation.guarded(lambda: isolation.in_child(load)) == "sample"
    assert files() == {}
    give_up = time.monotonic() + 30
    while "firstfault\n" in linux.thread_names():
        assert time.monotonic() < give_up
        time.sleep(0.01)
