"""Finds the first step and layer at which two full runs differ. The engine does the search."""

from dataclasses import dataclass

from firstfault import _native
from firstfault._native import Clue
from firstfault._report.compare.differences import Difference, Topic, distinguish
from firstfault._report.compare.sides import Side
from firstfault._store.history import StoredSeries

MOST_SERIES = 32  # of one rank
_SEED = "If the runs should be the same, seed every random number generator before the model and the loader are made."
_CLUES = {
    Clue.ONLY_WEIGHTS: "only the weights of {} differ: their norm",
    Clue.FIRST_GRADIENT: "the gradient of {} is the first in the backward pass to differ: its norm",
    Clue.MOST_WEIGHTS: "the weights of {} differ most: their norm",
    Clue.MOST_GRADIENT: "the gradient of {} differs most: its norm",
}


@dataclass
class Match:
    """Holds a series of run A, and where it first differs from its partner in run B."""

    stored: StoredSeries
    mismatch: _native.FirstDifference


def matches(a: Side, b: Side) -> list[Match]:
    """Pair each series with the one of its rank that it agrees with longest, as processes start in any order."""
    found = []
    for rank in sorted({series.rank or 0 for series in a.series}):
        mine, theirs = (_read(side, rank) for side in (a, b))
        options = []
        for i, (one, ones) in enumerate(mine):
            for j, (other, others) in enumerate(theirs):
                mismatch = _native.find_first_difference(ones, others, one.layers == other.layers)
                key = (one.layers != other.layers, -mismatch.agreed, not mismatch.rounding, abs(i - j))
                options.append((key, i, j, Match(one, mismatch)))
        taken: set[tuple[str, int]] = set()
        for _, i, j, match in sorted(options, key=lambda option: option[:3]):
            if taken.isdisjoint(ends := {("a", i), ("b", j)}):
                taken |= ends
                found.append(match)
    return found


def most_series(a: Side, b: Side) -> int:
    """Return the number of histories with steps in the run that has more."""
    return max(sum(bool(stored.read().count) for stored in side.series) for side in (a, b))


def _read(side: Side, rank: int) -> list[tuple[StoredSeries, _native.Series]]:
    own = sorted((stored for stored in side.series if (stored.rank or 0) == rank), key=lambda stored: stored.pid)
    return [(stored, series) for stored in own[:MOST_SERIES] if (series := stored.read()).count]


def first_difference(found: list[Match]) -> Difference | None:
    """Describe the earliest difference of any pair of series, if there is one."""
    differing = [(steps.first, match.mismatch.rounding, match) for match in found if (steps := match.mismatch.steps)]
    if not differing:
        return None
    match = min(differing, key=lambda entry: entry[:2])[2]
    mismatch, steps = match.mismatch, match.mismatch.steps
    assert steps is not None
    difference = Difference(
        Topic.NUMBERS, f"the two runs first differ {_when(steps)}", step=steps.first, last_step=steps.last
    )
    difference.summary += "" if match.stored.rank is None else f" on rank {match.stored.rank}"
    if mismatch.agreed:
        difference.notes.append("until then every loss, learning rate and norm that was recorded is the same in both")
    if steps.first != steps.last:
        difference.notes.append("this late in a run, the history does not tell single steps apart")
    _explain(difference, mismatch, steps)
    if mismatch.loss:
        difference.a, difference.b = mismatch.loss.a, mismatch.loss.b
        difference.notes.append(_measure("the loss", mismatch.loss, steps))
    if (suspect := mismatch.suspect) and suspect.layer < len(match.stored.layers):
        difference.layer = match.stored.layers[suspect.layer]
        name = f"layer {difference.layer}" if difference.layer[:1].isdecimal() else difference.layer
        difference.notes.append(_measure(_CLUES[suspect.clue].format(name), suspect.norms, steps))
        is_origin = suspect.clue in (Clue.ONLY_WEIGHTS, Clue.FIRST_GRADIENT)
        difference.summary += f", in {name}" if is_origin else f", most of all in {name}"
    visible = min(filter(None, (match.mismatch.visible for match in found)), key=lambda span: span.first, default=None)
    if visible and visible.first > steps.last:
        difference.notes.append(f"the loss or the gradient norm first differs by more than 1% {_when(visible)}")
    elif not visible:
        difference.notes.append("the loss and the gradient norm are never seen to differ by more than 1%")
    if mismatch.rounding and not visible:
        difference.topic = Topic.ROUNDING
    return difference


def _explain(difference: Difference, mismatch: _native.FirstDifference, steps: _native.StepRange) -> None:
    """Set the cause and fix. Over a span of steps only a setting can be told from its effects."""
    suspect = mismatch.suspect
    evidence = (mismatch.loss, mismatch.input_scale, suspect and suspect.norms)
    is_exact = steps.first == steps.last and all(
        contrast.steps.first == contrast.steps.last for contrast in evidence if contrast
    )
    if mismatch.learning_rate:
        difference.cause = f"{_measure('The learning rate', mismatch.learning_rate, steps)}."
        difference.fix = "Look at the learning rate and its schedule."
    elif not is_exact or not any(evidence):
        return
    elif suspect and suspect.clue is Clue.ONLY_WEIGHTS and suspect.norms.steps.first == steps.first:
        difference.cause = "The update before it had equal gradient norms, and changed that layer differently."
        difference.fix = "Look at that layer's settings in the optimizer, such as its learning rate or weight decay."
    elif mismatch.rounding:
        difference.cause = (
            "They first differ by less than 1 in 10,000. Rounding does that, with other hardware, versions or numbers "
            "of threads, and so does a slightly different setting."
        )
    elif mismatch.input_scale:
        measure = _measure("its root mean square", mismatch.input_scale, steps)
        difference.cause = f"The model is given another batch: {measure}."
        difference.fix = f"Look at the data, its order and its preprocessing. {_SEED}"
    elif suspect and suspect.clue is Clue.FIRST_GRADIENT:
        difference.cause = "No loss is seen to differ, so the difference arises in the backward pass or after it."
        difference.fix = "Look for a hook, a custom gradient, a detach or a frozen parameter at that layer."
    elif suspect and suspect.clue is Clue.MOST_WEIGHTS and suspect.norms.steps.first == steps.first:
        difference.cause = "The update before it had the same gradient norms in both, and left other weights."
        difference.fix = "Look at the optimizer and its settings, and at any clip."
    elif not mismatch.agreed:
        difference.cause = "They differ from the start: in initial weights, data, random numbers or the calculation."
        difference.fix = _SEED


def _when(steps: _native.StepRange) -> str:
    return f"at step {steps.first}" if steps.first == steps.last else f"between steps {steps.first} and {steps.last}"


def _measure(subject: str, contrast: _native.Contrast, steps: _native.StepRange) -> str:
    a, b = distinguish(contrast.a, contrast.b)
    own = contrast.steps
    if own.first != own.last:
        return f"{subject} reaches {a} in A and {b} in B, {_when(own)}"
    return f"{subject} is {a} in A and {b} in B" + ("" if own.first == steps.first == steps.last else f", {_when(own)}")
