"""The rules that accept a fault."""

import pytest
from support import run

from firstfault._base.findings import Frame
from firstfault._base.ignore import matching_rule

pytestmark = pytest.mark.quick
ASKING = "from reporting import *; train(); print([session().ignores(finding(code=c)) for c in sys.argv[1:]])"


def matches(rule):
    location = Frame("forward", "/home/me/models/train.py", 45)
    return matching_rule([rule], "FF0203", location, ("heads[0].weight", "block.attention")) == rule


CODES = ["FF0203", "ff0203", "FF02*"]
FILES = ["train.py", "models/train.py", "/home/me/models/train.py", "models/", "tr*.py"]
LINES = ["train.py:45", "./train.py:45", "models/*.py:45"]
NAMES = ["block", "block.attention", "*.attention", "heads[0].weight", "heads[0]", "*.weight"]


@pytest.mark.parametrize("rule", CODES + FILES + LINES + NAMES)
def test_rules_that_match(rule):
    assert matches(rule)


@pytest.mark.parametrize(
    "rule", ["FF0204", "FF020", "train.py:4", "rain.py", "other/train.py", "mod*.py", "model*", "bloc", "attention"]
)
def test_rules_that_do_not(rule):
    assert not matches(rule)


def test_rules_come_from_options_and_the_nearest_pyproject_and_are_counted(cwd):
    (cwd / "pyproject.toml").write_text('[tool.firstfault]\nignore = ["FF0001"]')
    (cwd / "below").mkdir()
    codes = ["FF0001", "FF0001", "FF0002", "FF0003"]
    result = run(ASKING, "--ignore", "FF0002", args=codes, cwd=cwd / "below", env={"PYTHONPATH": str(cwd)})
    assert (result.stdout, result.report["verdict"]) == ("[True, True, True, False]\n", "healthy")
    assert [entry["rule"] for entry in result.report["ignored"]["faults"]] == ["FF0001", "FF0002"]
    assert "3 faults ignored" in result.stderr


@pytest.mark.parametrize(
    "content",
    [
        b"[tool.firstfault",
        b"[tool.firstfault]\nignore = 'FF0001'",
        b"[tool.firstfault]\nignore = [1]",
        b"[tool.firstfault]\nignores = []",
        b"tool.firstfault = 1",
        b"[tool.firstfault] # \xff",
    ],
)
def test_a_bad_pyproject_gets_one_line(cwd, content):
    (cwd / "pyproject.toml").write_bytes(content)
    result = run(ASKING, cwd=cwd)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert str(cwd / "pyproject.toml") in result.stderr
