"""Declares the types of report.json, and of the files that it is built from. docs/formats.md gives their meaning.

They are plain dictionaries at run time. mypy holds the renderers to them, and `checking` holds stored files to them.
What a run needs imports this module only for type checking, so only a federation's ledger makes a run load msgspec.
"""

import sys
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from firstfault._base.findings import Confidence, Kind, Phase
from firstfault._store.rounds import Stage, Status

Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Number = Finite | Literal["nan", "inf", "-inf"] | None
Seconds = Annotated[float, Meta(ge=0, le=1e15)] | None
Code = Annotated[str, Meta(pattern=r"^FF\d{4}\Z")]


class FrameEntry(TypedDict):
    """Locates a call in the Python source."""

    function: str
    file: str
    line: Int
    column: Int | None
    end_column: Int | None


class NativeFrame(TypedDict, total=False):
    """Locates a call in native code, as far as its symbols allow."""

    function: str | None
    file: str | None
    line: Int | None
    module: str | None
    offset: int
    runtime: bool | None


class Source(TypedDict):
    """Quotes the source, up to the line of a fault."""

    first_line: Int
    lines: Annotated[list[str], Meta(min_length=1)]


class Operand(TypedDict, total=False):
    """Summarizes one input of an operation."""

    name: str | None
    dtype: str | None
    shape: list[Int | None] | None
    nan: Int | None
    inf: Int | None
    min: Number
    max: Number


class Worker(TypedDict):
    """Identifies a DataLoader's worker."""

    id: int | None
    seed: int | None


class MemoryUse(TypedDict):
    """Gives the memory that a process held at one time."""

    seconds_before: Finite
    bytes: Int


class Memory(TypedDict):
    """Traces the memory of a process that was killed."""

    history: list[MemoryUse]
    limit: Annotated[float, Meta(ge=0, le=1e20)] | None
    oom_kills: Int | None


class ProcessEntry(TypedDict):
    """Says where one process stood in a hang."""

    name: str
    state: str
    location: str | None
    python_stack: list[str]
    native_stack: list[str]


class Command(TypedDict):
    """Suggests a command to run after a fault."""

    title: str
    command: str


class Located(TypedDict):
    """Holds what faults, findings, warnings and ignored faults have in common."""

    code: Code
    step: Int | None
    location: FrameEntry | None


class WarningEntry(Located):
    """Describes a warning."""

    message: str


class _WrittenNames(TypedDict, total=False):
    """Holds the field that a fault may lack."""

    written_names: list[str]


class FaultEntry(Located, _WrittenNames):
    """Describes a fault, a finding or a skipped step. It has every field of `Finding`, and quotes the source."""

    kind: Kind
    cause: str
    fix: str
    confidence: Confidence
    phase: Phase | None
    op: str | None
    module: str | None
    tensor: str | None
    stack: list[FrameEntry]
    source: Source | None
    context: dict[str, Any]
    sample: Int | None
    data_file: str | None
    pid: Int | None
    host: str | None
    namespace: str | None
    rank: Int | None
    ranks: list[Int] | None
    round: Int | None
    client: str | None
    node: str | None
    signal: str | None
    native_function: str | None
    native_stack: list[NativeFrame]
    label: str | None
    sample_test: str | None
    operands: list[Operand]
    path: list[str]
    notes: list[str]
    worker: Worker | None
    in_flight: dict[str, Any] | None
    memory: Memory | None
    processes: list[ProcessEntry]
    weights_intact: bool | None
    ended_by_program: bool
    can_skip_sample: bool | None
    sample_count: Int | None
    sample_file: str | None
    commands: list[Command]
    crash_reason: str | None
    hang_limit: Seconds
    exception_type: str | None
    sample_cleared: bool | None


class SampleLine(TypedDict):
    """Holds neighbouring values of an array, as text."""

    at: list[Int]
    values: list[str]
    bad: list[Int]
    after_gap: bool


class SampleImage(TypedDict):
    """Holds the picture of an array."""

    png: Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/=]*\Z")]
    layout: str
    black: str
    white: str
    is_marked: bool


