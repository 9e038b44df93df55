"""Words the sentences of a report, as plain text that each format escapes in its own way."""

from __future__ import annotations

from firstfault._base.terminal import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from firstfault._report.model import FaultEntry, FrameEntry, Located, Report, Run, WarningEntry

_VALUES = {"nan": "NaN", "inf": "Inf"}
_EVENTS = {
    "divergence": "training diverged",
    "silent": "training was silently damaged",
    "crash": "the process crashed",
    "hang": "the process hung",
    "dropped": "a client's work never arrived",
}
_ROUNDS = {
    "FF1101": "{client} sent a bad update",
    "FF1102": "{client} sent an update that does not fit the model",
    "FF1103": "{client} sent an update with a bad weight",
    "FF1104": "the aggregation gave an invalid model",
    "FF1105": "nothing was aggregated",
    "FF1106": "{client} timed out",
    "FF1107": "{client} failed",
    "FF1108": "{client} died",
    "FF1109": "training ended with no trained model",
    "FF1111": "the aggregation began to rescale the model",
}
# For an exception, by its code: what raised it if no operation is known, and what the experiments blame.
_RAISERS = {"FF1302": "the dataset", "FF1303": "collation"}
_BLAMED = {"FF1304": "the batch's size", "FF1305": "its batch"}
_PHASES = {
    "input": "the input",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "clip": "gradient clipping",
    "optimizer": "the update",
    "aggregate": "the aggregation",
    "state": "the stored state",
}
SHUT_OUT = "a Python started with -I, -E or -S, or with PYTHONPATH replaced, cannot be watched"
_SKIPPABLE = ("input", "forward", "backward", "clip")
_MOST_CALLERS = 3
_MOST_STEPS = 12


def clip(text: str, longest: int) -> str:
    """Cut a text to this length, with an ellipsis."""
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def first_few(names: list[Any], most: int) -> str:
    """Join the first names with commas, and count the rest."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def cause_of(entry: Located) -> tuple[str, str | None]:
    """Return what a warning, a finding and a fault share when they tell of the same cause."""
    code = "FF0701" if entry["code"] == "FF0702" else entry["code"]  # a blow-up that then overflows
    return code, place(entry["location"]) if entry["location"] else None


def other_warnings(report: Report) -> list[WarningEntry]:
    """Return the warnings that are not the short form of a finding or of the fault."""
    told = {cause_of(entry) for entry in (report["fault"], *report["findings"]) if entry}
    return [entry for entry in report["warnings"] if cause_of(entry) not in told or entry["code"].startswith("FF11")]


def blames_sample(fault: FaultEntry) -> bool:
    """Return whether a test has shown that one sample, or one file of data, causes the fault."""
    return fault["sample"] is not None or bool(fault["data_file"])


def how_to_go_on(report: Report, fault: FaultEntry) -> str:
    """Return the sentence that says how to get past the fault that ended the run."""
    run = report["run"]
    is_block = run["command"] == [] and not report.get("private")

    def option(name: str, value: str) -> str:
        return f'watch({name.replace("-", "_")}="{value}")' if is_block else f"--{name} {value}"

    has_command = any(entry["title"] == "Train past it" for entry in fault.get("commands", ()))
    otherwise = f"To go on, apply the fix above{', or leave the sample out as below' * has_command}."
    if fault["kind"] in ("crash", "hang"):
        if blames_sample(fault) and fault["worker"] and run["policy"] != "skip":
            return f"To go on without that sample, use {option('on-fault', 'skip')}."
        if fault["code"] == "FF0904":
            return f"To go on through a stall, raise --hang-after or use {option('on-fault', 'warn')}."
        if blames_sample(fault) and not has_command:
            return "To go on, `firstfault sweep` lists the bad samples, for --quarantine."
        return otherwise
    if fault["kind"] == "exception":
        if fault.get("can_skip_sample") and run["policy"] != "skip":
            return f"To go on without such samples, use {option('on-fault', 'skip')}."
        if fault.get("can_skip_sample") and report["skips"]:
            return f"To go on, {'max_skips' if is_block else '--max-skips'} allows more skips."
        return otherwise
    if fault["code"] == "FF0506":  # every step is bad
        return otherwise
    if fault["ended_by_program"]:
        return "The program ended by itself at this value. To go on, apply the fix above."
    ways = [f"{option('on-fault', 'warn')} only reports it", f"{option('ignore', fault['code'])} accepts this fault"]
    if run["policy"] == "skip":
        ways[:0] = [f"{'max_skips' if is_block else '--max-skips'} allows more skips"] * bool(report["skips"])
    elif fault["kind"] != "divergence" and (fault["phase"] in _SKIPPABLE or fault["code"] in _ROUNDS):
        ways.insert(0, f"{option('on-fault', 'skip')} drops each bad step")
    return f"To go on past it: {'; '.join(ways)}."


def place(frame: FrameEntry) -> str:
    """Format a frame as file:line."""
    return f"{frame['file']}:{frame['line']}"


def marked(line: str, location: FrameEntry) -> tuple[str, ...]:
    """Split a line into before the operation, the operation, and after. With bad columns, all of it is marked."""
    encoded = line.encode(errors="replace")
    start, end = location["column"], location["end_column"]
    if start is None or not 0 <= start < len(encoded):
        start, end = len(encoded) - len(encoded.lstrip()), None
    if end is None or end <= start:
        end = len(encoded)
    return tuple(part.decode(errors="ignore") for part in (encoded[:start], encoded[start:end], encoded[end:]))


def excerpt(fault: FaultEntry) -> list[tuple[int | str, ...]]:
    """Return each source line's number and the three parts of `marked`, without the lines' shared indentation."""
    if not fault["source"] or not fault["location"]:
        return []
    *context, last = fault["source"]["lines"]
    lines = [*((line, "", "") for line in context), marked(last, fault["location"])]
    starts = [start.replace("\t", "    ") for start, _, _ in lines]
    shared = min(len(start) - len(start.lstrip(" ")) for start in starts)
    first = fault["source"]["first_line"]
    return [(first + position, start[shared:], *lines[position][1:]) for position, start in enumerate(starts)]


def folder(run: Run) -> str:
    """Return the run's folder, quoted for a shell."""
    import shlex

    return shlex.quote(run["folder"])


