"""Writes a capsule's files, unless they would pass the limit."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.collector import Survey
from firstfault._diagnosis.capsule.keep import Refused
from firstfault._store.runs import PRIVATE
from firstfault._store.serialize import describe

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class Layout(Protocol):
    size: int  # known before any value is copied

    def write(self, path: Path, names: Mapping[int, str]) -> list[dict[str, Any]]: ...


def facts(session: Session, fault: Finding, expected: Finding, diverged: bool) -> store.Manifest:
    """`diverged` if this fault is only the end of a divergence, which is what the report tells."""
    found = {"fault": describe(fault, session.started), "expected": describe(expected, math.inf), "diverged": diverged}
    if (backend := keras_backend()) is not None:  # the program imports Keras, which would choose its default
        found["environment"] = {"KERAS_BACKEND": backend}
    return found


def keras_backend() -> str | None:
    config = getattr(sys.modules.get("keras"), "config", None)
    return None if config is None else str(config.backend())


def write(
    folder: Path,
    limit: int,
    manifest: store.Manifest,
    main: bytes,
    survey: Survey,
    layout: Layout,
    names: Mapping[int, str],
) -> None:
    """`names` are for the tensors, by their positions in the layout."""
    pickled, program = pickle.dumps({"main": main, **survey.objects()}, 4), survey.describe()
    size = layout.size + len(pickled) + sum(len(each["source"]) for each in program["modules"].values())
    if size > limit:
        enough = _rounded_up(size)
        raise Refused(f"it would take {enough}, which is over the limit. Raise that with --capsule-limit {enough}")
    folder.mkdir(PRIVATE)
    (folder / store.OBJECTS).write_bytes(pickled)
    store.seal(folder, {**manifest, "program": program, "tensors": layout.write(folder / store.TENSORS, names)})


def _rounded_up(size: int) -> str:
    unit, name = next((each for each in ((10**9, "GB"), (10**6, "MB")) if size >= each[0]), (1000, "KB"))
    return f"{math.ceil(size * 10 / unit) / 10:g}{name}"
