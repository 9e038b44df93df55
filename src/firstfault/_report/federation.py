"""Reads the ledgers of a server and its clients, and makes one fault of what each saw of it."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.errors import UsageError
from firstfault._report import checking
from firstfault._store.event_log import namespace_of
from firstfault._store.rounds import TURN_FIELDS, may_follow_from_growth

Event = dict[str, Any]
_HEADING = ("round", "stage", "limit", "setting", "asked", "answered", "outcome", "result")
_ENDINGS = ("skipped", "warned", "raised", "stopped")


class Federation:
    """Holds the rounds and the clients' messages that a run's ledgers describe."""

    def __init__(self, paths: Sequence[Sequence[str]], damage: list[str]) -> None:
        """Read the ledgers that `paths` lists for each part of the report. Add to `damage` what cannot be read."""
        self.server = 0  # the position of its part
        self._states: list[str] = []
        self._rounds: list[Event] = []
        self._visits: list[Event] = []
        self._inflated: list[Event] = []  # the rounds after which the aggregation had made the model too large
        for part, path in ((part, path) for part, own in enumerate(paths) for path in own):
            try:
                pid, events = checking.read_ledger(path)
                self._read(part, {"pid": pid, "namespace": namespace_of(path)}, events)
            except UsageError as error:
                damage.append(str(error))
        self._rounds.sort(key=lambda round: round["time"])
        turns = {
            turn["message"]: (round, turn)
            for round in self._rounds
            for turn in round["turns"].values()
            if turn["message"]
        }
        for visit in self._visits:
            if visit["message"] in turns:
                round, turn = turns[visit["message"]]
                visit |= {"round": round["round"], "client": turn["client"]}
                turn["ran"] = turn["ran"] if visit.get("seconds") is None else visit["seconds"]
                turn |= {"inputs": visit["inputs"]} if visit.get("inputs") else {}
        for round in self._rounds:
            _mark_odd_inputs(list(round["turns"].values()))

    def _read(self, part: int, process: Event, events: list[Event]) -> None:
        rounds: dict[int, Event] = {}
        states: list[str] = []
        visit: Event = {}
        for event in events:
            sort = event["type"]
            if sort == "round":
                round = rounds.setdefault(event["serial"], {"time": event["time"], "turns": {}})
                round |= {name: event[name] for name in _HEADING}
                for row in event["clients"]:
                    round["turns"][row["node"]] = {name: row.get(name) for name in TURN_FIELDS}
            elif sort == "server":
                states = [*states[: None if event["state"] == "running" else -1], event["state"]]
            elif sort == "inflated":
                self._inflated.append({"round": event["round"], "fault": event["origin"] | process, "part": part})
            elif sort == "visit":
                self._visits.append(visit := {**event, "part": part, **process, "ended": math.inf})
            elif sort == "farewell" and visit:
                visit |= {**event, "time": visit["time"], "ended": event["time"]}
        self._rounds += rounds.values()
        self._states += states
        self.server = part if rounds else self.server

    @property
    def trained(self) -> bool:
        """Return whether any client was seen to do a round's work."""
        return any(round["answered"] for round in self._rounds) or any(visit.get("stage") for visit in self._visits)

    @property
    def unfinished(self) -> bool:
        """Return whether a ServerApp failed or still runs, as Flower exits with 0 in either case."""
        return any(state != "finished" for state in self._states)

    def summary(self) -> dict[str, Any]:
        """Return the `federation` field of the report."""
        unfinished = [state for state in self._states if state != "finished"]
        return {
            "server": next(iter(unfinished or self._states), None),
            "messages": len(self._visits),
            "rounds": [
                {**{name: round[name] for name in _HEADING}, "clients": list(round["turns"].values())}
                for round in self._rounds
            ],
        }

    def join(self, events: dict[str, list[Event]]) -> None:
        """Give each client's fault its round and client, and merge the server's view of it into it."""
        for event in (*events.get("fault", ()), *events.get("skip", ())):
            if visit := self._visit_during(event):
                self._attribute(event, visit)
        self._join_exceptions(events)
        faults = events.get("fault", [])
        for view in [event for event in faults if "visit" not in event and event["fault"].get("node")]:
            if inside := next((event for event in faults if _is_behind(event, view)), None):
                # If the client's own firstfault stopped it, the server's cause says nothing more.
                stopped = any(turn["status"] == "stopped" for _, turn in self._turns_of(view["fault"]))
                _add_notes(inside["fault"], *(view["fault"]["notes"] if stopped else _seen_from_server(view["fault"])))
                inside["outcome"] = max(inside["outcome"], view["outcome"], key=_ENDINGS.index)
                faults.remove(view)
            elif view["fault"]["kind"] != "exception" and (visit := self._visit_behind(view["fault"])):
                _enrich(view, visit)
        for event in faults:
            self._blame_aggregation(event)
            self._note_odd_inputs(event["fault"])
        if len({event["part"] for event in faults}) > 1:  # the clocks of two hosts need not agree
            faults.sort(key=lambda event: (_order_in_round(event), event["time"]))
            faults.sort(key=lambda event: math.inf if event["fault"]["round"] is None else event["fault"]["round"])
        if not self._rounds:
            events.setdefault("warning", []).extend(self._warnings_of_clients())

    def _join_exceptions(self, events: dict[str, list[Event]]) -> None:
        """Put a client's diagnosis of its exception in place of the server's word that the client failed."""
        for event in events.get("finding", ()):
            if event["fault"]["kind"] == "exception" and (visit := self._visit_during(event)):
                self._attribute(event, visit)
                if not self._rounds and visit.get("stage") == "train":  # no server's ledger tells what came of it
                    events.setdefault("fault", []).append({**event, "type": "fault", "outcome": "raised"})
        for view in (*events.get("fault", ()), *events.get("skip", ())):
            fault = view["fault"]
            visit = self._visit_behind(fault) if fault["code"] == "FF1107" else None
            if visit and (origin := visit.get("origin")) and origin["kind"] == "exception":
                process = {"pid": visit["pid"], "namespace": visit["namespace"], "client": fault["client"]}
                view["fault"], view["part"] = {**origin, **process}, visit["part"]
                self._attribute({"fault": view["fault"]}, visit)
                _add_notes(view["fault"], *fault["notes"])

    def _turns_of(self, fault: Event) -> list[tuple[Event, Event]]:
        """Return the turns that the fault's client had in the training of its round, each with that round."""
        rounds = (round for round in self._rounds if (round["round"], round["stage"]) == (fault["round"], "train"))
        return [(round, turn) for round in rounds if (turn := round["turns"].get(fault["node"]))]

    def _blame_aggregation(self, event: Event) -> None:
        """Replace a fault that only follows from the model which the aggregation had made too large."""
        fault = event["fault"]
        may_follow = may_follow_from_growth(fault["kind"], fault["phase"], fault["code"], fault["client"])
        if fault["round"] is None or not may_follow:
            return
        last = fault["round"] - (_order_in_round(event) < 2)
        if inflated := next((found for found in reversed(self._inflated) if found["round"] == last), None):
            consequence = Message("federation.consequence", where=f"in round {fault['round']}", cause=fault["cause"])
            notes = [*inflated["fault"]["notes"], str(consequence)]
            event["fault"], event["part"] = {**inflated["fault"], "notes": notes}, inflated["part"]

    def _note_odd_inputs(self, fault: Event) -> None:
        for round, turn in self._turns_of(fault):
            if turn.get("odd_inputs"):
                usual = next(other for other in round["turns"].values() if other.get("inputs") and other is not turn)
                _add_notes(fault, f"its model was given {_shapes(turn)}, and the other clients' {_shapes(usual)}")
                return

    def _visit_during(self, event: Event) -> Event | None:
        """Return the message that was being handled at the fault. A crash is written by the launcher instead."""
        fault = event["fault"]
        nearby = (visit for visit in self._visits if visit["part"] == event["part"])
        during = [visit for visit in nearby if visit["time"] <= event["time"] <= visit["ended"]]
        processes = (fault["pid"], fault.get("namespace")), (event["writer"], event["namespace"])
        own = [visit for visit in during if (visit["pid"], visit["namespace"]) in processes]
        return own[-1] if own else during[0] if fault.get("worker") and len(during) == 1 else None

    @staticmethod
    def _attribute(event: Event, visit: Event) -> None:
        fault, event["visit"] = event["fault"], visit
        fault["round"] = fault["round"] if visit["round"] is None else visit["round"]
        fault["client"], fault["node"] = fault["client"] or visit["client"], visit["node"]
        fault["stack"] = _within_client(fault["stack"])
        if fault["step"] and visit.get("steps"):
            _add_notes(fault, f"of this client's work in the round, it is step {fault['step'] - visit['steps']}")
        if visit.get("received") and fault["kind"] not in ("crash", "hang", "exception"):
            fault["client"] = fault["node"] = None
            fault["context"] = {name: value for name, value in fault["context"].items() if name != "client"}
            _add_notes(fault, f"the model that client {visit['client']} was sent was already bad: {visit['received']}")

    def _visit_behind(self, fault: Event) -> Event | None:
        own = [visit for visit in self._visits if (visit["node"], visit["round"]) == (fault["node"], fault["round"])]
        return next((visit for visit in own[::-1] if fault["code"] == "FF1108" or visit.get("stage") == "train"), None)

    def _warnings_of_clients(self) -> list[Event]:
        """Warn of the clients' troubles when there is no server's ledger to say what harm they did."""
        warnings = {}
        for visit in self._visits:
            for field in ("sent", "raised"):
                if visit.get(field) and (field, visit["node"]) not in warnings:
                    facts = {"client": visit["client"], "round": visit["round"], "detail": visit[field]}
                    message = Message(f"federation.client_{field}", **facts)
                    location = (visit.get("origin") or {}).get("location")
                    warning = {"code": message.code, "message": message.cause, "step": None, "location": location}
                    warnings[field, visit["node"]] = {**warning, "part": visit["part"]}
        return list(warnings.values())


