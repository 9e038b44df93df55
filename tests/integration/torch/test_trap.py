"""`run --trap`, on an extension that makes harmless NaNs all the time, and a harmful one when it is told to."""

import platform
import subprocess
import sys

import pytest
from support import line_of, plain, run

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no traps here")

EXTENSION = """
#include <cmath>
#include <csignal>
#include <thread>
namespace sim {
[[gnu::noinline]] float ratio_or_zero(float a, float b) {
  volatile float ratio = a / b;
  return std::isnan(ratio) ? 0 : ratio;
}
[[gnu::noinline]] float decibels(float power) {
  return 10 * std::log10(power);
}
}
extern "C" void features(float power, float zero, float* out) {
  out[0] = sim::ratio_or_zero(zero, zero);
  out[1] = sim::decibels(power);
}
extern "C" float missing(float zero) { return zero / zero; }
extern "C" void quiet_thread(float zero) {
  std::thread([zero] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    sim::ratio_or_zero(zero, zero);
  }).join();
}
"""
PROGRAM = """
    import ctypes, faulthandler, hashlib, sys, threading
    import numpy as np, torch
    from ctypes import c_float, c_void_p

    library, case = ctypes.CDLL(sys.argv[1]), sys.argv[2]
    library.missing.restype = c_float
    faulthandler.enable()

    def features(power):
        out = np.zeros(2, np.float32)
        library.features(c_float(power), c_float(0), c_void_p(out.ctypes.data))
        return out

    class Signals(torch.utils.data.Dataset):
        def __len__(self):
            return 32
        def __getitem__(self, index):
            x = features(-1 if (case, index) == ("sample", 21) else index + 1)
            return x + np.float32("nan" if (case, index) == ("stored", 21) else 0)

    class Model(torch.nn.Linear):
        def forward(self, x, power):
            return super().forward(x + torch.from_numpy(features(power)))

    torch.manual_seed(0)
    model = Model(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    loader = torch.utils.data.DataLoader(Signals(), 4, num_workers=2, multiprocessing_context="fork")
    for step, x in enumerate(loader):
        shift = features(-1 if (case, step) == ("loop", 3) else 1)
        loss = model(x + torch.from_numpy(shift), -1 if (case, step) == ("model", 3) else 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    library.quiet_thread(c_float(0))
    thread = threading.Thread(target=features, args=(-1,))
    thread.start()
    thread.join()
    gaps = np.array([library.missing(c_float(0)), *features(-1)]) + np.zeros(3) / np.zeros(3)[::-1]
    print(hashlib.sha256(model.weight.detach().numpy().tobytes() + gaps.tobytes()).hexdigest())
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    (folder / "sim.cpp").write_text(EXTENSION.lstrip("\n"))
    subprocess.run(["c++", "-O2", "-g", "-shared", "-fPIC", "sim.cpp", "-o", "libsim.so"], cwd=folder, check=True)
    return str(folder / "libsim.so")


def test_a_healthy_run_is_the_same_to_the_bit(library, tmp_path):
    alone = plain(PROGRAM, cwd=tmp_path, args=[library, "healthy"])
    trapped = run(PROGRAM, "--trap", cwd=tmp_path, args=[library, "healthy"])
    assert (trapped.status, trapped.stdout, trapped.report["verdict"]) == (0, alone.stdout, "healthy"), trapped.stderr
    assert "invalid value encountered in divide" in trapped.stderr  # NumPy still sees the processor's flag
    assert len(list(tmp_path.glob("out/attempt-1/traps-*"))) == 3  # the program and both workers


@pytest.mark.parametrize(
    ("case", "step", "sample", "confidence"),
    [("sample", 5, 21, "reproduced"), ("model", 3, None, "reproduced"), ("loop", 3, None, "inferred")],
)
def test_the_line_whose_nan_reaches_the_model_is_blamed(library, tmp_path, case, step, sample, confidence):
    fault = run(PROGRAM, "--trap", cwd=tmp_path, args=[library, case]).fault
    assert (fault["code"], fault["step"], fault["sample"], fault["confidence"]) == ("FF1001", step, sample, confidence)
    assert fault["native_function"].startswith("sim::decibels")
    assert f"sim.cpp:{line_of(EXTENSION, 'log10')} calls a math function outside its domain" in fault["cause"]


def test_harmless_nans_are_not_blamed_for_another(library, tmp_path):
    fault = run(PROGRAM, "--trap", cwd=tmp_path, args=[library, "stored"]).fault
    assert (fault["code"], fault["sample"], fault["native_function"]) == ("FF0501", 21, None)
    assert not any("native" in note for note in fault["notes"])
