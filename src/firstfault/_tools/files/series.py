"""Recognises the checkpoints of one run by their names, and puts them in order."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

from firstfault._tools.files import formats
from firstfault._tools.files.results import FileResult, Status
from firstfault._tools.files.walk import Target

NUMBER = re.compile(r"([a-z]*)([_=.-]?)(?<![0-9])([0-9]+(?:\.[0-9]+(?:e-?[0-9]+)?)?|(?<=[=_-])(?:nan|inf)(?![a-z]))")
STEP_WORDS = ("step", "steps", "iter", "iteration", "update", "updates")
TIME_WORDS = (*STEP_WORDS, "epoch", "ep", "round", "checkpoint", "ckpt", "chkpt", "snapshot")
MODEL_WORDS = ("model", "weights", "net", "state", "e")
KERAS_SHARD = re.compile(r"_[0-9]{5}\.weights\.h5$")
CHECKPOINT_FOLDER = re.compile("checkpoint|ckpt", re.IGNORECASE)
# These number things that exist side by side.
PEER_WORDS = re.compile(
    "(client|site|node|worker|rank|shard|part|chunk|of|fold|split|seed|run|trial|version|exp|layer|block|expert|batch"
    "|sample|data|train|test|val|pp|tp|dp|mp)s?"
)


@dataclass
class Checkpoint:
    """Groups the files that one save wrote."""

    path: str
    order: tuple[int, ...] = ()
    targets: list[Target] = field(default_factory=list)
    results: list[FileResult] = field(default_factory=list)

    @property
    def status(self) -> Status:
        """Return the status of its weights.

        A gap in a table of metrics does not spoil the weights beside it, but settings alone are no checkpoint.
        """
        if any(result.problem_count and result.tensors for result in self.results):
            return "invalid"
        whole = any(result.tensors for result in self.results) and not any(result.errors for result in self.results)
        return "ok" if whole else "unreadable"


@dataclass
class Series:
    """Holds the checkpoints of one run, oldest first."""

    checkpoints: list[Checkpoint]

    @property
    def last_good(self) -> str | None:
        """Return the path of the latest sound checkpoint."""
        return next((saved.path for saved in reversed(self.checkpoints) if saved.status == "ok"), None)

    @property
    def first_bad(self) -> str | None:
        """Return the path of the earliest checkpoint that is not sound."""
        return next((saved.path for saved in self.checkpoints if saved.status != "ok"), None)


@dataclass(frozen=True)
class _Reading:
    """Holds a name with its numbers blanked out, and the order that they give."""

    pattern: str
    order: tuple[int, ...]
    certainty: int  # 2 with a word such as "epoch", 1 with one such as "model", else 0


def _read_name(name: str) -> _Reading | None:
    numbers: list[tuple[str, int]] = []

    def blank(found: re.Match[str]) -> str:
        word, joint, number = found.groups()
        if not number.isdigit():
            return f"{word}{joint}#"  # a metric
        part_of_word = word and not joint and word not in TIME_WORDS + MODEL_WORDS  # resnet50, fp16
        if part_of_word or PEER_WORDS.fullmatch(word) or found.string.startswith("-of-", found.end()):
            return found[0]
        numbers.append((word, int(number)))
        return f"{word}{joint}#"

    pattern = NUMBER.sub(blank, name.lower())
    if not numbers:
        return None
    words = set(re.findall("[a-z]+", pattern))
    certainty = 2 if words.intersection(TIME_WORDS) else 1 if words.intersection(MODEL_WORDS) else 0
    steps = [number for word, number in numbers if word in STEP_WORDS]
    return _Reading(pattern, (*steps, *(number for _, number in numbers)), certainty)


def _saved_as(path: str) -> str:
    """Return the index of a shard of Keras weights, whose own number is no step. Any other path is only tidied."""
    index = KERAS_SHARD.sub(".weights.json", path)
    return os.path.normpath(index if os.path.exists(index) else path)


def _candidates(path: str) -> list[tuple[str, _Reading]]:
    """Return the file and the folders around it that have a numbered name, the likeliest checkpoint first."""
    found = []
    kind = formats.named(path) or ""
    least = {"npy": 2, "npz": 1, "hdf5": 1, "pickle": 1, "": 1}.get(kind, 0)  # these hold data just as often
    path = os.path.dirname(path) if kind == "distcp" else path  # these are numbered by rank
    while name := os.path.basename(path):
        if (reading := _read_name(name)) and reading.certainty >= least:
            found.append((path, reading))
        path = os.path.dirname(path)
    return sorted(found, key=lambda item: item[1].certainty < 2)


def find(targets: list[Target]) -> list[Series]:
    """Group files into series by the numbers in their names, or in their folders' names."""
    kinds = {target.path: formats.named(target.path) or target.error for target in targets}
    tensor_files = [
        path for path, kind in kinds.items() if kind in (*formats.OF_TENSORS, None)
    ]  # None: known by content
    options = [_candidates(_saved_as(path)) for path in tensor_files]
    peers = defaultdict(set)
    for path, reading in (option for choices in options for option in choices):
        peers[os.path.dirname(path), reading.pattern].add(path)
    groups: dict[tuple[str, str], dict[str, Checkpoint]] = defaultdict(dict)
    for choices in options:
        for path, reading in choices:
            if len(peers[key := (os.path.dirname(path), reading.pattern)]) > 1:
                groups[key].setdefault(path, Checkpoint(path, reading.order))
                break

    for target in targets:
        path = _saved_as(target.path)
        while name := os.path.basename(path):
            folder = os.path.dirname(path)
            if (named := _read_name(name)) and (group := groups.get((folder, named.pattern))):
                group.setdefault(path, Checkpoint(path, named.order)).targets.append(target)
                break
            path = folder
    ordered = (sorted((c for c in group.values() if c.targets), key=lambda c: c.order) for group in groups.values())
    return [Series(checkpoints) for checkpoints in ordered if len(checkpoints) > 1]


def in_checkpoints(targets: list[Target], found: list[Series]) -> list[Target]:
    """Return the files that lie in a checkpoint of these series, or directly in a folder that is named like one."""
    checkpoints = {checkpoint.path for run in found for checkpoint in run.checkpoints}

    def is_inside(path: str) -> bool:
        name = os.path.basename(os.path.dirname(os.path.abspath(path)))
        if CHECKPOINT_FOLDER.search(name) or ((reading := _read_name(name)) and reading.certainty == 2):
            return True
        return any(str(folder) in checkpoints for folder in PurePath(path).parents)

    return [target for target in targets if is_inside(os.path.normpath(target.path))]


def as_given(targets: list[Target]) -> list[Series]:
    """Make one series with a checkpoint for each argument of the command."""
    checkpoints: dict[str, Checkpoint] = {}
    for target in targets:
        checkpoints.setdefault(target.origin, Checkpoint(os.path.normpath(target.origin))).targets.append(target)
    return [Series(list(checkpoints.values()))]
