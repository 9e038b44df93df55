"""Arms the traps in a watched process, and keeps the first NaN of each native instruction in the run's folder."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import operator
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import torch

from firstfault import _native
from firstfault._base import isolation, namespaces
from firstfault._integrations.torch import compat
from firstfault._store import event_log

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

# Their kernels make and discard NaNs as a matter of course, and faults in them are found by replay.
_FOREIGN_PACKAGES = (
    *("torch", "triton", "nvidia", "numpy", "scipy", "pandas", "sklearn", "scikit_learn", "pyarrow", "h5py"),
    *("jax", "jaxlib", "tensorflow", "ml_dtypes", "numba", "llvmlite", "ray", "grpc", "zmq", "firstfault"),
)
_FOREIGN_LIBRARIES = ("<program>", "libpython", "/lib-dynload/", "libffi", "blas", "lapack", "libmkl", "torchinductor")


@dataclass
class FirstNaN:
    """The first NaN that one native instruction made in one process."""

    pid: int
    time: float
    step: int  # of the process that trains
    operation: str
    stack: list[tuple[str, int]]  # modules and offsets
    indices: list[int]  # given to the calls of __getitem__ that it happened in


def install(session: Session) -> None:
    """Arm the traps on this thread and on every new one."""
    packages = [f"-packages/{name}{end}" for name in _FOREIGN_PACKAGES for end in ("/", ".libs/")]
    homes = [os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__), os.__file__)]
    usable = _native.prepare_traps(
        [*_FOREIGN_LIBRARIES, *packages, homes[0], _native._extension.__file__],
        ["<frozen", *packages, *homes],
        [os.path.join(homes[0], "_ops.py")],
        lambda number, frame: _keep(session.folder, number, frame),
        compat.eval_frame.set_eval_frame,
    )
    if not usable or sys.getprofile() is not None:
        session.unwatched("NaNs in native code (a debugger or profiler is in the way of --trap)", "trap")
        return
    threading.setprofile(lambda *event: _native.trap_this_thread())
    _native.trap_this_thread()


def first_nans(folder: Path) -> list[FirstNaN]:
    """Return those of every process, oldest first."""
    found = []
    for path in namespaces.own_files(folder.glob("traps-*.jsonl")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            for line in path.read_text().splitlines():
                found.append(FirstNaN(**json.loads(line)))
    return sorted(found, key=lambda first: first.time)


def site(number: int) -> tuple[str, list[tuple[str, int]]]:
    """Return the operation and the native stack of the trapped instruction with this number."""
    operation, stack = _native.trap_site(number)
    return operation, [(os.fsdecode(module), offset) for module, offset in stack]


def _keep(folder: Path, number: int, frame: FrameType) -> None:
    if isinstance(threading.current_thread(), isolation.DiagnosisThread):
        return
    parent = multiprocessing.parent_process()
    family = (os.getpid(), parent.pid if parent else None)
    logs = [log for log in event_log.load_all(str(folder))[0] if log.namespace == namespaces.current()]
    step = max((log.steps for log in logs if log.pid in family), default=0)
    first = FirstNaN(os.getpid(), time.time(), step, *site(number), _indices(frame))
    with contextlib.suppress(OSError), open(folder / f"traps-{namespaces.own_tag()}.jsonl", "a") as file:
        file.write(json.dumps(vars(first)) + "\n")


def _indices(frame: FrameType | None) -> list[int]:
    found = []
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount == 2:
            with contextlib.suppress(TypeError, KeyError):
                found.append(operator.index(frame.f_locals[code.co_varnames[1]]))
        frame = frame.f_back
    return found
