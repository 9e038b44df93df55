"""Turns the evidence about a dead or hung process into a finding."""

import os
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Confidence, Finding
from firstfault._diagnosis.crashes.processes import Process
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._diagnosis.crashes.trials import HUNG, data_files
from firstfault._report import kills


@dataclass
class Incident:
    """Holds what is known of one process. `ending` is a signal's name, "status N" or "hung"."""

    process: Process
    ending: str
    reason: str = ""  # of a crash, in the engine's words
    reason_code: str = ""
    stacks: Stacks = field(default_factory=Stacks)
    question: dict[str, Any] = field(default_factory=dict)
    answer: dict[str, Any] = field(default_factory=dict)
    history: kills.History | None = None  # of the memory of its namespace, up to a SIGKILL
    oom_kills: int | None = None  # in this run, if they were counted after the death

    @property
    def in_flight(self) -> bool:
        """Return whether the process was loading a sample."""
        return self.question.get("loader") is not None

    @property
    def blamed(self) -> bool:
        """Return whether the test showed that sample to be the cause."""
        return bool(self.answer.get("blamed"))


def name_of(process: Process) -> str:
    """Name a process for a message, by its role and its id."""
    pid = f"pid {process.pid}" + (f" on {host}" if (host := process.about.get("host")) else "")
    if process.is_worker:
        return f"DataLoader worker {process.about['id']} ({pid})"
    if "world" in process.about:
        return f"rank {process.about['rank']} ({pid})"
    return f"the {'main ' if process.is_program else ''}process ({pid})"


def finding_of(incident: Incident, step: int | None, hang: Message | None = None) -> Finding:
    """Describe a process's death, or the hang that the message `hang` tells of."""
    process, answer, stacks = incident.process, incident.answer, incident.stacks
    if not stacks.frames and "lines" in answer:
        stacks = Stacks(bytes.fromhex(answer["lines"]), stacks.native)
    confidence: Confidence = "reproduced" if incident.blamed else "observed"
    finding = Finding(
        "", "hang" if hang else "crash", "", "", confidence, step, crash_reason=incident.reason_code or None
    )
    finding.pid, finding.host, finding.namespace = process.pid, process.about.get("host"), process.namespace
    finding.rank = int(rank) if (rank := process.about.get("rank") or "").isdecimal() else None
    finding.phase = "input" if incident.in_flight or process.is_worker else stacks.phase
    finding.location, finding.stack = stacks.place.location, stacks.place.stack
    finding.context = answer.get("context", {})
    finding.signal = incident.ending if incident.ending.startswith("SIG") else None
    finding.native_stack = stacks.native
    if process.is_worker:
        finding.worker = {name: process.about[name] for name in ("id", "seed")}
    if (own := stacks.own) and not (incident.ending == HUNG and stacks.in_interpreter):
        finding.native_function = own["function"]
        if own["line"] is None and not stacks.in_interpreter:
            finding.notes.append(_missing_symbols(own))
    if incident.in_flight:
        _describe_sample(finding, incident)
    message = hang or _death(finding, incident)
    return finding.reword(message.with_parameters(advice=_advice(finding, incident, message)))


def _missing_symbols(frame: dict[str, Any]) -> str:
    if frame["module"] is None:
        return "the innermost frame lies in no file: it was generated at run time, or the stack is damaged"
    lacking = "files and lines" if frame["function"] else "names, files and lines"
    return (
        f"for {lacking}, build {os.path.basename(frame['module'])} with -g and do not strip it, and have "
        "addr2line (binutils) or llvm-addr2line on PATH"
    )


