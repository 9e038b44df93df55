"""Stores the first bad values that environments gave, in files, as the learner may be another process."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._base import namespaces
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place, is_users
from firstfault._diagnosis.search.explaining import ArrivalNote, is_from_dataset

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

FORMAT = 1
REWARD = "reward"
_MOST_NOTES = 4


@dataclass
class BadEnvValue:
    """A NaN or an infinity in an environment's observation or reward."""

    name: str  # of the environment's class, or the wrapper's
    part: str  # "reward", "observation", or "observation['key']"
    kind: str
    label: str
    size: int  # of one such value
    index: int | None = None  # None in a worker, which does not know its own
    step: int = 0  # counting from 1; 0 is the first reset
    episode_step: int = 0
    resets: bool = False
    stack: list[Frame] = field(default_factory=list)  # where the environment made it, if that is known
    complaint: str = ""  # NumPy's, about that line
    features: int = 0  # the flat positions that are bad, as bits; it is not stored
    is_mixed: bool = False  # some of them were bad in an earlier step
    model_calls: int = 0  # that the process had made before it
    pid: int = field(default_factory=os.getpid)
    time: float = field(default_factory=time.time)

    def store(self, session: Session | None) -> None:
        """Append this to the process's file in the run folder."""
        if session is None:
            return
        log = session.record("torch") if "torch" in session.frameworks else None
        self.model_calls = 0 if log is None else log.calls
        with open(session.folder / f"environments-{namespaces.own_tag()}.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, **dataclasses.asdict(self), "features": 0}) + "\n")

    def describe(self) -> Message:
        """Return the phrase that says which environment gave what, and when."""
        when = {"step": self.step or None, "episode_step": self.episode_step, "resets": self.resets}
        what = {"part": self.part, "is_nan": self.kind == "nan"}
        return Message("environments.gave", index=self.index, name=self.name, **what, **when)


def stored_in(folder: Path) -> list[BadEnvValue]:
    """Return the bad values that all processes have stored, oldest first."""
    found = []
    for path in namespaces.own_files(folder.glob("environments-*.jsonl")):
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # it is still being written
                fields = json.loads(line)
                if fields.pop("format") == FORMAT:
                    found.append(BadEnvValue(**fields | {"stack": [Frame(**frame) for frame in fields["stack"]]}))
    return sorted(found, key=lambda bad: bad.time)


def explain(finding: Finding, folder: Path, library: str) -> Finding:
    """Return the finding traced to an environment, or unchanged unless it is a bad input from this library."""
    ours = any(f"{os.sep}{library}{os.sep}" in frame.file for frame in finding.stack)
    if finding.phase != "input" or is_from_dataset(finding) or not ours:
        return finding
    known_values = [bad for bad in stored_in(folder) if bad.index is not None]
    fitting = [bad for bad in known_values if _fits(bad, finding)]
    if not (fitting := fitting or [bad for bad in known_values if _fits(bad, finding, sliced=True)]):
        return finding
    # The training has outlived the earlier ones. An infinite reward is often NaN by the time that it is an advantage.
    culprit = max(fitting, key=lambda bad: (bad.kind == finding.kind, bad.time))
    # Those that came with no call of the model between them are all untried, and a bad value spreads from the first.
    untried = [bad for bad in fitting if _lineage(bad) == _lineage(culprit)]
    culprit = untried[0]
    complaint = culprit.complaint if culprit.stack else ""
    traced = dataclasses.replace(finding, operands=[], label=None)
    traced.reword(Message("environments.bad_value", gave=culprit.describe(), complaint=complaint))
    traced.kind = "nan" if culprit.kind == "nan" else "inf"
    traced.context = finding.context | {"env": culprit.index or 0, "env_step": culprit.step}
    traced.path = [f"the {culprit.part}", *(name for name in finding.path if name != "tensor")]
    traced.notes = [note for note in finding.notes if not isinstance(note, ArrivalNote)]
    traced.notes += [f"before that: {bad.describe()}" for bad in known_values if bad.time < culprit.time][-_MOST_NOTES:]
    for bad in untried[1:_MOST_NOTES]:
        traced.notes.append(f"the policy had not run since, and it may also be this: {bad.describe()}")
    heard = any(frame.function in ("step", "reset") and is_users(frame.file) for frame in finding.stack)  # by NumPy
    if culprit.stack:
        from firstfault._diagnosis.line_trace import op_named

        traced.location, traced.op = Place(culprit.stack).location, op_named(culprit.complaint) or None
        outer = itertools.dropwhile(lambda frame: heard and is_users(frame.file), finding.stack)
        traced.stack, traced.label = [*culprit.stack, *outer], f"in the {culprit.part}, {culprit.label}"
    elif not heard:
        traced.op = None
        traced.notes.append("the line of the environment that made it is not known")
    return traced


def _lineage(bad: BadEnvValue) -> tuple[object, ...]:
    return bad.pid, bad.part, bad.kind, bad.model_calls


def _fits(bad: BadEnvValue, finding: Finding, *, sliced: bool = False) -> bool:
    """Return whether the tensor that was bad can be a batch of such values, or of returns computed from them.

    With `sliced`, it may be only some of their features.
    """
    shape = finding.operands[0].get("shape") if finding.code == "FF0502" and finding.operands else None
    if not shape:
        return True
    sizes = {math.prod(shape[start:]) for start in (1, 2) if start == 1 or len(shape) > 2}
    if bad.part == REWARD:
        return 1 in sizes
    # Frames may be stacked, and parts joined. The value of an episode's last observation is added to its reward.
    return (sliced or any(size >= bad.size for size in sizes)) and (len(shape) > 1 or bad.size == 1)
