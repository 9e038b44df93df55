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

from firstfault._base.errors import UsageError
from firstfault._base.terminal import printable, stderr_colour, write_stderr
from firstfault._diagnosis.capsule import store
from firstfault._report.formats import text
from firstfault._report.paths import with_short_paths
from firstfault._store import runs

_FRAMEWORKS = ("torch", "jax", "keras")
_NO_STEP = {
    "state": "the state was already invalid when it was seen, so there is no step to run again",
    "optimizer": "the update had overwritten what it would take to run it again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    latest = os.path.join(runs.DEFAULT_PARENT, runs.LATEST)
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=latest, help="a run folder or a capsule (default: %(default)s)"
    )
    parser.add_argument("--pdb", action="store_true", help="stop in the debugger at the faulty operation")


def run(arguments: argparse.Namespace) -> int:
    folder = _capsule_in(arguments.folder)
    manifest = store.read_manifest(folder)
    here, folder = os.getcwd(), folder.resolve()
    sys.dont_write_bytecode = True
    if (framework := manifest["framework"]) not in _FRAMEWORKS:
        raise UsageError(f"this firstfault cannot replay a capsule from {framework}: upgrade it")
    os.environ.update(manifest.get("environment", {}))  # read when the framework is imported
    try:
        replaying = importlib.import_module(f"firstfault._integrations.{framework}.capsule.rerun")
    except ImportError as error:
        raise UsageError(f"this capsule needs {error.name or framework}, which cannot be imported: {error}") from None
    # The step is run several times, and would print several times.
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        rerun = replaying.Rerun(folder, manifest)
        answer = rerun.answer()
    if answer.fault is not None:
        write_stderr(text.diagnostic(with_short_paths(answer.fault, here), stderr_colour()))
    write_stderr("".join(f"{printable(line)}\n" for line in (answer.conclusion, *answer.notes)))
    if arguments.pdb:
        rerun.debug()
    return int(answer.status)


def _capsule_in(path: str) -> Path:
    if any(os.path.exists(os.path.join(path, name)) for name in (store.MANIFEST, store.OBJECTS)):
        return Path(path)
    from firstfault._report import loading

    loaded, damage = loading.salvage(path)
    has_capsule = any(each["kind"] == "capsule" for each in loaded["saved"])
    if (fault := loaded["fault"] or (loaded["findings"][0] if has_capsule and loaded["findings"] else None)) is None:
        raise UsageError(damage[0] if damage else f"{path} has no fault to replay")
    if loaded.get("private"):
        raise UsageError(f"{path} has no capsule: a private run saves none")
    # The folder may have been moved since. Of several processes, the one with the first fault is preferred.
    attempt = runs.find_attempt(path)
    saved = [Path(attempt, os.path.basename(each["path"])) for each in loaded["saved"] if each["kind"] == "capsule"]
    if saved:
        return first if (first := store.folder_for(attempt, fault["pid"] or 0)) in saved else saved[0]
    refusals = [each["message"] for each in loaded["warnings"] if each["message"].startswith(store.REFUSAL)]
    if refusals:
        reason = refusals[0].removeprefix(store.REFUSAL).rstrip(".")
    elif loaded["coverage"]["frameworks"] == ["tensorflow"]:
        reason = "none is saved for a loop in TensorFlow, except Keras 3's `fit` and `train_on_batch`"
    elif fault["confidence"] == "reproduced" or fault["phase"] == "clip":
        reason = "none was saved, as happens with --capsule-limit 0, --inspect and a repaired clip"
    else:
        reason = _NO_STEP.get(
            fault["phase"] or "", "the fault was observed, and running its step again did not give it"
        )
    raise UsageError(f"{path} has no capsule: {reason}")
