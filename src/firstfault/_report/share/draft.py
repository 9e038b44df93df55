"""Puts a report into the terms of share.json. The draft is still private: only the allow-list makes it safe."""

from __future__ import annotations

import functools
import math
import re
from typing import TYPE_CHECKING, Any

from firstfault import __version__
from firstfault._report.share import schema, vocabulary
from firstfault._report.share.fields import size_class
from firstfault._report.share.places import Project
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store.source_names import is_position, parts_of, words_of

if TYPE_CHECKING:
    from firstfault._report.report import Report

Entry = dict[str, Any]
_MOST_UNCOUNTED_ROUNDS = 10_000
_HIDDEN = "<hidden>"
_OF_DATA = ("FF0501", "FF0502")


class Draft:
    def __init__(self, report: Report, pseudonyms: Pseudonyms) -> None:
        self._report, self._pseudonyms = report, pseudonyms
        self._project = Project(report["run"])
        self._rounds: list[Entry] = (report["federation"] or {}).get("rounds", [])
        self._clients = {turn["client"] for round in self._rounds for turn in round["clients"]}

    def whole(self) -> Entry:
        report, coverage = self._report, self._report["coverage"]
        return {
            **report,
            "format": schema.FORMAT,
            "schema": schema.VERSION,
            "version": __version__,
            "skips": size_class(len(report["skips"]) + report["dropped"]["skips"]),
            "ignored": size_class(report["ignored"]["count"]),
            "fault": report["fault"] and self._fault(report["fault"]),
            "stopped_by": report["stopped_by"] and self._fault(report["stopped_by"]),
            "findings": [self._fault(each) for each in report.get("findings", ())],
            "warnings": [{**each, "location": self._project.frame(each["location"])} for each in report["warnings"]],
            "coverage": {
                **coverage,
                "steps": size_class(coverage["steps"]),
                "model_calls": size_class(coverage["model_calls"]),
                "unwatched": list(dict.fromkeys(map(vocabulary.gap_in, coverage["unwatched"]))),
            },
            "facts": report.get("facts") and self._facts(report["facts"]),
            "federation": report["federation"] and self._federation(report["federation"]),
        }

    def _fault(self, fault: Entry) -> Entry:
        client, project = fault["client"], self._project
        self._clients |= {client} - {None}
        is_data = fault["phase"] == "input" or fault["code"] in _OF_DATA
        column = fault["tensor"] if is_data else None  # the parts of a batch are named after columns
        name = functools.partial(self._name, written=_written_in(fault))
        kills = (fault.get("memory") or {}).get("oom_kills")
        return {
            **fault,
            "round": self._round_of(fault),
            "client": None if client is None else self._pseudonyms.of(client),
            "op": name(fault["op"]),
            "module": name(fault["module"]),
            "tensor": None if is_data else name(fault["tensor"]),
            "path": [name(each) for each in fault["path"] if each != column],
            "location": project.frame(fault["location"]),
            "stack": [project.frame(frame) for frame in fault["stack"]],
            "operands": [_operand(each) for each in fault["operands"]],
            "record_blamed": fault["sample"] is not None or fault["data_file"] is not None,
            "record_cleared": "does not depend on" in (fault["sample_test"] or "") or None,
            "crash": vocabulary.crash_in(fault["cause"]),
            "in_worker": bool(fault.get("worker")) or None,
            "out_of_memory": None if kills is None else kills > 0,
            "native_stack": [project.native_frame(frame) for frame in fault["native_stack"]],
            "waiting": [project.frame(_place(each["location"])) for each in (fault.get("processes") or [])[1:]],
            "exception": vocabulary.exception_in(fault["cause"]) if fault["code"] == "FF1107" else None,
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

    def _round_of(self, fault: Entry) -> object:
        """Without a server to count them it is a variable of the program's, which may hold a date."""
        number = fault["round"]
        counted = any(round["round"] == number for round in self._rounds)
        return number if counted or (number or 0) <= max(_MOST_UNCOUNTED_ROUNDS, (fault["step"] or 0) + 1) else None

    def _timing(self, fault: Entry) -> Entry:
        timing = dict.fromkeys(("seconds", "ran", "limit", "setting"))
        if fault["code"] == "FF0904" and (limit := re.match(r"Nothing has moved for ([\d.]+) s", fault["cause"])):
            return {**timing, "limit": float(limit[1]), "setting": vocabulary.HANG_AFTER}
        for round in (each for each in self._rounds if each["round"] == fault["round"]):
            for turn in round["clients"]:
                if turn["client"] == fault["client"] and turn["status"] != "answered":
                    return {name: {**round, **turn}.get(name) for name in timing}
        return timing

    def _facts(self, facts: Entry) -> Entry:
        """A whole digest would confirm a guess at a line that the owner has edited."""
        return {
            **facts,
            "code": {self._project.file(file): digest[:4] for file, digest in facts["code"].items()},
            "inputs": [_input(each) for each in facts["inputs"]],
            "models": [_model(each) for each in facts["models"]],
            "datasets": [{**each, "size": size_class(each["size"])} for each in facts["datasets"]],
        }

    def _federation(self, federation: Entry) -> Entry:
        """Of a long run, the first rounds with trouble and those at either end, which share the room for clients."""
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
        slowest = max((turn["seconds"] for turn in turns if turn["seconds"] is not None), default=None)
        # Any order but the pseudonyms' own would say something of the real names.
        clients = sorted(map(self._turn, turns[:room]), key=lambda turn: turn["client"])
        return {**round, "slowest": slowest, "clients": clients}

    def _turn(self, turn: Entry) -> Entry:
        return {
            **turn,
            "client": self._pseudonyms.of(turn["client"]),
            "examples": size_class(turn["weight"]),
            "exception": vocabulary.exception_in(turn["reason"]) if turn["status"] == "raised" else None,
        }


def _written_in(fault: Entry) -> set[str]:
    """Return the parts of names that the process found in the source, or else the words of the fault's own lines."""
    lines = (fault.get("source") or {}).get("lines", ())
    quoted = {word for word in words_of("\n".join(lines)) if not word.isdecimal()}
    return {*fault.get("written_names", quoted), *parts_of(fault["op"] or "")}


def _has_trouble(round: Entry) -> bool:
    return round["outcome"] in ("nothing", "invalid") or any(turn["status"] != "answered" for turn in round["clients"])


def _operand(operand: Entry) -> Entry:
    shape = operand.get("shape")
    if not isinstance(shape, list) or not all(isinstance(each, int) for each in shape):
        return {"dtype": operand.get("dtype")}
    return {"dtype": operand.get("dtype"), "dimensions": len(shape), "values": size_class(math.prod(shape))}


def _input(form: Entry) -> Entry:
    """A private run does not know the first dimension, and both sorts of run are to give the same report."""
    return {**form, "shape": [(size_class(size) if axis else None) or "?" for axis, size in enumerate(form["shape"])]}


def _model(model: Entry) -> Entry:
    dtypes = sorted({each["dtype"] for each in model["parameters"]})
    return {**model, "values": size_class(model["values"]), "dtypes": dtypes}


def _place(text: str | None) -> Entry | None:
    file, _, line = (text or "").rpartition(":")
    return {"file": file, "line": int(line)} if line.isdecimal() else None
