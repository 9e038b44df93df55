"""Errors of the device itself: what was in flight when its memory ran out, or when a kernel failed."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch.diagnose import records
from firstfault._integrations.torch.diagnose.plan import place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Explanation, Kind

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.hooks.loaders import Batch

_KERNEL_FAILED = re.compile(r"(CUDA|HIP)\b.*(device-side assert|illegal memory access|misaligned address)")
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP) (error: )?out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_MOST_SHOWN = 16
_LESS_MEMORY = (
    "Use a smaller batch with gradient accumulation, mixed precision or activation checkpointing. If earlier steps "
    "fitted, look for a long record in this batch, or for tensors that are kept with their graphs."
)
_RERUN = "Run again with CUDA_LAUNCH_BLOCKING=1, which makes the line, the module and the records exact."
_CHECK_INDICES = "Check the labels and indices in these records against the sizes of the layers that take them."


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_kernel_failure(error: BaseException) -> bool:
    """After one, the device answers every call with the same error."""
    return _says(error, _KERNEL_FAILED)


def among(chain: list[BaseException]) -> BaseException | None:
    """`chain` begins with the last to be raised. A program may well recover from running out of memory."""
    causes = itertools.takewhile(lambda pair: pair[0].__cause__ is pair[1], itertools.pairwise(chain))
    found = [*filter(is_out_of_memory, (chain[0], *(cause for _, cause in causes))), *filter(is_kernel_failure, chain)]
    return found[-1] if found else None


def report(sentinel: Sentinel, error: BaseException) -> None:
    """This touches no tensor."""
    entries = sentinel.tape.entries()
    failed = next((each for each in reversed(entries) if each.error == id(error)), None)
    raised = Place.of((each.tb_frame.f_code, each.tb_lasti, {}) for each in reversed(_entries_of(error)))
    last = failed or next((each for each in reversed(entries) if each.step == sentinel.context.steps), None)
    place = Place(raised.stack, place_of(last).context if last else {}) if raised.stack else Place.here()

    message = str(error).strip().partition("\n")[0][:400].rstrip(".")
    is_exact = is_out_of_memory(error) or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    if is_out_of_memory(error):
        explanation = Explanation("FF0911", f"{message}.", _LESS_MEMORY)
    elif is_exact:
        explanation = Explanation("FF0912", f"{message}.", _CHECK_INDICES)
    else:
        cause = f"{message}. The device runs behind the program, so the kernel may be one that an earlier line began."
        explanation = Explanation("FF0912", cause, f"{_CHECK_INDICES} {_RERUN}")
    finding = finding_of(explanation, "crash", "observed" if is_exact else "inferred", place)
    finding.step, finding.label = sentinel.context.steps, "the error was raised here"
    finding.phase, module = _activity(error, failed)
    with torch._C.DisableTorchFunction():
        finding.module = Names().module(module)
    if module is not None:
        finding.notes.append(f"the module in flight was a {type(module).__name__}")
    _state_records(finding, entries, is_exact)
    sentinel.judge.handler.disabled = True
    if not sentinel.session.ignores(finding):
        sentinel.session.fault(finding, fatal=True)


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and pattern.search(str(error)) is not None


def _entries_of(error: BaseException) -> list[Any]:
    entries = [error.__traceback__]
    while entries[-1] is not None:
        entries.append(entries[-1].tb_next)
    return entries[:-1]


def _activity(error: BaseException, failed: Entry | None) -> tuple[Phase | None, Module | None]:
    """What the program was doing, and the innermost module that it was in."""
    frames = [entry.tb_frame for entry in _entries_of(error)]
    owners = [frame.f_locals.get("self") for frame in frames]
    calls = (each for each, frame in zip(owners, frames, strict=True) if frame.f_code.co_name == "_call_impl")
    module = next((each for each in reversed(list(calls)) if issubclass(type(each), Module)), None)
    if failed is not None and failed.kind is Kind.backward:
        return "backward", module
    if module is not None or (failed is not None and failed.from_model):
        return "forward", module
    return "optimizer" if any(issubclass(type(each), torch.optim.Optimizer) for each in owners) else None, module


def _state_records(finding: Finding, entries: list[Entry], is_exact: bool) -> None:
    """No test is possible, so none is blamed."""
    used: dict[Batch, int] = {
        argument.batch[0]: entry.step for entry in entries for argument in entry.arguments if argument.batch
    }
    batches = [(batch, step) for batch, step in used.items() if batch.indices()]
    # An error can come one step late, and between steps it can only be about the last.
    batches = [each for each in batches if each[1] >= (finding.step or 0) - (not is_exact)]
    told = []
    for batch, step in reversed(batches[-2:]):
        with contextlib.suppress(Exception):  # a dataset of the program's own
            found = [records.through_subsets(batch.dataset(), index) for index in batch.indices()]
            name, indices = type(found[0][0]).__name__, [index for _, index in found]
            shown = ", ".join(map(repr, indices[:_MOST_SHOWN])) + (", ..." if indices[_MOST_SHOWN:] else "")
            told.append(f"{shown} of {name}" + ("" if step == finding.step else f" (step {step})"))
            plain = [each if isinstance(each, int) else str(each) for each in indices]
            in_flight = {"dataset": name, "sample": None, "data_file": None, "batch": plain, "position": None}
            finding.in_flight = finding.in_flight or in_flight
    if told:
        finding.sample_test = f"in flight, and not tested: {'; before them '.join(told)}"
