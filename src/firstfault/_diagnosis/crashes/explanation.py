"""Puts a death or a hang into words."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault._base import linux
from firstfault._base.findings import Finding
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._diagnosis.crashes.trials import HUNG, data_files

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process

_HISTORY_SECONDS = (600, 60, 10, 1, 0)


@dataclass
class Case:
    """What is known of one process. `ending` is a signal's name, "status N" or "hung"."""

    process: Process
    ending: str
    reason: str = ""
    stacks: Stacks = field(default_factory=Stacks)
    question: dict[str, Any] = field(default_factory=dict)
    answer: dict[str, Any] = field(default_factory=dict)

    @property
    def in_flight(self) -> bool:
        return self.question.get("loader") is not None

    @property
    def blamed(self) -> bool:
        return bool(self.answer.get("blamed"))


def name_of(process: Process) -> str:
    if process.is_worker:
        return f"DataLoader worker {process.about['id']} (pid {process.pid})"
    if "world" in process.about:
        return f"rank {process.about['rank']} (pid {process.pid})"
    return f"the {'main ' if process.about.get('parent') == os.getpid() else ''}process (pid {process.pid})"


def finding_of(case: Case, step: int | None, oom_kills_before: int | None) -> Finding:
    process, answer, stacks = case.process, case.answer, case.stacks
    if not stacks.frames and "lines" in answer:
        stacks = Stacks(bytes.fromhex(answer["lines"]), stacks.native)
    confidence = "reproduced" if case.blamed else "observed"
    finding = Finding("", "hang" if case.ending == HUNG else "crash", "", "", confidence, step)  # type: ignore[arg-type]
    finding.pid = process.pid
    finding.rank = int(rank) if (rank := process.about.get("rank") or "").isdecimal() else None
    finding.phase = "input" if case.in_flight or process.is_worker else stacks.phase
    finding.location, finding.stack = stacks.place.location, stacks.place.stack
    finding.context = answer.get("context", {})
    finding.signal = case.ending if case.ending.startswith("SIG") else None
    finding.native_stack = stacks.native
    if process.is_worker:
        finding.worker = {name: process.about[name] for name in ("id", "seed")}
    if (own := stacks.own) and not (case.ending == HUNG and stacks.in_interpreter):
        finding.native_function = own["function"]
        if own["line"] is None and not stacks.in_interpreter:
            finding.notes.append(_missing_symbols(own))
    _state_cause(finding, case, oom_kills_before)
    if case.in_flight:
        _state_record(finding, case)
    finding.fix = _fix(finding, case)
    return finding


def _missing_symbols(frame: dict[str, Any]) -> str:
    if frame["module"] is None:
        return "the innermost frame lies in no file: it was generated at run time, or the stack is damaged"
    lacking = "files and lines" if frame["function"] else "names, files and lines"
    return (
        f"for {lacking}, build {os.path.basename(frame['module'])} with -g and do not strip it, and have "
        "addr2line (binutils) or llvm-addr2line on PATH"
    )


def _state_cause(finding: Finding, case: Case, oom_kills_before: int | None) -> None:
    who = name_of(case.process)
    who = who[0].upper() + who[1:]
    if case.ending == HUNG:
        finding.code, finding.cause = "FF0904", case.reason
    elif case.reason:
        finding.code, finding.cause = "FF0901", f"{who} got {case.ending}: {case.reason}."
    elif case.ending == "SIGKILL":
        finding.code, finding.memory = "FF0902", _memory(case.process, oom_kills_before)
        kills = finding.memory["oom_kills"]
        if kills:
            why = f"The kernel has killed {kills} of its control group's processes for lack of memory in this run."
        elif kills == 0:
            why = "Its control group counts no kill for lack of memory, so a process sent the signal."
        else:
            why = "That is usually the out-of-memory killer, whose count cannot be read here."
        finding.cause = f"{who} was killed by SIGKILL. {why}"
    else:
        how = f"was ended by {case.ending}" if finding.signal else f"exited abruptly with {case.ending}"
        finding.code, finding.cause = "FF0903", f"{who} {how}."


