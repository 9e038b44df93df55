"""The other ranks, as one rank's judge sees them.

Replicas get the same gradients, so they meet a fault together and a healthy step needs no word between them. They vote
before each update only if they could otherwise part ways: when steps may be skipped, or each holds a shard.
"""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from firstfault import _native
from firstfault._base import crash_log
from firstfault._integrations.torch.distributed import shards
from firstfault._integrations.torch.distributed.channel import StoreChannel, store
from firstfault._integrations.torch.distributed.consensus import Consensus, Hearing

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._integrations.torch.checks.judge import Diagnoser, Verdict
    from firstfault._integrations.torch.diagnose.plan import Plan

_PATIENCE = "FIRSTFAULT_VOTE_SECONDS"
_LOST = "the agreement of the ranks, since one did not come to an update: no step is skipped, and no shard is replayed"


class Peers:
    def __init__(self, judge: Diagnoser, rank: int, size: int, prefix: str) -> None:
        self.rank, self.size = rank, size
        self.hearing = Hearing(prefix, rank, size)
        self.ending: str | None = None  # how this rank has left
        self.deferred: list[Callable[[], Verdict | None]] = []  # diagnoses that wait for the next update
        self._judge, self._prefix = judge, prefix
        self._councils: dict[tuple[int, ...], StoreChannel] = {}
        self._council: StoreChannel | None = None  # the last that voted
        self._ruling: Consensus | None = None
        self._whole: dict[int, Tensor] = {}

    @classmethod
    def of_world(cls, judge: Diagnoser) -> Peers | None:
        rank, size = dist.get_rank(), dist.get_world_size()
        if size < 2 or dist.get_backend() == "fake":
            return None
        if crash_log.folder:
            crash_log.introduce(rank=str(rank), world=size)
        judge.session.fact({"type": "rank", "rank": rank, "world": size})
        # A store outlives a restart of the ranks, and their earlier votes with it.
        return cls(judge, rank, size, f"firstfault/{store().add(f'firstfault/lives/{rank}', 1)}")

    def votes_on(self, parameters: Iterable[Tensor]) -> bool:
        return (self.ending is None and self._judge.session.policy == "skip") or self.shares(parameters)

    def shares(self, parameters: Iterable[Tensor]) -> bool:
        return self.ending is None and shards.mesh_of(parameters) is not None

    def vote(self, parameters: list[Tensor], word: object = None) -> list[object] | None:
        """Among the ranks that train these parameters together."""
        members = self._members(parameters)
        if (council := self._councils.get(members)) is None:
            prefix = f"{self._prefix}/{zlib.crc32(repr(members).encode())}"
            council = self._councils[members] = StoreChannel(prefix, len(members), float(os.environ.get(_PATIENCE, 60)))
        self._council = council
        if (words := council.vote(word)) is None:
            self._judge.session.unwatched(_LOST)
        return words

    def take_deferred(self) -> Verdict | None:
        deferred, self.deferred = self.deferred, []
        return next(filter(None, [diagnose() for diagnose in deferred]), None)

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return self.hearing.busy() if self.ending is None else contextlib.nullcontext()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """No rank goes on until what one of them saves is whole: the first to end has the others killed."""
        yield
        if self._ruling is not None:
            self.hearing.adjourn(self._ruling)

    def rest(self, stopped_at: Finding | None = None) -> None:
        """This rank will vote no more."""
        if stopped_at is not None and self.ending is None:
            self.hearing.announce_stop(stopped_at)
        for council in self._councils.values():
            with contextlib.suppress(RuntimeError, ValueError):
                council.close()

    def rule(self, finding: Finding, *, explained: bool) -> Consensus:
        session = self._judge.session
        if self.ending is not None:
            self._ruling = None
            finding.rank, finding.ranks = (self.rank, None) if explained else (None, [])
            return Consensus(finding, is_own=True, unanimous=False)
        size = self.size if self._council is None else self._council.size
        waits = not explained or session.rule_for(finding) is None
        occasion = f"{self._judge.context.steps}-{session.skips}"
        self._ruling = self.hearing.rule(occasion, finding, explained=explained, size=size, waits=waits)
        return self._ruling

    @contextlib.contextmanager
    def whole(self, parameters: list[Tensor]) -> Iterator[None]:
        """Inside, a sharded model is an ordinary one, if every rank has room for it. All must enter."""
        models = [each for each in self._judge.models.values() if shards.mesh_of(each.parameters()) is not None]
        offer = [shards.sizes(models), shards.has_room(models, self.size)] if models else None
        offers = self.vote(parameters, offer) if self.shares(parameters) else None
        agreed = offer and offer[1] and self._council and offers == [offer] * self._council.size
        with shards.gathered(models if agreed else []) as self._whole:
            try:
                yield
            finally:
                self._whole = {}

    def adapt(self, plan: Plan) -> None:
        """Makes a plan refer to whole parameters, while there are such."""
        if self._whole:
            plan.suspects = [each for each in plan.suspects if id(each) not in self._whole]
            plan.parameters = [self._whole.get(id(each), each) for each in plan.parameters]
            for held in plan.held():
                held.value = self._whole.get(id(held.value), held.value)

    def complete(self, parameters: list[Tensor], survey: _native.Survey) -> bool:
        """Turns the survey of this rank's shards into that of the whole gradients, if their norm may overflow.

        False if the ranks could not be asked.
        """
        limit = min(math.sqrt(torch.finfo(each.dtype).max) for each in parameters if each.is_floating_point())
        is_small = math.hypot(*survey.norms) * math.sqrt(self.size) < limit
        if not (words := self.vote(parameters, None if is_small else "large")):
            return words is not None
        shares = [norm / math.sqrt(shards.copies_of(each)) for each, norm in zip(parameters, survey.norms, strict=True)]
        if (all_shares := self.vote(parameters, shares)) is None:
            return False
        survey.norms = [math.hypot(*column) for column in zip(*all_shares, strict=True)]
        total = math.hypot(*survey.norms)
        survey.largest = math.nan if math.isnan(total) else max(survey.norms)
        survey.near_overflow = total > limit
        return True

    def _members(self, parameters: list[Tensor]) -> tuple[int, ...]:
        if (mesh := shards.mesh_of(parameters)) is not None:
            return shards.ranks_in(mesh)
        for model in self._judge.models.values():
            if isinstance(model, torch.nn.parallel.DistributedDataParallel):
                return tuple(dist.get_process_group_ranks(model.process_group))
        return tuple(range(self.size))
