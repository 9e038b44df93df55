"""Words the finding for a batch that raised while it was loaded or collated."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Protocol

from firstfault._base.catalogue import Message
from firstfault._base.debug import tolerate
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import sample_files, unloadable
from firstfault._diagnosis.exceptions.explaining import text_of
from firstfault._diagnosis.exceptions.loading import Cause
from firstfault._diagnosis.exceptions.sample_files import Opened, SampleFile
from firstfault._diagnosis.exceptions.structure import Usual, name_of, structure_of
from firstfault._diagnosis.samples import attach, tables
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._diagnosis.streams import huggingface

_MOST_LISTED, _MOST_FIELDS = 8, 4


class Named(NamedTuple):
    """Names a sample as the user knows it: in the dataset beneath any subsets."""

    dataset: Any
    key: Any
    source: str  # the dataset's name


class Naming(Protocol):
    """Tells what a batch's samples are called."""

    keys: list[Any]
    usual_size: int | None

    def name(self, key: Any) -> Named:
        """Return the dataset that holds this sample, and its key there."""

    def is_past_end(self, cause: Cause, row: int) -> bool:
        """Return whether the sample fails because the data ends before it."""


class Describer:
    """Makes findings of a cause. A private run's have nothing of the exception's message."""

    origin: Literal["dataset", "stream", "rows"] = "dataset"

    def __init__(
        self, naming: Naming, cause: Cause, samples: dict[int, Any], loop: Place, private: bool, **fields: Any
    ) -> None:
        self._naming, self._cause, self._samples = naming, cause, samples
        self._loop, self._private, self._fields = loop, private, fields

    def finding(self, rows: list[int], opened: Opened) -> Finding:
        """Return the finding that blames these rows, or the batch if that is the cause's scope."""
        cause = self._cause
        if cause.stage == "collation" and cause.scope != "samples":
            return self._of_collated_batch()
        row, key = rows[0], self._naming.keys[rows[0]]
        error, file, sample = cause.blamed[row], None, self._samples.get(row)
        with tolerate():  # the file may have gone since
            file = self.file_of(error, key, opened)
        if cause.stage == "collation":
            finding = self._of_odd_sample(row, error)
        else:
            finding = self._of_unloadable(row, error, file)
        if cause.scope == "batch":
            reason = finding.message.parameters["reason"]
            return finding.reword(Message("loading.most_fail", reason=reason, count=len(rows)))
        named = [self._naming.name(self._naming.keys[row]) for row in rows]
        dataset, index, source = named[0]
        finding.sample, finding.data_file = index if type(index) is int else None, file.path if file else None
        finding.sample_test = f"{_listed(named)}; {self.test_of(len(rows))}"
        finding.can_skip_sample = not any(self._naming.is_past_end(cause, row) for row in rows)
        keys, worker = [it.key for it in named if it.dataset is dataset], (finding.worker or {}).get("id")
        if line := file.line if file else None:
            finding.notes.append(f"the record is line {line} of its file")
        where = {"dataset": dataset, "worker": worker, "identity": self.identity_of(named[0]), "line": line}
        return attach(finding, sample, source=source, keys=keys, origin=self.origin, **where)

    def identity_of(self, named: Named) -> str | None:
        """Return the sample's id in the user's table, where `attach` cannot find it."""
        return huggingface.identity_of(named.dataset, named.key)

    def file_of(self, error: Exception, key: Any, opened: Opened) -> SampleFile | None:
        """Return the file that this sample comes from."""
        return sample_files.file_of(error, key, self._cause.controls[0], self._cause.test, opened)

    def test_of(self, count: int) -> str:
        """Say what the experiments showed of this many samples."""
        if self._cause.stage == "loading":
            return f"{'it' if count == 1 else 'each'} raises when it is loaded again, and other samples load"
        return f"the batch can be collated without {'it' if count == 1 else 'them'}"

    def _of_unloadable(self, row: int, error: Exception, file: SampleFile | None) -> Finding:
        reason, named = None, self._naming.name(self._naming.keys[row])
        if self._naming.is_past_end(self._cause, row):
            reason = Message("loading.past_end", index=named.key)
        elif not self._private:
            with tolerate():  # it reads the program's files and variables
                reason = unloadable.reason_for(error, file, tables.rows_of(named.dataset, named.key)[0].values())
        return self._finding(Message("loading.unloadable", reason=reason or self._other(error)), error)

    def _of_odd_sample(self, row: int, error: Exception) -> Finding:
        differences = self._cause.differences[row]
        reason = differences[0].message() if differences else None
        if reason is None and not self._private:
            with tolerate():  # it reads the program's variables
                reason = unloadable.reason_for(error, None, [self._samples[row]])
        finding = self._finding(Message("loading.uncollatable", reason=reason or self._other(error)), error)
        if differences:
            finding.label, finding.bad_values = differences[0].label(), [differences[0].bad_value()]
        return finding

    def _of_collated_batch(self) -> Finding:
        cause, size = self._cause, len(self._naming.keys)
        differences = cause.differences.get(-1, [])
        if cause.scope == "size":
            usual = self._naming.usual_size
            message = Message("loading.batch_size", size=size, usual=usual, reason=self._other(cause.error))
        elif differences and differences[0].aspect == "shape":
            varying = Usual(map(structure_of, self._samples.values())).varying()
            paths = [difference.path for difference in differences if difference.aspect == "shape"][:_MOST_FIELDS]
            fields = {"fields": list(map(name_of, paths)), "count": len(paths), "first": name_of(paths[0])}
            message = Message(
                "loading.unpadded", shapes=varying[paths[0]], in_channels=differences[0].in_channels, **fields
            )
        elif differences:
            message = Message("loading.mixed", reason=differences[0].message())
        else:
            message = Message("loading.together", reason=self._other(cause.error))
        return self._finding(message, cause.error)

    def _other(self, error: Exception) -> Message:
        return Message("loading.other", type=type(error).__name__, text=None if self._private else text_of(error))

    def _finding(self, message: Message, error: Exception) -> Finding:
        place = Place([*Place.of_traceback(error.__traceback__).stack, *self._loop.stack], dict(self._loop.context))
        finding = finding_of(message, "exception", "reproduced", place, phase="input", **self._fields)
        finding.exception_type = type(error).__name__
        finding.label = f"{finding.exception_type} was raised here"
        return finding


def _listed(named: list[Named]) -> str:
    shown, more = named[:_MOST_LISTED], f" and {len(named) - _MOST_LISTED:,} more" * (len(named) > _MOST_LISTED)
    if all(it.dataset is named[0].dataset for it in named):
        return f"{', '.join(repr(it.key) for it in shown)}{more} of {named[0].source}"
    return ", ".join(f"{it.key!r} of {it.source}" for it in shown) + more