def replay(report: Report) -> str | None:
    """Return the command that reproduces the fault, if there is one."""
    capsule = next((entry for entry in report["saved"] if entry["kind"] == "capsule"), None)
    if capsule is None:
        return None
    return f"firstfault replay {folder(report['hosts'][capsule['host']] if 'host' in capsule else report['run'])}"


def with_samples(report: Report) -> list[tuple[str, FaultEntry]]:
    """Return the entries that have a stored sample, each with its sort. The fault that ended the run comes first."""
    entries = [("fault", fault) for fault in (report["stopped_by"], report["fault"]) if fault]
    entries += [("skip", skip) for skip in report["skips"]] + [("finding", entry) for entry in report["findings"]]
    distinct: dict[str | None, tuple[str, FaultEntry]] = {}
    for sort, fault in entries:
        distinct.setdefault(fault.get("sample_file"), (sort, fault))
    return [entry for name, entry in distinct.items() if name]


def next_commands(report: Report, default_folder: bool = False) -> list[tuple[str, str]]:
    """Return the titled commands that show a blamed sample, train past it and find others like it.

    `default_folder` says that a command which is given no folder reads this run.
    """
    commands = []
    if with_samples(report):
        folders = [] if default_folder else list(map(folder, report["hosts"] or [report["run"]]))
        commands.append(("See it", " ".join(["firstfault show", *folders])))
    faults = (fault for fault in (report["stopped_by"], report["fault"], *report["findings"]) if fault)
    suggested = next(filter(None, (fault.get("commands") for fault in faults)), [])
    return commands + [(entry["title"], entry["command"]) for entry in suggested]


def aligned(commands: list[tuple[str, str]]) -> list[str]:
    """Return titled commands as lines in two columns."""
    width = max((len(title) for title, _ in commands), default=0) + 4
    return [f"{title + ':':{width}}{command}" for title, command in commands]


def command(run: Run) -> str:
    """Return the program's command line, quoted for a shell."""
    import shlex

    return shlex.join(run["command"][1:] if run["command"][:1] == ["--"] else run["command"])


