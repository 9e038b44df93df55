"""Writes a capsule's files, unless they would pass the limit."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.collector import Collector
from firstfault._diagnosis.capsule.keep import Refused
from firstfault._runtime import integration
from firstfault._runtime.session import Session
from firstfault._store.serialize import serialize


def manifest_for(framework: str, session: Session, fault: Finding, expected: Finding, diverged: bool) -> store.Manifest:
    """Begin a manifest. `expected` is what the stored step gives, and `diverged` that it only ends a divergence."""
    manifest: store.Manifest = {"framework": framework, "scene": "step", "diverged": diverged}
    manifest[framework] = str(sys.modules[framework].__version__)
    manifest |= {"fault": serialize(fault, session.started), "expected": serialize(expected, math.inf)}
    if config := getattr(sys.modules.get("keras"), "config", None):  # the program's import would choose the default
        manifest["environment"] = {"KERAS_BACKEND": config.backend()}
    return manifest


def added_objects(framework: str) -> Any:
    """Return the module with the `Packer` of a library that runs on this framework, such as Keras, or None."""
    return next(filter(None, (library.capsule_objects(framework) for library in integration.loaded())), None)


def write(
    folder: Path, limit: int, manifest: store.Manifest, step: Any, collector: Collector, name_of: Callable[[Any], Any]
) -> None:
    """Pack the step and all that it needs into the folder. `name_of` gives an array's name, or None."""
    packer = collector.packer
    main = packer.pack(step)
    collector.collect()
    pickled, program = pickle.dumps({"main": main, **collector.objects}, 4), collector.describe()
    layout = packer.layout(packer.dense)
    size = layout.size + len(pickled) + sum(len(module["source"]) for module in program["modules"].values())
    if size > limit:
        enough = _rounded_up(size)
        raise Refused(f"it would take {enough}, which is over the limit. Raise that with --capsule-limit {enough}")
    names = {
        entry.get("part", entry.get("parts", [0])[-1]): name
        for entry, original in zip(packer.shared, packer.originals, strict=True)
        if entry.keys() & {"part", "parts"} and (name := name_of(original))
    }
    (folder / store.OBJECTS).write_bytes(pickled)
    store.write_manifest(
        folder, {**manifest, "program": program, "tensors": layout.write(folder / store.TENSORS, names)}
    )


def _rounded_up(size: int) -> str:
    unit, name = next((pair for pair in ((10**9, "GB"), (10**6, "MB")) if size >= pair[0]), (1000, "KB"))
    return f"{math.ceil(size * 10 / unit) / 10:g}{name}"
