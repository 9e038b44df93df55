"""The first step and layer at which the numbers of two full runs part. The engine does the search."""

from __future__ import annotations

from dataclasses import dataclass

from firstfault import _native
from firstfault._native import Clue
from firstfault._report.compare.differences import Difference, Topic, apart
from firstfault._report.compare.sides import Side
from firstfault._store.history import Stored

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
    stored: Stored
    parting: _native.FirstDifference


def matches(a: Side, b: Side) -> list[Match]:
    """Processes start in any order, so within a rank each series goes with the one that it agrees with longest."""
    found = []
    for rank in sorted({each.rank or 0 for each in a.series}):
        mine, theirs = (_read(side, rank) for side in (a, b))
        options = []
        for i, (one, ones) in enumerate(mine):
            for j, (other, others) in enumerate(theirs):
                parting = _native.find_first_difference(ones, others, one.layers == other.layers)
                key = (one.layers != other.layers, -parting.agreed, not parting.rounding, abs(i - j))
                options.append((key, i, j, Match(one, parting)))
        taken: set[tuple[str, int]] = set()
        for _, i, j, match in sorted(options, key=lambda option: option[:3]):
            if taken.isdisjoint(ends := {("a", i), ("b", j)}):
                taken |= ends
                found.append(match)
    return found


def most_series(a: Side, b: Side) -> int:
    """Return the number of histories with steps in the run that has more."""
    return max(sum(bool(stored.read().count) for stored in side.series) for side in (a, b))


def _read(side: Side, rank: int) -> list[tuple[Stored, _native.Series]]:
    own = sorted((each for each in side.series if (each.rank or 0) == rank), key=lambda each: each.pid)
    return [(each, series) for each in own[:MOST_SERIES] if (series := each.read()).count]


def first_parting(found: list[Match]) -> Difference | None:
    parted = [(steps.first, match.parting.rounding, match) for match in found if (steps := match.parting.steps)]
    if not parted:
        return None
    match = min(parted, key=lambda each: each[:2])[2]
    parting, steps = match.parting, match.parting.steps
    assert steps is not None
    difference = Difference(Topic.NUMBERS, f"the numbers part {_when(steps)}", step=steps.first, last_step=steps.last)
    difference.summary += "" if match.stored.rank is None else f" on rank {match.stored.rank}"
    if parting.agreed:
        difference.notes.append("until then every loss, learning rate and norm that was recorded is the same in both")
    if steps.first != steps.last:
        difference.notes.append("this late in a run, the history does not tell single steps apart")
    _explain(difference, parting, steps)
    if parting.loss:
        difference.a, difference.b = parting.loss.a, parting.loss.b
        difference.notes.append(_measure("the loss", parting.loss, steps))
    if suspect := parting.suspect:
        difference.layer = match.stored.layers[suspect.layer]
        name = f"layer {difference.layer}" if difference.layer[:1].isdecimal() else difference.layer
        difference.notes.append(_measure(_CLUES[suspect.clue].format(name), suspect.norms, steps))
        is_origin = suspect.clue in (Clue.ONLY_WEIGHTS, Clue.FIRST_GRADIENT)
        difference.summary += f", in {name}" if is_origin else f", most of all in {name}"
    visible = min(filter(None, (each.parting.visible for each in found)), key=lambda each: each.first, default=None)
    if visible and visible.first > steps.last:
        difference.notes.append(f"the loss or the gradient norm first differs by more than 1% {_when(visible)}")
    elif not visible:
        difference.notes.append("the loss and the gradient norm are never seen to differ by more than 1%")
    if parting.rounding and not visible:
        difference.topic = Topic.ROUNDING
    return difference


def _explain(difference: Difference, parting: _native.FirstDifference, steps: _native.StepRange) -> None:
    """Over a span of steps, a cause cannot be told from its effects, unless it is a setting."""
    suspect = parting.suspect
    evidence = (parting.loss, parting.input_scale, suspect and suspect.norms)
    is_exact = steps.first == steps.last and all(each.steps.first == each.steps.last for each in evidence if each)
    if parting.learning_rate:
        difference.cause = f"{_measure('The learning rate', parting.learning_rate, steps)}."
        difference.fix = "Look at the learning rate and its schedule."
    elif not is_exact or not any(evidence):
        return
    elif suspect and suspect.clue is Clue.ONLY_WEIGHTS and suspect.norms.steps.first == steps.first:
        difference.cause = "The update before it had equal gradient norms, and changed that layer differently."
        difference.fix = "Look at that layer's settings in the optimizer, such as its learning rate or weight decay."
    elif parting.rounding:
        difference.cause = (
            "They first differ by less than 1 in 10,000. Rounding does that, with other hardware, versions or numbers "
            "of threads, and so does a slightly different setting."
        )
    elif parting.input_scale:
        measure = _measure("its root mean square", parting.input_scale, steps)
        difference.cause = f"The model is given another batch: {measure}."
        difference.fix = f"Look at the data, its order and its preprocessing. {_SEED}"
    elif suspect and suspect.clue is Clue.FIRST_GRADIENT:
        difference.cause = "No loss is seen to differ, so the difference arises in the backward pass or after it."
        difference.fix = "Look for a hook, a custom gradient, a detach or a frozen parameter at that layer."
    elif suspect and suspect.clue is Clue.MOST_WEIGHTS and suspect.norms.steps.first == steps.first:
        difference.cause = "The update before it had the same gradient norms in both, and left other weights."
        difference.fix = "Look at the optimizer and its settings, and at any clip."
    elif not parting.agreed:
        difference.cause = "They differ from the start: in initial weights, data, random numbers or the calculation."
        difference.fix = _SEED


def _when(steps: _native.StepRange) -> str:
    return f"at step {steps.first}" if steps.first == steps.last else f"between steps {steps.first} and {steps.last}"


def _measure(subject: str, contrast: _native.Contrast, steps: _native.StepRange) -> str:
    a, b = apart(contrast.a, contrast.b)
    own = contrast.steps
    if own.first != own.last:
        return f"{subject} reaches {a} in A and {b} in B, {_when(own)}"
    return f"{subject} is {a} in A and {b} in B" + ("" if own.first == steps.first == steps.last else f", {_when(own)}")
