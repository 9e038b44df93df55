"""`firstfault.scan` of 256 MB on one thread, against a plain read and `torch.isfinite(x).all()`."""

import ctypes
import time

import torch
from timing import Targets, alternate

import firstfault
from firstfault import _native

BYTES = 256_000_000
ABSENT_BYTE = 0xFF

memchr = ctypes.CDLL(None).memchr
memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
memchr.restype = ctypes.c_void_p


def normal_values(dtype: torch.dtype) -> torch.Tensor:
    block = torch.randn(1_000_000 // dtype.itemsize).to(dtype)
    block.view(torch.uint8).clamp_(max=ABSENT_BYTE - 1)
    return block.repeat(BYTES // block.nbytes)


def measure(dtype: torch.dtype, targets: Targets) -> None:
    name = str(dtype).removeprefix("torch.")
    values = normal_values(dtype)
    words = values.view(torch.float32)
    # The plain read is whichever of two is faster here: the C library's search for a byte, or PyTorch's sum.
    reads = {"memchr": lambda: memchr(values.data_ptr(), ABSENT_BYTE, BYTES), "sum": words.sum}
    scan = {"scan": lambda: firstfault.scan(values, threads=1)}
    if reads["memchr"]() is not None or scan["scan"]().bad:
        raise SystemExit("the values are not what this benchmark needs")

    times = alternate(scan | reads, clock=time.thread_time)
    read = min(reads, key=times.median)
    share = 100 * times.ratio(read, "scan")
    speed = {side: BYTES / times.median(side) / 1e9 for side in times.seconds}
    targets.show(name, f"{speed['scan']:.1f} GB/s; a plain read ({read}) {speed[read]:.1f} GB/s")
    if dtype != torch.float64:
        targets.at_least(f"{name}, share of a plain read's speed", share, 95 if dtype == torch.float32 else 80, "%")
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        times = alternate(scan | {"isfinite": lambda: torch.isfinite(values).all()}, rounds=7, clock=time.thread_time)
        targets.at_least(f"{name}, against torch.isfinite(x).all()", times.ratio("isfinite", "scan"), 20)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"scan of 256 MB, one thread, {_native.active_isa()}")
    targets = Targets()
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2):
        measure(dtype, targets)
    targets.finish()


if __name__ == "__main__":
    main()
