"""Programs that have left a capsule, and replays of it in the tests' own process."""

import contextlib
import io
import json
import re
import runpy
import shutil
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import support
from paths import STORED

from firstfault._cli import main

PIN = 918273645
# As text, because this file is on the program's stack, and the keys of a dictionary literal would count as known.
CONFIG = f"""{{
    "unit": 1.0, "model": {{"shift": 0.0, "key": "hush-nested", "lift": 0.375}}, "pin": {PIN}, "hush-key": 1,
    "db": {{"password": "hush-file"}}, "gains": {{"a": 1.0, "a_more": 1.0, "b": "hush-keyed"}}
}}"""
SECRETS = {"TOKEN": "hush-environment", "PIN": str(PIN)}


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
        (saved,) = [file["path"] for file in self.run.report["saved"] if file["kind"] == "capsule"]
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
    """Return a fixture that runs the program once."""
    return pytest.fixture(
        lambda tmp_path_factory: run(source, tmp_path_factory.mktemp("run"), *options), scope="module"
    )


def run_here(source, home, env=None):
    """Run a script that has its own `watch` blocks, as `__main__` of this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        runpy.run_path(str(home / support.script(source, home)), run_name="__main__")


def replay_in(home, folder):
    """Return the status of `firstfault replay`, and what it said."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.chdir(home)
        patch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
        return main.main(["replay", str(folder)]), said.getvalue()


def replay(faulted, *replacements, folder="out"):
    """Replay after these edits."""
    faulted.edit(*replacements)
    return replay_in(faulted.home, folder)


def released(name, home):
    """Return a file or capsule that the first release wrote, on Python 3.11. Each capsule names objects of ours."""
    shutil.unpack_archive(STORED / "capsules.tar.gz", home)
    return home / name


def check_released(name, home):
    """Check that a capsule of the first release gives its fault, or says which Python its compiled code needs."""
    program = json.loads((released(name, home) / "capsule.json").read_text())["program"]
    status, said = replay_in(home, name)
    if program["by_value"] and sys.version_info[:2] != (3, 11):
        assert status == 2 and "needs Python 3.11" in said, said
    else:
        assert status == 3 and "log made Inf" in said and "\nReproduced.\n" in said, said


def with_secrets(home):
    """Write a config.json into the folder. Every secret, there and in `SECRETS`, is the PIN or contains `hush`."""
    (home / "config.json").write_text(CONFIG)
    return home


def bytes_in(run_folder):
    (capsule,) = run_folder.glob("attempt-*/capsule-*")
    return b"".join(file.read_bytes() for file in capsule.iterdir())


def secrets_in(run_folder):
    data = bytes_in(run_folder)
    return re.findall(rb"(?s).{0,40}hush.{0,12}", data) + [PIN] * (struct.pack("<i", PIN) in data)


def keeps_secrets(source, home, *folders):
    """Check that the script's capsules in these run folders hold no secret, and still give their faults."""
    run_here(source, with_secrets(home), SECRETS)
    for folder in folders:
        assert (found := secrets_in(home / folder)) == [], found
        status, said = replay_in(home, folder)
        assert (status, said.splitlines()[-1]) == (3, "Reproduced."), said
