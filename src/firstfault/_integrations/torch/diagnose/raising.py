"""Replays a step that ended in an exception, and tells whether a changed replay would still end in it."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from firstfault._integrations.torch.diagnose.plan import Call, Sign
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._native import Trait

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*(e[-+]?\d+)?|\bnan\b|\binf\b)", re.IGNORECASE)
_FACTORIZATION_OPERATIONS = 2  # the kernel, and the check of its status


class RaisingReplay(Replay):
    """Sets the result's `message` to text that is equal in two replays if they end in the same exception.

    That is the exception's own message without its numbers. For one that the program raised between the taped calls,
    it is a summary of the value that the plan's last call gave to the program's test.
    """

    def run(self) -> Result:
        self._tested: list[Tensor] = []
        result = super().run()
        if self.plan.sign is Sign.LAST_READ:
            result.message, result.trace = " ".join(map(_summary, self._tested)), None
            result.present = bool(self._tested)
        if result.present and result.trace is None:
            # An index or a mask can carry the effect of a bad value through any number of finite operations.
            self._trace([self.recorder.last_read(len(self.recorder.ops))])
        return result

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = super()._run_call(call, inputs)
        if call is self.plan.calls[-1]:
            # The tape has no entry for the reading of a truth value or a count, only for the call that made it.
            answers = [output for output in outputs if output.numel() == 1 and not output.is_floating_point()]
            self._tested = inputs if call.traits & Trait.READS_OUT else answers
        return outputs

    def _raised(self, error: Exception) -> None:
        super()._raised(error)
        if self._result.present and self.plan.sign is Sign.EXCEPTION:
            first_line = str(error).strip().partition("\n")[0]
            self._result.message = f"{type(error).__name__}: {_NUMBER.sub('', first_line)}"
            # No matrix with a NaN can be factorized, even if it would fail for another reason without it.
            bad_matrix = self.recorder.last_read(_FACTORIZATION_OPERATIONS) is not None
            if bad_matrix and isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                self._result.message += " (not finite)"


def _summary(tensor: Tensor) -> str:
    """Describe a tensor as far as a test for bad values can tell: whether it is finite, or else whether it is true."""
    values = tensor.detach()
    flags = values.isfinite() if values.is_floating_point() or values.is_complex() else values != 0
    return "all" if flags.all() else "some" if flags.any() and not values.is_floating_point() else "not"
