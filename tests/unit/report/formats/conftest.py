"""Real runs of each sort, made once, and the browser that their pages are read in."""

import contextlib
import copy
import itertools
import tarfile

import browsing
import pytest
import torch
from paths import STORED
from support import FIRSTFAULT, run, script, started
from torch import nn
from watched import outcome, report_of

import firstfault
from firstfault._report import loading

CRASH = "import ctypes\ndef read():\n    return ctypes.string_at(0)\nread()\n"
HANG = "import ctypes, time\nwhile True:\n    time.sleep(1)\n"


def train(steps=40, blank=(), jump=None):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        x = torch.rand(8, 4) * (step not in blank)
        if step == jump:
            optimizer.param_groups[0]["lr"] = 1.5
        optimizer.zero_grad()
        (model(x / x.sum(1, keepdim=True)) - 1).square().mean().backward()
        optimizer.step()


def federation(clients, rounds, trouble):
    """`trouble` gives a status to some pairs of round and client."""

    def turn(round, client):
        status = trouble.get((round, client), "answered")
        seconds = 60.0 if status == "late" else 10.0 + (client * 7 + round * 3) % 30
        return {"node": str(client), "client": f"site-{client}", "status": status, "seconds": seconds}

    heading = {"stage": "train", "limit": 60.0, "asked": clients, "answered": clients, "outcome": "aggregated"}
    entries = [
        {"round": round, **heading, "clients": [turn(round, client) for client in range(clients)]}
        for round in range(1, rounds + 1)
    ]
    return {"server": "finished", "messages": 0, "rounds": entries}


class Runs:
    """Each method gives the report of one."""

    federation = staticmethod(federation)

    def __init__(self, folder):
        self.folder, self._made = folder, {}

    def __getitem__(self, name):
        if name not in self._made:
            (self.folder / name).mkdir(exist_ok=True)
            self._made[name] = getattr(self, name)(self.folder / name)
        return copy.deepcopy(self._made[name])

    def nan(self, folder):
        return report_of(lambda: train(blank=[30]), out=folder / "out")

    def late_nan(self, folder):
        return report_of(lambda: train(700, blank=[650]), capsule_limit=0)

    def divergence(self, folder):
        return report_of(lambda: train(200, jump=60), capsule_limit=0)

    def skips(self, folder):
        return report_of(lambda: train(blank=[5, 9, 20]), on_fault="skip", max_skips=2)

    def warned(self, folder):
        return outcome(lambda: train(blank=[30]), on_fault="warn", capsule_limit=0)[1]

    def healthy(self, folder):
        return outcome(train)[1]

    def unwatched(self, folder):
        return outcome(lambda: None)[1]

    def error(self, folder):
        with contextlib.suppress(KeyError), firstfault.watch(out=folder) as watch:
            raise KeyError
        return watch.report

    def private(self, folder):
        return report_of(lambda: train(blank=[30]), private=True, strict=True)

    def crash(self, folder):
        return run(CRASH, cwd=folder).report

    def hang(self, folder):
        return run(HANG, "--hang-after", "2", "--grace", "0", cwd=folder).report

    def killed(self, folder):
        with started(
            [*FIRSTFAULT, "run", "--out", "out", script("print(flush=True); input()", folder)], cwd=folder
        ) as job:
            job.stdout.readline()
        return loading.load(str(folder / "out"))

    def deployment(self, folder):
        with tarfile.open(STORED / "ledgers.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        return loading.salvage(*(str(folder / host) for host in ("server", "site-0", "site-1")))[0]

    def rounds(self, folder):
        trouble = {(3, 1): "late", (5, 2): "rejected", (8, 0): "died"}
        return {**self["healthy"], "federation": federation(4, 8, trouble)}


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def browse(tmp_path_factory):
    """Opens the text of a page, and gives the tab."""
    if browsing.CHROMIUM is None:
        pytest.skip("needs Chromium: tests/unit/report/formats/chromium.sh installs it")
    folder, numbers = tmp_path_factory.mktemp("browser"), itertools.count()

    def show(text, **options):
        path = folder / f"{next(numbers)}.html"
        path.write_text(text, encoding="ascii")
        return tab.open(path, **options)

    with browsing.browser(folder) as tab:
        yield show
