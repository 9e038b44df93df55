"""`--help`, and what a terminal and a pipe each get. tests/e2e/manual runs the examples that the help gives."""

import contextlib
import os
import pty

import pytest
from support import FIRSTFAULT, firstfault, run, script, started

from firstfault._cli import commands, main

COMMANDS = main.public_modules(commands)
SCREEN = {"TERM": "xterm", "COLUMNS": "80"}
CRASH = "import ctypes, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nctypes.string_at(0)\n"


def on_a_terminal(*arguments, cwd, env, streams=("stdout", "stderr")):
    """What the screen shows, and what goes down a pipe from the streams that are not on it."""
    screen, terminal = pty.openpty()
    shown = b""
    with (
        open(screen, "rb", 0) as output,
        started([*FIRSTFAULT, *arguments], cwd=cwd, env={**SCREEN, **env}, **dict.fromkeys(streams, terminal)) as child,
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while chunk := output.read(4096):
                shown += chunk
        return shown.decode(), "".join(filter(None, child.communicate()))


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_ends_with_examples_that_fit_a_terminal(tmp_path, command):
    result = firstfault(*[command] * bool(command), "--help", cwd=tmp_path, env=SCREEN)
    assert "  None" not in result.stdout
    assert (result.status, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout
    examples = result.stdout.partition("\n\nexamples:\n")[2].splitlines()
    assert len(examples) >= 2 and all(line.startswith("  firstfault ") and len(line) <= 80 for line in examples)
    assert examples[0].split()[1] == (command or "run")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_has_no_colour_under_no_color(tmp_path, arguments):
    shown, _ = on_a_terminal(*arguments, cwd=tmp_path, env={"NO_COLOR": "1"})
    assert "examples:" in shown and "\x1b" not in shown


def test_a_usage_error_on_a_terminal_is_one_plain_line(tmp_path):
    shown, _ = on_a_terminal("explain", "--bad", cwd=tmp_path, env={})
    assert shown == "firstfault: error: unrecognized arguments: --bad (see `firstfault explain --help`)\r\n"


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": ""}, True), ({"NO_COLOR": "0"}, False), ({"TERM": "dumb"}, False)]
)
def test_a_fault_has_colour_unless_the_environment_says_no(tmp_path, env, coloured):
    shown, _ = on_a_terminal("run", script(CRASH, tmp_path), cwd=tmp_path, env=env)
    assert "FF0901" in shown and ("\x1b" in shown) == coloured


def test_a_pipe_gets_no_colour_although_the_other_stream_is_a_terminal(tmp_path):
    assert run(CRASH, cwd=tmp_path).status == 3
    for arguments, other in [(["run", "train.py"], "stdout"), (["report", "out"], "stderr")]:
        shown, piped = on_a_terminal(*arguments, cwd=tmp_path, env={}, streams=[other])
        assert shown == "" and "fault[FF0901]" in piped and "\x1b" not in piped


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["--version"], ["explain"], ["scan", "a.csv"]])
def test_a_reader_that_has_left_causes_no_complaint(tmp_path, arguments):
    (tmp_path / "a.csv").write_text("x\n1\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer):
        result = firstfault(*arguments, cwd=tmp_path, stdout=writer)
    assert (result.status, result.stderr) == (main.SIGPIPE_STATUS, "")
