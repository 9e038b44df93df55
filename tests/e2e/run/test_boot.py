"""How firstfault gets into the program's processes. An empty package stands for a Keras too old to be watched."""

import subprocess
import sys

import pytest
from support import firstfault, plain, run, script

TOO_OLD = "keras 2.15.0 (firstfault needs 3.7 or later)"


@pytest.fixture(autouse=True)
def framework(cwd):
    (cwd / "keras").mkdir()
    (cwd / "keras/__init__.py").write_text("__version__ = '2.15.0'")
    (cwd / "keras/numpy.py").touch()


@pytest.mark.parametrize(
    "source",
    [
        "import keras, keras",
        "from keras.numpy import *",
        "import importlib; importlib.import_module('keras')",
        "import importlib.util; importlib.util.find_spec('keras'); import keras",
        "import os; os.environ.clear(); import keras",
        "import threading; threading.Thread(target=__import__, args=['keras']).start()",
        "import subprocess, sys; subprocess.run(f'{sys.executable} -c \"import keras\"', shell=True)",
        """
        import importlib.util as u, sys
        spec = u.find_spec("keras")
        spec.loader = u.LazyLoader(spec.loader)
        sys.modules["keras"] = module = u.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.__file__
        """,
    ],
)
def test_a_framework_is_noticed_however_it_is_imported(cwd, source):
    result = run(source, cwd=cwd)
    assert (result.status, result.report["verdict"]) == (0, "unwatched")
    assert result.report["coverage"]["unwatched"] == [TOO_OLD]
    assert result.stderr.count(f"not watching {TOO_OLD}") == 1


def test_a_probe_is_not_an_import(cwd):
    source = "import importlib.util as u, sys; assert u.find_spec('torch'); print('firstfault' in sys.modules)"
    assert run(source, cwd=cwd).stdout == "False\n"
    assert not list(cwd.glob("out/*/*.ffrec"))


def test_the_module_keeps_its_own_loader(cwd):
    source = "import keras; print(type(keras.__loader__), type(keras.__spec__.loader))"
    assert run(source, cwd=cwd).stdout == plain(source, cwd=cwd).stdout


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise restores the frame that was removed")
def test_a_failing_import_has_its_usual_traceback(cwd):
    (cwd / "keras/__init__.py").write_text("raise ImportError('broken')")
    assert run("import keras", cwd=cwd).stderr.startswith(plain("import keras", cwd=cwd).stderr)


@pytest.mark.parametrize("existing", ["NAME = 'theirs'", "import keras; NAME = 'theirs'", "raise ValueError('theirs')"])
def test_an_existing_sitecustomize_still_runs(cwd, existing):
    (cwd / "sitecustomize.py").write_text(existing)
    source = "import sys, keras; print(sys.path, getattr(sys.modules.get('sitecustomize'), 'NAME', None))"
    options = {"cwd": cwd, "env": {"PYTHONPATH": f"{cwd}:relative"}}
    result, expected = run(source, **options), plain(source, **options)
    assert result.stdout == expected.stdout
    assert "theirs" in result.stdout + result.stderr
    assert result.report["coverage"]["unwatched"] == [TOO_OLD]


def test_an_interpreter_without_firstfault_runs_unharmed_and_is_listed(cwd):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cwd / "bare"], check=True)
    name = script("import keras; print('trained')", cwd)
    result = firstfault("run", "--out", "out", "--", "bare/bin/python", name, cwd=cwd)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (0, "trained\n", 1)
    (listed,) = result.report["coverage"]["unwatched"]
    assert listed.startswith(f"keras in {cwd}/bare/bin/python, which cannot load this firstfault")


def test_another_version_stays_out(cwd):
    result = run("import firstfault._base; firstfault._base.VERSION = '0.0.1'; import keras", cwd=cwd)
    (listed,) = result.report["coverage"]["unwatched"]
    assert "it has firstfault 0.0.1" in listed


def test_the_off_switch_works_for_one_child(cwd):
    command = ["env", "FIRSTFAULT_DISABLE=1", sys.executable, script("import keras", cwd)]
    assert firstfault("run", "--out", "out", "--", *command, cwd=cwd).report["coverage"]["unwatched"] == []


# Registers the program itself as the integration of the empty framework.
INTEGRATION = """
import multiprocessing, os, sys, threading
from firstfault._runtime.integration import Integration
sys.modules["firstfault._integrations.keras"] = sys.modules[__name__]
def tell(*words):
    os.write(1, (" ".join(words) + "\\n").encode())
class Telling(Integration):
    def start(self, session):
        tell("start")
    def examine(self, error):
        tell("examine", repr(error))
    def stop(self):
        tell("stop")
integration = Telling()
def fail():
    import keras
    raise ValueError("bad")
"""


@pytest.mark.parametrize(
    ("ending", "calls"),
    [
        ("import keras", "start stop"),
        ("import keras; sys.exit(4)", "start stop"),
        ("import keras; raise KeyboardInterrupt", "start stop"),
        ("fail()", "start examine stop"),
        ("import keras; sys.excepthook = lambda *_: None; fail()", "start examine stop"),
        ("threading.Thread(target=fail).start()", "start examine stop"),
        ("import keras; in_child('fork', fail)", "start examine stop stop"),
        ("import keras; in_child('fork', int)", "start stop stop"),
        ("in_child('spawn', __import__, 'keras')", "start stop"),
        ("in_child('fork', __import__, 'keras')", "start stop"),
    ],
)
def test_what_an_integration_is_told(cwd, ending, calls):
    source = f"""{INTEGRATION}
def in_child(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join()
if __name__ == "__main__":
    {ending}
"""
    told = run(source, cwd=cwd).stdout.replace("examine ValueError('bad')", "examine")
    assert told.split() == calls.split()


@pytest.mark.parametrize("hook", ["start", "examine", "stop"])
def test_an_integration_that_fails_does_not_harm_the_program(cwd, hook, forgiving):
    result = run(f"{INTEGRATION}\nTelling.{hook} = lambda *_: 1 / 0\nfail()", cwd=cwd)
    assert (result.status, result.stderr.count("Traceback")) == (1, 1)
    assert "ValueError: bad" in result.stderr
    (listed,) = result.report["coverage"]["unwatched"]
    assert "firstfault failed: ZeroDivisionError" in listed


def test_tracebacks_of_torch_are_those_of_plain_python(cwd):
    source = """
        import multiprocessing, sys, threading, traceback
        sys.excepthook = lambda *error: print("their hook", file=sys.stderr) or traceback.print_exception(*error)
        import torch
        import torch.nn.functional as F

        def fail():
            try:
                F.max_pool2d(torch.ones(2), 2)
            except (RuntimeError, IndexError):
                F.cross_entropy(torch.ones(2, 3), torch.tensor([0, 9]))

        for worker in (threading.Thread(target=fail), multiprocessing.get_context("fork").Process(target=fail)):
            worker.start()
            worker.join()
        fail()
    """
    result, expected = run(source, cwd=cwd), plain(source, cwd=cwd)
    assert expected.stderr.count("Traceback") == 6
    assert (result.status, result.report["verdict"]) == (1, "error")
    theirs = [line for line in result.stderr.splitlines() if not line.startswith("firstfault: ")]
    if sys.version_info < (3, 11):  # which keeps its own copy of the traceback that a child process prints
        ours = next(number for number, line in enumerate(theirs) if line.endswith("in watched_run"))
        del theirs[ours : ours + 2]
    assert theirs == expected.stderr.splitlines()
