"""An update that the ranks take or drop together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.checks.judge import Case
    from firstfault._integrations.torch.distributed.peers import Peers


def is_dropped(sentinel: Sentinel, peers: Peers, parameters: list[Tensor], case: Case | None) -> bool | None:
    """`case` is what this rank has against the update. None if no rank has anything."""
    judge, clip = sentinel.judge, None if case else sentinel.clips.verdict()
    troubled = bool(case or clip or peers.deferred)
    if not peers.vote(parameters, troubled or None) and not troubled:
        return None
    anothers = sentinel.gradients.case_of_another_rank(parameters)
    with peers.whole(parameters):
        verdict = peers.take_deferred() or clip
        # What was deferred may have turned out to be harmless.
        words = peers.vote(parameters, bool(case or verdict) or None)
        if not (words or case or verdict):
            return None
        return judge.convict(verdict or judge.diagnose(case or anothers), droppable=words is not None)