class DecodedPart(TypedDict):
    """Holds the text of a run of tokens, some ids that are out of range, or the mark of an omission."""

    sort: Literal["text", "bad", "gap"]
    text: str


class Decoded(TypedDict):
    """Holds a sequence of token ids as one tokenizer reads it."""

    tokenizer: str
    parts: list[DecodedPart]


class SampleField(TypedDict):
    """Describes one field of a sample."""

    path: str
    type: str
    dtype: str | None
    shape: list[Int] | None
    summary: str | None
    lines: list[SampleLine]
    text: list[str]
    decoded: list[Decoded]
    image: SampleImage | None
    problems: list[str]


class SampleFile(TypedDict):
    """Describes the file from which a sample is loaded."""

    path: str
    size: Int | None
    error: str | None
    is_text: bool
    start: list[str]
    line: Int | None


class Sample(TypedDict):
    """Holds a stored sample."""

    format: int
    source: str
    keys: list[str]
    origin: Literal["dataset", "stream", "rows"]
    worker: Int | None
    identity: str | None
    is_loaded: bool
    fields: list[SampleField]
    row: list[SampleField]
    left_out: Int
    file: SampleFile | None


class Form(TypedDict):
    """Gives the shape and type of an array."""

    shape: list[Int | None]
    dtype: str


class Parameter(Form):
    """Names the form of one parameter."""

    name: str


class Model(TypedDict):
    """Outlines a set of parameters that is trained."""

    tensors: Int
    values: Annotated[int, Meta(ge=0)]
    parameters: list[Parameter]


class Dataset(TypedDict):
    """Gives the class and length of a dataset."""

    kind: str
    size: Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Facts(TypedDict):
    """Says what a run was made of."""

    versions: dict[str, str]
    code: dict[str, str]
    inputs: list[Form]
    models: list[Model]
    datasets: list[Dataset]
    timings: dict[str, Seconds]


class Coverage(TypedDict):
    """Counts what was watched, and lists what was not."""

    processes: int
    steps: int
    model_calls: int
    frameworks: list[str]
    unwatched: list[str]


class KilledMemory(Memory):
    """Traces the memory of a run that was killed whole, and says what that shows."""

    out_of_memory: Literal["likely", "possible", "unlikely"]
    summary: str


class _Killed(TypedDict, total=False):
    """Holds the field that only a killed run has."""

    memory: KilledMemory


class Run(_Killed):
    """Says how the program was started on one host, and how it ended."""

    state: str
    status: int | None
    signal: str | None
    exception: str | None
    command: list[str]
    directory: str
    policy: str
    started: str
    folder: str


class _Private(TypedDict, total=False):
    """Holds the field that only a private run's report has."""

    private: bool


class Report(_Private):
    """Holds all of report.json. The entries that are left as mappings are made by us from checked values."""

    schema: int
    verdict: str | None
    fault: FaultEntry | None
    findings: list[FaultEntry]
    stopped: bool
    stopped_by: FaultEntry | None
    skips: list[FaultEntry]
    warnings: list[WarningEntry]
    ignored: dict[str, Any]
    saved: list[dict[str, Any]]
    coverage: Coverage
    gaps: list[dict[str, str | None]]
    dropped: dict[str, int]
    truncated: list[str]
    federation: dict[str, Any] | None
    run: Run
    hosts: list[Run]
    facts: Facts
    history: list[dict[str, Any]]


class Ending(TypedDict, total=False):
    """Says how a program ended, in run.json."""

    status: Int | None
    signal: str | None
    exception: str | None


class RunInfo(TypedDict, total=False):
    """Holds run.json. `runs.read_info` has seen to the fields that it must have."""

    command: list[str]
    directory: str
    policy: str
    started: str
    exit: Ending | None
    seconds: Seconds
    unwatched: list[str]  # only before there were `gaps`
    gaps: dict[str, str]
    counts: dict[Literal["steps", "model_calls", "ignored"], Int]


