"""Drops the samples that a PyDataset's batch has failed on, and makes the batch that takes its place."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions.scanning import Setting, Uncaught
from firstfault._diagnosis.policy.handler import Incident
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search import records, run_context
from firstfault._integrations.keras.diagnose import load_errors, sources
from firstfault._integrations.keras.diagnose.load_errors import BadBatch
from firstfault._integrations.keras.diagnose.makers import DatasetMaker
from firstfault._integrations.keras.training import Training

_MOST_TRIED = 8  # other samples, or other batches


def stand_in_for(training: Training, dataset: Any, number: int, error: Exception) -> Any:
    """Return a batch without the samples that raise, and record their skips. None leaves the exception as it is."""
    session, handler = training.session, training.diagnoser.handler
    if handler.is_quiet or session.stopped or not load_errors.may_be_of_data(error):
        return None
    setting, host = Setting(training.place, session.private, training.diagnoser.steps), HostState.now()

    def work() -> Iterator[tuple[dict[bytes, Finding], Any]]:
        maker = DatasetMaker(dataset)
        if (bad := load_errors.bad_batch(maker, Uncaught.of(error), [number])) is None:
            return
        parts = [bad._replace(keys=[key]) for key in bad.keys] or [bad]
        findings = {_identity(maker, part): load_errors.finding_for(maker, part, setting) for part in parts}
        maker.allow(records.SECONDS_TO_SEARCH)
        batch = _without_samples(maker, bad) if bad.keys else None
        yield findings, _another(maker, bad.number) if batch is None else batch

    try:
        fork = hasattr(training, "backend") and training.backend.can_fork()
        findings, batch = isolation.run(work, fork=fork).result or ({}, None)
    finally:
        host.restore()
    with training.diagnoser.dropping:
        known = training.diagnoser.dropped
        new = {identity: finding for identity, finding in findings.items() if identity not in known}
        if batch is None or session.skips + len(new) > session.max_skips or any(map(session.rule_for, new.values())):
            return None
        session.record("keras")
        for identity, finding in new.items():
            known.add(identity)
            run_context.find_round_and_client(finding)
            handler.handle(Incident(finding, droppable=True, place=training.place))
    return batch


def _identity(maker: DatasetMaker, bad: BadBatch) -> bytes:
    """Identify a sample by its entries, as a dataset may shuffle its lists in place."""
    held = None
    with debug.tolerate():  # they may be of any type
        held = pickle.dumps(maker.stored(bad.keys[0])) if bad.keys else None
    return hashlib.sha256(maker.name.encode() + (held or repr(bad.keys or bad.number).encode())).digest()


def _without_samples(maker: DatasetMaker, bad: BadBatch) -> Any:
    """Return the batch with one of its good rows in place of each bad one, if those can be told apart.

    They are the rows that change with the sample that stands in. Its own row is not used, as it may have kept a label
    that the dataset holds elsewhere.
    """
    every = np.arange(len(maker.only(bad.donor)))
    donors = [bad.donor, *(key for key in every[::-1][:_MOST_TRIED] if key != bad.donor and key not in bad.keys)]
    made = (maker.make(bad.number, np.where(np.isin(every, bad.keys), donor, every)) for donor in donors)
    loaded = (batch for batch in made if not isinstance(batch, Exception))
    if (first := next(loaded, None)) is None:
        return None
    with debug.tolerate():  # it may hold more than arrays
        own = sources.arrays_in(first)
        (count,) = {len(table) for table in own}
        for other in map(sources.arrays_in, loaded):
            pairs = list(zip(own, other, strict=True))
            good = [row for row in range(count) if all(records.is_same(one[row], two[row]) for one, two in pairs)]
            if good and count - len(good) >= len(bad.keys):
                order = [row if row in good else good[row % len(good)] for row in range(count)]
                tables = (table[order] for table in own)
                return keras.tree.map_structure(lambda leaf: leaf if leaf is None else next(tables), first)  # noqa: B023
    return None


def _another(maker: DatasetMaker, number: int) -> Any:
    """Return one of the neighbouring batches, the earlier ones first as they are full."""
    near = [*range(number - 1, -1, -1)[:_MOST_TRIED], *range(number + 1, number + _MOST_TRIED)]
    made = (maker.make(other) for other in near if maker.count is None or other < maker.count)
    return next((batch for batch in made if not isinstance(batch, Exception)), None)
