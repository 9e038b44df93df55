"""Puts a report into the terms of share.json. The draft is still private: only the allow-list makes it safe."""

from __future__ import annotations

import functools
import math
import re
from typing import TYPE_CHECKING, Any

from firstfault._base import VERSION
from firstfault._report.formats._federation import durations_of
from firstfault._report.formats._wording import blames_sample
from firstfault._report.share import schema, vocabulary
from firstfault._report.share.fields import size_class
from firstfault._report.share.places import Project
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store.source_names import is_position, parts_of, words_of

if TYPE_CHECKING:
    from firstfault._report.model import Facts, FaultEntry, Form, Model, Operand, Report

Entry = dict[str, Any]
_MOST_UNCOUNTED_ROUNDS = 10_000
_HIDDEN = "<hidden>"
_OF_DATA = ("FF0501", "FF0502")


class Draft:
    """Converts one report, with its names hidden, its paths cut and its sizes rounded."""

    def __init__(self, report: Report, pseudonyms: Pseudonyms) -> None:
        self._report, self._pseudonyms = report, pseudonyms
        self._project = Project(report["run"])
        self._rounds: list[Entry] = (report["federation"] or {}).get("rounds", [])
        self._clients = {turn["client"] for round in self._rounds for turn in round["clients"]}

    def whole(self) -> Entry:
        """Return the draft, which has every field that the allow-list may take and many that it will not."""
        report, coverage = self._report, self._report["coverage"]
        return {
            **report,
            "format": schema.FORMAT,
            "schema": schema.VERSION,
            "version": VERSION,
            "skips": size_class(len(report["skips"]) + report["dropped"]["skips"]),
            "ignored": size_class(report["ignored"]["count"]),
            "fault": report["fault"] and self._fault(report["fault"]),
            "stopped_by": report["stopped_by"] and self._fault(report["stopped_by"]),
            "findings": [self._fault(finding) for finding in report["findings"]],
            "warnings": [
                {**warning, "location": self._project.frame(warning["location"])} for warning in report["warnings"]
            ],
            "coverage": {
                **coverage,
                "steps": size_class(coverage["steps"]),
                "model_calls": size_class(coverage["model_calls"]),
                "unwatched": list(dict.fromkeys(vocabulary.describe_gap(**gap) for gap in report["gaps"])),
            },
            "facts": self._facts(report["facts"]),
            "federation": report["federation"] and self._federation(report["federation"]),
        }

    def _fault(self, fault: FaultEntry) -> Entry:
        client, project = fault["client"], self._project
        self._clients |= {client} - {None}
        is_data = fault["phase"] == "input" or fault["code"] in _OF_DATA or fault["kind"] == "exception"
        column = fault["tensor"] if is_data else None  # the parts of a batch are named after columns
        name = functools.partial(self._name, written=_written_in(fault))
        kills = fault["memory"]["oom_kills"] if fault["memory"] else None
        return {
            **fault,
            "round": self._round_of(fault),
            "client": None if client is None else self._pseudonyms.of(client),
            "op": name(fault["op"]),
            "module": name(fault["module"]),
            "tensor": None if is_data else name(fault["tensor"]),
            "path": [name(step) for step in fault["path"] if step != column],
            "location": project.frame(fault["location"]),
            "stack": [project.frame(frame) for frame in fault["stack"]],
            "operands": [_operand(operand) for operand in fault["operands"]],
            "record_blamed": blames_sample(fault),
            "record_cleared": fault["sample_cleared"] or None,
            "crash": vocabulary.CRASHES.get(fault["crash_reason"] or ""),
            "in_worker": bool(fault["worker"]) or None,
            "out_of_memory": None if kills is None else kills > 0,
            "native_stack": [project.native_frame(frame) for frame in fault["native_stack"]],
            "waiting": [project.frame(_place(process["location"])) for process in fault["processes"][1:]],
            "exception": fault["exception_type"],
            "own_exception": _own_exception(fault),
            **self._timing(fault),
        }

    def _name(self, name: str | None, written: set[str]) -> str | None:
        """Hide any key, and the parts of a name that are not `written` in the source. They may be columns or sites."""

        def shown(part: re.Match[str]) -> str:
            if part[0] in self._clients and not is_position(part[0]):  # layers are numbered as simulated clients are
                return self._pseudonyms.of(part[0])
            return part[0] if part[0] in written else _HIDDEN

        if not name:
            return None
        stem, bracket, _ = name.partition("[")
        return re.sub(r"[^./]+", shown, stem) + ("[...]" if bracket else "")

    def _round_of(self, fault: FaultEntry) -> object:
        """Return the fault's round, unless no server counted it and it is large enough to be a date."""
        number = fault["round"]
        counted = any(round["round"] == number for round in self._rounds)
        return number if counted or (number or 0) <= max(_MOST_UNCOUNTED_ROUNDS, (fault["step"] or 0) + 1) else None

    def _timing(self, fault: FaultEntry) -> Entry:
        timing = dict.fromkeys(("seconds", "ran", "limit", "setting"))
        if fault["hang_limit"] is not None:
            return {**timing, "limit": fault["hang_limit"], "setting": vocabulary.HANG_AFTER}
        for round in (round for round in self._rounds if round["round"] == fault["round"]):
            for turn in round["clients"]:
                if turn["client"] == fault["client"] and turn["status"] != "answered":
                    return {name: {**round, **turn}.get(name) for name in timing}
        return timing

    def _facts(self, facts: Facts) -> Entry:
        """Round the sizes, and cut the digests, as a whole one would confirm a guess at an edited line."""
        return {
            **facts,
            "code": {self._project.file(file): digest[:4] for file, digest in facts["code"].items()},
            "inputs": [_input(form) for form in facts["inputs"]],
            "models": [_model(model) for model in facts["models"]],
            "datasets": [{**dataset, "size": size_class(dataset["size"])} for dataset in facts["datasets"]],
        }

    def _federation(self, federation: Entry) -> Entry:
        """Keep a long run's first rounds with trouble and those at either end, which share the room for clients."""
        rounds, third = self._rounds, schema.MOST_ROUNDS // 3
        troubled = [at for at, round in enumerate(rounds) if _has_trouble(round)][:third]
        everyone = range(len(rounds))
        wanted = everyone if len(rounds) <= schema.MOST_ROUNDS else [*everyone[:third], *everyone[-third:]]
        kept, room = {}, schema.MOST_TURNS
        for at in dict.fromkeys([*troubled[:1], *everyone[:1], *troubled, *wanted]):
            kept[at] = self._round(rounds[at], min(room, schema.MOST_TURNS // 4))
            room -= len(kept[at]["clients"])
        return {**federation, "rounds": [kept[at] for at in sorted(kept)], "rounds_left_out": len(rounds) - len(kept)}

    def _round(self, round: Entry, room: int) -> Entry:
        turns = sorted(round["clients"], key=lambda turn: (turn["status"] == "answered", -(turn["seconds"] or 0)))
        # Any order but the pseudonyms' own would say something of the real names.
        clients = sorted(map(self._turn, turns[:room]), key=lambda turn: turn["client"])
        return {**round, "slowest": max(durations_of(round), default=None), "clients": clients}

    def _turn(self, turn: Entry) -> Entry:
        return {
            **turn,
            "client": self._pseudonyms.of(turn["client"]),
            "examples": size_class(turn["weight"]),
            "exception": vocabulary.exception_in(turn["reason"]) if turn["status"] == "raised" else None,
        }


def _written_in(fault: FaultEntry) -> set[str]:
    """Return the parts of names that the process found in the source, or else the words of the fault's own lines."""
    lines = fault["source"]["lines"] if fault["source"] else ()
    quoted = {word for word in words_of("\n".join(lines)) if not word.isdecimal()}
    return {*fault.get("written_names", quoted), *parts_of(fault["op"] or "")}


def _own_exception(fault: FaultEntry) -> str | None:
    """Return the class of an exception that is not well known, if it is written in the source and so is not data."""
    name = fault["exception_type"]
    is_own = fault["kind"] == "exception" and name not in vocabulary.EXCEPTIONS
    return name if is_own and name in fault.get("written_names", ()) else None


def _has_trouble(round: Entry) -> bool:
    return round["outcome"] in ("nothing", "invalid") or any(turn["status"] != "answered" for turn in round["clients"])


def _operand(operand: Operand) -> Entry:
    shape: Any = operand.get("shape")
    if shape is None or None in shape:
        return {"dtype": operand.get("dtype")}
    return {"dtype": operand.get("dtype"), "dimensions": len(shape), "values": size_class(math.prod(shape))}


def _input(form: Form) -> Entry:
    """Round a shape, and hide its first dimension. A private run lacks that, and must give the same report."""
    return {**form, "shape": [(size_class(size) if axis else None) or "?" for axis, size in enumerate(form["shape"])]}


def _model(model: Model) -> Entry:
    dtypes = sorted({parameter["dtype"] for parameter in model["parameters"]})
    return {**model, "values": size_class(model["values"]), "dtypes": dtypes}


def _place(text: str | None) -> Entry | None:
    file, _, line = (text or "").rpartition(":")
    return {"file": file, "line": int(line)} if line.isdecimal() and len(line) < 20 else None