def _mark_odd_inputs(turns: list[Event]) -> None:
    """Mark the one client whose inputs have another shape or type than those of all the others, which agree."""
    known = [turn for turn in turns if turn.get("inputs")]
    counts = collections.Counter(map(_shapes, known)).most_common()
    if len(counts) == 2 and counts[0][1] > counts[1][1] == 1:
        next(turn for turn in known if _shapes(turn) == counts[1][0])["odd_inputs"] = True


def _shapes(turn: Event) -> str:
    return " and ".join(map(str, turn["inputs"]))


def _is_behind(inside: Event, view: Event) -> bool:
    own, seen = inside["fault"], view["fault"]
    if "visit" not in inside or inside["outcome"] == "skipped":
        return False
    if seen["code"] == "FF1106" and own["kind"] not in ("crash", "hang"):
        return False
    return (own["node"], own["round"]) == (seen["node"], seen["round"])


def _add_notes(fault: Event, *notes: str) -> None:
    fault["notes"] = [*fault["notes"], *notes]


def _seen_from_server(fault: Event) -> list[str]:
    return [f"on the server: {fault['cause']}", *fault["notes"]]


def _enrich(view: Event, visit: Event) -> None:
    """Add to the server's fault what the ledger of a client that had no fault of its own says."""
    fault, origin = view["fault"], visit.get("origin")
    process = {"pid": visit["pid"], "namespace": visit["namespace"], "host": origin and origin.get("host")}
    if origin and fault["code"] == "FF1101" and visit.get("sent"):
        kept = {name: fault[name] for name in ("round", "client", "node")}
        is_known = visit.get("diagnosed") or origin["phase"] in ("clip", "aggregate")  # its few lines tell no other
        phase = origin["phase"] if is_known else None
        kept |= {"stack": _within_client(origin["stack"]), "phase": phase}
        view["fault"] = {**origin, **kept, **process, "notes": origin["notes"] + _seen_from_server(fault)}
        view["part"] = visit["part"]
    elif origin and fault["code"] == "FF1107" and visit.get("raised"):
        fault |= {name: origin[name] for name in ("location", "stack", "source")}
        message = Message("federation.raised_inside", client=fault["client"], error=visit["raised"])
        fault |= {"cause": message.cause, **process, "context": {}}
        fault["exception_type"] = origin.get("exception_type") or fault.get("exception_type")
        view["part"] = visit["part"]
    elif fault["code"] == "FF1106" and visit.get("seconds") is not None:
        _add_notes(fault, f"by the client's own log, its work took {visit['seconds']:.1f} s in all")
    elif fault["code"] == "FF1108" and visit["ended"] == math.inf:
        fault |= process
        _add_notes(fault, f"process {visit['pid']} began this client's work, and never finished it")


def _within_client(stack: list[Event]) -> list[Event]:
    return list(itertools.takewhile(lambda frame: "/flwr/" not in frame["file"], stack))


def _order_in_round(event: Event) -> int:
    """Rank an event within its round: clients train, the server aggregates, and clients evaluate."""
    return 1 if "visit" not in event else 2 if event["visit"].get("stage") == "evaluate" else 0
