"""Compares the device's scan, norms and clip with the engine's. Run as a script, it insists on the Triton kernel."""

import math
import sys

import torch

import firstfault
from firstfault import _native
from firstfault._numeric.device import measure

LONG = 2 * 32768 + 5  # two whole chunks of the kernel, and part of one


def samples(dtype):
    limits, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    plain = torch.randn(LONG, generator=generator, dtype=torch.float64).to(dtype)
    spoiled, zeros = plain.clone(), torch.zeros(32768, dtype=dtype)
    spoiled[[40000, 40001, 50000, LONG - 1]] = torch.tensor([-math.inf, math.nan, math.inf, math.nan], dtype=dtype)
    hidden, masked = zeros.clone(), plain[:9].clone()
    hidden[77], masked[3] = math.nan, -math.inf
    extremes = [torch.full((32768,), value, dtype=dtype) for value in (limits.max / 1024, limits.tiny)]
    small = [plain[:0], plain[0], plain[1:8].abs(), masked, spoiled[40001:40002]]
    return [plain, spoiled, zeros, hidden, *extremes, *small, plain[:24].view(2, 3, 4).permute(2, 0, 1)]


def compare_scans(device, dtype):
    for sample in [*samples(dtype), samples(dtype)[1][39000:41000:2]]:
        ours, theirs = firstfault.scan(sample.to(device)), _native.scan(sample)
        for field in ("count", "nan", "inf", "negative_inf", "first_bad", "min", "max"):
            assert repr(getattr(ours, field)) == repr(getattr(theirs, field)), (ours, theirs)
        assert math.isclose(ours.norm, theirs.norm, rel_tol=1e-6), (ours, theirs)


def compare_norms(device, dtypes):
    tensors = [tensor for same in zip(*map(samples, dtypes), strict=True) for tensor in same]
    found = measure.norms([tensor.to(device) for tensor in tensors]).cpu()
    expected = torch.stack([tensor.double().norm() for tensor in tensors])
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


def compare_clip(device):
    parameters = [torch.zeros(size, device=device, requires_grad=True) for size in (3, 32768)]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 1e30)
    norm = firstfault.clip_grad_norm_(parameters, 2.0)
    assert (norm.dtype, norm.device.type) == (torch.float64, device)
    assert math.isclose(norm.item(), 1e30 * math.sqrt(32771), rel_tol=1e-6)
    assert math.isclose(
        torch.cat([parameter.grad for parameter in parameters]).double().norm().item(), 2.0, rel_tol=1e-6
    )


def compile_for_hopper():
    """No GPU is needed to compile for one. A pass keeps up with memory only if it loads 16 bytes at a time."""
    import triton
    from triton.backends.compiler import GPUTarget

    from firstfault._numeric.device import kernel

    def ptx(function, pointers, **constants):
        types = dict(zip(function.arg_names, pointers, strict=False)) | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(function, types, constants)
        return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["ptx"]

    for dtype in (triton.language.float32, triton.language.bfloat16):
        sizes = {"DTYPE": dtype, "ALIGNED": True, "BLOCK": kernel.BLOCK, "CHUNK": kernel.CHUNK}
        assert "ld.global.v4.b32" in ptx(kernel.scan_chunks, ["*i64"] * 4 + ["*fp64"], **sizes)
    assert "sqrt.rn.f64" in ptx(kernel.sum_chunks, ["*fp64", "*i64", "*fp64"], BLOCK=kernel.BLOCK)


def compare_kernel(device):
    from firstfault._numeric.device import kernel

    assert kernel.scan([torch.ones(5, device=device)]).tolist() == [[0, 0, 0, math.inf, 1, 1, *[math.sqrt(5)] * 2]]
    for dtype in measure.NARROW:
        compare_scans(device, dtype)
    compare_norms(device, measure.NARROW[:2])
    compare_clip(device)
    assert measure._kernel is kernel, "it fell back on PyTorch's operations"


if __name__ == "__main__":
    compile_for_hopper() if sys.argv[1] == "compile" else compare_kernel(sys.argv[1])
