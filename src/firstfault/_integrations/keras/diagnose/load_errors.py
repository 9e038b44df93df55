"""Finds the sample behind an exception that was raised while `fit` was loading a batch."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining, scanning, unloadable
from firstfault._diagnosis.exceptions.loading import Cause, needs_server
from firstfault._diagnosis.exceptions.scanning import Setting, Uncaught
from firstfault._diagnosis.exceptions.structure import Usual, structure_of
from firstfault._diagnosis.search import raising
from firstfault._integrations.keras.diagnose import sources
from firstfault._integrations.keras.diagnose.makers import BatchMaker, GeneratorMaker
from firstfault._integrations.keras.training import Training


class BadBatch(NamedTuple):
    """Describes a batch that raises each time that it is made."""

    number: int
    error: Exception
    keys: list[int]  # the samples without which it can be made, if they were found
    donor: int = 0  # one that can take their place


def may_be_of_data(error: BaseException) -> bool:
    """Return whether loading the data again can tell anything about this exception."""
    return isinstance(error, Exception) and not (raising.is_out_of_memory(error) or needs_server(error))


def explain(training: Training, error: BaseException) -> Finding | None:
    """Return the finding, if the exception comes from the data and only some of the data raises it."""
    if training.data is None or not may_be_of_data(error):
        return None
    uncaught, fork = Uncaught.of(error), training.backend.can_fork()
    setting = Setting(training.place, training.session.private, training.diagnoser.steps)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    data = training.arguments.get("validation_data") if training.is_validating else training.data[0]
    if not _passes_through(uncaught.traceback, data):
        return None
    with debug.tolerate():  # the program's own data is read here
        if (maker := sources.maker_of(data, training)) is not None:
            likely = [*_indices(frames, data), *sources.likely_batches(training, data)]
            return isolation.run(lambda: iter([_in_batches(maker, uncaught, setting, likely)]), fork=fork).result
        if (records := sources.records_of(data, may_draw=True)) is None:
            return None
        if not isinstance(records, sources.LoaderRecords):
            from firstfault._integrations.tensorflow.diagnose import load_errors

            return load_errors.explain([records], error, setting)
        search = functools.partial(scanning.explain, records, uncaught, setting, _indices(frames, records.dataset))
        if (finding := isolation.run(lambda: iter([search()]), fork=fork).result) is not None:
            finding.can_skip_sample = finding.sample is not None and "IndexError" not in uncaught.traceback
        return finding
    return None


def _passes_through(text: str, data: Any) -> bool:
    """Return whether a traceback, with those that it quotes, goes through the code that loads this data."""
    if isinstance(data, keras.utils.PyDataset):
        return f", in {data.__getitem__.__name__}\n" in text
    if hasattr(data, "gi_code"):
        return f", in {data.gi_code.co_name}\n" in text
    return "/utils/data/" in text or "IteratorGetNext" in text


def _indices(frames: list[Any], dataset: Any) -> list[int]:
    """Return the index that the dataset's `__getitem__` was given, if its frame is among these."""
    own = (frame for frame in frames if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount == 2)
    arguments = ([frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2]] for frame in own)
    return [int(index) for owner, index in arguments if owner is dataset and isinstance(index, int | np.integer)]


def _in_batches(maker: BatchMaker, uncaught: Uncaught, setting: Setting, likely: list[int]) -> Finding | None:
    return None if (bad := bad_batch(maker, uncaught, likely)) is None else finding_for(maker, bad, setting)


def bad_batch(maker: BatchMaker, uncaught: Uncaught, likely: list[int]) -> BadBatch | None:
    """Return the batch that raises this exception again, if others do not. The `likely` ones are tried first."""
    passed = []

    def failures() -> Iterator[tuple[int, Exception]]:
        for number, made in maker.scan(likely):
            if isinstance(made, Exception):
                yield number, made
            else:
                passed.append(number)

    def raises(made: Any) -> bool:
        return isinstance(made, Exception) and uncaught.matches(made)

    if (found := uncaught.likeliest(failures())) is None:
        return None
    number, error = found
    culprits = None
    with debug.tolerate():  # it may run out of time
        culprits = maker.culprits(number, raises)
    if culprits is not None:
        alone = maker.only(culprits[0][0])
        is_by_chance = raises(maker.make(number, alone)) and not all(map(raises, maker.redrawn(number, alone)))
        return None if is_by_chance else BadBatch(number, error, *culprits)
    if isinstance(maker, GeneratorMaker):  # what it raises at a certain batch need have nothing to do with the data
        is_of_batch = bool(passed) and unloadable.reason_for(error, None, []) is not None
    else:
        others = (maker.make(other) for other in (number - 1, number + 1, 0) if other >= 0)
        is_of_batch = all(map(raises, maker.redrawn(number))) and any(not isinstance(it, Exception) for it in others)
    return BadBatch(number, error, []) if is_of_batch else None


def finding_for(maker: BatchMaker, bad: BadBatch, setting: Setting) -> Finding:
    """Return the finding that blames the batch's samples, or else the batch."""
    finding = _of_samples(maker, *bad, setting) if bad.keys else _of_batch(maker, bad.number, bad.error, setting)
    finding.can_skip_sample = not isinstance(maker, GeneratorMaker)  # which cannot go on after an exception
    return finding


def _of_batch(maker: BatchMaker, number: int, error: Exception, setting: Setting) -> Finding:
    reason = None if setting.private else unloadable.reason_for(error, None, [])
    place = Place(Place.of_traceback(error.__traceback__).stack).inside(setting.place)
    finding = explaining.raised(error, place, None, step=setting.step, phase="input")
    if reason is not None:
        finding.reword(finding.message.with_parameters(reason=reason))
    finding.notes.append(f"batch {number} of {maker.name} raises it again, and others can be made")
    return explaining.of_whole_batch(finding, are_many=False)


def _of_samples(
    maker: BatchMaker, number: int, error: Exception, keys: list[int], donor: int, setting: Setting
) -> Finding:
    """Return the finding. A sample that can fill a batch alone only differs from the others."""

    def test(key: int) -> Exception | None:
        made = maker.make(number, maker.only(key))
        return made if isinstance(made, Exception) else None

    errors = [test(key) for key in keys]
    cause = Cause("loading", "samples", error, {row: own or error for row, own in enumerate(errors)}, [donor], test)
    found, samples = sources.described(maker, number, keys, donor), {}
    if errors[0] is None:
        made = (sources.arrays_in(maker.make(number, maker.only(key))) for key in (keys[0], donor))
        samples[0], usual = (tuple(part[0] for part in parts) for parts in made)
        cause.stage, cause.differences[0] = (
            "collation",
            Usual([structure_of(usual)]).differences(structure_of(samples[0])),
        )
    naming = scanning.Naming(maker.dataset, maker.name, "rows", keys)
    finding = scanning.describe(naming, cause, samples, setting, found.file)
    if errors[0] is not None and found.file is None and finding.sample_test is not None:
        finding.blamed = found.blame(finding, "").blamed  # with the entries that it is made from
    return finding
