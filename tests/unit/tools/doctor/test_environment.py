"""The advice, from facts such as other machines would give."""

import pytest

from firstfault._tools.doctor import environment
from firstfault._tools.doctor.child import skip_reason
from firstfault._tools.doctor.environment import Cuda

OLD_BUILD = ["sm_50", "sm_70", "sm_80", "sm_86", "sm_90"]


def causes(problems):
    return " ".join(f"{problem.code} {problem.cause}" for problem in problems)


def check(problems, expected):
    said = causes(problems)
    assert expected in said if expected else not said


@pytest.mark.parametrize(
    ("architectures", "capability", "expected"),
    [
        (OLD_BUILD, (9, 0), None),
        (OLD_BUILD, (8, 9), None),
        (OLD_BUILD, (), None),
        ([], (12, 0), None),
        (["gfx90a"], (9, 0), None),
        (["sm_60", "compute_90"], (9, 0), None),
        (["sm_100", "sm_120"], (12, 1), None),
        (["sm_90a"], (9, 0), None),
        (["sm_80", "sm_90"], (6, 1), None),
        (OLD_BUILD, (12, 0), "None of its kernels can run"),
        (["sm_100a"], (10, 3), "None of its kernels can run"),
        ([*OLD_BUILD, "compute_90a"], (10, 0), "None of its kernels can run"),
        ([*OLD_BUILD, "compute_90"], (12, 0), "from PTX"),
    ],
)
def test_a_gpu_newer_than_the_build(architectures, capability, expected):
    check(environment.gpu_too_new(Cuda((12, 4), architectures=architectures, capability=capability)), expected)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, None),
        ({"driver": (12, 0), "runtimes": [(12, 8)], "cudnns": [(9, 10)]}, None),
        ({"driver": (13, 0), "runtimes": [(11, 8), (12, 4)], "cudnns": [(8, 9), (9, 3)]}, None),
        ({"driver": (11, 8)}, "driver runs only CUDA 11.8"),
        ({"runtimes": [(13, 0)]}, "has loaded CUDA 13.0"),
        ({"cudnns": [(9, 1)]}, "built for cuDNN 9.3, and has loaded cuDNN 9.1"),
        ({"cudnns": [(10, 0)]}, "has loaded cuDNN 10.0"),
    ],
)
def test_cuda_and_cudnn_versions(facts, expected):
    check(environment.cuda_mismatches(Cuda((12, 4), cudnn_built=(9, 3), **facts)), expected)


def test_version_numbers_are_decoded():
    assert [environment.cuda_version(number) for number in (12040, 11080, 0)] == [(12, 4), (11, 8), ()]
    assert [environment.cudnn_version(number) for number in (8907, 90100, 91002, 0)] == [(8, 9), (9, 1), (9, 10), ()]


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("numpy>=1.26", None),
        ("numpy", None),
        ("numpydoc<1", None),
        ('numpy<2; extra == "tests"', None),
        ('numpy<2; python_version < "3"', None),
        ("not a requirement", None),
        ('numpy<2.0.0; python_version >= "3"', "tensorflow needs numpy<2.0.0, and NumPy 2.1.0 is installed"),
    ],
)
def test_the_numpy_that_a_package_asks_for(requirement, expected):
    check(environment.numpy_mismatches("2.1.0", {"tensorflow": [requirement]}), expected)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("A module that was compiled using NumPy 1.x cannot be run in NumPy 2.0.0", "FF1206"),
        ("OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.", "FF1207"),
        ("This TensorFlow binary is optimized to use available CPU instructions", None),
    ],
)
def test_what_libraries_print(output, expected):
    check(environment.complaints(output), expected)


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        (["/a/libiomp5.so", "/a/libomptarget.so", "/a/libc.so.6"], None),
        (["/torch/libgomp.so.1", "/sklearn/libgomp-a34b3233.so.1.0.0"], None),
        (["/torch/libgomp.so.1", "/conda/libiomp5.so"], "2 OpenMP runtimes"),
        (["/a/libomp.so", "/b/libomp.so.5"], "2 OpenMP runtimes"),
    ],
)
def test_openmp_runtimes(libraries, expected):
    check(environment.duplicate_openmp(libraries), expected)


@pytest.mark.parametrize(("free", "expected"), [(None, None), (8 << 30, None), (64 << 20, "64 MiB"), (0, "0 MiB")])
def test_shared_memory(free, expected):
    check(environment.little_shared_memory(free), expected)


@pytest.mark.parametrize(
    ("error", "precision", "excused"),
    [
        (RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED when calling cublasGemmEx"), "bfloat16", True),
        (RuntimeError("Could not find device for node: Conv2D"), "bfloat16", True),
        (RuntimeError("CUDA out of memory"), "float32", True),
        (NotImplementedError(), "float32", True),
        (RuntimeError("unable to find an engine to execute this computation"), "float32", False),
        (RuntimeError("UNIMPLEMENTED: DNN library is not found"), "float16", False),
        (RuntimeError("the provided PTX was compiled with an unsupported toolchain"), "float16", False),
        (RuntimeError("an illegal memory access was encountered"), "bfloat16", False),
    ],
)
def test_what_a_device_lacks_is_told_from_what_is_broken(error, precision, excused):
    assert (skip_reason(error, precision) is not None) == excused
