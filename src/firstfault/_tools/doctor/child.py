"""Tests one device, in a child process. It announces each step, so that a crash or a hang has a name."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import re
import resource
import signal
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault._base import linux
from firstfault._base.child_process import send
from firstfault._tools.doctor import environment
from firstfault._tools.doctor.results import Check, Problem

if TYPE_CHECKING:
    from firstfault._tools.doctor.drivers import Base

_KERAS_BACKENDS = ("tensorflow", "jax", "torch")
_UNSUPPORTED = re.compile(
    r"not implemented|unimplemented|not[ _]supported|unsupported|(does not|doesn't|only) support|no opkernel"
    r"|could not find device for node|could not satisfy device|not in the list of allowed values"
    r"|could not create a primitive descriptor|unable to find an engine",
    re.IGNORECASE,
)
# These come with the words above, and mean a damaged installation all the same.
_DAMAGED = re.compile(
    r"no kernel image|dnn library|no dnn|unsupported (toolchain|ptx|\.version|display)", re.IGNORECASE
)
_BUSY = re.compile(r"out of memory|resource_?exhausted|alloc_failed|busy or unavailable", re.IGNORECASE)


def described(error: BaseException) -> str:
    """Return an exception's type and message on one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400].rstrip(":. ")


def skip_reason(error: Exception, precision: str) -> str | None:
    """Return why an exception only skips a check, or None if it shows a damaged installation."""
    text = f"{type(error).__name__}: {error}"
    if _DAMAGED.search(text):
        return None
    if isinstance(error, MemoryError) or _BUSY.search(text):
        return f"the device is busy or full ({described(error)})"
    # Every device that is fit for training computes in float32.
    if isinstance(error, NotImplementedError) or (precision != "float32" and _UNSUPPORTED.search(text)):
        return f"not supported ({described(error)})"
    if isinstance(error, TypeError | AttributeError):
        return f"this version does not take the call ({described(error)})"
    return None


def is_installed(name: str) -> bool:
    """Return whether a package can be imported, without importing it."""
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # a bare folder of that name is no framework


def configured_backend() -> str:
    """Return the backend that Keras would choose."""
    home = os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras")
    stored = None
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stored = json.loads(Path(home, "keras.json").read_bytes()).get("backend")
    return str(os.environ.get("KERAS_BACKEND") or stored or "tensorflow")


class Child:
    """Runs the checks that the parent's request asks for."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._framework: str = request["framework"]

    def tell(self, event: str, **fields: Any) -> None:
        """Send an event to the parent."""
        send(self._request["pipe"], json.dumps([event, fields]))  # as JSON, so that the parent imports no framework

    def begin(self, doing: str, **fields: Any) -> None:
        """Announce the step that comes next."""
        self.tell("begin", doing=doing, **fields)

    def warn(self, problems: Iterable[Problem]) -> None:
        """Send advice about the installation."""
        for problem in problems:
            self.tell("warning", **asdict(problem))

    def work(self) -> None:
        """Import the framework, open the device and run every check."""
        if not is_installed(self._framework):
            return self.tell("absent")
        if not is_installed("numpy"):
            return self.tell("note", text="the references need NumPy: pip install numpy")
        if self._framework == "keras" and not self._prepare_keras():
            return None
        self.begin("importing NumPy")
        import numpy

        self.warn(environment.numpy_mismatches(numpy.__version__, environment.requirements(self._framework)))
        self.begin(f"importing {self._framework}")
        driver: Base = importlib.import_module(f"firstfault._tools.doctor.drivers.{self._framework}").Driver()
        self.tell("about", version=driver.version)
        self._advise(driver)  # now, since an old driver can make the next step fail
        self.begin("listing the devices")
        self.tell("devices", devices=driver.devices())
        self.begin(f"opening {self._request['device']}")
        try:
            driver.use(self._request["device"])
        except Exception as error:
            # A framework can be told to leave the CPU alone, as by JAX_PLATFORMS=cuda.
            if self._request["device"] != "cpu" and skip_reason(error, "float32") is None:
                raise
            return self.tell("note", text=f"{self._request['device']} could not be opened ({described(error)})")
        self._advise(driver)
        self._check(driver)
        return self._advise(driver)  # some libraries are loaded at their first use

    def _prepare_keras(self) -> bool:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if environment.version_of(metadata.version("keras")) < (3,):
                self.tell("note", text="only Keras 3 is tested; an older one runs TensorFlow's kernels")
                return False
        wanted = configured_backend()
        usable = [name for name in _KERAS_BACKENDS if is_installed(name)]
        if not usable:
            self.tell("note", text=f"none of its backends is installed: {', '.join(_KERAS_BACKENDS)}")
            return False
        backend = wanted if wanted in usable else usable[0]
        if backend != wanted:  # programs often choose theirs just before the import
            why = "is not installed" if wanted in _KERAS_BACKENDS else "cannot train"
            self.tell("note", text=f"its configured backend, {wanted}, {why}; set KERAS_BACKEND to choose another")
        # Keras writes a file of settings into its home, and the user's may change the layout of images.
        os.environ.update(KERAS_BACKEND=backend, KERAS_HOME=self._request["scratch"])
        self.tell("about", backend=backend)
        return True

    def _check(self, driver: Base) -> None:
        from firstfault._tools.doctor import cases

        ops = [op for op in cases.SHAPES if op not in self._request["finished"]]
        self.tell("plan", checks=[(op, precision) for op in ops for precision in cases.SIGNIFICANT_BITS])
        for op in ops:
            for precision in cases.SIGNIFICANT_BITS:
                self.begin(f"running {op} in {precision}", op=op, precision=precision)
                case = cases.case_of(op, precision, driver.products())
                try:
                    found = driver.run(case)
                except Exception as error:
                    if (reason := skip_reason(error, precision)) is None:
                        raise  # a GPU's error sticks to its process, and would fail every later operation
                    self.tell("check", **asdict(Check(op, precision, "skipped", reason)))
                else:
                    self.tell("check", **asdict(cases.compare(case, found)))

    def _advise(self, driver: Base) -> None:
        self.begin("reading the versions of its libraries")
        libraries = linux.loaded_libraries()
        self.warn(environment.duplicate_openmp(libraries))
        try:
            cuda = driver.cuda()
        except Exception as error:
            return self.tell("note", text=f"its CUDA versions could not be read ({described(error)})")
        if cuda is not None:
            environment.add_loaded_versions(cuda, libraries)
            self.warn([*environment.gpu_too_new(cuda), *environment.cuda_mismatches(cuda)])


def main(request: str) -> None:
    """Serve a request, given as JSON, and exit."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.signal_when_orphaned(signal.SIGKILL)  # one that hangs must not outlive a killed parent
    child = Child(json.loads(request))
    try:
        child.work()
    except Exception as error:
        child.tell("raised", error=described(error))
    else:
        child.tell("done")
    os._exit(0)
