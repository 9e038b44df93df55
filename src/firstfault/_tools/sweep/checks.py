"""Decides whether a sample that has loaded is bad. The first few samples show what is usual."""

from __future__ import annotations

import collections
import json
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._base import debug, source
from firstfault._base.catalogue import Message
from firstfault._base.terminal import say
from firstfault._diagnosis.exceptions.structure import Structure, name_of, structure_of
from firstfault._diagnosis.quarantine import digests, values
from firstfault._diagnosis.quarantine.limits import Finite, Limit, shows_in_outline
from firstfault._tools.sweep.collation import Collation, layout_hash
from firstfault._tools.sweep.request import Request, function, short_path
from firstfault._tools.sweep.target import Target

SURVEYED = 32
LONGEST_TEXT = 300
_RARE = 0.125  # of the surveyed samples. What more of them have does not set one apart
_COMMON = 0.25  # of the surveyed samples. A field in which so many hold NaN uses it to mean "missing"


@dataclass
class Summary:
    """Holds what one surveyed sample shows."""

    index: int
    layout: int
    structure: Structure
    collates: bool
    not_finite: set[str]
    broken: set[Limit]


class Checks:
    """Applies a sweep's rules to one sample at a time."""

    def __init__(self, target: Target, request: Request) -> None:
        self._check = function(request.check) if request.check else None
        self._allow, self._nan, self._inf = request.allowed, "nan" not in request.allowed, "inf" not in request.allowed
        self._shared = values.shared_by(target.dataset)
        self._is_like = request.like is not None
        self._guesses = request.like.guesses if request.like else []
        self._limits = [(limit, values.getter(limit.field)) for limit in (request.like.limits if request.like else ())]
        self._exempt: set[str] = set()
        self._collation = Collation(target) if target.is_collated and "shape" not in request.allow else None
        self.needs_survey = self._is_like or self._collation is not None
        self.has_noise = not target.is_stream  # whether a digest must not depend on the floats, where it need not

    def summary(self, index: int, sample: object) -> Summary:
        """Describe a sample for `calibrate`."""
        found = values.all_bad(sample, self._allow, self._shared) if self._is_like else ()
        broken = {guess for guess in self._guesses if _broken(guess, values.getter(guess.field), sample)}
        collates = self._collation is not None and self._collation.collates(sample)
        not_finite = {_field(path) for path, _ in found}
        return Summary(index, layout_hash(sample), structure_of(sample), collates, not_finite, broken)

    def calibrate(self, summaries: Sequence[Summary], load: Callable[[int], object]) -> None:
        """Learn from some samples what is usual. `load` gives one of them again by its index."""
        counts = collections.Counter(path for summary in summaries for path in summary.not_finite)
        self._exempt = {path for path, count in counts.items() if count >= max(_COMMON * len(summaries), 4)}
        for path in sorted(self._exempt):
            say(f"NaN and Inf are accepted in {name_of(path)}, as many samples have them there")
        broken = collections.Counter(guess for summary in summaries for guess in summary.broken)
        rare = [guess for guess in self._guesses if broken[guess] <= _RARE * len(summaries)]
        for guess in sorted(rare, key=lambda guess: broken[guess] > 1)[:1]:  # one may be the listed sample itself
            say(f"the listed sample stands out by breaking `{guess}`, so others that do are listed too")
            self._limits.append((guess, values.getter(guess.field)))
        if self._collation is not None and not self._collation.calibrate(summaries, load):
            self._collation = None

    def failure(self, sample: object) -> bytes | None:
        """Return what is wrong with a sample, as `causes` reads it, or None."""
        if _native.holds_bad_value(sample, self._nan, self._inf, self._holds_bad_value):
            for path, stats in values.all_bad(sample, self._allow, self._shared):
                if _field(path) not in self._exempt:
                    return self._failed(sample, "nonfinite", *_not_finite(path, stats), is_plain=True)
        for limit, get in self._limits:
            if detail := _broken(limit, get, sample):
                kind = "alike" if limit in self._guesses else "nonfinite" if isinstance(limit, Finite) else "check"
                is_plain = shows_in_outline(limit, get(sample))
                return self._failed(sample, kind, Message("sweep.broke", rule=str(limit)), detail, is_plain)
        if self._check is not None:
            try:
                if answer := _objection(self._check(sample)):
                    name = getattr(self._check, "__name__", type(self._check).__name__)
                    return self._failed(sample, "check", Message("sweep.rejected", function=name), answer)
            except BaseException as error:
                return self._failed(sample, "check", *raised(error))
        if self._collation is not None and (odd := self._collation.objection(sample)):
            return self._failed(sample, "collate", *odd)
        return None

    def _holds_bad_value(self, value: object) -> bool:
        return values.first_bad(value, self._allow, self._shared) is not None

    def _failed(self, sample: object, kind: str, cause: Message, detail: str, is_plain: bool = False) -> bytes:
        sort = digests.OUTLINE if is_plain and self.has_noise else digests.EXACT
        return encode(kind, cause, detail, digests.of(sample, self._shared, sort))


def encode(kind: str, message: Message, detail: str, digest: str = "") -> bytes:
    """Return a failure as a worker reports it."""
    cause, detail = (text[:LONGEST_TEXT] + "..." * (len(text) > LONGEST_TEXT) for text in (str(message), detail))
    return json.dumps([kind, cause, " ".join(detail.split()), digest]).encode()


def raised(error: BaseException) -> tuple[Message, str]:
    """Return the cause and the detail of an exception."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    detail = ""
    with debug.tolerate():
        detail = str(error)
    return Message("sweep.raised", type=type(error).__name__, line=place(reversed(frames))), detail


def place(frames: Iterable[tuple[str, int]]) -> str:
    """Return the innermost line of the user's own code, or else of a library's. Frames are innermost first."""
    known = [(file, line) for file, line in frames if not source.is_internal(file)]
    file, line = next((frame for frame in known if source.is_users(frame[0])), known[0] if known else ("", 0))
    return f"{short_path(file)}:{line}" if file else ""


def _broken(limit: Limit, get: Callable[[Any], Any], sample: object) -> str:
    try:
        value = get(sample)
    except (LookupError, AttributeError, TypeError):  # the check of collation is for that
        return ""
    return limit.broken_by(value)


def _objection(answer: Any) -> str:
    if isinstance(answer, str):
        return answer
    return "" if answer is None or (answer.all() if hasattr(answer, "all") else answer) else "it returned False"


def _field(path: str) -> str:
    return re.sub(r"(?<=.)\[\d+\]|\[\d{2,}\]", "[...]", path)  # positions in a long list are one cause


def _not_finite(path: str, stats: _native.Stats) -> tuple[Message, str]:
    name, count = ("NaN", stats.nan) if stats.nan else ("Inf", stats.inf)
    detail = f"sample{path} is {name}" if stats.count == 1 else f"{count:,} of {stats.count:,} values are {name}"
    return Message("sweep.not_finite", value=name, field=_field(path)), detail
