"""Tests each device of one framework, and turns what went wrong into faults."""

from __future__ import annotations

import time
from collections.abc import Iterator

from firstfault._tools.doctor import environment
from firstfault._tools.doctor.results import Check, Device, Installation, Problem
from firstfault._tools.doctor.probe import Visit, visit

_MOST_FAILURES = 3  # on one device; each costs a new process
_REINSTALL = "Install the framework afresh in an empty environment, and run doctor there."
_HARDWARE = f"{_REINSTALL} If the fault stays, try another version, and then suspect the driver or the hardware."


def examine(framework: str, timeout: float) -> Installation | None:
    """None if it is not installed."""
    began = time.monotonic()
    found = Installation(framework, devices=[Device("cpu")])
    for device in found.devices:  # the first visit adds the others
        left: list[Check] = []
        for _ in range(_MOST_FAILURES):
            result = visit(framework, device.name, {check.op for check in device.checks}, timeout)
            if result.told("absent"):
                return None
            _take_down(result, found, device)
            again = result.failure is not None and _blame(result, found, device)
            left = _not_reached(result, device) if result.told("plan") else left
            if not again:
                break
        device.checks += left
        found.faults += _wrong_results(device)
    found.seconds = round(time.monotonic() - began, 1)
    return found


def _take_down(result: Visit, found: Installation, device: Device) -> None:
    for fields in result.told("about"):
        vars(found).update(fields)
    for fields in result.told("devices"):
        known = {each.name for each in found.devices}
        found.devices += [Device(name, model) for name, model in fields["devices"].items() if name not in known]
    device.checks += [Check(**fields) for fields in result.told("check")]
    found.notes = list(dict.fromkeys([*found.notes, *(fields["text"] for fields in result.told("note"))]))
    warnings = [Problem(**fields) for fields in result.told("warning")]
    for warning in (*warnings, *environment.complaints(f"{result.output}\n{result.detail}")):
        if warning not in found.warnings:
            found.warnings.append(warning)


def _blame(result: Visit, found: Installation, device: Device) -> bool:
    """Records a failure. True if it was in an operation, and others are left to try."""
    assert result.failure is not None
    step = [{"doing": "starting Python"}, *result.told("begin")][-1]
    op = step.get("op")
    doing = f"{step['doing']} on {device.name}" if op else step["doing"]
    if result.failure == "raised":
        code, cause, fix = "FF1203", f"{found.name} failed while {doing}: {result.detail}.", _REINSTALL
    else:
        code, cause, fix = "FF1202", f"{found.name} {result.failure} while {doing} ({result.detail}).", _HARDWARE
        if result.failure == "hung":
            fix = f"If the machine is only slow or busy, raise --timeout. {fix}"
        elif result.detail == "SIGILL":
            fix = "The build uses instructions that this processor lacks, such as AVX. Install one that does not."
        elif result.detail == "SIGKILL":
            fix = "The kernel sends SIGKILL when memory runs out. Free some, or raise the job's limit."
        if last := result.output.strip().rpartition("\n")[2]:
            cause += f" Its last output: {last[:300]}"
    found.faults.append(Problem(code, cause, fix, device.name if op or device.name != "cpu" else None, op))
    if not op:
        return False
    device.checks.append(Check(op, step["precision"], result.failure, result.detail))
    rest = _not_reached(result, device)
    device.checks += [check for check in rest if check.op == op]
    return any(check.op != op for check in rest)


def _not_reached(result: Visit, device: Device) -> list[Check]:
    done = {(check.op, check.precision) for check in device.checks}
    planned = [(op, precision) for plan in result.told("plan") for op, precision in plan["checks"]]
    return [Check(*each, "skipped", "not run after a failure") for each in planned if each not in done]


def _wrong_results(device: Device) -> Iterator[Problem]:
    wrong = [check for check in device.checks if check.outcome == "wrong"]
    for op in dict.fromkeys(check.op for check in wrong):
        first, *others = (check for check in wrong if check.op == op)
        cause = f"{op} computes wrongly in {first.precision} on {device.name}: {first.detail}."
        if others:
            cause += f" It is also wrong in {', '.join(check.precision for check in others)}."
        yield Problem("FF1201", cause, _HARDWARE, device.name, op)
