"""Decides which columns of a table are numeric, and words what was found in them."""

from collections.abc import Callable

from firstfault import _native
from firstfault._base.terminal import counted
from firstfault._tools.files.job import Job
from firstfault._tools.files.results import Problem

NON_FINITE = "FF0801"
MISSING = "FF0802"
FIXES = {
    NON_FINITE: "Correct the step that computed these values, or drop their rows before training.",
    MISSING: "Fill these cells or drop their rows, unless the program deals with missing values itself.",
}
NUMBERS_PER_STRAY_TEXT = 9


def problem(code: str, column: str, count: int, first: str, place: str, row: int | None, lines: list[int]) -> Problem:
    if code == NON_FINITE:
        what = f"{counted(count, 'value')} that {'is' if count == 1 else 'are'} not finite"
    else:
        what = f"{counted(count, 'missing value')}, which {'loads' if count == 1 else 'load'} as NaN"
    cause = f"{column} has {what}: {'' if count == 1 else 'the first is '}{first} {place}."
    return Problem(code, cause, FIXES[code], count, row=row, lines=lines)


def judge(
    job: Job,
    name: str,
    title: str,
    column: _native.Column,
    place: Callable[[_native.Tally], str],
    row: Callable[[_native.Tally], int | None] = lambda tally: tally.row,
    *,
    typed: bool,
) -> bool:
    """Reports the column, and says whether it is numeric. In a `typed` format, a string alone never makes it so."""

    def report(code: str, tally: _native.Tally) -> None:
        if tally.count:
            first = repr(tally.text.strip()) if tally.text.strip() else "an empty cell"
            found = problem(code, title, tally.count, first, place(tally), row(tally), tally.lines)
            found.column = name
            job.report(found)

    numbers = column.numbers + column.literal.count + (0 if typed else column.non_finite.count)
    texts = column.text.count
    numeric = numbers > texts and (texts <= 1 or numbers >= NUMBERS_PER_STRAY_TEXT * texts)
    mostly_numbers = numbers + column.quoted_numbers > texts
    report(NON_FINITE, column.literal)
    if has_lists := column.listed_numbers > 0:
        report(NON_FINITE, column.listed_non_finite)
        report(MISSING, column.listed_missing)
        job.result.values += column.listed_numbers + column.listed_non_finite.count + column.listed_missing.count
    if mostly_numbers:
        report(NON_FINITE, column.non_finite)
    if numeric:
        report(MISSING, column.missing)
    elif column.missing.count and column.quoted_numbers > texts:
        job.note(f"{title} holds numbers as strings, which may be identifiers, and lacks one {place(column.missing)}")
    if texts and numbers >= texts:
        unjudged = ", and its empty cells were not judged" if column.missing.count and not numeric else ""
        job.note(
            f"{title} mixes {counted(numbers, 'number')} with text, first {column.text.text!r} {place(column.text)}, "
            f"so it will not load as numbers{unjudged}"
        )
    job.result.values += column.numbers + column.literal.count
    job.result.values += column.non_finite.count + column.missing.count if numeric else 0
    return mostly_numbers or has_lists


def report_damage(job: Job, damage: _native.Tally) -> None:
    if damage.count:
        more = f" ({counted(damage.count - 1, 'more damaged row')} after it)" if damage.count > 1 else ""
        job.error(f"line {damage.lines[0]}: {damage.text}{more}")
