"""Defines the finding that an integration hands to the session. Its fields keep their names in report.json."""

import dataclasses
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

from firstfault._base.catalogue import Message
from firstfault._native import Stats

Kind = Literal["nan", "inf", "divergence", "silent", "crash", "hang", "dropped", "exception"]
Phase = Literal["input", "forward", "backward", "clip", "optimizer", "aggregate", "state"]
Confidence = Literal["reproduced", "observed", "inferred"]
Context = dict[str, int | float | str | bool]


@dataclass(frozen=True)
class Frame:
    """Locates a call in the source. Columns count UTF-8 bytes from 0, and are known from Python 3.11 on."""

    function: str
    file: str
    line: int
    column: int | None = None
    end_column: int | None = None


@dataclass(frozen=True)
class BadValue:
    """Says what to mark in the blamed sample, besides NaN and Inf."""

    problem: Literal["range", "length", "shape", "type", "missing"]
    field: str | None = None  # as in "['label']", "[1]" or ".mask", and "" for all of it. None: find it by its values
    noun: str = "value"  # for "range": "label", "token id" or "target"
    low: float | None = None  # with `high`, the valid range, both included. For "length", `high` is the longest allowed
    high: float | None = None
    values: tuple[float, ...] = ()  # those that the operation refused. For "length", the length that it got
    allowed: tuple[float, ...] = ()  # valid although outside the range, as an `ignore_index` is
    expected: str | None = None  # for "shape" and "type", what the other samples have: "[3, 32, 32]" or "int"


@dataclass
class Blamed:
    """Holds the samples that a finding blames, and a copy of the first. `_diagnosis/samples` makes it."""

    source: str  # the name of the dataset, stream, array or table
    keys: list[Any]  # the indices or positions
    origin: Literal["dataset", "stream", "rows"]
    worker: int | None = None
    identity: str | None = None  # the first sample's id in the user's own table
    dataset_id: int | None = None  # the `id` of the dataset, which a forked child shares with its parent
    content: list[Any] | None = None  # the first sample's fields, or None if it cannot be loaded
    row: list[Any] = field(default_factory=list)  # the fields of what the dataset looks up to make that sample
    description: Any = None  # by which a later run knows the sample: see `quarantine.blamed`
    file: Any = None  # the size and some lines of its file
    is_kept: bool = False  # its files have been written


@dataclass
class Finding:
    """Describes one fault. Whatever is not known stays None, as wrong blame is worse than none."""

    code: str
    kind: Kind
    cause: str
    fix: str
    confidence: Confidence
    step: int | None = None
    phase: Phase | None = None
    op: str | None = None
    module: str | None = None
    tensor: str | None = None
    location: Frame | None = None
    stack: list[Frame] = field(default_factory=list)  # innermost first
    context: Context = field(default_factory=dict)
    sample: int | None = None
    data_file: str | None = None
    rank: int | None = None
    ranks: list[int] | None = None  # all on which it originated, once ranks have compared; empty if unclear
    round: int | None = None
    client: str | None = None
    node: str | None = None  # the framework's own id of that client
    signal: str | None = None
    native_function: str | None = None
    native_stack: list[dict[str, Any]] = field(default_factory=list)

    label: str | None = None  # shown under the marked source: "196 of 3,136 values are NaN"
    sample_test: str | None = None  # what the test of the samples showed: "301 of Reviews; the same batch without ..."
    operands: list[dict[str, Any]] = field(default_factory=list)  # name, dtype, shape, nan, inf, min, max
    path: list[str] = field(default_factory=list)  # from the origin to the symptom
    notes: list[str] = field(default_factory=list)
    pid: int | None = None  # only if it is not the process that reports
    host: str | None = None  # with `namespace`, only if that process is not in the launcher's PID namespace
    namespace: str | None = None
    worker: dict[str, int] | None = None  # id, seed
    in_flight: dict[str, Any] | None = None  # dataset, sample, data_file, batch, position
    memory: dict[str, Any] | None = None  # history, limit, oom_kills
    processes: list[dict[str, Any]] = field(default_factory=list)  # in a hang, where each one stands
    weights_intact: bool | None = None  # whether the fault was caught before it changed the weights
    ended_by_program: bool = False  # by its own exception or exit, so no policy can get past it
    can_skip_sample: bool | None = None  # for an exception, whether the policy `skip` would drop its sample
    sample_count: int | None = None  # how many samples are blamed, of which `sample` is the first
    sample_file: str | None = None  # what `firstfault show` prints, as a path inside the attempt's folder
    commands: list[dict[str, str]] = field(default_factory=list)  # title, command: what the user can run next

    # The user's data, which `stored_fields` leaves out so that it never enters an event log or a report.
    blamed: Blamed | None = field(default=None, repr=False, compare=False)
    bad_values: list[BadValue] = field(default_factory=list, repr=False)

    # What a shared report may say of the cause, as data.
    crash_reason: str | None = None  # the engine's code, such as "null-pointer"
    hang_limit: float | None = None  # the seconds of --hang-after
    exception_type: str | None = None  # the name of the class that the program or a client raised
    sample_cleared: bool | None = None  # whether a test showed that the sample in flight is not the cause

    # Not a field, so that nothing stores its parameters by accident. `dataclasses.replace` still copies it.
    _message: InitVar[Message | None] = None

    def __post_init__(self, _message: Message | None) -> None:
        vars(self)["_message"] = _message

    @staticmethod
    def of(message: Message, kind: Kind, confidence: Confidence, **fields: Any) -> "Finding":
        """Make a finding whose code, cause and fix come from the catalogue."""
        return Finding(message.code, kind, message.cause, message.fix, confidence, _message=message, **fields)

    @property
    def message(self) -> Message:
        """Return the message behind the code, cause and fix, or a verbatim one if they were set as plain strings."""
        message: Message | None = vars(self)["_message"]
        if message is not None and (message.code, message.cause, message.fix) == (self.code, self.cause, self.fix):
            return message
        return Message.verbatim(self.code, self.cause, self.fix)

    def reword(self, message: Message) -> "Finding":
        """Replace the code, cause and fix in place, and return this finding."""
        self.code, self.cause, self.fix, vars(self)["_message"] = message.code, message.cause, message.fix, message
        return self


def stored_fields() -> list[dataclasses.Field[Any]]:
    """Return the fields of `Finding` that a report has."""
    return [entry for entry in dataclasses.fields(Finding) if entry.name not in ("blamed", "bad_values")]


def as_dict(finding: Finding) -> dict[str, Any]:
    """Return a copy of the stored fields, with each frame as a dictionary."""
    whole = dataclasses.asdict(dataclasses.replace(finding, blamed=None))
    return {entry.name: whole[entry.name] for entry in stored_fields()}


def label(stats: Stats) -> str:
    """Say how many of a tensor's values are NaN or Inf, for `Finding.label`."""
    count, what = (stats.nan, "NaN") if stats.nan else (stats.inf, "-inf" if stats.negative_inf == stats.inf else "Inf")
    if stats.count == 1:
        return f"the value is {what}"
    return f"{count:,} of {stats.count:,} values {'is' if count == 1 else 'are'} {what}"


def kind_of(stats: Stats) -> Kind:
    """Return the kind of fault that a tensor with bad values shows."""
    return "nan" if stats.nan else "inf"


def operand_of(name: str, dtype: str, shape: Iterable[int] | None, stats: Stats) -> dict[str, Any]:
    """Build an entry of `Finding.operands`."""
    facts = {"name": name, "dtype": dtype, "shape": None if shape is None else list(shape)}
    return facts | {name: getattr(stats, name) for name in ("nan", "inf", "min", "max")}
