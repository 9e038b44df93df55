"""The launcher: what the program sees, the run folder, and wrong usage."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import FIRSTFAULT, environment, execute, firstfault, plain, read_report, run, script, started

HEALTHY = "import reporting; reporting.train(4)"
FAULTY = "from reporting import *; session().fault(finding())"


def test_a_healthy_run_ends_with_one_line(cwd):
    result = run(HEALTHY, cwd=cwd)
    assert (result.status, result.stdout) == (0, "")
    assert result.stderr == "firstfault: healthy: watched 4 steps of torch in 1 process\n"
    assert (result.report["schema"], result.report["verdict"], result.report["fault"]) == (1, "healthy", None)
    coverage = {"processes": 1, "steps": 4, "model_calls": 4, "frameworks": ["torch"], "unwatched": []}
    assert result.report["coverage"] == coverage


@pytest.mark.parametrize(
    ("source", "status", "verdict", "words"),
    [
        ("pass", 0, "unwatched", "no training was seen"),
        ("import reporting; reporting.train(0)", 0, "unwatched", "no training was seen"),
        (f"{HEALTHY}; raise SystemExit(7)", 7, "error", "exited with status 7"),
        (f"{HEALTHY}; raise SystemExit(3)", 3, "error", "exited with status 3"),
        (f"{HEALTHY}; import os; os.kill(os.getpid(), 9)", -9, "error", "ended by SIGKILL; watched 4 steps"),
        (f"{HEALTHY}; raise KeyboardInterrupt", -2, "error", "interrupted"),
    ],
)
def test_verdict_and_status(cwd, source, status, verdict, words):
    result = run(source, cwd=cwd)
    assert (result.status, result.report["verdict"]) == (status, verdict)
    assert words in result.stderr


def test_the_program_sees_what_it_would_under_python(cwd):
    source = """
        import os, signal, sys
        print(ascii(sys.argv), sys.path, __name__, __file__, sys.stdin.read(), sorted(sys.modules))
        print(os.listdir("/dev/fd"), [signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []))
    """
    options = {"cwd": cwd, "stdin": "input", "args": ["--out", "x", "-m", "--", "", "a b", "-h", os.fsdecode(b"\xff")]}
    assert run(source, **options).stdout == plain(source, **options).stdout != ""


@pytest.mark.parametrize("form", [["-m", "train"], ["--", sys.executable, "train.py"], ["train.py"]])
def test_every_form_keeps_its_arguments(cwd, form):
    script("import sys, reporting; print(sys.argv[1:], reporting.session().command); reporting.train()", cwd)
    arguments = ["--on-fault", "--", "-m", "x"]
    result = firstfault("run", "--out=out", *form, *arguments, cwd=cwd)
    assert result.stdout == f"{arguments} {form + arguments}\n"
    assert result.report["verdict"] == "healthy"


def test_options_of_the_interpreter_are_passed_on(cwd):
    name = script("import sys; print(sys.flags.optimize, sys.warnoptions)", cwd)
    command = [sys.executable, "-O", "-W", "error", "-m", "firstfault", "run", name]
    assert execute(command, cwd=cwd).stdout == "1 ['error']\n"


def test_the_projects_modules_do_not_replace_the_launchers(cwd):
    for name in ("json.py", "signal.py", "argparse.py"):
        script("NAME = 'theirs'", cwd, name)
    result = run("import json; print(json.NAME)", cwd=cwd)
    assert (result.status, result.stdout) == (0, "theirs\n")


def test_a_python_that_shuts_us_out_is_explained(cwd):
    result = firstfault("run", "--out", "out", "--", sys.executable, "-I", script("", cwd), cwd=cwd)
    assert (result.status, result.report["verdict"]) == (0, "unwatched")
    assert "started with -I" in result.stderr
    assert "started with -I" not in run("", cwd=cwd).stderr


def test_options_reach_the_session(cwd):
    source = "from reporting import *; s = session(); print(s.policy, s.max_skips, s.capsule_limit, s.inspect_step)"
    assert run(source, cwd=cwd).stdout == "auto 10 2000000000 None\n"
    options = ["--on-fault", "skip", "--max-skips", "2", "--capsule-limit", "1.5KiB", "--inspect", "0"]
    assert run(source, *options, cwd=cwd).stdout == "skip 2 1536 0\n"


def test_a_descriptor_is_inherited_and_is_closed_when_the_program_closes_it(cwd):
    reader, writer = os.pipe()
    name = script(f"import os, sys; os.write({writer}, b'sent'); os.close({writer}); os.close(1); input()", cwd)
    with started([*FIRSTFAULT, "run", name], cwd=cwd, pass_fds=[writer]) as launcher, open(reader) as pipe:
        os.close(writer)
        assert (pipe.read(), launcher.stdout.read(), launcher.poll()) == ("sent", "", None)


def test_closed_standard_streams_do_no_harm(cwd):
    name = script(f"import sys; assert sys.stdin is sys.stdout is sys.stderr is None; {HEALTHY}", cwd)
    result = execute(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *FIRSTFAULT, "run", "--out", "out", name], cwd=cwd)
    assert (result.status, result.report["verdict"]) == (0, "healthy")


def test_the_off_switch_leaves_no_trace(cwd):
    source = "import os; print(os.environ.get('PYTHONPATH')); raise SystemExit(5)"
    result = run(source, cwd=cwd, env={"FIRSTFAULT_DISABLE": "1"})
    assert (result.status, result.stdout, result.stderr) == (5, f"{environment()['PYTHONPATH']}\n", "")
    assert not (cwd / "out").exists()


def test_default_folders_are_new_private_and_linked(cwd):
    for source in (FAULTY, HEALTHY):
        firstfault("run", script(source, cwd), cwd=cwd)
    first, second = sorted((cwd / "firstfault-runs").glob("2*"))
    assert [read_report(folder)["verdict"] for folder in (first, second)] == ["fault", "healthy"]
    assert (cwd / "firstfault-runs/latest").resolve() == second
    assert stat.S_IMODE(second.stat().st_mode) == 0o700
    for folder in ([], ["firstfault-runs"]):
        assert "healthy" in firstfault("report", *folder, cwd=cwd).stdout


def test_a_requeued_job_adds_an_attempt(cwd):
    assert run(FAULTY, cwd=cwd).report["verdict"] == "fault"
    second = run(f"{HEALTHY}; import json; print(json.load(open('out/report.json'))['fault'])", cwd=cwd)
    assert (second.stdout, second.report["verdict"]) == ("None\n", "healthy")
    assert read_report(cwd / "out/attempt-1")["verdict"] == "fault"
    assert "Recorded in out/attempt-1" in firstfault("report", "out/attempt-1", cwd=cwd).stdout


def test_an_older_attempt_that_ends_later_does_not_replace_the_report(cwd):
    older = [*FIRSTFAULT, "run", "--out", "out", script(f"print(flush=True); input(); {FAULTY}", cwd, "older.py")]
    with started(older, cwd=cwd) as launcher:
        launcher.stdout.readline()
        run(HEALTHY, cwd=cwd)
        launcher.communicate("\n")
    assert (launcher.returncode, read_report(cwd / "out")["verdict"]) == (3, "healthy")


def test_a_nested_run_keeps_its_own_event_log(cwd):
    inner = [*FIRSTFAULT, "run", "--out", "inner", "--on-fault", "warn", script(FAULTY, cwd)]
    outer = firstfault("run", "--out", "out", "--", *inner, cwd=cwd)
    assert (outer.status, outer.report["verdict"], read_report(cwd / "inner")["verdict"]) == (0, "unwatched", "fault")
    assert outer.report["coverage"]["unwatched"] == [f"a nested run, which is recorded in {cwd / 'inner'}"]


@pytest.mark.parametrize("before", ["", f"{HEALTHY}; "])
def test_a_program_that_clears_the_run_folder_still_gets_its_diagnostic(cwd, before):
    result = run(f"{before}import shutil; shutil.rmtree('out'); {FAULTY}", cwd=cwd)
    assert (result.status, result.stderr.count("fault[FF0201]")) == (3, 1)
    assert result.report["verdict"] != "healthy"


def test_notify_runs_once_with_the_report_ready_and_off_stdout(cwd):
    source = "from reporting import *; [session().skipped(finding(step=n)) for n in range(3)]"
    command = 'sh -c \'grep -c "verdict.*fault" "$0/report.json" | tee -a told\''
    result = run(source, "--on-fault", "skip", "--notify", command, "--out", "a b; c", cwd=cwd)
    assert (result.status, result.stdout, (cwd / "told").read_text()) == (0, "", "1\n")


def test_notify_is_quiet_without_a_fault_and_cannot_change_the_status(cwd):
    assert "notify" not in run(HEALTHY, "--notify", "false", cwd=cwd).stderr
    result = run(FAULTY, "--notify", "false", cwd=cwd)
    assert result.status == 3
    assert "the notify command failed with status 1" in result.stderr


def test_a_slow_notify_does_not_hold_back_the_diagnostic(cwd):
    os.mkfifo(cwd / "gate")
    with started([*FIRSTFAULT, "run", "--notify", "cat gate; true", script(FAULTY, cwd)], cwd=cwd) as launcher:
        assert launcher.stderr.readline().startswith("fault[FF0201]")
        (cwd / "gate").write_text("notified")
        assert ("notified" in launcher.stderr.read(), launcher.wait()) == (True, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "required"),
        (["walk"], "invalid choice"),
        (["run"], "nothing to run"),
        (["run", "-m"], "nothing to run"),
        (["run", "missing.py"], "cannot open the script missing.py: no such file"),
        (["run", "a\x1b[2J\nb.py"], r"a\x1b[2J\nb.py"),
        (["run", "sh"], "firstfault run -- sh"),
        (["run", "--", "no-such-command"], "no such command"),
        (["run", "--", "./train.py"], "not executable"),
        (["run", "--", "train.py"], "leave out the --"),
        (["run", "-u", "train.py"], "unrecognized arguments: -u (see `firstfault run --help`)"),
        (["run", "--out", "", "train.py"], "is empty"),
        (["run", "--out", "train.py", "train.py"], "not a folder"),
        (["run", "--out", "train.py/below", "train.py"], "cannot record the run in train.py/below"),
        (["run", "--out", "mine", "train.py"], "would be overwritten"),
        (["run", "--on-fault", "panic", "train.py"], "invalid choice"),
        (["run", "--max-skips", "-1", "train.py"], "0 or more"),
        (["run", "--capsule-limit", "lots", "train.py"], "not a size"),
        (["run", "--grace", "nan", "train.py"], "--grace"),
        (["run", "--ignore", "", "train.py"], "a rule to ignore"),
        (["report", "nowhere"], "there is no folder nowhere"),
        (["report", "mine"], "holds no firstfault run"),
    ],
)
def test_wrong_usage_gets_one_line(cwd, arguments, words):
    script("print('ran')", cwd)
    (cwd / "mine").mkdir()
    (cwd / "mine/report.json").write_text("the user's own")
    result = firstfault(*arguments, cwd=cwd)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr
    assert not (cwd / "firstfault-runs").exists()
    assert (cwd / "mine/report.json").read_text() == "the user's own"


def test_a_command_that_cannot_start_gets_one_line(cwd):
    Path(cwd, script("#!/no/such/interpreter", cwd, "job")).chmod(0o755)
    result = firstfault("run", "--out", "out", "--", "./job", cwd=cwd)
    assert (result.status, result.stderr) == (2, "firstfault: error: cannot run ./job: No such file or directory\n")


def test_the_launcher_imports_nothing_heavy(cwd):
    source = f"from firstfault._cli.main import main; main(['run', {script('', cwd)!r}])"
    log = subprocess.run([sys.executable, "-X", "importtime", "-c", source], cwd=cwd, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "firstfault._cli.launcher" in imported
    assert not imported & {"dataclasses", "shutil", "subprocess", "typing", "numpy", "torch", "tomllib", "msgspec"}
    assert not imported & {"firstfault._runtime", "firstfault._base.catalogue", "traceback"}


@pytest.mark.parametrize("private", [False, True])
def test_a_bug_in_the_launchers_renderer_keeps_the_status_and_a_private_run_keeps_no_traceback(cwd, private, forgiving):
    arguments = ["run", "--out", "out", *["--private"] * private, script(FAULTY, cwd)]
    source = f"""
        from firstfault._cli.main import main
        from firstfault._report.formats import text
        text.closing = lambda *_: int("secret")
        raise SystemExit(main({arguments}))
    """
    result = execute([sys.executable, script(source, cwd, "launch.py")], cwd=cwd)
    assert (result.status, result.fault["code"], "Traceback" in result.stderr) == (3, "FF0201", False)
    kept = [path.name for path in cwd.glob("out/**/*.*") if b"secret" in path.read_bytes()]
    assert [name.startswith("internal-errors-") for name in kept] == [True] * (not private)
    assert ("firstfault failed: ValueError" in result.stderr) == ("secret" in result.stderr) == (not private)