def headline(fault: FaultEntry) -> str:
    """Say in one line what happened, when and where."""
    op, phase, value = fault["op"], fault["phase"], _VALUES.get(fault["kind"])
    if fault["code"] in _ROUNDS and not op:
        text = _ROUNDS[fault["code"]].format(client=f"client {fault['client']}" if fault["client"] else "a client")
        return text + ("" if fault["round"] is None else f" in round {fault['round']}")
    if fault["kind"] == "exception":
        return _exception_headline(fault)
    if value and op:
        text = f"the gradient of {op} became {value}" if phase == "backward" else f"{op} made {value}"
    elif value:
        text = f"{value} appeared"
    elif fault["kind"] == "silent" and op:
        text = f"{op} silently damaged training"
    else:
        text = _EVENTS.get(fault["kind"], fault["kind"]) + (f" with {fault['signal']}" if fault["signal"] else "")
    if fault["step"] is not None:
        text += f" at step {fault['step']:,}"
    module, tensor = fault["module"], fault["tensor"]
    subject = (module or tensor) if phase in ("forward", "backward") else (tensor or module)
    if where := " of ".join(filter(None, (_PHASES.get(phase or ""), subject))):
        text += f", in {where}"
    return text


def _exception_headline(fault: FaultEntry) -> str:
    raiser = fault["op"] or _RAISERS.get(fault["code"]) or fault["module"] or "the program"
    when = "" if fault["step"] is None else f" at step {fault['step']:,}"
    count = fault.get("sample_count") or 1
    blamed = _BLAMED.get(fault["code"], "one sample" if count == 1 else counted(count, "sample"))
    return f"{raiser} raised {fault['exception_type'] or 'an exception'}{when}, because of {blamed}"


def context(fault: FaultEntry) -> str:
    """Format the host, rank, round, client and loop variables of a fault."""
    identity = {"host": fault.get("host"), "rank": fault["rank"], "round": fault["round"], "client": fault["client"]}
    known = {name: value for name, value in identity.items() if value is not None}
    return ", ".join(f"{name}={value}" for name, value in {**known, **fault["context"]}.items())


def details(fault: FaultEntry) -> list[tuple[str, str]]:
    """Return the labelled lines under the source, in the order in which they are shown."""
    from firstfault._report.formats import _crashes

    sample = fault["sample_test"] or ("" if fault["sample"] is None else str(fault["sample"]))
    if fault["data_file"] and fault["data_file"] not in sample:
        name, semicolon, test = sample.partition("; ")
        sample = f"{name} ({fault['data_file']}){semicolon}{test}" if sample else fault["data_file"]
    places = [place(frame) for frame in fault["stack"]]
    here = place(fault["location"]) if fault["location"] else None
    callers = places[places.index(here) + 1 :] if here and here in places else []
    cause, *more = fault["cause"].split("\n") if fault["code"] == "FF1107" else [fault["cause"]]  # a client's error
    lines = [
        ("cause", cause),
        *(("", line.expandtabs(4)) for line in more),
        ("tensor", "" if (fault["tensor"] or "") in headline(fault) else fault["tensor"]),
        ("module", fault["module"] if fault["kind"] == "exception" and fault["op"] else ""),
        ("sample", sample),
        ("path", " -> ".join(fault["path"])),
        ("from", " <- ".join(callers[:_MOST_CALLERS])),
        *_crashes.details(fault),
        *(("note", note) for note in dict.fromkeys(fault["notes"])),
        ("note", "this is inferred, not seen directly" if fault["confidence"] == "inferred" else ""),
        ("fix", fault["fix"]),
    ]
    return [(label, text) for label, text in lines if text]


def watched(report: Report, verb: str = "watched ") -> str:
    """Say how much training was seen, after this verb."""
    coverage = report["coverage"]
    work = _federated_work(report["federation"]) if report["federation"] else []
    if count := coverage["steps"] or coverage["model_calls"]:
        work.append(counted(count, "step" if coverage["steps"] else "model call"))
    if not work:
        return "no training was seen"
    frameworks = " and ".join(coverage["frameworks"])
    return f"{verb}{' and '.join(work)} of {frameworks} in {counted(coverage['processes'], 'process')}"


def _federated_work(federation: dict[str, Any]) -> list[str]:
    if rounds := federation["rounds"]:
        return [counted(sum(round["stage"] == "train" for round in rounds) or len(rounds), "round")]
    return [counted(federation["messages"], "message")] if federation["messages"] else []


