"""Crashes and stalls of any process, with no framework, and what a healthy program must never notice."""

import os
import sys
import textwrap

import pytest
from support import execute, firstfault, line_of, plain, run, script

pytestmark = pytest.mark.usefixtures("survivors")

START = "import ctypes, os, resource, signal, sys, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def program(source):
    return START + textwrap.dedent(source)


@pytest.mark.parametrize("before", ["", "import faulthandler; faulthandler.enable()"])
def test_the_python_stack_is_whole(tmp_path, before):
    source = program(f"""
        {before}
        def größe():
            return ctypes.string_at(8)
        größe()
    """)
    result = run(source, cwd=tmp_path)
    assert (result.status, result.fault["signal"], result.fault["sample"]) == (3, "SIGSEGV", None)
    frames = [(frame["function"], frame["line"]) for frame in result.fault["stack"]]
    assert frames == [("größe", line_of(source, "string_at")), ("<module>", line_of(source, "string_at") + 1)]
    assert ("Fatal Python error" in result.stderr) == bool(before)


def test_under_warn_the_program_dies_as_it_would_have(tmp_path):
    result = run(program("os.abort()"), "--on-fault", "warn", cwd=tmp_path)
    assert (result.report["run"]["signal"], result.fault["code"]) == ("SIGABRT", "FF0901")


def test_a_library_without_debug_information(tmp_path, reader):
    execute(["strip", "--strip-debug", reader, "-o", "bare.so"], cwd=tmp_path)
    (tmp_path / "bone").write_text("s")
    fault = run(program("ctypes.CDLL('./bare.so').read_bone(b'bone', 0)"), cwd=tmp_path).fault
    assert (fault["native_function"], fault["native_stack"][0]["line"]) == ("bones::measure(char, int)", None)
    assert "build bare.so with -g" in fault["notes"][0]


def test_a_signal_that_the_program_handles_is_no_crash(tmp_path):
    source = "import os, signal; signal.signal(signal.SIGFPE, lambda *_: print('handled')); import ctypes\n"
    result = run(source + "os.kill(os.getpid(), signal.SIGFPE)", cwd=tmp_path)
    assert (result.status, result.stdout, result.report["fault"]) == (0, "handled\n", None)


@pytest.mark.parametrize("status", [0, 1])
def test_the_crash_of_a_child_is_the_fault_only_if_the_program_fails(tmp_path, status):
    result = run(program(f"os.fork() or os.abort(); os.wait(); sys.exit({status})"), cwd=tmp_path)
    if status:
        assert (result.status, result.fault["signal"]) == (3, "SIGABRT")
    else:
        assert (result.status, result.report["fault"], result.report["warnings"][0]["code"]) == (0, None, "FF0906")


def test_a_pool_that_waits_for_a_dead_worker(tmp_path):
    source = program("import multiprocessing; multiprocessing.get_context('fork').Pool(1).map(ctypes.string_at, [8])")
    result = run(source, "--hang-after", "2", cwd=tmp_path)
    assert (result.status, result.fault["kind"], result.fault["signal"]) == (3, "crash", "SIGSEGV")


def test_a_hang_in_python_names_the_process_that_the_others_wait_for(tmp_path):
    source = program("""
        import multiprocessing, threading
        def stuck():
            threading.Event().wait()
        child = multiprocessing.get_context("fork").Process(target=stuck)
        child.start()
        child.join()
    """)
    result = run(source, "--hang-after", "1.5", cwd=tmp_path)
    assert (result.status, result.fault["code"], result.fault["native_function"]) == (3, "FF0904", None)
    assert result.fault["location"]["line"] == line_of(source, "Event()")
    assert "the others wait for it" in result.fault["cause"]


def test_a_diagnosis_is_no_hang(tmp_path):
    source = program(
        "from firstfault._base import isolation; isolation.run(lambda: iter([time.sleep(3), os.abort()]), fork=True)"
    )
    result = run(source, "--hang-after", "1.5", cwd=tmp_path)
    assert (result.status, result.report["fault"], result.report["warnings"]) == (0, None, [])


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_bad_limit_gets_one_line(tmp_path, seconds):
    result = run("", f"--hang-after={seconds}", cwd=tmp_path)
    assert (result.status, result.stderr.count("\n")) == (2, 1)


def test_a_stall_warns_and_disturbs_nothing(tmp_path):
    source = program("""
        from firstfault._runtime import process
        process.join_run().record("torch").steps += 10
        print(ctypes.CDLL(None).usleep(4_000_000))
    """)
    impatient = "from firstfault._diagnosis.crashes import stalls; stalls.LEAST_WARNING_SECONDS = 1"
    command = [
        sys.executable,
        "-c",
        f"{impatient}; import firstfault.__main__",
        "run",
        "--out",
        "out",
        script(source, tmp_path),
    ]
    result = execute(command, cwd=tmp_path)
    (warning,) = result.report["warnings"]
    assert (warning["code"], warning["location"]["line"]) == ("FF0905", line_of(source, "usleep"))
    assert result.report["verdict"] == "healthy"
    assert result.stdout == "0\n" or os.uname().machine != "x86_64"
    assert "usleep" in (tmp_path / "out/attempt-1/stall-1.txt").read_text()


def test_the_snapshot_cannot_be_noticed(tmp_path):
    source = program("""
        import fcntl, random, torch
        signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD"))
        os.register_at_fork(before=lambda: print("fork"))
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): return index + random.random()
        random.seed(0), torch.manual_seed(0)
        reader, writer = os.pipe()
        lock = open("lock", "w+")
        fcntl.flock(lock, fcntl.LOCK_EX)
        print([batch.tolist() for batch in torch.utils.data.DataLoader(Numbers(), 2, shuffle=True)])
        os.close(writer), lock.close()
        fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(os.read(reader, 1))
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
    """)
    watched = run(source, cwd=tmp_path).stdout
    assert watched == plain(source, cwd=tmp_path).stdout
    assert watched.endswith("no child\n")


def test_replay_says_that_a_crash_has_no_capsule(tmp_path):
    assert run("import ctypes\nctypes.string_at(0)", cwd=tmp_path).fault["kind"] == "crash"
    result = firstfault("replay", "out", cwd=tmp_path)
    assert (result.status, result.stderr) == (
        2,
        "firstfault: error: out has no capsule: none is saved for a crash or a hang\n",
    )
