"""Tests each device of one framework, and turns what went wrong into faults."""

import time
from collections.abc import Iterator

from firstfault._base.catalogue import Message
from firstfault._tools.doctor import environment
from firstfault._tools.doctor.probe import Probe, run_probe
from firstfault._tools.doctor.results import Check, Device, Installation, Problem

_MOST_FAILURES = 3  # on one device; each costs a new process
_FAILURES = {
    "raised": "doctor.raised",
    "hung": "doctor.hung",
    "crashed": "doctor.crashed",
    "SIGILL": "doctor.illegal_instruction",
    "SIGKILL": "doctor.killed",
}


def examine(framework: str, timeout: float) -> Installation | None:
    """Test every device of a framework. Return None if it is not installed."""
    began = time.monotonic()
    found = Installation(framework, devices=[Device("cpu")])
    for device in found.devices:  # the first probe adds the others
        left: list[Check] = []
        for _ in range(_MOST_FAILURES):
            result = run_probe(framework, device.name, {check.op for check in device.checks}, timeout)
            if result.told("absent"):
                return None
            _collect(result, found, device)
            again = result.failure is not None and _add_failure(result, found, device)
            left = _not_reached(result, device) if result.told("plan") else left
            if not again:
                break
        device.checks += left
        found.faults += _wrong_results(device)
    found.seconds = round(time.monotonic() - began, 1)
    return found


def _collect(result: Probe, found: Installation, device: Device) -> None:
    for fields in result.told("about"):
        vars(found).update(fields)
    for fields in result.told("devices"):
        known = {known_device.name for known_device in found.devices}
        found.devices += [Device(name, model) for name, model in fields["devices"].items() if name not in known]
    device.checks += [Check(**fields) for fields in result.told("check")]
    found.notes = list(dict.fromkeys([*found.notes, *(fields["text"] for fields in result.told("note"))]))
    warnings = [Problem(**fields) for fields in result.told("warning")]
    for warning in (*warnings, *environment.complaints(f"{result.output}\n{result.detail}")):
        if warning not in found.warnings:
            found.warnings.append(warning)


def _add_failure(result: Probe, found: Installation, device: Device) -> bool:
    """Add the probe's failure as a fault. Return True if it was in an operation, and others are left to try."""
    assert result.failure is not None
    step = [{"doing": "starting Python"}, *result.told("begin")][-1]
    op = step.get("op")
    doing = f"{step['doing']} on {device.name}" if op else step["doing"]
    key = _FAILURES.get(result.detail) or _FAILURES[result.failure]
    last = result.output.strip().rpartition("\n")[2][:300]
    message = Message(key, framework=found.name, how=result.failure, doing=doing, detail=result.detail, output=last)
    found.faults.append(Problem.of(message, device.name if op or device.name != "cpu" else None, op))
    if not op:
        return False
    device.checks.append(Check(op, step["precision"], result.failure, result.detail))
    rest = _not_reached(result, device)
    device.checks += [check for check in rest if check.op == op]
    return any(check.op != op for check in rest)


def _not_reached(result: Probe, device: Device) -> list[Check]:
    done = {(check.op, check.precision) for check in device.checks}
    planned = [(op, precision) for plan in result.told("plan") for op, precision in plan["checks"]]
    return [Check(*pair, "skipped", "not run after a failure") for pair in planned if pair not in done]


def _wrong_results(device: Device) -> Iterator[Problem]:
    wrong = [check for check in device.checks if check.outcome == "wrong"]
    for op in dict.fromkeys(check.op for check in wrong):
        first, *others = (check for check in wrong if check.op == op)
        message = Message(
            "doctor.wrong",
            op=op,
            precision=first.precision,
            device=device.name,
            detail=first.detail,
            others=[check.precision for check in others],
        )
        yield Problem.of(message, device.name, op)
