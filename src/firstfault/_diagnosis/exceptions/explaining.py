"""Says from the real values why a model or a loss refused a batch, and words the finding."""

from __future__ import annotations

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.catalogue.message import number
from firstfault._base.findings import BadValue, Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of, note_inner_frame

_MOST_VALUES, _LONGEST_TEXT = 4, 300
_NEARBY = 64  # a value this little past the end may be a real class or token, and not a placeholder


@dataclass(frozen=True)
class Reason:
    """Says what was wrong with the values that an operation refused."""

    message: Message
    label: str  # for the marked source
    bad: BadValue


def out_of_range(
    noun: Literal["label", "id", "index"],
    values: ArrayLike,
    size: int,
    *,
    lowest: int = 0,
    ignored: int | None = None,
    table: str | None = None,
) -> Reason | None:
    """Return the reason if a label, an embedding's id or an index is not in `lowest` to `size` - 1."""
    given = np.asarray(values)
    bad = [int(value) for value in np.unique(given[(given < lowest) | (given >= size)]) if value != ignored]
    if not bad:
        return None
    needed = bad[-1] + 1 if bad[0] >= size and bad[-1] < size + max(size, _NEARBY) else None
    table = None if table is None or table.isdigit() else table  # a position in a Sequential
    facts: dict[str, Any] = {
        "size": size,
        "lowest": lowest,
        "highest": size - 1,
        "ignored": ignored,
        "table": table,
        "needed": needed,
    }
    facts["is_one_past"] = bad == [size] and not (given == 0).any()
    facts["has_tokenizer"] = bool(needed) and _has_tokenizer()
    allowed = () if ignored is None else (ignored,)
    return Reason(
        Message(f"exceptions.{noun}", **facts, **_held(noun, bad)),
        f"{noun} {bad[0]:,} is not in {lowest:,} to {size - 1:,}",
        BadValue("range", noun=noun, low=lowest, high=size - 1, values=tuple(bad[:_NEARBY]), allowed=allowed),
    )


def not_a_probability(noun: Literal["target", "input"], values: ArrayLike) -> Reason | None:
    """Return the reason if a value is outside [0, 1]."""
    given = np.asarray(values)
    if not (bad := np.unique(given[(given < 0) | (given > 1)]).tolist()):
        return None
    return Reason(
        Message("exceptions.probability", is_target=noun == "target", **_held(noun, bad)),
        f"{noun} {number(bad[0], 8)} is not in [0, 1]",
        BadValue("range", noun=noun, low=0, high=1, values=tuple(bad[:_NEARBY])),
    )


def too_long(length: int, most: int) -> Reason:
    """Return the reason for a sequence that is longer than the model takes."""
    message = Message("exceptions.length", length=length, most=most)
    return Reason(message, f"{length:,} positions, and {most:,} fit", BadValue("length", high=most, values=(length,)))


def raised(error: BaseException, place: Place, reason: Reason | None, **fields: Any) -> Finding:
    """Return the FF1301 finding for this exception, to which the caller adds the sample."""
    why = reason.message if reason else Message("exceptions.other", text=text_of(error))
    finding = finding_of(Message("exceptions.sample", reason=why), "exception", "reproduced", place, **fields)
    finding.exception_type = type(error).__name__
    finding.label = reason.label if reason else f"{finding.exception_type} was raised here"
    finding.bad_values = [reason.bad] if reason else []
    note_inner_frame(finding)
    return finding


def of_batch_size(finding: Finding, error: BaseException, size: int, usual: int, *, is_norm: bool) -> Finding:
    """Reword what `raised` returned as FF1304: the step passes with the same data in a batch of the `usual` size."""
    message = Message("exceptions.batch_size", size=size, usual=usual, is_norm=is_norm, text=text_of(error))
    changed = dataclasses.replace(finding, bad_values=[], label=f"the batch has {size:,} sample{'s' * (size != 1)}")
    return changed.reword(message)


def of_whole_batch(finding: Finding, *, are_many: bool) -> Finding:
    """Reword what `raised` returned as FF1305: other data passes, and no sample could be named."""
    reason = finding.message.parameters["reason"]
    return dataclasses.replace(finding).reword(Message("exceptions.batch", reason=reason, are_many=are_many))


def text_of(error: BaseException) -> str:
    """Return the first line of an exception's message as a sentence, or its type if it has none."""
    line = str(error).strip().partition("\n")[0][:_LONGEST_TEXT] or type(error).__name__
    return line if line.endswith((".", "!", "?")) else f"{line}."


def _has_tokenizer() -> bool:
    kind = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    return kind is not None and bool(_native.find_instances(kind))


def _held(noun: str, bad: list[Any]) -> dict[str, Any]:
    shown = [value if isinstance(value, int) else number(value, 8) for value in bad[:_MOST_VALUES]]
    return {"noun": noun, "values": shown, "distinct": len(bad), "has_more": len(bad) > _MOST_VALUES}
