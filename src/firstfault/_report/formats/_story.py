"""Words the opening of a report: what happened in this run and what to do, for someone who does not program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstfault._base.terminal import counted
from firstfault._report.formats import _wording as wording
from firstfault._report.formats._plain import VERDICTS, Plain, plain

if TYPE_CHECKING:
    from firstfault._report.model import FaultEntry, Report

BADGES = {
    "healthy": ("good", "Healthy"),
    "suspect": ("warn", "Suspect"),
    "error": ("warn", "Failed"),
    "unwatched": ("quiet", "Not watched"),
    None: ("quiet", "Running"),
}
_CUT_SHORT = {
    "killed": Plain(
        "The run was killed before it finished",
        "Something outside ended it, such as a time limit, a lack of memory or a restart of the computer. No fault had "
        "been found by then.",
        "Ask whoever looks after the computer why the job was ended, and then run it again.",
    ),
    "interrupted": Plain(
        "The run was interrupted",
        "Someone stopped it before it finished, as Ctrl-C does. No fault had been found by then.",
        "Nothing, if that was meant. Otherwise run it again.",
    ),
}
_IN_PART = Plain(
    "Not all of the program was watched",
    "The program ran to its end, but firstfault could not follow all of it, so it cannot say whether all is well.",
    "Show the list of what was not watched to whoever looks after the computer.",
)
_ENDED_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGXCPU")


@dataclass
class Story:
    """Holds the opening of a page."""

    tone: str
    badge: str
    words: Plain
    events: list[str]  # these and `actions` may hold the user's text
    actions: list[str]


def story(report: Report) -> Story:
    """Return the opening for a report, with or without a fault."""
    if fault := report["fault"]:
        events = [_when(fault), _sample(fault), _outcome(report, fault)]
        words, actions = plain(fault["code"], fault["kind"]), list(filter(None, _actions(report, fault)))
        if wording.blames_sample(fault) and fault["kind"] in ("crash", "hang"):
            words = words._replace(action="Repair or remove that part of the data, and then run again.")
        return Story("bad", "Fault", words, list(filter(None, events)), actions)
    run, verdict = report["run"], report["verdict"]
    state = "killed" if run["signal"] in _ENDED_FROM_OUTSIDE else run["state"]
    tone, badge = ("warn", state.capitalize()) if state in _CUT_SHORT else BADGES[verdict]
    in_part = verdict == "unwatched" and bool(report["coverage"]["unwatched"])
    events = [] if verdict == "unwatched" else [_sentence(wording.watched(report, "firstfault watched "))]
    if run["state"] == "failed":
        events.insert(0, _sentence(wording.ending(run)))
    if memory := run.get("memory"):
        events.append(memory["summary"])
    if report["coverage"]["unwatched"]:
        events.append("Some of the program was not watched, and is listed below.")
    if accepted := report["ignored"]["count"]:
        events.append(f"As asked, it let {counted(accepted, 'fault')} pass.")
    words = _CUT_SHORT.get(state) or (_IN_PART if in_part else VERDICTS[verdict])
    told = (len(report["findings"]), "finding"), (len(wording.other_warnings(report)), "warning")
    if counts := " and ".join(counted(*pair) for pair in told if pair[0]):
        tone = "warn"
        events.append(f"It has {counts}, listed below.")
    return Story(tone, badge, words, events, [])


def _when(fault: FaultEntry) -> str:
    parts = []
    if fault["round"] is not None:
        parts.append(f"in round {fault['round']}")
    elif fault["step"] is not None:
        parts.append(
            f"after {counted(fault['step'], 'training step')}" if fault["step"] else "in the first training step"
        )
    if fault["client"] is not None:
        parts.append(f"with the participant named {fault['client']}")
    if not parts:
        return ""
    return f"It {'began' if fault['kind'] == 'divergence' else 'happened'} {', '.join(parts)}."


def _sample(fault: FaultEntry) -> str:
    if not wording.blames_sample(fault):
        return "Data was being loaded at the time, but none of it was shown to be at fault." * bool(fault["in_flight"])
    if fault["sample"] is None:
        return f"A test showed that the file {fault['data_file']} sets it off."
    file = f", from the file {fault['data_file']}" if fault["data_file"] else ""
    if (count := fault.get("sample_count") or 1) > 1:
        first = f"The first is number {fault['sample']}, counting from 0{file}."
        return f"A test showed that {counted(count, 'sample')} of the data set it off. {first}"
    return f"A test showed that one sample of the data sets it off: number {fault['sample']}, counting from 0{file}."


def _outcome(report: Report, fault: FaultEntry) -> str:
    final, run = report["stopped_by"] or fault, report["run"]
    left_out = "firstfault left out the bad work, and " if report["skips"] else ""
    if report["stopped_by"]:
        return _sentence(f"{left_out}the run went on until a later fault ended it")
    if not report["stopped"]:
        so_far = {"running": "is still going", "succeeded": "went on to its end"}.get(run["state"], "did not finish")
        return _sentence(f"{left_out}the run {so_far}")
    saved = any(entry["kind"] == "checkpoint" for entry in report["saved"])
    was_stopped = final["weights_intact"] and final["kind"] != "exception"
    ended = "The run was stopped before the model was damaged" if was_stopped else "That ended the run"
    return ended + (", and the last good model was saved." if saved else ".")


def _actions(report: Report, fault: FaultEntry) -> list[str]:
    is_told = fault["kind"] in ("crash", "hang", "exception") or fault["code"] == "FF0501"
    blamed = wording.blames_sample(fault) and not is_told
    went_on = report["run"]["policy"] == "warn" or (report["run"]["policy"] == "auto" and not fault["weights_intact"])
    harmed = went_on and fault["kind"] in ("nan", "inf")
    return [
        "Look at that part of the data too: if it is wrong, repair or remove it." if blamed else "",
        "Do not rely on a model that this run saved after the fault." if harmed else "",
    ]


def _sentence(text: str) -> str:
    return (text if text.startswith("firstfault") else text[0].upper() + text[1:]) + "."
