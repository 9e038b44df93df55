"""Errors of the device itself. On the CPU they are raised by hand, with PyTorch's own types and words."""

import gc
import math
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from support import read_report, script
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from verdicts import check
from watched import Net, batches, outcome, report_of, table, train

from firstfault._numeric.device import cuda

ASSERT = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"
AcceleratorError = getattr(torch, "AcceleratorError", RuntimeError)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Failing(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error, self.calls = error, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 4:
            raise self.error
        return x


def loader():
    return DataLoader(Subset(table(), range(8, 64)), 4)


def test_running_out_of_memory_names_what_was_in_flight(switch):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")
    fault = report_of(lambda: train(Net(Failing(error)), loader()))["fault"]
    check(fault, code="FF0911", kind="crash", step=3, phase="forward", module="body.1", line="raise self.error")
    check(fault, sample=None, confidence="observed", context={"epoch": 0})
    assert (fault["in_flight"]["dataset"], fault["in_flight"]["batch"]) == ("TensorDataset", [20, 21, 22, 23])
    assert "20.00 GiB" in fault["cause"]


@pytest.mark.parametrize("blocking", [False, True])
def test_an_assert_is_exact_only_if_launches_block(switch, blocking, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", str(int(blocking)))
    fault = report_of(lambda: train(Net(Failing(AcceleratorError(ASSERT))), loader()))["fault"]
    check(fault, code="FF0912", step=3, module="body.1", confidence="observed" if blocking else "inferred")
    assert fault["in_flight"]["batch"] == [20, 21, 22, 23]
    assert ("16, 17, 18, 19 of TensorDataset (step 2)" in fault["sample_test"]) != blocking


def test_an_assert_that_reaches_our_own_wait_first_is_still_the_programs(switch, monkeypatch):
    fail = mock.Mock(side_effect=AcceleratorError(ASSERT))

    def data():
        for step, batch in enumerate(loader()):
            if step == 3:
                monkeypatch.setattr(cuda.Download, "wait", fail)
            yield batch if step < 4 else fail()

    check(report_of(lambda: train(Net(), data()))["fault"], code="FF0912", step=3, line="optimizer.step()")


def test_a_program_that_recovers_from_running_out_of_memory_is_healthy(switch):
    def program():
        model = Net(Failing(torch.OutOfMemoryError("CUDA out of memory.")))
        try:
            train(model, loader())
        except torch.OutOfMemoryError:
            train(model, loader())

    assert outcome(program)[1]["verdict"] == "healthy"


def test_an_earlier_nan_comes_before_the_error(switch):
    error = torch.OutOfMemoryError("CUDA out of memory.")
    optimizer = torch.optim.SGD((model := Net(Failing(error))).parameters(), fused=True)
    report = report_of(lambda: train(model, DataLoader(table(r10=-1.0), 4), optimizer))
    check(report["fault"], op="log", step=2, sample=10)


def test_no_batch_is_freed_once_the_device_has_failed(switch):
    """To free a pinned one would abort the process."""
    given = []

    def data():
        for x, y in batches():
            given.append(weakref.ref(x := torch.tensor(x.tolist())))
            yield x, y

    report_of(lambda: train(Net(Failing(AcceleratorError(ASSERT))), data()))
    gc.collect()
    assert given[2]() is not None


def bce(probabilities, monkeypatch, loss=F.binary_cross_entropy):
    """On CUDA its test of the range is a device-side assert, after which nothing can be asked of the device."""
    try:
        return loss(probabilities, torch.ones_like(probabilities))
    except RuntimeError:
        for name in ("Download.wait", "Download.has_arrived", "record_event"):
            monkeypatch.setattr(f"{cuda.__name__}.{name}", mock.Mock(side_effect=AcceleratorError(ASSERT)))
        raise AcceleratorError(ASSERT) from None


def classify(monkeypatch, *, fused=None, singular=-1, infinite_rate=-1, data=None, loss=F.binary_cross_entropy):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for step, (x, _) in enumerate(data or batches()):
        penalty = (model.head.weight * (step != singular)).square().sum().sqrt()
        optimizer.zero_grad()
        (bce(model(x).sigmoid(), monkeypatch, loss) + penalty).backward()
        optimizer.param_groups[0]["lr"] = math.inf if step == infinite_rate else 0.001
        optimizer.step()


@pytest.mark.parametrize("fused", [None, True])
def test_a_nan_gradient_never_reaches_the_weights_and_so_fails_no_assert(switch, fused, monkeypatch):
    fault = report_of(lambda: classify(monkeypatch, fused=fused, singular=3))["fault"]
    check(fault, op="sqrt", phase="backward", step=3, weights_intact=True)


@pytest.mark.parametrize("fused", [None, True])
def test_weights_that_fail_an_assert_are_reported_from_what_had_reached_the_host(switch, fused, monkeypatch):
    fault = report_of(lambda: classify(monkeypatch, fused=fused, infinite_rate=3))["fault"]
    check(fault, code="FF0002", step=3, phase="optimizer", line="optimizer.step()", tensor="body.0.weight")
    assert "device-side assert" in fault["cause"]
    assert ("labels" in fault["fix"], fault["weights_intact"]) == (False, False)


@pytest.mark.parametrize("loss", [F.binary_cross_entropy, nn.BCELoss()], ids=["binary_cross_entropy", "BCELoss"])
def test_a_nan_that_fails_an_assert_in_its_own_step_is_reported(switch, loss, monkeypatch, request):
    fault = report_of(lambda: classify(monkeypatch, data=batches(r27=-1.0), loss=loss))["fault"]
    check(fault, code="FF0002", kind="nan", step=3, line="loss(probabilities")
    assert fault["cause"].startswith(f"{request.node.callspec.id} was given NaN")
    assert "FIRSTFAULT_DEVICE_WAIT=1" in fault["fix"]


def test_the_advice_for_such_a_nan_gives_its_origin(switch, monkeypatch):
    monkeypatch.setenv("FIRSTFAULT_DEVICE_WAIT", "1")
    fault = report_of(lambda: classify(monkeypatch, data=DataLoader(table(r27=-1.0), 8)))["fault"]
    check(fault, op="log", step=3, sample=27)
    assert "device-side assert" in fault["notes"][0]


def test_an_assert_after_a_nan_output_names_that_output(switch, monkeypatch):
    class Scoring(nn.Module):
        def forward(self, logits):
            return bce(logits.sigmoid(), monkeypatch)

    def program():
        model, score = Net(), Scoring()
        with torch.no_grad():
            for x, _ in batches(r27=-1.0):
                score(model(x))

    fault = report_of(program)["fault"]
    assert (fault["code"], "held NaN just before" in fault["fix"], "labels" in fault["fix"]) == ("FF0912", True, False)


REAL = """
    import sys, torch
    ids = torch.arange(64) % 10
    ids[21] = 10 if sys.argv[1] == "assert" else 0
    class Model(torch.nn.Sequential):
        def forward(self, x, step):
            if step == 5 and sys.argv[1] == "memory":
                torch.empty(1 << 50, device="cuda")
            return super().forward(x)
    model = Model(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(ids, 4)):
        optimizer.zero_grad()
        loss = model(x.cuda(), step).sum()
        loss.backward()
        optimizer.step()
        loss.item()
"""


@needs_cuda
@pytest.mark.parametrize("what", ["assert", "memory"])
def test_a_real_failure_on_cuda(what, tmp_path):
    command = [sys.executable, "-m", "firstfault", "run", "--out", "out", script(REAL, tmp_path), what]
    assert subprocess.call(command, cwd=tmp_path) == 3
    fault = read_report(tmp_path / "out")["fault"]
    if what == "assert":
        check(fault, code="FF1301", step=5, sample=21, op="embedding")
    else:
        assert (fault["code"], fault["step"], fault["in_flight"]["batch"]) == ("FF0911", 5, [20, 21, 22, 23])


REAL_NAN = """
    import torch
    x = 1 + torch.rand(64, 4)
    x[21] = -1
    model = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(x, 4):
        optimizer.zero_grad()
        probabilities = model(batch.cuda().log()).sigmoid()
        torch.nn.functional.binary_cross_entropy(probabilities, torch.ones_like(probabilities)).backward()
        optimizer.step()
"""


@needs_cuda
@pytest.mark.parametrize(("waits", "op"), [("0", None), ("1", "log")])
def test_a_real_assert_on_nan_on_cuda(waits, op, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRSTFAULT_DEVICE_WAIT", waits)
    command = [sys.executable, "-m", "firstfault", "run", "--out", "out", script(REAL_NAN, tmp_path)]
    assert subprocess.call(command, cwd=tmp_path) == 3
    check(read_report(tmp_path / "out")["fault"], kind="nan", step=5, op=op)
