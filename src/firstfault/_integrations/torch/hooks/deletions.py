"""Has a model's exception diagnosed before a `with` or `finally` block deletes the data that it is about."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._native import outermost_tape
from firstfault._runtime.deletions import before_deleting

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager


def install(tapes: TapeManager) -> None:
    """Patch `shutil.rmtree`, which a TemporaryDirectory also calls."""

    before_deleting(lambda error: tapes.own_tape is not None and tapes.guard.call(_examine, error))


def _examine(error: Exception) -> None:
    if (tape := outermost_tape()) is None:
        return
    # Plain Python between PyTorch's calls leaves nothing on the tape. Its sample needs files only in a DataLoader.
    may_be_plain = bool(tape.hooks.tapes.latest_batches) and not isinstance(error, OSError | StopIteration)
    if may_be_plain or any(entry.error == id(error) for entry in tape.entries()):
        from firstfault._integrations.torch.checks import batch_errors

        with tape.paused:
            batch_errors.diagnose_early(tape.hooks, error)
