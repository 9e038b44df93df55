"""Finds the samples whose shape or type would break collation."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.terminal import say
from firstfault._diagnosis.exceptions.structure import Difference, Usual, name_of, structure_of
from firstfault._diagnosis.quarantine import values
from firstfault._tools.sweep.target import Target

if TYPE_CHECKING:
    from firstfault._tools.sweep.checks import Summary

_SHARE = 0.9
_MOST_LAYOUTS = 100_000


def layout_hash(sample: object) -> int:
    """Return a number that is the same for samples with the same fields, shapes and types."""
    return _native.layout_hash(sample, lambda other: hash(tuple(structure_of(other).items())))


def copy_of(value: Any) -> Any:
    """Copy a sample, which a collate function or a stream may change. `deepcopy` would copy all that a view shares."""
    if type(value) in (list, tuple):
        return type(value)(value if value and isinstance(value[0], int | float | str) else map(copy_of, value))
    if type(value) is dict:
        return {key: copy_of(part) for key, part in value.items()}
    return value.detach().clone() if values.is_a(value, "torch", "Tensor") else copy.copy(value)


class Collation:
    """Collates each new layout with a usual sample. Without the collate function, it only compares the two."""

    def __init__(self, target: Target) -> None:
        self._collate, self._is_alone = target.collate, target.is_batch_of_one
        self._accepted: set[int] = set()
        self._usual = Usual([])
        self._reference: Callable[[], object] = object

    def collates(self, sample: object) -> bool:
        """Return whether a batch of this sample alone can be collated."""
        return self._collate is None or not isinstance(self._batch(sample, sample), Exception)

    def calibrate(self, summaries: Sequence[Summary], load: Callable[[int], object]) -> bool:
        """Choose the usual sample, and return whether there is one."""
        if not (good := [summary for summary in summaries if summary.collates]):
            if summaries:
                say("collation is not checked, as the collate function refuses every pair of samples that was tried")
            return False
        self._usual = Usual((summary.structure for summary in good), min(_SHARE, (len(good) - 1.5) / len(good)))
        [(layout, _)] = collections.Counter(summary.layout for summary in good).most_common(1)
        self._accepted = {layout}
        self._reference = functools.cache(lambda: load(next(it.index for it in good if it.layout == layout)))
        return True

    def objection(self, sample: object) -> tuple[Message, str] | None:
        """Return the cause and the detail, if the sample would break a batch."""
        if (layout := layout_hash(sample)) in self._accepted:
            return None
        # Python's numbers get the type of their batch.
        structure = structure_of(sample)
        differences = self._usual.differences(structure)
        odd = next((it for it in differences if it.aspect != "dtype" or _is_array(structure[it.path].type)), None)
        if self._collate is None:
            found = _described(odd) if odd else None
        else:
            found = self._collated(sample, odd, differences[0] if differences else None)
        if not found and len(self._accepted) < _MOST_LAYOUTS:
            self._accepted.add(layout)
        return found

    def _collated(self, sample: object, odd: Difference | None, first: Difference | None) -> tuple[Message, str] | None:
        usual = self._reference()
        batches = [self._batch(sample, usual), self._batch(usual, sample)]
        if (error := next((batch for batch in batches if isinstance(batch, Exception)), None)) is not None:
            return (
                _described(first) if first else (Message("sweep.not_collated", type=type(error).__name__), str(error))
            )
        if odd and odd.aspect == "dtype" and _dtypes(batches[0]) != _dtypes(self._batch(usual, usual)):
            return _described(odd)  # it collates, and gives the model a batch of another type
        return None

    def _batch(self, *samples: object) -> object:
        assert self._collate is not None
        try:
            return self._collate([copy_of(sample) for sample in samples[: 1 if self._is_alone else 2]])
        except Exception as error:
            return error


def _is_array(kind: str) -> bool:
    return kind not in ("number", "list")


def _dtypes(batch: object) -> list[str | None]:
    return [layout.dtype for layout in structure_of(batch).values()]


def _described(odd: Difference) -> tuple[Message, str]:
    return Message(f"sweep.odd_{odd.aspect}", field=name_of(odd.path)), odd.label()
