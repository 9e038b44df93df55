"""Reports errors of the device itself: what was in flight when its memory ran out, or when a kernel failed."""

from __future__ import annotations

import itertools
import os
import re
import traceback
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from firstfault._base import debug
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.samples.keeping import keep
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.device import on_cpu
from firstfault._integrations.torch.diagnose.failing import running_module
from firstfault._integrations.torch.diagnose.plan import place_of
from firstfault._integrations.torch.loader_spec import through_subsets
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind
from firstfault._numeric.device import cuda
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.hooks.loaders import Batch

_KERNEL_FAILED = re.compile(r"(CUDA|HIP)\b.*(device-side assert|illegal memory access|misaligned address)")
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP) (error: )?out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_MOST_SHOWN = 16


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that a device has run out of memory."""
    return isinstance(error, torch.cuda.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_kernel_failure(error: BaseException) -> bool:
    """Return whether a kernel has failed. The device then answers every call with the same error."""
    return _says(error, _KERNEL_FAILED)


def among(chain: list[BaseException]) -> BaseException | None:
    """Return the device's error in a chain, latest first. A program may recover from running out of memory."""
    causes = itertools.takewhile(lambda pair: pair[0].__cause__ is pair[1], itertools.pairwise(chain))
    found = [*filter(is_out_of_memory, (chain[0], *(cause for _, cause in causes))), *filter(is_kernel_failure, chain)]
    return found[-1] if found else None


def report(checker: ThreadChecker, error: BaseException) -> None:
    """Report a device's error as a fault, without touching any tensor."""
    checker.diagnoser.handler.disabled = True
    if is_kernel_failure(error):
        cuda.keep_for_ever(checker.tapes.all_held())
    first_line = str(error).strip().partition("\n")[0][:400].rstrip(".")
    damage, bad_call = checker.seen_before_failure() if is_kernel_failure(error) else (None, None)
    if damage is not None and not checker.session.ignores(damage):
        finding, damage.weights_intact = damage, False
        if damage.confidence == "observed" and not damage.fix:
            finding.reword(Message("torch.before_kernel_failed", seen=damage.message, error=first_line))
        else:
            finding.notes.insert(0, f"it made a kernel fail: {first_line}")
    elif is_kernel_failure(error) and (refused := guard().call(on_cpu.diagnose, checker)) is not None:
        finding = refused
        finding.notes.insert(0, f"it was found by running the batch on the CPU, after this error: {first_line}")
        finding.ended_by_program = True
        keep(checker.session, finding)
    else:
        finding = _in_flight(checker, error, first_line, bad_call)
    if not checker.session.ignores(finding):
        checker.session.fault(finding, fatal=True)


def _in_flight(checker: ThreadChecker, error: BaseException, first_line: str, bad_call: Entry | None) -> Finding:
    entries = checker.tape.entries()
    failed = next((entry for entry in reversed(entries) if entry.error == id(error)), None)
    raised = Place.of_traceback(error.__traceback__)
    last = failed or next((entry for entry in reversed(entries) if entry.step == checker.context.steps), None)
    place = Place(raised.stack, place_of(last).context if last else {}) if raised.stack else Place.here()

    is_exact = is_out_of_memory(error) or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    key = "torch.out_of_memory" if is_out_of_memory(error) else "torch.kernel_failed"
    bad_output = bad_call and place_of(bad_call).location
    nan_at = bad_output and f"{os.path.basename(bad_output.file)}:{bad_output.line}"
    message = Message(key, error=first_line, is_exact=is_exact, nan_at=nan_at)
    finding = finding_of(message, "crash", "observed" if is_exact else "inferred", place)
    finding.step, finding.label = checker.context.steps, "the error was raised here"
    finding.phase, module = _activity(error, failed)
    with compat.DisableTorchFunction():
        finding.module = Names().module(module)
    if module is not None:
        finding.notes.append(f"the module in flight was a {type(module).__name__}")
    _add_samples(finding, entries, is_exact)
    return finding


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and pattern.search(str(error)) is not None


def _activity(error: BaseException, failed: Entry | None) -> tuple[Phase | None, Module | None]:
    """Return what the program was doing, and the innermost module that it was in."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = [frame.f_locals.get("self") for frame in frames]
    module = running_module(frames)
    if failed is not None and failed.kind is Kind.backward:
        return "backward", module
    if module is not None or (failed is not None and failed.from_model):
        return "forward", module
    return "optimizer" if any(issubclass(type(owner), torch.optim.Optimizer) for owner in owners) else None, module


def _add_samples(finding: Finding, entries: list[Entry], is_exact: bool) -> None:
    """List the samples in flight. No test is possible, so none is blamed."""
    used: dict[Batch, int] = {
        argument.batch[0]: entry.step for entry in entries for argument in entry.arguments if argument.batch
    }
    batches = [(batch, step) for batch, step in used.items() if batch.indices()]
    # An error can come one step late, and between steps it can only be about the last.
    batches = [pair for pair in batches if pair[1] >= (finding.step or 0) - (not is_exact)]
    described = []
    for batch, step in reversed(batches[-2:]):
        with debug.tolerate():  # a dataset of the program's own
            found = [through_subsets(batch.dataset(), index) for index in batch.indices()]
            name, indices = type(found[0][0]).__name__, [index for _, index in found]
            shown = ", ".join(map(repr, indices[:_MOST_SHOWN])) + (", ..." if indices[_MOST_SHOWN:] else "")
            described.append(f"{shown} of {name}" + ("" if step == finding.step else f" (step {step})"))
            plain = [index if isinstance(index, int) else str(index) for index in indices]
            in_flight = {"dataset": name, "sample": None, "data_file": None, "batch": plain, "position": None}
            finding.in_flight = finding.in_flight or in_flight
    if described:
        finding.sample_test = f"in flight, and not tested: {'; before them '.join(described)}"
