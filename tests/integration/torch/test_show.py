"""Each sort of fault that blames a sample leaves it for `firstfault show`."""

import sys
from pathlib import Path

import offline
import pytest
import support
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from verdicts import stopped_report
from watched import Net, outcome, table, train

import firstfault
from firstfault._cli import main


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        main.main(list(map(str, words)))
        return capsys.readouterr().out

    return command


def classify(bad_label=57):
    labels = torch.arange(64) % 4
    labels[13] = bad_label
    loader = DataLoader(TensorDataset(table().tensors[0], labels), 8)
    train(nn.Linear(4, 4), loader, loss=nn.functional.cross_entropy)


def test_a_nan_gives_the_sample_of_the_underlying_dataset(command, tmp_path):
    loader = DataLoader(Subset(table(r13=float("nan")), range(63, -1, -1)), 8)
    stopped_report(lambda: train(Net(), loader), tmp_path)
    output = command("show", tmp_path)
    assert output.startswith("sample 13 of TensorDataset\n  fault:   FF0501")
    assert "bad: 1 of 4 values is NaN, at [0]" in output


def test_each_skipped_step_gives_its_own(command, tmp_path):
    with firstfault.watch("skip", tmp_path):
        train(Net(), DataLoader(table(r13=-3.5, r40=-7.25), 8))
    first, second = command("show", tmp_path, "--all").split("sample 40 of TensorDataset\n  skip:")
    assert "    -3.5 " in first and "    -7.25 " in second


def test_a_finding_gives_its_sample(command, tmp_path):
    model = Net()
    with firstfault.watch(out=tmp_path) as watch:
        train(model, DataLoader(table(), 8))
        with torch.no_grad():
            losses = [nn.functional.mse_loss(model(x), y).item() for x, y in DataLoader(table(r21=-2.0), 8)]
    assert (watch.report["verdict"], len(losses)) == ("suspect", 8)
    assert command("show", tmp_path).startswith("sample 21 of TensorDataset\n  finding: FF0102")
    assert "The sample 21 of TensorDataset" in command("report", tmp_path, "--format", "html")


def test_the_run_around_a_block_has_its_sample_too(command, tmp_path):
    with firstfault.watch("warn", tmp_path):
        outcome(lambda: train(Net(), DataLoader(table(r13=-3.5), 8)), on_fault="warn")
    assert "    -3.5 " in command("show", tmp_path)


def test_an_exception_notifies_and_is_worded_in_a_comparison(command, tmp_path):
    stopped_report(classify, tmp_path / "bad", notify=f"echo > {tmp_path / 'told'}")
    assert (tmp_path / "told").read_text().strip() == str(tmp_path / "bad")
    assert "    57\n    ^^\n    bad: label 57 is outside the valid range, 0 to 3" in command("show", tmp_path / "bad")
    with firstfault.watch(out=tmp_path / "good"):
        classify(bad_label=1)
    compared = command("compare", tmp_path / "good", tmp_path / "bad")
    assert "cross_entropy raised IndexError at step 1, because of one sample" in compared


RANKS = """
import torch
import torch._dynamo  # or DDP would import it, and keep the other rank waiting
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.distributed.init_process_group("gloo")
labels = torch.arange(64) % 4
labels[21] = 57
data = TensorDataset(torch.rand(64, 3), labels)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.skipif(not offline.is_available(), reason="needs a network namespace, for ports of its own")
def test_an_exception_on_one_rank_is_one_fault_with_that_ranks_sample(command, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = [*support.FIRSTFAULT, "run", "--out", "out", "--notify", "echo > told", "--"]
    words = offline.wrapped([*run, *torchrun, str(support.script(RANKS, tmp_path))])
    result = support.execute(words, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=400)
    fault, report = result.fault, result.report
    assert (result.status, report["verdict"], fault["rank"], fault["sample"]) == (3, "fault", 1, 21), result.stderr
    assert (report["stopped_by"], report["warnings"], result.stderr.count("fault[FF")) == (None, [], 1)
    assert "firstfault show out\n" in result.stderr and Path(tmp_path, "told").exists()
    output = command("show", tmp_path / "out", "--all")
    assert output.count("sample 21 of") == 1 and "rank=1" in output and "label 57" in output
