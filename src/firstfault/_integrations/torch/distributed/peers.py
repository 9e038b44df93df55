"""Keeps one rank's checks in step with those of the other ranks.

Replicas get the same gradients, so they meet a fault together and exchange nothing in a healthy step. They vote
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
from firstfault._diagnosis.crashes import flight_recorder
from firstfault._integrations.torch.checks import assigned
from firstfault._integrations.torch.distributed import flat, shards
from firstfault._integrations.torch.distributed.channel import StoreChannel, store
from firstfault._integrations.torch.distributed.consensus import Consensus, FindingExchange
from firstfault._integrations.torch.distributed.progress import RankProgress
from firstfault._integrations.torch.wrappers import is_flat, is_shard

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._diagnosis.policy.handler import Incident
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnoser, Diagnosis
    from firstfault._integrations.torch.diagnose.plan import Plan

_PATIENCE = "FIRSTFAULT_VOTE_SECONDS"
_LOST = "the agreement of the ranks, since one did not come to an update: no step is skipped, and no shard is replayed"


class Peers:
    """Votes and exchanges findings with the other ranks of the default process group."""

    def __init__(self, diagnoser: Diagnoser, rank: int, size: int) -> None:
        # A store outlives a restart of the ranks, and their earlier votes with it.
        prefix = f"firstfault/{store().add(f'firstfault/lives/{rank}', 1)}"
        self.rank, self.size = rank, size
        self.exchange = FindingExchange(prefix, rank, size)
        self.progress = RankProgress(diagnoser.models)
        self.ending: str | None = None  # how this rank has left
        self.own_skips = 0  # samples that its loaders have dropped, of which the other ranks know nothing
        self.deferred: list[Callable[[Diagnosis | None], Diagnosis | None]] = []  # they wait for the next update
        self._diagnoser, self._prefix = diagnoser, prefix
        self._channels: dict[tuple[int, ...], StoreChannel] = {}
        self._channel: StoreChannel | None = None  # the last that voted
        self._consensus: Consensus | None = None
        self._whole: shards.WholeModels | None = None
        self._flat_ranks: dict[int, tuple[int, ...]] = {}  # by the id of the first of an optimizer's flat parameters

    @property
    def has_flat_parameters(self) -> bool:
        """Return whether FSDP1 is in use. The tape would pass the steps of its plain tensors with no vote."""
        return bool(self._flat_ranks)

    @classmethod
    def of_world(cls, diagnoser: Diagnoser) -> Peers | None:
        """Log this process's rank and return its peers, or None if it has none."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if size < 2 or dist.get_backend() == "fake":
            return None
        dumps = flight_recorder.file_prefixes(os.environ)
        diagnoser.session.fact({"type": "rank", "rank": rank, "world": size, "dumps": dumps})
        peers = cls(diagnoser, rank, size)
        if crash_log.folder:
            crash_log.introduce(rank=str(rank), world=size)
            peers.progress.answer_launcher()
        return peers

    def votes_on(self, parameters: Iterable[Tensor]) -> bool:
        """Return whether the ranks vote before each update of these parameters."""
        return self.ending is None and (self._diagnoser.session.policy == "skip" or any(map(is_shard, parameters)))

    def votes_after(self, model: torch.nn.Module) -> bool:
        """Return whether they vote before this model's update. FSDP1 may keep it unsharded until the backward pass."""
        return self.votes_on(model.parameters()) or (self.ending is None and self.has_flat_parameters)

    def follow_flat(self, parameters: list[Tensor]) -> None:
        """Have the ranks vote before each update of these parameters, some of which FSDP1 manages."""
        first = next(filter(is_flat, parameters))
        self._flat_ranks[id(first)] = flat.ranks_with(first)
        self._diagnoser.reset_calm()

    def shares(self, parameters: Iterable[Tensor]) -> bool:
        """Return whether these are DTensors, whose norms and clips span the ranks."""
        return self.ending is None and shards.mesh_of(parameters) is not None

    def _vote(self, parameters: list[Tensor], value: object = None) -> list[object] | None:
        """Vote among the ranks that train these parameters together."""
        members = self._members(parameters)
        if (channel := self._channels.get(members)) is None:
            prefix = f"{self._prefix}/{zlib.crc32(repr(members).encode())}"
            channel = self._channels[members] = StoreChannel(prefix, len(members), _patience())
        self._channel = channel
        if (values := channel.vote(value)) is None:
            self._diagnoser.session.unwatched(_LOST)
        return values

    def drop_together(self, checker: ThreadChecker, parameters: list[Tensor], anomaly: Anomaly | None) -> bool | None:
        """Return whether all ranks drop an update, given this rank's anomaly. Return None if no rank has one."""
        clip = None if anomaly else checker.clips.diagnosis()
        troubled = bool(anomaly or clip or self.deferred)
        if not self._vote(parameters, troubled or None) and not troubled:
            return None
        of_another_rank = checker.gradients.anomaly_of_another_rank(parameters)
        with self._unsharded(parameters):
            diagnosis = self.take_deferred() or clip
            # What was deferred may have turned out to be harmless.
            values = self._vote(parameters, bool(anomaly or diagnosis) or None)
            if not (values or anomaly or diagnosis):
                return None
            diagnosis = diagnosis or self._diagnoser.diagnose(anomaly or of_another_rank)
            return self._diagnoser.handle(diagnosis, droppable=values is not None)

    def take_deferred(self) -> Diagnosis | None:
        """Return the first diagnosis of those that have waited for this update. The later ones are only told of it."""
        deferred, self.deferred, first = self.deferred, [], None
        for diagnose in deferred:
            first = diagnose(first)
        return first

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that makes the other ranks wait for this one's diagnosis."""
        return self.exchange.busy() if self.ending is None else contextlib.nullcontext()

    def add_savers(self, incident: Incident) -> None:
        """Have every rank save its shards with the last good weights, and wait for the others."""
        save_unsharded = incident.save_weights

        def save_weights() -> None:
            from firstfault._integrations.torch.distributed.saving import save_shards

            agreed = self._consensus if self._consensus and self._consensus.present == self.size else None
            channel = StoreChannel(f"{agreed.key}/save", self.size, _patience()) if agreed else None
            with contextlib.nullcontext() if self._whole is None else self._whole.suspended():
                save_shards(self._diagnoser, self.rank, channel)
                if save_unsharded is not None:
                    save_unsharded()

        incident.saving, incident.save_weights, incident.weights_first = self._saving, save_weights, True

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Wait after the block until all ranks have saved, as the first to end has the others killed."""
        yield
        if self._consensus is not None:
            self.exchange.wait_for_all(self._consensus)

    def close(self, stopped_at: Finding | None = None) -> None:
        """Vote no more, and tell the others of the fault at which this rank stops, if any."""
        if stopped_at is not None and self.ending is None:
            self.exchange.announce_stop(stopped_at)
        for channel in self._channels.values():
            with contextlib.suppress(RuntimeError, ValueError):
                channel.close()

    def agree(self, finding: Finding, *, explained: bool) -> Consensus:
        """Return the finding that all ranks are to report."""
        session = self._diagnoser.session
        if self.ending is not None:
            self._consensus = None
            finding.rank, finding.ranks = (self.rank, None) if explained else (None, [])
            return Consensus(finding, is_own=True, unanimous=False)
        size = self.size if self._channel is None else self._channel.size
        waits = not explained or session.rule_for(finding) is None
        occasion = f"{self._diagnoser.context.steps}-{session.skips - self.own_skips}"
        self._consensus = self.exchange.agree(occasion, finding, explained=explained, size=size, waits=waits)
        return self._consensus

    @contextlib.contextmanager
    def _unsharded(self, parameters: list[Tensor]) -> Iterator[None]:
        """Make a sharded model an ordinary one for a while, if every rank has room for it. All must enter."""
        with contextlib.ExitStack() as entered:
            if self.ending is None and any(map(is_shard, parameters)):
                members = set(self._members(parameters))
                whole = shards.WholeModels(list(self._diagnoser.models.values()), members)
                offer = [zlib.crc32(repr(whole.sizes()).encode()), whole.can_gather(self.size)]
                if self._vote(parameters, offer) == [offer] * len(members) and offer[1]:
                    entered.enter_context(whole.gathered())
                    entered.enter_context(assigned(self, "_whole", whole))
            yield

    def adapt(self, plan: Plan) -> None:
        """Make a plan refer to whole parameters, while there are such."""
        if self._whole is not None:
            replaced = self._whole.replaced
            plan.suspects = [p for p in plan.suspects if id(p) not in replaced]
            plan.parameters = [whole for p in plan.parameters for whole in replaced.get(id(p), [p])]
            for held in plan.held():
                # What the program computes from one of FSDP1's shards, it computes from this rank's part alone.
                if id(held.value) in replaced and held.value is not None and not is_flat(held.value):
                    (held.value,) = replaced[id(held.value)]

    def complete(self, parameters: list[Tensor], survey: _native.Survey) -> bool:
        """Turn the survey of this rank's shards into that of the whole gradients, if their norm may overflow.

        False if the ranks could not be asked.
        """
        limit = min(math.sqrt(torch.finfo(p.dtype).max) for p in parameters if p.is_floating_point())
        is_small = math.hypot(*survey.norms) * math.sqrt(self.size) < limit
        if not (values := self._vote(parameters, None if is_small else "large")):
            return values is not None
        shares = [norm / math.sqrt(shards.copies_of(p)) for p, norm in zip(parameters, survey.norms, strict=True)]
        if (all_shares := self._vote(parameters, shares)) is None:
            return False
        survey.norms = [math.hypot(*column) for column in zip(*all_shares, strict=True)]
        total = math.hypot(*survey.norms)
        survey.largest = math.nan if math.isnan(total) else max(survey.norms)
        survey.near_overflow = total > limit
        return True

    def _members(self, parameters: list[Tensor]) -> tuple[int, ...]:
        if (mesh := shards.mesh_of(parameters)) is not None:
            return shards.ranks_in(mesh)
        if ranks := self._flat_ranks.get(id(next(filter(is_flat, parameters), None))):
            return ranks
        for model in self._diagnoser.models.values():
            if isinstance(model, torch.nn.parallel.DistributedDataParallel):
                return tuple(dist.get_process_group_ranks(model.process_group))
        return tuple(range(self.size))


def _patience() -> float:
    return float(os.environ.get(_PATIENCE, 60))