def _death(finding: Finding, incident: Incident) -> Message:
    facts = {"who": name_of(incident.process), "ending": incident.ending}
    if incident.reason:
        return Message("crashes.crashed", reason=incident.reason, **facts)
    if incident.ending != "SIGKILL":
        return Message("crashes.ended", by_signal=bool(finding.signal), **facts)
    history, count = incident.history, incident.oom_kills
    limit = history.samples[-1]["limit"] if history and history.samples[-1]["is_group"] else None
    finding.memory = {"history": kills.excerpt(incident.process.memory), "limit": limit, "oom_kills": count}
    evidence = history.assess()[1] if history else None
    return Message("crashes.killed", kills=count or None, counted=count is not None, evidence=evidence, **facts)


def _describe_sample(finding: Finding, incident: Incident) -> None:
    answer, question = incident.answer, incident.question
    key, dataset = answer.get("sample"), answer.get("dataset", "the dataset")
    is_stream = question["stream"]
    still_open = [] if "files" in answer else data_files(question["files"])
    file = answer.get("file") or question["mapped_file"] or next(reversed(still_open), None)
    finding.in_flight = {
        "dataset": answer.get("dataset"),
        "sample": key,
        "data_file": file,
        "batch": answer.get("batch"),
        "position": question["index"] if is_stream else None,
    }
    if key is not None:
        what = f"{key} of {dataset}"
    elif is_stream:
        what = f"batch {question['index']} of this process's stream from {dataset}"
    elif question["index"] is not None:
        what = f"{question['index']}, as the sampler counts,"
    else:
        what = f"a batch of {dataset}"
    what += f" ({file})" if file else ""
    event = "hang" if incident.ending == HUNG else "crash"
    if incident.blamed:
        finding.sample = key if isinstance(key, int) else None
        finding.data_file = answer.get("file")
        failed = f"did not finish in {answer['limit']:.3g} s" if incident.ending == HUNG else "failed in the same way"
        failed = "took over half of the free memory" if answer["out_of_memory"] else failed
        alone = "read first, that file" if is_stream else "loaded alone, it"
        tally = f"{answer['failures']} of {answer['tries']} times"
        finding.sample_test = f"{what}; {alone} {failed} {tally}, and another loads"
        if answer.get("late"):
            finding.notes.append(f"the sample was tested in a copy of the process that was made at the {event}")
        if len(answer.get("files", ())) > 1:
            finding.notes.append(f"the sample opens {', '.join(answer['files'])}")
    else:
        doubt, finding.sample_cleared = _doubt(answer, event, is_stream)
        finding.sample_test = f"{what} was being loaded{doubt}"
    if answer.get("replayed") and not incident.blamed:
        finding.notes.append("reading the stream again from its start, with the same seed, ends at the same batch")


def _doubt(answer: dict[str, Any], event: str, is_stream: bool) -> tuple[str, bool | None]:
    """Say why the sample is not blamed. The second value is True if the test cleared it."""
    if answer.get("screened"):
        return f", but each of its samples loads alone, so the {event} does not depend on one sample alone", True
    if "tries" not in answer:
        why = "a stream can be tested only by swapping its files" if is_stream else "no one sample could be singled out"
        return f". It was not tested, and is not blamed: {answer.get('failure', why)}", None
    if answer["controlled"] or not answer["failures"]:
        tally = f"{answer['failures']} of {answer['tries']} times"
        return f", but alone it failed {tally}, so the {event} does not depend on this sample alone", True
    return ", but no other sample could be loaded alone either, so it is not blamed", None


def _advice(finding: Finding, incident: Incident, message: Message) -> Message | None:
    """Return the fix that the sample's test or the native stack calls for, or None if the message's own is best."""
    own = incident.stacks.own if finding.native_function and not incident.stacks.in_interpreter else None
    if own and finding.location and "-packages/" in (own["module"] or ""):
        own = None  # a library that the user did not write
    place = {"function": own and own["function"], "marked": finding.location is not None}
    if incident.blamed:
        return Message("crashes.fix_sample", **place)
    if message.key == "crashes.killed":
        return None
    if incident.answer.get("tries") and incident.answer["controlled"]:
        return Message("crashes.fix_varying", **place)
    return Message("crashes.fix_function", **place) if own and incident.ending != HUNG else None
