"""Reads the versions of an installation's libraries, and gives advice. Whatever cannot be read is left unknown."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._tools.doctor.results import Problem

Version = tuple[int, ...]  # empty if it is not known

ENOUGH_SHARED_MEMORY = 256 << 20
_DISTRIBUTIONS = {"jax": ("jax", "jaxlib"), "tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly")}
_OPENMP = re.compile(r"lib(gomp|iomp5|omp)(-[0-9a-f]+)*\.so")
_OTHER_NUMPY = re.compile(
    r"compiled using NumPy 1\.x|_ARRAY_API not found|numpy\.\w+ size changed|compiled against (API|ABI) version"
    r"|numpy\._?core\.\w+ failed to import|Failed to initialize NumPy"
)


@dataclass
class Cuda:
    """Holds the CUDA versions that a framework was built for, and those that it runs with."""

    built: Version
    cudnn_built: Version = ()
    architectures: list[str] = field(default_factory=list)  # "sm_80" is machine code, and "compute_90" is PTX
    capability: Version = ()  # of the GPU under test
    driver: Version = ()  # the newest CUDA that it runs
    runtimes: list[Version] = field(default_factory=list)  # those that are loaded
    cudnns: list[Version] = field(default_factory=list)


def version_of(text: str) -> Version:
    """Return the first two numbers in a version's text."""
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def cuda_version(number: int) -> Version:
    """Decode CUDA's version number, in which 12040 is 12.4."""
    return (number // 1000, number % 1000 // 10) if number > 0 else ()


def cudnn_version(number: int) -> Version:
    """Decode cuDNN's version number, whose form changed in version 9."""
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return (major, rest // 100) if number > 0 else ()


def _problem(key: str, **parameters: Any) -> Problem:
    return Problem.of(Message(key, **parameters))


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def gpu_too_new(cuda: Cuda) -> Iterator[Problem]:
    """Warn if the build has no machine code for the GPU.

    Machine code runs on later GPUs of the same major version, and the driver compiles PTX for any later one.
    """
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name) for name in cuda.architectures)
    targets = [(match[1], (int(match[2]), int(match[3])), match[4]) for match in matches if match]
    if not cuda.capability or not targets:
        return
    older = [(kind, version, suffix) for kind, version, suffix in targets if version <= cuda.capability]
    # The suffix "a" ties code to one capability, and "f" to one major version.
    family = [target for target in older if target[1][0] == cuda.capability[0]]
    if not older or any(suffix != "a" or version == cuda.capability for _, version, suffix in family):
        return
    has_ptx = any(kind == "compute" and not suffix for kind, _, suffix in older)
    yield _problem("doctor.gpu_too_new", capability=_dotted(cuda.capability), targets=cuda.architectures, ptx=has_ptx)


def cuda_mismatches(cuda: Cuda) -> Iterator[Problem]:
    """Warn if the driver, the CUDA runtime or cuDNN does not fit the build."""
    built = _dotted(cuda.built)
    if cuda.driver and cuda.driver[:1] < cuda.built[:1]:
        yield _problem("doctor.old_driver", built=built, driver=_dotted(cuda.driver))
    # A second framework in the process may have brought a library of its own.
    if cuda.built and cuda.runtimes and all(runtime[0] != cuda.built[0] for runtime in cuda.runtimes):
        yield _problem("doctor.other_library", library="CUDA", built=built, loaded=_dotted(cuda.runtimes[0]))
    wanted = cuda.cudnn_built
    if wanted and cuda.cudnns and not any(cudnn[0] == wanted[0] and cudnn >= wanted for cudnn in cuda.cudnns):
        yield _problem("doctor.other_library", library="cuDNN", built=_dotted(wanted), loaded=_dotted(cuda.cudnns[0]))


def numpy_mismatches(version: str, requirements: dict[str, list[str]]) -> Iterator[Problem]:
    """Warn of each package whose declared `requirements` exclude this version of NumPy."""
    try:
        from packaging.requirements import InvalidRequirement, Requirement
    except ImportError:
        return
    for package, lines in requirements.items():
        for line in lines:
            try:
                wanted = Requirement(line)
            except InvalidRequirement:
                continue
            applies = wanted.name.lower() == "numpy" and (not wanted.marker or wanted.marker.evaluate({"extra": ""}))
            if applies and not wanted.specifier.contains(version, prereleases=True):
                yield _problem("doctor.numpy_required", package=package, wanted=str(wanted.specifier), version=version)


def complaints(output: str) -> Iterator[Problem]:
    """Find known warnings in what a process printed or raised, which is all there is if it could not load the
    framework.
    """
    if match := _OTHER_NUMPY.search(output):
        yield _problem("doctor.other_numpy", output=match[0])
    if "OMP: Error #15" in output:
        yield _problem("doctor.openmp_abort")


def duplicate_openmp(libraries: list[str]) -> Iterator[Problem]:
    """Warn of several OpenMP runtimes, unless all are GNU's: many wheels bring a copy, and those work side by side."""
    kinds = {path: match[1] for path in libraries if (match := _OPENMP.match(os.path.basename(path)))}
    if len(kinds) > 1 and set(kinds.values()) != {"gomp"}:
        yield _problem("doctor.openmp_loaded", count=len(kinds), paths=sorted(kinds))


def little_shared_memory(free: int | None) -> Iterator[Problem]:
    """Warn if /dev/shm has too few free bytes for data loaders."""
    if free is not None and free < ENOUGH_SHARED_MEMORY:
        yield _problem("doctor.shared_memory", mebibytes=free >> 20)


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