class MemorySample(TypedDict):
    """Holds one line of a memory history."""

    time: Annotated[float, Meta(ge=0, le=1e12)]
    used: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    limit: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    is_group: bool
    oom_kills: Int | None
    processes: list[tuple[Int, Int, Int]]


class MemoryHeader(TypedDict):
    """Holds the first line of a memory history."""

    format: Literal[1]
    host: str


class Statistics(TypedDict, total=False):
    """Summarizes a client's update, or a round's result."""

    norm: Number


class _TurnDetails(TypedDict, total=False):
    """Holds the fields that a client's turn may lack."""

    message: str | None
    seconds: Seconds
    ran: Seconds
    reason: str | None
    update: Statistics | None


class TurnEntry(_TurnDetails):
    """Describes one client's part in a round."""

    node: str
    client: str
    status: Status


class LoaderProgress(TypedDict):
    """Counts the batches that a rank has taken in one loop over a DataLoader."""

    key: Int
    passes: Int
    batches: Int
    ran_out: bool
    is_inside: bool


class GroupProgress(TypedDict):
    """Gives the numbers and names of a rank's latest collectives in one process group."""

    name: str
    last: Int
    unfinished: Int | None
    recent: list[tuple[Int, str]]


class Collectives(TypedDict):
    """Summarizes a rank's flight recorder."""

    groups: dict[str, GroupProgress]
    unfinished: bool


# The fields of each type of event. One that is absent counts as null.
_LOCATED = Located.__annotations__
_OUTCOME = Literal["stopped", "raised", "warned", "skipped"]
_TEXT = str | None
_RANK: dict[str, Any] = {"rank": Int, "how": str, "timed_out": bool | None}
_RANK |= {"loaders": list[LoaderProgress] | None, "collectives": Collectives | None}
_RANK |= {"subgroups": list[list[Int]] | None}
LOG_EVENTS: dict[str, dict[str, Any]] = {
    "fault": {"fault": FaultEntry, "outcome": _OUTCOME},
    "finding": {"fault": FaultEntry, "is_damage": bool, "steps": Int | None},
    "skip": {"fault": FaultEntry},
    "unsound": {"fault": FaultEntry, "since": Int},
    "warning": {**_LOCATED, "message": str},
    "ignored": {**_LOCATED, "rule": str},
    "unwatched": {"what": str, "reason": _TEXT, "framework": _TEXT},
    "saved": {"kind": str, "path": str, "lines": list[str]},
    "unsaved": {"path": str},
    "process": {"host": str, "namespace": _TEXT},
    "framework": {"name": str},
    "overflow": {"sort": str},
    "loaded": {"versions": dict[str, str], "code": dict[str, str]},
    "model": {"model": Model},
    "inputs": {"inputs": list[Form]},
    "dataset": {"dataset": Dataset},
    "series": {"slot": Literal[0, 1, 2, 3], "layers": list[str], "rank": Int | None},
    "rank": {"rank": Int, "world": Annotated[int, Meta(ge=1, le=10**6)]},
    "rank_end": {**_RANK, "steps": Int, "fault": FaultEntry | None},
    "rank_state": {**_RANK, "pid": Int, "work": Int, "fault": FaultEntry},
    "rank_exit": {"pid": Int, "status": Int | None},
}
LEDGER_EVENTS: dict[str, dict[str, Any]] = {
    "round": {
        **dict.fromkeys(("serial", "round", "asked", "answered"), Int),
        **dict.fromkeys(("setting", "outcome"), _TEXT),
        "stage": Stage,
        "limit": Number,
        "result": Statistics | None,
        "clients": list[TurnEntry],
    },
    "server": {"state": str},
    "visit": {
        **dict.fromkeys(("node", "client"), str),
        **dict.fromkeys(("message", "stage", "received"), _TEXT),
        **dict.fromkeys(("round", "steps"), Int | None),
    },
    "farewell": {
        **dict.fromkeys(("sent", "raised"), _TEXT),
        "seconds": Seconds,
        "origin": FaultEntry | None,
        "inputs": list[str] | None,
    },
    "inflated": {"round": Int, "origin": FaultEntry},
}
