"""Follows docs/data-owner.md, command by command, with a real Flower app."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from federating import isolated, needs_flower
from paths import ROOT
from support import line_of

pytestmark = needs_flower
APP = Path(__file__).with_name("clinic")
GUIDE = ROOT / "docs/data-owner.md"


def computer(folder, samples):
    """A copy of the app, and a way to type a line there. Each has a home of its own, and so its own pseudonyms."""
    shutil.copytree(APP, folder / "app")
    np.save(folder / "table.npy", np.random.default_rng(0).random((samples, 5), np.float32))
    env = {"CLINIC_TABLE": str(folder / "table.npy"), "XDG_STATE_HOME": str(folder / "state")}
    return folder / "app", lambda line: isolated(*shlex.split(line), cwd=folder / "app", env=env)


def test_two_shared_reports_give_the_cause_and_the_setting(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    run_real, hide_more, run_synthetic, compare = "".join(blocks).splitlines()
    # A round is 60 steps or 10 million, so no load on the machine brings either near the limit of 4 s.
    owners, owner = computer(tmp_path / "owner", 2_000_000)
    authors, author = computer(tmp_path / "author", 12)

    real = owner(run_real)
    assert real.status == 3, real.stderr
    assert "A participant ran out of time" in (owners / "my-run/share.html").read_text()
    synthetic = author(run_synthetic)
    assert synthetic.status == 0, synthetic.stderr

    for tighten in (False, True):
        assert not tighten or owner(hide_more).status == 0
        (authors / "from-owner").mkdir(exist_ok=True)
        for name in ("share.html", "share.json"):
            shutil.copy(owners / "my-run" / name, authors / "from-owner")
        result = author(compare)
        assert (result.status, result.stderr) == (0, "")
        headline, *details = result.stdout.partition("\n\n")[0].splitlines()
        said = dict(re.fullmatch(r" +=\s(\w+): +(.*)", line).groups() for line in details)
        assert re.fullmatch(
            r"round 1: in A the client answered after [\d.]+ m?s; "
            r"in B it was still training when the server stopped waiting at 4 s",
            headline,
        )
        assert "the dataset has 10 to 99 samples in A and 1,000,000 to 9,999,999 in B" in said["cause"]
        assert "the timeout of Strategy.start" in said["fix"]
        assert said["where"] == f"clinic/server_app.py:{line_of(APP / 'clinic/server_app.py', 'timeout=4')}"
        assert re.search(r"The same in both: .*the versions", result.stdout)
