"""Has a model's exception diagnosed before a `with` or `finally` block deletes the data that it is about."""

from __future__ import annotations

import shutil
import sys
from typing import TYPE_CHECKING, Any

from firstfault._native import outermost_tape
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager


def install(tapes: TapeManager) -> None:
    """Patch `shutil.rmtree`, which a TemporaryDirectory also calls."""

    def wrap(remove: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if isinstance(error := sys.exc_info()[1], Exception) and tapes.own_tape is not None:
                tapes.guard.call(_examine, error)
            return remove(*args, **kwargs)

        return wrapper

    patch(shutil, "rmtree", wrap)


def _examine(error: Exception) -> None:
    if (tape := outermost_tape()) is None:
        return
    # Plain Python between PyTorch's calls leaves nothing on the tape. Its sample needs files only in a DataLoader.
    may_be_plain = bool(tape.hooks.tapes.latest_batches) and not isinstance(error, OSError | StopIteration)
    if may_be_plain or any(entry.error == id(error) for entry in tape.entries()):
        from firstfault._integrations.torch.checks import batch_errors

        with tape.paused:
            batch_errors.diagnose_early(tape.hooks, error)
