"""FSDP1 under Accelerate and Lightning, and Lightning's DDP, which also calls `training_step` through the wrapper."""

import runpy
from pathlib import Path

import pytest
import support
import torch

PROGRAM = Path(__file__).with_name("trainers.py")


@pytest.mark.parametrize(("trainer", "prefix"), [("accelerate", ""), ("fsdp", "net."), ("ddp", "net.")])
def test_a_full_diagnosis_a_capsule_and_the_whole_weights(tmp_path, trainer, prefix):
    result = support.run(PROGRAM, cwd=tmp_path, args=[trainer], env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=400)
    fault = result.fault
    assert (result.status, fault["op"], fault["sample"]) == (3, "sqrt", 27), result.stderr
    assert (fault["module"], fault["path"][-1]) == (f"{prefix}0", f"the gradient of {prefix}0.scale")
    assert fault["location"]["line"] == support.line_of(PROGRAM, ".sqrt()")
    assert support.firstfault("replay", "out", cwd=tmp_path).status == 3

    layers = runpy.run_path(str(PROGRAM))["layers"]()
    model = torch.nn.ModuleDict({"net": layers}) if prefix else layers
    before = [parameter.clone() for parameter in model.parameters()]
    (saved,) = [entry for entry in result.report["saved"] if entry["kind"] == "checkpoint"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        scope = {"torch": torch, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        exec("\n".join(saved["lines"]), scope)
    # Each step of Adam moves every weight, by about the learning rate at most.
    moved = torch.cat([(new - old).abs().flatten() for new, old in zip(model.parameters(), before, strict=True)])
    assert 0 < moved.min() <= moved.max() < 0.011 * fault["step"]
