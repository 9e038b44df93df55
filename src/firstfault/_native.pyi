"""The compiled part of firstfault: the engine and the tape."""

import enum
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NoReturn

from firstfault._base.catalogue import Message

class LogSection(enum.Enum):
    FAULT = 0
    FACT = 1
    WARNING = 2
    SKIP = 3

class EventLogWriter:
    steps: int
    calls: int
    ignored: int
    def __init__(self, path: bytes, skip_bytes: int = 0, with_history: bool = False) -> None: ...
    def append(self, lane: LogSection, payload: bytes, /) -> bool: ...
    def store_again(self, path: bytes, /) -> None: ...
    def detach(self) -> None: ...

class EventLogError(Exception): ...

class EventLogContents:
    @property
    def pid(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def calls(self) -> int: ...
    @property
    def ignored(self) -> int: ...
    @property
    def step_seconds(self) -> float: ...
    @property
    def events(self) -> list[tuple[LogSection, int, bytes]]: ...
    def dropped(self, lane: LogSection, /) -> int: ...

def read_event_log(path: bytes, /) -> EventLogContents: ...
def event_log_progress(path: bytes, /) -> tuple[int, int, int]: ...
def section_bytes(path: bytes, lane: LogSection, /) -> int: ...

class Tally:
    count: int
    lines: list[int]
    row: int
    text: str
    path: str

class Column:
    name: str
    numbers: int
    quoted_numbers: int
    literal: Tally
    non_finite: Tally
    missing: Tally
    text: Tally
    listed_numbers: int
    listed_non_finite: Tally
    listed_missing: Tally

class Table:
    rows: int
    items: int
    columns: list[Column]
    damage: Tally
    empty_rows: Tally
    remarks: Tally

class TableReader:
    def feed(self, text: str, /) -> None: ...
    def finish(self) -> Table: ...

def csv_reader(delimiter: str, width: int, first_line: int, /) -> TableReader: ...
def json_reader(lines: bool, /) -> TableReader: ...
def cell_kind(cell: str, /) -> str: ...
def scan_strided(data: memoryview, dtype_name: str, shape: list[int], strides: list[int], /) -> Stats:
    """Strides are in elements. Raises ValueError if the view reaches outside `data`."""

class TensorRole(enum.Enum):
    unknown = 0
    parameter = 1
    statistic = 2
    variance = 3

class UpdateDefect(enum.Enum):
    nan = 0
    inf = 1
    state = 2
    weight = 3

class AggregationMethod(enum.Enum):
    mean = 0
    median = 1
    trimmed_mean = 2
    krum = 3
    similarity = 4

class ServerOptimizer(enum.Enum):
    momentum = 0
    adam = 1
    yogi = 2
    adagrad = 3

class Schema:
    def __init__(self, names: list[str], roles: list[TensorRole], model: list[Any] | None) -> None: ...

class UpdateProblem:
    defect: UpdateDefect
    tensor: int | None
    text: str

class UpdateRejection:
    update: int
    problem: UpdateProblem

class UpdateOutlier:
    update: int
    text: str

class AggregationOptions:
    def __init__(
        self, method: AggregationMethod, trim: float, malicious: int, select: int, threads: int, /
    ) -> None: ...

class AggregationOutcome:
    rejected: list[UpdateRejection]
    outliers: list[UpdateOutlier]
    used: list[int]
    invalid: UpdateProblem | None

class RunningMean:
    empty: bool
    def __init__(self, schema: Schema, threads: int, /) -> None: ...
    def add(self, arrays: list[Any], weight: float, /) -> UpdateProblem | None: ...
    def finish(self, results: list[Any], /) -> UpdateProblem | None: ...

class ServerSettings:
    def __init__(
        self, kind: ServerOptimizer, rate: float, beta1: float, beta2: float, tau: float, round: int, threads: int, /
    ) -> None: ...

def role_from_name(name: str, /) -> TensorRole: ...
def aggregate(
    schema: Schema, updates: list[list[Any]], weights: list[float], options: AggregationOptions, results: list[Any], /
) -> AggregationOutcome: ...
def inspect_update(
    schema: Schema, arrays: list[Any], weight: float, threads: int, /
) -> tuple[UpdateProblem | None, Stats]: ...
def copy_array(source: Any, target: Any, /) -> None: ...
def server_state_sizes(schema: Schema, kind: ServerOptimizer, /) -> list[int]: ...
def server_step(
    schema: Schema, settings: ServerSettings, results: list[Any], state: list[Any], /
) -> tuple[UpdateProblem | None, list[int]]: ...

class SweepEnding(enum.Enum):
    complained = 0
    signalled = 1
    exited = 2
    timed_out = 3
    out_of_memory = 4

class Sweep:
    def __init__(
        self,
        task: object,
        records: list[tuple[int, int]],
        workers: int,
        retries: int,
        timeout_ms: int,
        memory_limit: int,
    ) -> None: ...
    def advance(self) -> list[tuple[int, int, list[tuple[SweepEnding, int, bytes]]]]: ...
    def wait(self) -> None: ...
    def finished(self) -> bool: ...
    def settled(self) -> list[tuple[int, int]]: ...
    def close(self) -> None: ...

class WorkerLog:
    @staticmethod
    def begin(path: bytes) -> None: ...
    def account(self, path: bytes, living: bool) -> tuple[bytes, bytes, bytes, bytes, int] | None: ...

def prepare_traps(
    libraries: list[str],
    files: list[str],
    gateways: list[str],
    announce: Callable[[int, Any], None],
    set_compiler: Callable[[Any], object],
) -> bool: ...
def trap_this_thread() -> None: ...
def trap_counts() -> list[int]: ...
def trap_site(number: int) -> tuple[str, list[tuple[bytes, int]]]: ...
def trap_frames(stack: list[tuple[bytes, int]]) -> list[tuple[bytes, bytes, bytes, int, bool]]: ...
def begin_trap_experiment(sanitized: list[int]) -> None: ...
def end_trap_experiment() -> None: ...
def holds_bad_value(record: object, nan: bool, inf: bool, other: Callable[[object], bool]) -> bool: ...

class InFlight:
    index: int | None
    name: str

class Evidence:
    signal: int
    thread: int
    time_ns: int
    fatal: bool
    depth: int
    reason: str
    reason_code: str
    mapped_file: str | None
    python_stack: bytes
    def native_stack(self) -> list[dict[str, Any]]: ...

class CrashLog:
    pid: int
    progress: int
    held: bool
    def __init__(self, path: bytes, /) -> None: ...
    def note(self, number: int, /) -> bytes: ...
    def in_flight(self, thread: int = 0) -> InFlight | None: ...
    def crash(self) -> Evidence | None: ...
    def release(self) -> None: ...
    def sample(self, milliseconds: int, /) -> Evidence | None: ...

class SampleTracker:
    def __init__(self, keys: object, /) -> None: ...
    def begin(self, loader: bytes, /) -> bool: ...
    def end(self) -> None: ...

def open_crash_log(path: bytes, attendant: int, /) -> None: ...
def die_with_parent() -> None: ...
def arm() -> None: ...
def write_note(number: int, note: bytes, /) -> None: ...
def trace_opens(log: int, original: bytes, substitute: bytes, /) -> bool: ...
def copy_aside() -> int: ...
def copy_as_child(scratch: bytes, writable: bytes, /) -> tuple[int, bool]: ...
def fork_isolated(keep: int, scratch: bytes, writable: list[bytes], /) -> tuple[int, bool]: ...
def trace_lines(guard: WriteGuard, checker_for: Callable[[CodeType], object], /) -> None: ...

class WriteGuard:
    def __init__(self, writable: list[bytes], /) -> None: ...
    @property
    def is_active(self) -> bool: ...
    @property
    def is_paused(self) -> bool: ...
    @property
    def depth(self) -> int: ...
    @property
    def refused(self) -> bytes: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def release(self) -> None: ...

class Supervisor:
    def __init__(self, command: list[bytes], environment: list[bytes], /) -> None: ...
    def wait(self, milliseconds: int, /) -> int | None:
        """The exit status, minus the number of the signal that ended the program, or None if it is still running."""
    def signal_all(self, signal: int, /) -> None: ...
    def bytes_written(self) -> int: ...

def die_by(signal: int, /) -> NoReturn: ...
def check_state(name: str, stats: Stats, before: str = "unknown") -> Message | None:
    """Why a stored tensor is invalid. `before` is what it held when last seen valid: unknown, finite or infinite."""

class Stats:
    def __init__(
        self,
        count: int = 0,
        nan: int = 0,
        inf: int = 0,
        negative_inf: int = 0,
        first_bad: int | None = None,
        min: float = ...,
        max: float = ...,
        norm: float = 0.0,
    ) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def nan(self) -> int: ...
    @property
    def inf(self) -> int: ...
    @property
    def negative_inf(self) -> int: ...
    @property
    def first_bad(self) -> int | None: ...
    @property
    def min(self) -> float: ...
    @property
    def max(self) -> float: ...
    @property
    def norm(self) -> float: ...
    @property
    def bad(self) -> bool: ...
    def merged(self, later: Stats) -> Stats: ...

def scan(array: object, threads: int = 1) -> Stats:
    """Raises TypeError for an array that the engine cannot read in place."""

def scan_buffer(buffer: object, dtype_name: str, threads: int = 1) -> Stats:
    """Scan contiguous little-endian bytes as values of a type such as "bfloat16"."""

def is_on_host(tensor: object) -> bool:
    """`is_viewable`, unless the device path is forced."""

def device_path_forced() -> bool: ...
def force_device_path(forced: bool) -> None: ...
def is_viewable(tensor: object) -> bool:
    """Whether this is a PyTorch tensor that the engine can read in place."""

def force_tensor_fallback(forced: bool) -> None: ...
def active_isa() -> str: ...
def force_isa(name: str) -> None: ...
def supported_isas() -> list[str]: ...

class Operand:
    """An argument or a result of a kernel. `value` is a host array, a number or a list of numbers."""

    def __init__(self, name: str, value: object, mask: bool = False, made_at: str = "") -> None: ...

class Call:
    def __init__(self, op: str, kernel: str, inputs: list[Operand], outputs: list[Operand]) -> None: ...

class Divergence:
    @property
    def onset(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def growth(self) -> float: ...
    @property
    def layer(self) -> str | None: ...
    @property
    def change(self) -> str | None: ...
    @property
    def message(self) -> Message: ...
    @property
    def code(self) -> str: ...
    @property
    def cause(self) -> str: ...
    @property
    def fix(self) -> str: ...

class SeriesWriter:
    def __init__(self, record: EventLogWriter, slot: int, layer_of: list[int], /) -> None: ...

class Series:
    @property
    def count(self) -> int: ...
    def chart(self, points: int, group: int) -> tuple[list[int], list[list[float | None]]]:
        """Steps, and the loss, learning rate, gradient norm, input scale and each group of layers at them."""

class StepRange:
    first: int
    last: int

class Contrast:
    steps: StepRange
    a: float
    b: float

class Clue(enum.Enum):
    ONLY_WEIGHTS = 0
    FIRST_GRADIENT = 1
    MOST_WEIGHTS = 2
    MOST_GRADIENT = 3

class SuspectLayer:
    layer: int
    clue: Clue
    norms: Contrast

class FirstDifference:
    agreed: int
    steps: StepRange | None
    suspect: SuspectLayer | None
    loss: Contrast | None
    learning_rate: Contrast | None
    input_scale: Contrast | None
    rounding: bool
    visible: StepRange | None

def find_first_difference(a: Series, b: Series, same_layers: bool) -> FirstDifference: ...
def most_layers(slot: int, /) -> int: ...
def read_series(path: bytes, slot: int, /) -> Series: ...

class History:
    """One optimizer's steps, in bounded memory. Unknown numbers are NaN."""

    steps: int
    sweeps: bool
    """Whether the learning rate is rising as it does in a range test."""
    weights_norm: float

    def attach(self, series: SeriesWriter, /) -> None: ...
    def weigh(self, norms: list[float], /) -> None:
        """The norm of each parameter after the update, where that costs nothing to know."""
    def add(
        self,
        step: int,
        loss: float,
        lr: float,
        input_scale: float,
        input_shape: tuple[int, ...] | int | None,
        norms: bytes,
    ) -> bool:
        """True, once at most, when a finite run is blowing up. The shape may be a hash; `norms` are float64."""

    def diverged(self, names: list[str]) -> Divergence | None:
        """The first call after `add` returned True gives the warning. Any other means that a NaN or Inf appeared."""

class Explanation(Message):
    def __init__(self, code: str, cause: str, fix: str) -> None: ...

def explain(
    *,
    phase: str,
    call: Call,
    source: str = "operation",
    tensor: str = "",
    forward: Call | None = None,
    hidden_by: str = "",
    hidden_at: str = "",
    optimizer: str = "",
    settings: dict[str, float] = ...,
) -> Message:
    """The cause and the fix of the bad value that `call` made. The arguments are the engine's `Evidence`."""

def explain_clip(norm: float, dtype: str, tensors: list[tuple[str, float]], zeroed: bool) -> Message:
    """A clip's norm overflowed. `tensors` has each gradient's name and norm; the dominant ones are named."""

def explain_frozen(parameter: str, state: str, largest_gradient: float, dtype: str) -> Message: ...
def explain_skipping(count: int, scale: float, gradient: Message | None = None) -> Message: ...

class Magnitude:
    """fraction * 2**exponent: a norm or a factor that may lie far outside the range of a float."""

    def __init__(self, value: float, exponent: int = 0) -> None: ...
    @staticmethod
    def from_powers(pivot: Magnitude, sum: float, p: float) -> Magnitude: ...
    @property
    def fraction(self) -> float: ...
    @property
    def exponent(self) -> int: ...
    @property
    def finite(self) -> bool: ...
    def __float__(self) -> float: ...

def p_norms(arrays: list[Any], p: float, threads: int) -> list[Magnitude]: ...
def total_norm(norms: list[Magnitude], p: float) -> Magnitude: ...
def clip_factor(norm: Magnitude, max_norm: float) -> Magnitude | None: ...
def scale(arrays: list[Any], factor: Magnitude, threads: int) -> None:
    """Writes in place. The caller checks that the arrays may be written."""

class Source(enum.Enum):
    batch = 1
    tensor = 2
    parameter = 3
    buffer = 4

class Value:
    stats: Stats
    producer: int
    mask: bool
    masked_by: int

class Trace:
    origin: int
    path: list[int]
    hidden_by: int

class Graph:
    def add_source(self, stats: Stats, source: Source, /) -> int: ...
    def add_op(
        self,
        inputs: list[int],
        outputs: list[Stats],
        *,
        backward: bool = False,
        keeps_masks: bool = False,
        writes_infinity: bool = False,
        selects: bool = False,
        scratch_outputs: bool = False,
        forward: int = -1,
    ) -> int: ...
    def value(self, value: int, /) -> Value: ...
    def first_output(self, op: int, /) -> int: ...
    def is_origin(self, op: int, /) -> bool: ...
    def last_read(self, window: int, /) -> int | None: ...
    def trace(self, symptom: int, /) -> Trace | None: ...

class Isolated:
    origin: int
    benign: list[int]
    confirmed: bool

def isolate_origin(first: int, trial: Callable[[list[int]], int | None], /) -> Isolated: ...
def find_bad_samples(
    count: int, spare: int, hints: list[int], faulty: Callable[[list[int]], bool | None]
) -> list[int]: ...

class Kind(enum.Enum):
    function = 0
    module = 1
    compound = 2
    backward = 3

class Trait(enum.IntFlag):
    IGNORED = 1
    WRITES = 2
    MARKS = 4
    RANDOM = 8
    ALIASES = 16
    READS_OUT = 32
    INSPECTS = 64
    LOSS = 128
    BACKWARD = 256
    DIFFERENTIATES = 512
    GETS_GRADIENT = 1024
    SETS_GRADIENT = 2048
    ZEROES = 4096
    MOVES = 8192
    ALLOCATES = 16384
    EXPOSES = 32768
    HOOKS = 65536
    MULTIPLIES = 131072
    DIVIDES = 262144
    INVERTS = 524288
    RAISES = 1048576

class OnUnwind:
    """Calls `callback` if it is freed while an exception is in flight."""

    def __init__(self, callback: Callable[[], object]) -> None: ...

class Stack:
    @staticmethod
    def capture(loop_variables: Callable[[CodeType, int], list[tuple[str, int]]], /) -> Stack: ...
    def frames(self) -> list[tuple[CodeType, int, dict[str, object]]]: ...

class Argument:
    producer: int
    output: int
    after: int
    version: int
    needs_grad: bool
    written: bool
    foreign: bool
    from_model: bool
    value: Any
    before: Any
    batch: Any

class Entry:
    id: int
    kind: Kind
    traits: int
    holes: int
    neighbours: list[int]
    stack: Stack
    step: int
    error: int
    grad_enabled: bool
    training: bool
    constant: bool
    pinned: bool
    cleared: bool
    until_backward: int
    arguments: list[Argument]
    from_model: bool
    from_gradient: bool
    stalled: bool
    callable: Any
    args: Any
    kwargs: Any
    rng: tuple[list[Any], bytes] | None
    autocast: dict[str, Any] | None
    notes: dict[str, int | float | str | bool] | None

class TapeContext:
    enabled: bool
    steps: int
    has_optimizer: bool
    optimizer_stepped: bool
    has_backward: bool
    generators: list[Any]
    generator_region: tuple[int, int]
    regions: list[tuple[int, int]]
    calm: bool
    epoch: int
    def __init__(self, adapter: object) -> None: ...
    def follow(self, optimizer: object, history: History, /) -> None: ...
    def install(self) -> None: ...
    def watch_signs(self) -> None: ...
    def origin_of_bad(self, tensor: object, /) -> tuple[Entry, list[Any] | None] | None:
        """The call that made this tensor's NaN or Inf, and its tensors if kept. One that it overwrote may be None."""
    def origin_of_negative(self, tensor: object, /) -> tuple[Entry, None] | None: ...
    def forget_origins(self) -> None: ...
    def forget_run(self) -> None: ...
    def tag_batch(self, data: object, batch: object) -> None: ...

class TapeSnapshot:
    stack: Stack
    notes: Any

class Tape:
    hooks: Any
    alert: bool
    following: bool
    behind: bool
    holding: bool
    skipping: bool
    resets: int
    updating_by_hand: bool
    gradients_written: bool
    stalled: bool
    stepping: bool
    scaled: bool
    inputs_noted: bool
    fused_scaling: bool
    unclipped_norms: list[float]
    STATE_PERIOD: int
    def __init__(self, context: TapeContext, mode: object) -> None: ...
    @property
    def paused(self) -> Tape: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None: ...
    def step(self, run: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...
    def remember_step(self, history: History, norms: list[float], groups: object, /) -> bool: ...
    def moment(self) -> TapeSnapshot: ...
    def exchange(self, moment: TapeSnapshot, /) -> None: ...
    def observe(self, loss: float | None, input_scale: float | None) -> None: ...
    def take_back_step(self, step: int, /) -> None: ...
    def updated(self, counts: bool, /) -> None: ...
    def finish_manual_update(self) -> None: ...
    def gradients_zeroed(self) -> None: ...
    def release_backward_passes(self) -> None: ...
    def entries(self, after: int = -1) -> list[Entry]: ...
    def clear(self) -> None: ...
    def backward_inside(self, run: object, function: object, args: tuple[Any, ...], kwargs: object, /) -> Any: ...
    def live_outputs(self, entry: int, /) -> list[tuple[int, Any]]:
        """The outputs of that call that are still alive, each with its position."""
    def call_as(
        self, kind: Kind, run: object, subject: object, args: tuple[Any, ...], kwargs: object, holds_borrowed: bool, /
    ) -> Any:
        """Call `run`, and tape that as a call of `subject`. One that holds borrowed memory is dropped at the update."""
    def call_compiled(self, function: object, args: tuple[Any, ...], kwargs: object, models: list[Any], /) -> Any: ...
    def call(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...

class Survey:
    norms: list[float]
    elsewhere: list[tuple[int, Any]]
    largest: float
    near_overflow: bool

class Buffers:
    SMALL: int
    kept_in: int
    def __init__(self, copy_all: bool) -> None: ...
    def add(self, module: object, key: str, is_variance: bool, /) -> None: ...
    def get(self, position: int, /) -> Any: ...
    def copy(self, position: int, /) -> bytearray: ...

class LineEvent(enum.Enum):
    call = 0
    line = 1
    leave = 2
    tired = 3

def listen_to_numpy(array_type: type, listener: Callable[[str, int], float] | None) -> bool:
    """The listener gets each floating-point warning and its site, and gives the seconds for which that is muted."""

def follow_lines(
    follower: Callable[[LineEvent, FrameType, Any], FrameType | None], skip: FrameType | None, events: int
) -> bool:
    """In this thread, unless it has a tracer. `skip`, like a frame that the follower gives, is passed over."""

def stop_following() -> None: ...
def call_in_main_thread(callback: Callable[[], object], /) -> None: ...
def frame_variable(frame: FrameType, name: str, index: int, /) -> Any: ...
def find_instances(*classes: type) -> list[Any]:
    """All that the garbage collector knows, found without running any of their code."""

def values_in(object: object) -> list[Any]:
    """The arrays and tensors that can be reached from it, and the numbers that may not be finite."""

def bad_values_in(object: object) -> list[tuple[Any, Stats]]: ...
def outermost_tape() -> Tape | None: ...
def compiled_tape() -> Tape | None: ...
def surface_tape() -> Tape | None: ...
def make_gate(kind: Kind, original: object) -> Any: ...
def make_function_dispatcher(original: object, /) -> Callable[..., Any]: ...
def make_function_handler() -> Callable[..., Any]: ...
def holds_borrowed_memory(object: object) -> bool:
    """Whether a tensor or an array in it keeps memory from being closed or resized."""

def with_own_memory(tensor: Any, /) -> Any:
    """The same tensor, or a copy if it borrows its memory, as one from `torch.from_numpy` does."""

def note_differentiation() -> None: ...
def tensors_in(object: object) -> list[Any]: ...
def survey_groups(groups: object, gradients: bool) -> Survey: ...
def survey_tensors(tensors: Iterable[Any], /) -> Survey: ...
