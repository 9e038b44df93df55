"""Other tools beside firstfault: what each adds to a step, and how often it names the line of a planted fault.

`make bench` installs them in build/rivals. bench_step.py has the cost of firstfault and of detect_anomaly.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import Targets, alternate
from workloads import MODELS, make_step

import firstfault

HERE = Path(__file__).parent
RIVALS = HERE.parent / "build/rivals"
PROGRAMS = 100
TIMED = """
import os, sys, time, torch
sys.path.append({folder!r})
import workloads
model, inputs, labels = workloads.MODELS["MLP"]()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-7)
for step in range(8):
    if step == 5 and "PLANT" in os.environ:
        inputs = inputs.log()
    start = time.process_time()
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    print("took", time.process_time() - start)
"""
Loss = Callable[[], torch.Tensor]


class Alarm(Exception):
    """With the line that is blamed, or None."""


def with_firstfault(train: Callable[..., object]) -> None:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            with firstfault.watch(out=out):
                train()
        except firstfault.Fault as fault:
            raise Alarm((fault.report["fault"]["location"] or {}).get("line")) from None


def with_detect_anomaly(train: Callable[..., object]) -> None:
    with warnings.catch_warnings(record=True) as heard, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        try:
            train()
        except RuntimeError:
            lines = re.findall(r'train\.py", line (\d+)', "".join(str(w.message) for w in heard[:1]))
            raise Alarm(int(lines[-1]) if lines else None) from None


def with_sherlorch(train: Callable[..., object]) -> None:
    """As its README has it. Its first culprit is taken for its answer."""
    import sherlorch

    def traced(loss: Loss) -> None:
        with sherlorch.trace(capture_stack=True) as tracker:
            (value := loss()).backward()
        if tracker.has_issue(value):
            places = [culprit.location or "" for culprit in tracker.diagnose(value).culprits]
            raise Alarm(int(found[1]) if places and (found := re.search(r"train\.py:(\d+)", places[0])) else None)

    train(traced)


def alarm_of(tool: Callable[..., None], train: Callable[..., object], bad: list[int]) -> Alarm | None:
    torch.manual_seed(0)
    try:
        tool(partial(train, bad))
    except Alarm as alarm:
        return alarm
    return None


def answers(targets: Targets) -> None:
    import generated

    with tempfile.TemporaryDirectory() as folder:
        cases = []
        for seed in range(PROGRAMS):
            Path(folder, str(seed)).mkdir()
            cases.append(generated.case(seed, Path(folder, str(seed), "train.py")))
        for tool in (with_firstfault, with_detect_anomaly, with_sherlorch):
            alarms = [alarm_of(tool, case.train, [case.fault["sample"]]) for case in cases]
            right = sum(bool(alarm) and alarm.args == (case.line,) for alarm, case in zip(alarms, cases, strict=True))
            false = sum(alarm_of(tool, case.train, []) is not None for case in cases)
            figure = f"{sum(map(bool, alarms))} noticed, {right} at the right line, {false} healthy twins blamed"
            targets.show(f"{tool.__name__.removeprefix('with_')}, {PROGRAMS} programs", figure)


def sherlorch_cost(targets: Targets) -> None:
    import sherlorch

    def traced(step: Callable[[], float]) -> None:
        with sherlorch.trace():
            step()

    for name in MODELS:
        step = make_step(name)
        times = alternate({"plain": step, "traced": partial(traced, step)}, rounds=9, calls=2)
        targets.show(f"sherlorch, {name}", f"{times.ratio('traced', 'plain'):.2f}x")


def traincheck(targets: Targets) -> None:
    """It learns invariants from a healthy trace, and checks other traces against them afterwards, which is not timed.

    That takes minutes for each program and names no line, so it gets one fault where the others get a hundred.
    """

    def output(*arguments: Any, **settings: str) -> str:
        env = os.environ | settings | {"PYTHONPATH": str(RIVALS), "OMP_NUM_THREADS": "1"}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=folder, env=env, text=True, stderr=subprocess.DEVNULL
        )

    def step_of(script: str) -> float:
        return statistics.median(map(float, re.findall(r"^took (\S+)", output(script), re.MULTILINE)[2:]))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mlp.py").write_text(TIMED.format(folder=str(HERE.resolve())))
        plain = step_of("mlp.py")
        for name, options in {"learning": [], "checking": ["--invariants", "invariants.json"]}.items():
            options += ["--models-to-track", "model", "--output-dir", name, "--only-instr"]
            output("-m", "traincheck.collect_trace", "-p", "mlp.py", *options)
            targets.show(f"TrainCheck's trace for {name}, MLP", f"{step_of(f'{name}/_traincheck_mlp.py') / plain:.0f}x")
            if name == "learning":
                output("-m", "traincheck.infer_engine", "-f", name, "-j", "1")
        for name, settings in {"healthy": {}, "with a NaN": {"PLANT": "1"}}.items():
            for pattern in ("trace_*", "proxy_log.json"):
                for earlier in Path(folder, "checking").glob(pattern):
                    earlier.unlink()
            output("checking/_traincheck_mlp.py", **settings)
            checked = output("-m", "traincheck.checker", "-f", "checking", "-i", "invariants.json", "-j", "1")
            targets.show(f"TrainCheck, MLP {name}", re.findall(r"failed invariants: (\S+)", checked)[0] + " violated")


def main() -> None:
    if not RIVALS.is_dir():
        sys.exit("rivals: not run, as they are not installed. `make bench` does that")
    sys.path += [str(RIVALS), str(HERE.parent / "tests/helpers")]
    torch.set_num_threads(1)
    print("Other tools")
    targets = Targets()
    sherlorch_cost(targets)
    answers(targets)
    traincheck(targets)


if __name__ == "__main__":
    main()
