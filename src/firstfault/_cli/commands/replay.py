"""Reproduce a run's fault from its capsule, or see whether an edit has cured it.

examples:
  firstfault replay            # the latest fault, against the code as it is now
  firstfault replay out --pdb  # stop in the debugger at the operation
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from firstfault._base import namespaces
from firstfault._base.errors import UsageError
from firstfault._base.import_hook import FRAMEWORKS
from firstfault._base.terminal import printable, stderr_colour, write_stderr
from firstfault._diagnosis.capsule import store
from firstfault._report import loading
from firstfault._report.formats import text
from firstfault._report.report import with_short_paths
from firstfault._store import runs

_OBSERVED = "the fault was observed, and running its step again did not give it"
_NO_STEP = {
    "state": "the state was already invalid when it was seen, so there is no step to run again",
    "optimizer": "the update had overwritten what it would take to run it again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    latest = os.path.join(runs.DEFAULT_PARENT, runs.LATEST)
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=latest, help="a run folder or a capsule (default: %(default)s)"
    )
    parser.add_argument("--pdb", action="store_true", help="stop in the debugger at the faulty operation")


def run(arguments: argparse.Namespace) -> int:
    """Replay the capsule, print the answer, and return the exit status."""
    folder = _capsule_in(arguments.folder)
    manifest = store.read_manifest(folder)
    here, folder = os.getcwd(), folder.resolve()
    sys.dont_write_bytecode = True
    os.environ.update(manifest.get("environment", {}))  # read when the framework is imported
    # The step is run several times, and would print several times.
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        replayer = _replay_module(manifest["replayed_by"]).open_capsule(folder, manifest)
        answer = replayer.answer()
    if answer.fault is not None:
        write_stderr(text.diagnostic(with_short_paths(answer.fault, here), stderr_colour()))
    write_stderr("".join(f"{printable(line)}\n" for line in (answer.conclusion, *answer.notes)))
    if arguments.pdb:
        replayer.debug()
    return int(answer.status)


def _replay_module(framework: str) -> ModuleType:
    """Import the module of a framework's integration that opens its capsules."""
    if framework in FRAMEWORKS:
        package = f"firstfault._integrations.{FRAMEWORKS[framework][0]}.capsule"
        try:
            return importlib.import_module(f"{package}.replay")
        except ImportError as error:
            if (missing := error.name or framework) != package:
                raise UsageError(f"this capsule needs {missing}, which cannot be imported: {error}") from None
    raise UsageError(f"this firstfault cannot replay a capsule from {framework}: upgrade it")


def _capsule_in(path: str) -> Path:
    """Return the capsule at this path, or that of the run there. Raise UsageError with why there is none."""
    if any(os.path.exists(os.path.join(path, name)) for name in (store.MANIFEST, store.OBJECTS)):
        return Path(path)
    loaded, damage = loading.salvage(path)
    has_capsule = any(file["kind"] == "capsule" for file in loaded["saved"])
    if (fault := loaded["fault"] or (loaded["findings"][0] if has_capsule and loaded["findings"] else None)) is None:
        raise UsageError(damage[0] if damage else f"{path} has no fault to replay")
    if loaded.get("private"):
        raise UsageError(f"{path} has no capsule: a private run saves none")
    # The folder may have been moved since. Of several processes, the one with the first fault is preferred.
    attempt = runs.find_attempt(path)
    saved = [Path(attempt, os.path.basename(file["path"])) for file in loaded["saved"] if file["kind"] == "capsule"]
    if saved:
        first = store.folder_for(attempt, namespaces.tag_of(fault["pid"] or 0, fault["namespace"]))
        return first if first in saved else saved[0]
    if unsaved := [warning["message"] for warning in loaded["warnings"] if warning["code"] == "FF0003"]:
        raise UsageError(f"{path} has no capsule. The run warned: {' '.join(unsaved)}")
    if fault["kind"] in ("crash", "hang"):
        reason = "none is saved for a crash or a hang"
    elif fault["kind"] == "exception" and fault["phase"] == "input":
        reason = "the exception came while the batch was loaded, so there is no step to run again. "
        reason += "`firstfault show` prints the sample" if fault["sample_file"] else "`firstfault report` has its cause"
    elif loaded["coverage"]["frameworks"] == ["tensorflow"]:
        reason = "none is saved for a loop in TensorFlow, except Keras 3's `fit` and `train_on_batch`"
    elif fault["confidence"] == "reproduced" or fault["phase"] == "clip":
        reason = "none was saved, as happens with --capsule-limit 0, --inspect and a repaired clip"
    else:
        reason = _NO_STEP.get(fault["phase"] or "", _OBSERVED)
    raise UsageError(f"{path} has no capsule: {reason}")
