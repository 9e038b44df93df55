"""The first bad values that environments gave. They are kept in files, as the learner may be another process."""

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

from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place, is_users

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

FORMAT = 1
REWARD = "reward"
_MOST_NOTES = 4
_MEETINGS = ("the operation is in", "the training meets it")  # notes of where the value only arrived
_FIX = "Keep the environment's values finite, or end the episode and give finite ones in their place."


@dataclass
class BadEnvValue:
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

    def store(self, session: Session) -> None:
        record = session.record("torch") if "torch" in session.frameworks else None
        self.model_calls = 0 if record is None else record.calls
        with open(session.folder / f"environments-{self.pid}.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, **dataclasses.asdict(self), "features": 0}) + "\n")

    def __str__(self) -> str:
        value = "NaN" if self.kind == "nan" else "an infinity"
        when = f"step {self.step}, which is step {self.episode_step} of its episode"
        when = when if not self.resets else f"reset after step {self.step}" if self.step else "first reset"
        return f"Environment {self.index} ({self.name}) gave {value} in its {self.part} at its {when}"


def stored_in(folder: Path) -> list[BadEnvValue]:
    found = []
    for path in folder.glob("environments-*.jsonl"):
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # it is still being written
                fields = json.loads(line)
                if fields.pop("format") == FORMAT:
                    found.append(BadEnvValue(**fields | {"stack": [Frame(**each) for each in fields["stack"]]}))
    return sorted(found, key=lambda each: each.time)


def explain(finding: Finding, folder: Path, library: str) -> Finding:
    """Gives the same finding unless it is a bad input that came through this library from an environment."""
    ours = any(f"{os.sep}{library}{os.sep}" in frame.file for frame in finding.stack)
    if finding.phase != "input" or finding.sample is not None or not ours:
        return finding
    sightings = [each for each in stored_in(folder) if each.index is not None]
    fitting = [each for each in sightings if _fits(each, finding)]
    if not (fitting := fitting or [each for each in sightings if _fits(each, finding, sliced=True)]):
        return finding
    # The training has outlived the earlier ones. An infinite reward is often NaN by the time that it is an advantage.
    culprit = max(fitting, key=lambda each: (each.kind == finding.kind, each.time))
    # Those that came with no call of the model between them are all untried, and a bad value spreads from the first.
    untried = [each for each in fitting if _lineage(each) == _lineage(culprit)]
    culprit = untried[0]
    told = dataclasses.replace(finding, code="FF0505", cause=f"{culprit}.", fix=_FIX, operands=[], label=None)
    told.kind = "nan" if culprit.kind == "nan" else "inf"
    told.context = finding.context | {"env": culprit.index or 0, "env_step": culprit.step}
    told.path = [f"the {culprit.part}", *(each for each in finding.path if each != "tensor")]
    told.notes = [note for note in finding.notes if not note.startswith(_MEETINGS)]
    told.notes += [f"before that: {each}" for each in sightings if each.time < culprit.time][-_MOST_NOTES:]
    told.notes += [f"the policy had not run since, and it may also be this: {each}" for each in untried[1:_MOST_NOTES]]
    heard = any(frame.function in ("step", "reset") and is_users(frame.file) for frame in finding.stack)  # by NumPy
    if culprit.stack:
        from firstfault._diagnosis.line_trace import op_named

        told.location, told.op = Place(culprit.stack).location, op_named(culprit.complaint) or None
        outer = itertools.dropwhile(lambda frame: heard and is_users(frame.file), finding.stack)
        told.stack, told.label = [*culprit.stack, *outer], f"in the {culprit.part}, {culprit.label}"
        told.cause += f" NumPy made it on this line: {culprit.complaint}." if culprit.complaint else ""
    elif not heard:
        told.op = None
        told.notes.append("the line of the environment that made it is not known")
    return told


def _lineage(sighting: BadEnvValue) -> tuple[object, ...]:
    return sighting.pid, sighting.part, sighting.kind, sighting.model_calls


def _fits(sighting: BadEnvValue, finding: Finding, *, sliced: bool = False) -> bool:
    """Whether the tensor that was bad can be a batch of such values, or of returns computed from them.

    With `sliced`, it may be only some of their features.
    """
    shape = finding.operands[0].get("shape") if finding.code == "FF0502" and finding.operands else None
    if not shape:
        return True
    sizes = {math.prod(shape[start:]) for start in (1, 2) if start == 1 or len(shape) > 2}
    if sighting.part == REWARD:
        return 1 in sizes
    # Frames may be stacked, and parts joined. The value of an episode's last observation is added to its reward.
    return (sliced or any(size >= sighting.size for size in sizes)) and (len(shape) > 1 or sighting.size == 1)
