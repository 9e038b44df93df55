"""The launcher stands between the user and the program, and neither may notice."""

import contextlib
import fcntl
import os
import pty
import signal
import termios
from pathlib import Path

import pytest
from support import FIRSTFAULT, execute, read_report, script, started, wait_until

# The wake-up descriptor gets a byte for each delivery, where Python's handlers would merge those close together.
COUNTING = """
    import os, signal, sys
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if sys.argv[1:]:
        os.setpgid(0, 0)
    print(os.getpid(), flush=True)
    while (number := os.read(reader, 1)[0]) != signal.SIGUSR2:
        print(number, flush=True)
"""
SLEEPING = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"


@contextlib.contextmanager
def launched(source, cwd, *arguments, **options):
    with started([*FIRSTFAULT, "run", "--out", "out", script(source, cwd), *arguments], cwd=cwd, **options) as launcher:
        yield launcher, int(launcher.stdout.readline())


@contextlib.contextmanager
def on_a_terminal(source, cwd):
    def as_a_foreground_job():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # ignored if the tests themselves run in the background

    keyboard, terminal = pty.openpty()
    options = {"stdin": terminal, "preexec_fn": as_a_foreground_job}
    with open(keyboard, "wb", 0) as keys, open(terminal), launched(source, cwd, **options) as (launcher, _):
        yield launcher, keys


def deliveries(launcher):
    """The launcher passes signals on in order, so a duplicate would come before the closing signal."""
    first = launcher.stdout.readline()
    launcher.send_signal(signal.SIGUSR2)
    return [int(line) for line in (first + launcher.stdout.read()).split()]


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(cwd, send, number):
    with launched(COUNTING, cwd) as (launcher, _):
        send(launcher.pid, number)
        assert deliveries(launcher) == [number]
        assert launcher.wait() == 0


def test_a_scheduler_that_signals_every_process_is_heard_once(cwd):
    with launched(COUNTING, cwd) as (launcher, _):
        everyone = [launcher.pid, *children(launcher.pid)]
        for pid in everyone:
            os.kill(pid, signal.SIGTERM)
        assert deliveries(launcher) == [signal.SIGTERM]


def test_the_witness_answers_to_the_programs_name_not_ours(cwd):
    with launched(COUNTING, cwd) as (launcher, program):
        (witness,) = set(children(launcher.pid)) - {program}
        title = Path(f"/proc/{witness}/cmdline")
        wait_until(lambda: title.read_bytes().rstrip(b"\0").endswith(b" train.py (witness)"))
        assert b" run " not in title.read_bytes()


def test_signals_still_arrive_without_the_witness(cwd):
    with launched(COUNTING, cwd) as (launcher, program):
        (witness,) = set(children(launcher.pid)) - {program}
        os.kill(witness, signal.SIGKILL)
        launcher.terminate()
        assert deliveries(launcher) == [signal.SIGTERM]


def test_a_program_that_left_the_group_still_hears_the_group(cwd):
    with launched(COUNTING, cwd, "leave") as (launcher, _):
        os.killpg(launcher.pid, signal.SIGTERM)
        assert deliveries(launcher) == [signal.SIGTERM]


def test_ctrl_c_arrives_once(cwd):
    with on_a_terminal(COUNTING, cwd) as (launcher, keys):
        keys.write(b"\x03")
        assert deliveries(launcher) == [signal.SIGINT]


def test_ctrl_c_ends_the_run_as_it_ends_python(cwd):
    with on_a_terminal(SLEEPING, cwd) as (launcher, keys):
        keys.write(b"\x03")
        stderr = launcher.communicate()[1]
    assert (launcher.returncode, stderr.count("Traceback")) == (-signal.SIGINT, 1)
    assert "KeyboardInterrupt\nfirstfault: no fault found: the program was interrupted" in stderr
    assert read_report(cwd / "out")["run"]["state"] == "interrupted"


def test_the_program_can_read_the_terminal(cwd):
    with on_a_terminal("print(0, flush=True); print(input().upper())", cwd) as (launcher, keys):
        keys.write(b"typed\n")
        assert launcher.communicate()[0] == "TYPED\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_job_can_be_suspended_and_resumed(cwd, send):
    # A group with no parent in its session is orphaned, and the kernel does not let SIGTSTP stop those.
    with launched(COUNTING, cwd, start_new_session=False, preexec_fn=os.setpgrp) as (launcher, program):
        send(launcher.pid, signal.SIGTSTP)
        wait_until(lambda: state(launcher.pid) == state(program) == "T")
        send(launcher.pid, signal.SIGCONT)
        launcher.terminate()
        assert deliveries(launcher) == [signal.SIGTERM]


def test_killing_the_launcher_leaves_nothing_running(cwd):
    with launched(SLEEPING, cwd) as (launcher, program):
        both = children(launcher.pid)
        assert len(both) == 2 and program in both
        launcher.kill()
        wait_until(lambda: all(state(pid) == "Z" for pid in both))


def test_ignored_and_blocked_signals_are_inherited(cwd):
    def as_a_strict_parent():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    command = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    expected = execute(command, cwd=cwd, preexec_fn=as_a_strict_parent)
    for env in ({}, {"FIRSTFAULT_DISABLE": "1"}):
        result = execute([*FIRSTFAULT, "run", "--", *command], cwd=cwd, env=env, preexec_fn=as_a_strict_parent)
        assert (result.status, result.stdout) == (0, expected.stdout)