def facts(report: Report) -> list[tuple[str, str]]:
    """Return the labelled lines that someone would need to repeat the run."""
    known = report["facts"]
    seconds, step = known["timings"]["seconds"], known["timings"]["step_seconds"]
    times = [f"{seconds:,.1f} s"] if seconds else []
    times += [f"about {step * 1000:g} ms a step" if step < 1 else f"about {step:g} s a step"] if step else []
    lines = {
        "Time": times,
        "Model": [f"{counted(m['values'], 'value')} in {counted(m['tensors'], 'tensor')}" for m in known["models"]],
        "Input": [f"{form['dtype']} {form['shape']}" for form in known["inputs"]],
        "Data": [f"{dataset['kind']} of {counted(dataset['size'], 'sample')}" for dataset in known["datasets"]],
        "Versions": [f"{name} {version}" for name, version in known["versions"].items()],
    }
    return [(label, ", ".join(parts)) for label, parts in lines.items() if parts]


def skips(report: Report) -> str:
    """Say how many steps, samples or faults were skipped, and where."""
    steps = [str(skip["step"]) for skip in report["skips"] if skip["step"] is not None]
    if all(skip["code"] in _ROUNDS or _is_failed_client(skip) for skip in report["skips"]):
        numbers = list(dict.fromkeys(str(skip["round"]) for skip in report["skips"]))
        listed = ", ".join(numbers[:_MOST_STEPS]) + (", ..." if len(numbers) > _MOST_STEPS else "")
        return f"skipped {counted(len(report['skips']), 'fault')} (in round{'s' * (len(numbers) > 1)} {listed})"
    total = len(report["skips"]) + report["dropped"]["skips"]
    listed = ", ".join(steps[:_MOST_STEPS]) + (", ..." if total > _MOST_STEPS else "")
    dead = [skip["kind"] in ("crash", "hang") or skip["code"] in _RAISERS for skip in report["skips"]]
    noun = "bad step" if not any(dead) else "bad sample" if all(dead) else "fault"
    return f"skipped {counted(total, noun)}" + (f" (at {listed})" if steps else "")


def _is_failed_client(skip: FaultEntry) -> bool:
    """Return whether a server went on without a client, whose exception has been diagnosed."""
    return skip["kind"] == "exception" and skip["ended_by_program"] and skip["node"] is not None


def ending(run: Run) -> str:
    """Say how the program ended."""
    if run["state"] == "running":
        return "the program is still running"
    if run["state"] == "killed":
        return "the run was killed before it could record how it ended"
    if run["state"] == "interrupted":
        return "the program was interrupted"
    if run["signal"]:
        return f"the program was ended by {run['signal']}"
    if run["exception"]:
        return f"the block raised {run['exception']}"
    return f"the program exited with status {run['status']}" if run["status"] else "the program ran to its end"


def may_have_been_shut_out(report: Report) -> bool:
    """Return whether a command started Python in its own way, and no process reported a framework."""
    coverage = report["coverage"]
    return report["run"]["command"][:1] == ["--"] and not coverage["frameworks"] and not coverage["unwatched"]


def summary(report: Report) -> str:
    """Return the closing line of a run that no fault stopped."""
    verdict, fault = report["verdict"], report["fault"]
    if verdict in ("healthy", "suspect", "unwatched"):
        parts = [f"{verdict}: {watched(report)}"]
        if verdict == "unwatched" and may_have_been_shut_out(report):
            parts.append(SHUT_OUT)
    else:
        found = f"fault {fault['code']}" if fault else "no fault found"
        parts = [f"{found}: {ending(report['run'])}", watched(report)]
        server = (report["federation"] or {}).get("server")
        if report["run"]["state"] != "running" and server in ("failed", "running"):
            parts.insert(1, "its server did not finish")
    if report["skips"]:
        parts.append(skips(report))
    if findings := report["findings"]:
        parts.append(counted(len(findings), "finding"))
    if warnings := other_warnings(report):
        parts.append(counted(len(warnings), "warning"))
    if report["ignored"]["count"]:
        parts.append(f"{counted(report['ignored']['count'], 'fault')} ignored")
    if report["coverage"]["unwatched"]:
        parts.append(f"not watched: {', '.join(report['coverage']['unwatched'])}")
    memory = report["run"].get("memory")
    return "; ".join(parts) + (f". {memory['summary'].removesuffix('.')}" if memory else "")
