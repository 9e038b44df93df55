"""Has the ranks exchange their findings at a fault, and all take the best one for theirs.

An all-reduce hands one rank's NaN to every other, whose own replay then finds nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from firstfault._base import isolation, namespaces
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding, Frame, as_dict
from firstfault._integrations.torch.distributed.channel import poll, post, read_posts, store

_SECONDS_WITH_ORIGIN, _SECONDS_WITHOUT = 3.0, 60.0
# How well a rank's finding accounts for the fault. One that arrived in a tensor may have come from another rank.
_COMPUTED, _ARRIVED, _SEEN, _ECHO = range(4)
_PHASES = (None, "input", "state", "forward", "backward", "clip", "optimizer", "aggregate")
_MOST_NAMED = 8


@dataclass
class Consensus:
    """The finding that the ranks have agreed on."""

    finding: Finding
    is_own: bool  # this rank speaks for the fault, and saves what there is to save
    unanimous: bool  # every rank has the same
    key: str = ""
    present: int = 1


class FindingExchange:
    """Exchanges one rank's findings with the others, through the store."""

    def __init__(self, prefix: str, rank: int, size: int) -> None:
        self._prefix, self._rank, self._size = prefix, rank, size

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Make the other ranks wait while this one diagnoses."""
        with contextlib.suppress(RuntimeError):
            store().add(f"{self._prefix}/busy", 1)
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):
                store().add(f"{self._prefix}/busy", -1)

    def agree(self, occasion: str, finding: Finding, *, explained: bool, size: int, waits: bool) -> Consensus:
        """Post this rank's finding, wait for `size` ranks in all if `waits`, and return the best."""
        key, quality = f"{self._prefix}/{occasion}", _quality_of(finding, explained)
        finding = dataclasses.replace(
            finding, pid=os.getpid(), host=namespaces.own_host(), namespace=namespaces.current()
        )
        where = finding.location and [os.path.basename(finding.location.file), finding.location.line]
        own = [quality, finding.step or 0, _PHASES.index(finding.phase), self._rank, [finding.code, where]]
        try:
            with pause_hang_timer():
                store().set(f"{key}/{self._rank}", _encoded(finding))
                post(key, own)
                claims = self._claims(key, size if waits else 0)
                best = min(claims)
                finding = finding if best == own else _decoded(store().get(f"{key}/{best[3]}"))
        except RuntimeError:  # the store has gone with its host
            claims, best = [own], own
        if self._size > 1:
            _name_ranks(finding, best, claims, self._size)
        return Consensus(finding, best == own, len(claims) >= size, key, len(claims))

    def wait_for_all(self, consensus: Consensus) -> None:
        """Wait for the ranks that took part. The store, too, may live in a process that is about to end."""
        with contextlib.suppress(RuntimeError):
            store().add(f"{consensus.key}/done", 1)
            for waited in poll(self._size):
                if store().add(f"{consensus.key}/done", 0) >= consensus.present or waited > isolation.TIME_LIMIT:
                    return

    def announce_stop(self, finding: Finding) -> None:
        """Leave the fault at which this rank stops for the others to find."""
        with contextlib.suppress(RuntimeError):
            store().compare_set(f"{self._prefix}/stop", "", _encoded(finding))

    def stop(self) -> Finding | None:
        """Return the fault at which another rank has stopped."""
        with contextlib.suppress(RuntimeError, ValueError):
            if store().check([f"{self._prefix}/stop"]):
                return _decoded(store().get(f"{self._prefix}/stop"))
        return None

    def _claims(self, key: str, size: int) -> list[Any]:
        quiet_since, claims = 0.0, list[Any]()
        for waited in poll(self._size):
            claims = list({claim[3]: claim for claim in read_posts(key)}.values())
            if store().add(f"{self._prefix}/busy", 0) > 0 and waited < 2 * isolation.TIME_LIMIT:
                quiet_since = waited
            patience = _SECONDS_WITHOUT if min(claims)[0] == _ECHO else _SECONDS_WITH_ORIGIN
            if len(claims) >= size or waited - quiet_since > patience:
                break
        return claims


def _quality_of(finding: Finding, explained: bool) -> int:
    if not explained:
        return _SEEN if finding.phase == "forward" else _ECHO  # a loss is the rank's own, and a gradient is not
    return _ARRIVED if finding.code == "FF0502" else _COMPUTED


def _name_ranks(finding: Finding, best: list[Any], claims: list[Any], size: int) -> None:
    """Put into the finding the ranks on which the fault originated."""
    alike = sorted(claim[3] for claim in claims if (claim[:3], claim[4]) == (best[:3], best[4]))
    finding.ranks = [] if best[0] == _ECHO else alike
    everywhere = len(alike) == size
    finding.rank = None if not finding.ranks or (everywhere and finding.sample_test is None) else best[3]
    if best[0] == _ECHO:
        finding.notes.append("it may have come from any rank")
    elif everywhere:
        finding.notes.append(f"all {size:,} ranks met it")
    elif others := alike[1:]:
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        finding.notes.append(f"it also originated on rank {', '.join(map(str, others[:_MOST_NAMED]))}{more}")


def _encoded(finding: Finding) -> str:
    return json.dumps(as_dict(finding), default=str)


def _decoded(text: bytes) -> Finding:
    fields = json.loads(text)
    fields["location"] = fields["location"] and Frame(**fields["location"])
    fields["stack"] = [Frame(**frame) for frame in fields["stack"]]
    return Finding(**{field.name: fields[field.name] for field in dataclasses.fields(Finding) if field.name in fields})