def _memory(process: Process, oom_kills_before: int | None) -> dict[str, Any]:
    end = process.memory[-1][0] if process.memory else time.monotonic()
    chosen = process.memory[:1]
    for age in _HISTORY_SECONDS:
        chosen += [sample for sample in process.memory if end - sample[0] >= age][-1:]
    kills = linux.oom_kills()
    return {
        "history": [{"seconds_before": round(end - at, 1), "bytes": size} for at, size in sorted(set(chosen))],
        "limit": linux.memory_limit(),
        "oom_kills": None if kills is None or oom_kills_before is None else kills - oom_kills_before,
    }


def _state_record(finding: Finding, case: Case) -> None:
    answer, question = case.answer, case.question
    record, dataset = answer.get("record"), answer.get("dataset", "the dataset")
    is_stream = question["stream"]
    still_open = [] if "files" in answer else data_files(question["files"])
    file = answer.get("file") or question["mapped_file"] or next(reversed(still_open), None)
    finding.in_flight = {
        "dataset": answer.get("dataset"),
        "sample": record,
        "data_file": file,
        "batch": answer.get("batch"),
        "position": question["index"] if is_stream else None,
    }
    if record is not None:
        what = f"{record} of {dataset}"
    elif is_stream:
        what = f"batch {question['index']} of this process's stream from {dataset}"
    elif question["index"] is not None:
        what = f"{question['index']}, as the sampler counts,"
    else:
        what = f"a batch of {dataset}"
    what += f" ({file})" if file else ""
    event = "hang" if case.ending == HUNG else "crash"
    if case.blamed:
        finding.sample = record if isinstance(record, int) else None
        finding.data_file = answer.get("file")
        failed = f"did not finish in {answer['limit']:.3g} s" if case.ending == HUNG else "failed in the same way"
        failed = "took over half of the free memory" if answer["out_of_memory"] else failed
        alone = "read first, that file" if is_stream else "loaded alone, it"
        tally = f"{answer['failures']} of {answer['tries']} times"
        finding.sample_test = f"{what}; {alone} {failed} {tally}, and another loads"
        if len(answer.get("files", ())) > 1:
            finding.notes.append(f"the record opens {', '.join(answer['files'])}")
    else:
        finding.sample_test = f"{what} was in flight{_doubt(answer, event, is_stream)}"
    if answer.get("replayed") and not case.blamed:
        finding.notes.append("reading the stream again from its start, with the same seed, ends at the same batch")


def _doubt(answer: dict[str, Any], event: str, is_stream: bool) -> str:
    cleared = f"so the {event} does not depend on this record alone"
    if answer.get("screened"):
        return f", but each of its records loads alone, so the {event} does not depend on one record alone"
    if "tries" not in answer:
        why = "a stream can be tested only by swapping its files" if is_stream else "no one record could be singled out"
        return f". It was not tested, and is not blamed: {answer.get('failure', why)}"
    if answer["controlled"] or not answer["failures"]:
        return f", but alone it failed {answer['failures']} of {answer['tries']} times, {cleared}"
    return ", but no other record could be loaded alone either, so it is not blamed"


def _fix(finding: Finding, case: Case) -> str:
    own = case.stacks.own if finding.native_function and not case.stacks.in_interpreter else None
    if own and finding.location and "-packages/" in (own["module"] or ""):
        own = None  # a library that the user did not write
    code = own["function"] if own else "the marked line" if finding.location else "the code that loads it"
    if case.blamed:
        return f"Repair or remove the record, and make {code} reject such input. `firstfault sweep` finds any others."
    if finding.code == "FF0902":
        return "If memory ran out, use fewer workers or smaller batches, or find what grows. Else find who sent it."
    if case.answer.get("tries") and case.answer["controlled"]:
        return f"Look in {code} for what differs between calls: random numbers, state that builds up, or threads."
    if finding.code == "FF0904":
        return "Find what the marked line waits for. If it is only slow, raise --hang-after."
    if own:
        return f"Look at {code} and at what it is given. A build with -fsanitize=address finds earlier damage."
    return "Look at the native code that this process calls, and at what it is given."
