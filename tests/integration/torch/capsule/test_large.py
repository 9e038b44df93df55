"""Large weights are written once, and the last good weights leave out those that never changed."""

import shutil

import pytest
import replaying
import support
import torch
from replaying import faulted

MODEL = """
import sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(*[nn.Linear(1024, 1024, bias=False) for _ in range(4)])
        self.adapter, self.norm = nn.Linear(1024, 1024 if TRAINS_ALL else 4, bias=False), nn.BatchNorm1d(1024)
        self.base.requires_grad_(TRAINS_ALL)
        self.base[3].weight = self.base[2].weight

    def forward(self, x):
        self.norm(x)
        return self.adapter(self.base(x)).norm(dim=1).log().mean()

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
"""
LOOP = """
for step in range(3):
    x = torch.rand(4, 1024)
    if step == 2:
        torch.save(model.state_dict(), "expected.pt")
        x[1] = 0
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
    EXTRA
"""
WEIGHT = 4 << 20


def program(trains_all, extra="pass", model=MODEL):
    return model.replace("TRAINS_ALL", str(trains_all)) + LOOP.replace("EXTRA", extra)


whole = faulted(program(True))
adapted = faulted(program(False, "model.base[0].weight.data[700, 700] += 1"))


def last_good(run):
    (saved,) = [file for file in run.run.report["saved"] if file["kind"] == "checkpoint"]
    return run.home / saved["path"], saved["lines"]


def assert_restores(run, trains_all, monkeypatch):
    monkeypatch.chdir(run.home)
    exec(MODEL.replace("TRAINS_ALL", str(trains_all)) + "\n".join(last_good(run)[1]), scope := {})
    torch.testing.assert_close(scope["model"].state_dict(), torch.load("expected.pt"), rtol=0, atol=0)
    assert max(state["step"] for state in scope["optimizer"].state.values()) == 2


def test_the_capsule_and_the_last_good_weights_share_one_file(whole, monkeypatch):
    assert (whole.capsule / "weights.pt").samefile(last_good(whole)[0])
    assert (whole.capsule / "tensors.safetensors").stat().st_size < WEIGHT / 10
    assert_restores(whole, True, monkeypatch)


def test_such_a_capsule_replays_alone_and_knows_when_it_is_damaged(whole, tmp_path):
    shutil.copytree(whole.capsule, tmp_path / "capsule")
    result = support.firstfault("replay", "capsule", cwd=tmp_path)
    assert result.status == 3 and f"fault[{whole.fault['code']}]" in result.stdout + result.stderr
    torch.save({}, tmp_path / "capsule/weights.pt")
    result = support.firstfault("replay", "capsule", cwd=tmp_path)
    assert result.status == 2 and "weights.pt is damaged" in result.stderr


def test_frozen_weights_are_left_out_unless_they_were_written_by_hand(adapted, monkeypatch):
    path, lines = last_good(adapted)
    saved = torch.load(path)
    assert saved["left out"] == {"model": ["base.1.weight", "base.2.weight", "base.3.weight"]}
    assert WEIGHT < path.stat().st_size < 1.1 * WEIGHT and "without the frozen weights" in lines[1]
    assert_restores(adapted, False, monkeypatch)


def test_the_capsule_has_the_frozen_weights(adapted):
    assert 3 * WEIGHT < adapted.size < 3.1 * WEIGHT
    assert support.firstfault("replay", "out", cwd=adapted.home).status == 3


def test_weights_that_trained_before_they_were_frozen_are_kept(tmp_path, monkeypatch):
    assert_restores(replaying.run(program(True, "model.base.requires_grad_(False)"), tmp_path), True, monkeypatch)


@pytest.mark.parametrize(
    "model",
    [
        MODEL.replace("    def forward", "    def get_extra_state(self):\n        return 'hush'\n\n    def forward"),
        MODEL + "import os\ndef link(*paths): raise PermissionError\nos.link = link\n",
    ],
    ids=["extra state", "no links"],
)
def test_a_capsule_that_cannot_link_has_its_own_weights(tmp_path, model):
    run = replaying.run(program(True, model=model), tmp_path)
    assert not (run.capsule / "weights.pt").exists() and 4 * WEIGHT < run.size < 4.1 * WEIGHT
