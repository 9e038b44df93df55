"""Advice about an installation, as pure functions of the facts that were gathered about it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from firstfault._tools.doctor.results import Problem

Version = tuple[int, ...]  # empty if it is not known

ENOUGH_SHARED_MEMORY = 256 << 20
_OPENMP = re.compile(r"lib(gomp|iomp5|omp)(-[0-9a-f]+)*\.so")
_OTHER_NUMPY = re.compile(
    r"compiled using NumPy 1\.x|_ARRAY_API not found|numpy\.\w+ size changed|compiled against (API|ABI) version"
    r"|numpy\._?core\.\w+ failed to import|Failed to initialize NumPy"
)


@dataclass
class Cuda:
    built: Version
    cudnn_built: Version = ()
    architectures: list[str] = field(default_factory=list)  # "sm_80" is machine code, and "compute_90" is PTX
    capability: Version = ()  # of the GPU under test
    driver: Version = ()  # the newest CUDA that it runs
    runtimes: list[Version] = field(default_factory=list)  # those that are loaded
    cudnns: list[Version] = field(default_factory=list)


def version_of(text: str) -> Version:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def cuda_version(number: int) -> Version:
    return (number // 1000, number % 1000 // 10) if number > 0 else ()


def cudnn_version(number: int) -> Version:
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return (major, rest // 100) if number > 0 else ()


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def gpu_too_new(cuda: Cuda) -> Iterator[Problem]:
    """Machine code runs on later GPUs of the same major version, and the driver compiles PTX for any later one."""
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", each) for each in cuda.architectures)
    targets = [(each[1], (int(each[2]), int(each[3])), each[4]) for each in matches if each]
    if not cuda.capability or not targets:
        return
    older = [(kind, version, suffix) for kind, version, suffix in targets if version <= cuda.capability]
    # The suffix "a" ties code to one capability, and "f" to one major version.
    family = [each for each in older if each[1][0] == cuda.capability[0]]
    if not older or any(suffix != "a" or version == cuda.capability for _, version, suffix in family):
        return
    outcome = (
        "The driver must compile each kernel from PTX, which is slow and was not tested by the framework's makers."
        if any(kind == "compute" and not suffix for kind, _, suffix in older)
        else "None of its kernels can run there."
    )
    yield Problem(
        "FF1204",
        f"The GPU has compute capability {_dotted(cuda.capability)}, and this build is for "
        f"{', '.join(cuda.architectures)}. {outcome}",
        "Install a build of the framework for a CUDA version that knows this GPU.",
    )


def cuda_mismatches(cuda: Cuda) -> Iterator[Problem]:
    built = f"The framework was built for CUDA {_dotted(cuda.built)}"
    paths = "Install the version that it was built for, and take other copies off LD_LIBRARY_PATH."
    if cuda.driver and cuda.driver[:1] < cuda.built[:1]:
        yield Problem(
            "FF1205",
            f"{built}, and the driver runs only CUDA {_dotted(cuda.driver)} or older.",
            "Update the NVIDIA driver, or install a build for the older CUDA.",
        )
    # A second framework in the process may have brought a library of its own.
    if cuda.built and cuda.runtimes and all(each[0] != cuda.built[0] for each in cuda.runtimes):
        yield Problem("FF1205", f"{built}, and has loaded CUDA {_dotted(cuda.runtimes[0])}.", paths)
    wanted = cuda.cudnn_built
    if wanted and cuda.cudnns and not any(each[0] == wanted[0] and each >= wanted for each in cuda.cudnns):
        cause = f"The framework was built for cuDNN {_dotted(wanted)}, and has loaded cuDNN {_dotted(cuda.cudnns[0])}."
        yield Problem("FF1205", cause, paths)


def numpy_mismatches(version: str, requirements: dict[str, list[str]]) -> Iterator[Problem]:
    """`requirements` are those that each package declares."""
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
                yield Problem(
                    "FF1206",
                    f"{package} needs numpy{wanted.specifier}, and NumPy {version} is installed.",
                    f"Run pip install 'numpy{wanted.specifier}', or install a {package} that takes this NumPy.",
                )


def complaints(output: str) -> Iterator[Problem]:
    """From what a process printed or raised, which is all there is if it could not load the framework."""
    if match := _OTHER_NUMPY.search(output):
        yield Problem(
            "FF1206",
            f'A compiled module was built for another version of NumPy: it says "{match[0]}".',
            "Upgrade the framework, or install the NumPy that it was built for, which is usually 'numpy<2'.",
        )
    if "OMP: Error #15" in output:
        yield _two_runtimes("An OpenMP runtime found another one in the process, and ended it.")


def duplicate_openmp(libraries: list[str]) -> Iterator[Problem]:
    """Many wheels bring a copy of GNU's runtime each, and those work side by side."""
    kinds = {path: match[1] for path in libraries if (match := _OPENMP.match(os.path.basename(path)))}
    if len(kinds) > 1 and set(kinds.values()) != {"gomp"}:
        yield _two_runtimes(f"{len(kinds)} OpenMP runtimes are loaded in one process: {', '.join(sorted(kinds))}.")


def _two_runtimes(cause: str) -> Problem:
    fix = "Install the framework and NumPy from one source, pip or conda. KMP_DUPLICATE_LIB_OK only hides the problem."
    return Problem("FF1207", cause, fix)


def little_shared_memory(free: int | None) -> Iterator[Problem]:
    if free is not None and free < ENOUGH_SHARED_MEMORY:
        yield Problem(
            "FF1208",
            f"/dev/shm has {free >> 20} MiB free. Data loaders pass batches through it, and their workers die of a "
            "bus error when it is full.",
            "Start the container with --shm-size=8g or --ipc=host, or clear /dev/shm.",
        )
