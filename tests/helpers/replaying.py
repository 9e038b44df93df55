"""Programs that have left a capsule, and replays of it in the tests' own process."""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import support

from firstfault._cli import main


@dataclass
class Faulted:
    source: str
    home: Path
    run: support.Result

    @property
    def fault(self):
        return self.run.fault

    @property
    def diagnostic(self):
        return self.run.stderr[self.run.stderr.index("fault[") :].partition("\n\n")[0]

    @property
    def capsule(self):
        (saved,) = [each["path"] for each in self.run.report["saved"] if each["kind"] == "capsule"]
        return self.home / saved

    @property
    def size(self):
        return sum(file.stat().st_size for file in self.capsule.iterdir())

    def edit(self, *replacements):
        source = self.source
        for old, new in replacements:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        support.script(source, self.home)


def run(source, home, *options, **settings):
    result = support.run(source, *options, cwd=home, **settings)
    assert result.fault and "To reproduce: firstfault replay out" in result.stderr, result.stderr
    return Faulted(source, home, result)


def faulted(source, *options):
    """A fixture that runs the program once."""
    return pytest.fixture(
        lambda tmp_path_factory: run(source, tmp_path_factory.mktemp("run"), *options), scope="module"
    )


def replay(faulted, *replacements):
    """Its status and what it said, after these edits."""
    faulted.edit(*replacements)
    before = os.getcwd()
    os.chdir(faulted.home)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return main.main(["replay", "out"]), said.getvalue()
    finally:
        os.chdir(before)
