"""Gathers the facts for `environment`. Whatever cannot be read is left unknown."""

from __future__ import annotations

import contextlib
import ctypes
import os
from importlib import metadata

from firstfault._tools.doctor.environment import Cuda, cuda_version, cudnn_version

_DISTRIBUTIONS = {"jax": ("jax", "jaxlib"), "tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly")}


def free_shared_memory() -> int | None:
    """Return the free bytes of /dev/shm, or None if it has no limit."""
    try:
        usage = os.statvfs("/dev/shm")
    except OSError:
        return None
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else None  # one without a limit has no blocks


def requirements(framework: str) -> dict[str, list[str]]:
    """Return what each installed distribution of a framework says that it requires."""
    found = {}
    for name in _DISTRIBUTIONS.get(framework, (framework,)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.requires(name) or []
    return found


def add_loaded_versions(cuda: Cuda, libraries: list[str]) -> None:
    """Ask the driver, and each loaded CUDA runtime and cuDNN, for its version."""

    def asked(library: str, function: str) -> int:
        number = ctypes.c_int()
        getattr(ctypes.CDLL(library), function)(ctypes.byref(number))
        return number.value

    with contextlib.suppress(OSError, AttributeError):
        cuda.driver = cuda_version(asked("libcuda.so.1", "cuDriverGetVersion"))
    for path in libraries:
        name = os.path.basename(path)
        with contextlib.suppress(OSError, AttributeError):
            if name.startswith("libcudart") and (version := cuda_version(asked(path, "cudaRuntimeGetVersion"))):
                cuda.runtimes.append(version)
            elif name.startswith("libcudnn.so") and (version := cudnn_version(ctypes.CDLL(path).cudnnGetVersion())):
                cuda.cudnns.append(version)
