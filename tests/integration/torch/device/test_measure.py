"""Scan, norms and clip on the device: in PyTorch's operations, and in the Triton kernel."""

import sys

import pytest
import torch
from integration.torch.device import measuring
from paths import ROOT
from support import execute

from firstfault._numeric.device import measure

# Apart from the other packages, because PyTorch imports Triton wherever it finds it.
TRITON = ROOT / "build" / "triton"


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(measure, "_kernel", False)


@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize("dtype", measure.FLOATS, ids=str)
def test_scan_agrees_with_the_engine(device, dtype):
    measuring.compare_scans(device, dtype)


@pytest.mark.usefixtures("no_triton")
def test_norms_of_mixed_types_keep_their_order(device):
    measuring.compare_norms(device, measure.NARROW)


@pytest.mark.usefixtures("no_triton")
def test_the_clip_does_not_overflow(device):
    measuring.compare_clip(device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_kernel_on_cuda():
    pytest.importorskip("triton")
    measuring.compare_kernel("cuda")


@pytest.mark.skipif(not TRITON.exists(), reason="`make test` installs Triton, on Linux")
@pytest.mark.parametrize("how", ["interpreted", "compiled"])
def test_the_kernel_without_a_gpu(how, tmp_path):
    env = {"PYTHONPATH": str(TRITON), "TRITON_CACHE_DIR": str(tmp_path), "FIRSTFAULT_DEVICE_PATH": "1"}
    env["TRITON_INTERPRET"] = str(int(how == "interpreted"))
    command = [sys.executable, measuring.__file__, "cpu" if how == "interpreted" else "compile"]
    result = execute(command, cwd=tmp_path, env=env, timeout=600)
    assert result.status == 0, result.stderr


def test_the_benchmark_runs(tmp_path):
    result = execute([sys.executable, ROOT / "benchmarks" / "bench_gpu.py", "--tiny"], cwd=tmp_path, timeout=900)
    assert result.status == 0, result.stderr
    assert (result.stdout.count(", watched"), result.stdout.count("scan against sum")) == (4, 2)
