"""Runs a function under `firstfault.watch` and reads the verdict, whatever the framework."""

import linecache
import tempfile

import numpy as np

import firstfault


def outcome(program, **options):
    """What the program returned, and the report."""
    with tempfile.TemporaryDirectory() as out, firstfault.watch(out=out, **options) as watch:
        result = program()
    return result, watch.report


def whole_outcome(program, **options):
    """The same, for a run of which nothing may go unwatched."""
    result, report = outcome(program, **options)
    assert report["coverage"]["unwatched"] == [], report["coverage"]
    return result, report


def fault_of(program, **options):
    """The fault that must stop the run. Nothing could read its capsule, which takes most of the time to write."""
    return stopped_report(program, **{"capsule_limit": 0} | options)["fault"]


def stopped_report(program, out=None, **options):
    """The report of a run that ends in a `Fault`, or in an exception of its own that is reported as one."""
    try:
        with tempfile.TemporaryDirectory() as scratch, (watch := firstfault.watch(out=out or scratch, **options)):
            program()
    except firstfault.Fault as fault:
        report = fault.report
    except Exception:
        if ((report := watch.report)["fault"] or {}).get("kind") != "exception":
            raise
    else:
        raise AssertionError(f"nothing stopped the run: {watch.report}")
    assert report["coverage"]["unwatched"] == [], report["coverage"]
    return report


def findings_of(bits, program):
    """Checks that the program goes on to give the same `bits` as it does unwatched. Returns the report's findings."""
    plain = bits(program())
    result, report = whole_outcome(program)
    assert report["verdict"] == "suspect", report["fault"]
    assert bits(result) == plain != []
    return report["findings"]


def check(fault, **expected):
    """`line` is a piece of the source line that must be blamed."""
    assert fault, "there is no fault"
    location = fault["location"] or {"file": "", "line": 0}
    line = linecache.getline(location["file"], location["line"]).strip()
    found = {name: fault[name] for name in expected if name != "line"}
    if "line" in expected:
        found["line"] = expected["line"] if expected["line"] in line else line
    assert found == expected, f"{found} is not {expected}: {fault}"


def same_bits(bits, program, steps=6):
    """Checks that the program is healthy, and that watching changes nothing in `bits` of what it returns."""
    plain = bits(program())
    result, report = outcome(program)
    assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], []), report
    assert steps is None or report["coverage"]["steps"] == steps, report["coverage"]
    assert bits(result) == plain != []
    return report


def table(**poison):
    """48 rows of features in (1, 2), and a target. `r13=0.0` fills row 13 with that value."""
    x = 1 + np.random.default_rng(0).random((48, 4), np.float32)
    y = x.sum(1) / 2
    for row, value in poison.items():
        x[int(row[1:])] = value
    return x, y


def report_after(program, out=None, **options):
    """The report of a program that ends in an exception, which must leave the block as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with firstfault.watch(out=out or scratch, **({} if out else {"capsule_limit": 0}) | options) as watch:
                program()
        except Exception as error:
            if isinstance(error, firstfault.Fault) or watch.report["coverage"]["unwatched"]:
                raise
            return watch.report
    raise AssertionError(f"it raised nothing: {watch.report}")
