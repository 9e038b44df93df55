"""`firstfault replay`, after real runs. A process that imports PyTorch costs seconds, so each shows several things."""

import json
import shutil
import sys
import textwrap
import zlib

import pytest
import replaying
import support
import torch
from paths import STORED
from replaying import replay, replay_in
from safetensors import safe_open

SAMPLE = STORED / "capsule"

# No guard around the training, and a module that loads its data when it is imported.
DATA = """
    import torch

    open("loads.txt", "a").write("x")
    TABLE = torch.load("table.pt")
    SCALE = float(TABLE.max())
"""
TRAIN = """
    import os
    import threading

    import torch
    from torch import nn

    import data

    SHIFT = float(os.environ.get("SHIFT", "1"))


    class Compress(nn.Module):
        def __init__(self, power, floor=0.0):
            super().__init__()
            self.power, self.floor = power, floor
            self.lock = threading.Lock()

        def forward(self, x):
            level = (x / data.SCALE + SHIFT).clamp_min(self.floor)
            return torch.log(level) * self.power


    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.compress = Compress(2.0)
            self.body = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 1))
            self.finish = lambda y: y.squeeze(1)

        def forward(self, x):
            return self.finish(self.body(self.compress(x)))


    def penalty(y):
        return y.square().mean()


    net = Net(8)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(6):
        open("steps.txt", "a").write("x")
        loss = penalty(net(data.TABLE[step * 10 : step * 10 + 10]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    home = tmp_path_factory.mktemp("faulted")
    table = torch.rand(50_000, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    table[33, 2] = 0
    torch.save(table, home / "table.pt")
    support.script(DATA, home, "data.py")
    run = replaying.run(TRAIN, home, env={"SHIFT": "0"})
    assert run.run.status == 3
    (home / "table.pt").unlink()
    return run


def test_it_gives_the_same_diagnostic_without_data_or_training_and_stops_in_the_users_frame(faulted):
    home = faulted.home
    faulted.edit()
    commands = "p 'local', int((level == 0).sum())\np 'operand', operands['self'].shape, produced.min()\nc\n"
    result = support.firstfault("replay", "out", "--pdb", cwd=home, stdin=commands)
    assert result.status == 3 and result.stderr.startswith(f"{faulted.diagnostic}\n\nReproduced.\n"), result.stderr
    assert f"train.py({support.line_of(TRAIN, 'torch.log')})forward()" in result.stdout
    assert "('local', 1)" in result.stdout and "('operand', torch.Size([10, 4]), tensor(-inf))" in result.stdout
    assert [(home / name).read_text() for name in ("loads.txt", "steps.txt")] == ["x", "xxxx"]


def test_it_holds_the_weights_by_name_and_not_the_table(faulted):
    assert faulted.size < 100_000  # the table has 800,000
    with safe_open(faulted.capsule / "tensors.safetensors", "pt") as tensors:
        assert tensors.get_tensor("body.0.weight").shape == (8, 4)


def test_edits_of_constructors_take_effect(faulted):
    status, said = replay(faulted, ("floor=0.0", "floor=1e-6"), ("nn.Sequential(", "nn.Sequential(nn.LayerNorm(4), "))
    assert status == 0, said
    assert said.startswith("The fault is gone") and "Compress.__init__, Net.__init__" in said
    assert "The new weights of LayerNorm are untrained." in said


def test_an_edit_that_repairs_the_loss_and_not_the_gradient_is_no_cure(faulted):
    hidden = ("self.body(self.compress(x))", "self.body(self.compress(x)).nan_to_num(0, 0, 0)")
    status, said = replay(faulted, hidden, ("import os", "import os\n"))
    assert status == 3 and "still there after the change to Net.forward" in said, said
    assert f"--> train.py:{support.line_of(TRAIN, 'torch.log') + 1} " in said


def test_an_edit_may_bring_a_different_fault(faulted):
    status, said = replay(faulted, ("torch.log(level)", "torch.sqrt(level - 1)"))
    assert status == 3 and "sqrt made NaN" in said and "A different fault appears." in said


def test_an_edit_of_recorded_operations_gets_no_answer(faulted):
    status, said = replay(faulted, ("y.square()", "y.nan_to_num(0, 0, 0).square()"))
    assert status == 1 and "Cannot tell. A replay cannot try the change to penalty" in said


def test_our_own_objects_and_hooks_are_stored_without_our_modules(tmp_path):
    source = """
        import contextlib, firstfault, torch
        from firstfault import aggregation, note

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(2, 1)
                self.clip, self.kind = firstfault.clip_norm_, aggregation.RunningMean
                self.compress = torch.compile(lambda x: x.log(), backend="eager")

            def forward(self, x):
                note(kind=None if self.kind is aggregation.RunningMean else self.missing)
                self.clip([x.numpy().copy()], 1.0)
                return super().forward(self.compress(x))

        with contextlib.suppress(firstfault.Fault), firstfault.watch("stop", "out"):
            model = Net()
            model(torch.zeros(3, 2)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    replaying.run_here(source, tmp_path)
    (objects,) = tmp_path.glob("out/*/capsule-*/objects.pickle")
    assert b"clip_norm_" in objects.read_bytes() and b"firstfault._" not in objects.read_bytes()
    status, said = replay_in(tmp_path, "out")
    assert status == 3 and "\nReproduced.\n" in said, said


def test_an_update_in_a_package_is_replayed_from_anywhere(tmp_path):
    (package := tmp_path / "project" / "tuning").mkdir(parents=True)
    optimizers = """
        import torch

        class Normalised(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p -= p.grad / p.grad.norm()
    """
    train = """
        import torch
        from .optimizers import Normalised

        model = torch.nn.Linear(2, 1, bias=False)
        optimizer = Normalised(model.parameters(), {})
        model(torch.zeros(3, 2)).sum().backward()
        optimizer.step()
    """
    for name, source in {"__init__": "", "optimizers": optimizers, "train": train}.items():
        support.script(source, package, f"{name}.py")
    run = support.firstfault("run", "--out", "out", "--on-fault", "warn", "-m", "tuning.train", cwd=package.parent)
    assert run.status == 0 and run.fault["phase"] == "optimizer"
    support.script(optimizers.replace("norm()", "norm().clamp_min(1e-9)"), package, "optimizers.py")
    status, said = replay_in(tmp_path, "project/out")
    assert status == 0 and "after the change to Normalised.step" in said, said


def test_an_overflowing_clip_in_a_program_with_no_file(tmp_path):
    source = """
        import weakref, firstfault, torch

        class Scaled(torch.nn.Linear):
            def __init__(self, table):
                super().__init__(table.shape[1], 1)

            def forward(self, x):
                return super().forward(x * GAIN)

        GAIN = 1e25
        with firstfault.watch(out="out"):
            model = Scaled(table := torch.ones(5, 2))
            table = weakref.ref(table)
            assert table() is None, "a constructor's argument was kept alive"
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    """
    run = support.execute([sys.executable, "-"], cwd=tmp_path, stdin=textwrap.dedent(source))
    assert run.fault["phase"] == "clip"
    status, said = replay_in(tmp_path, "out")
    assert status == 3 and run.fault["cause"] in said and "\nReproduced." in said


def test_silencing_an_exception_in_a_spawned_process_is_no_cure(tmp_path):
    source = """
        import multiprocessing

        def work():
            global OFFSET
            OFFSET = 1
            Policy(2, 1)(torch.zeros(2))

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
        else:
            import torch

            class Policy(torch.nn.Linear):
                def forward(self, x):
                    return torch.distributions.Normal(super().forward((x - OFFSET).log()), 1.0)
    """
    assert support.run(source, cwd=tmp_path).fault["op"] == "log"
    support.script(source.replace("1.0)", "1.0, validate_args=False)"), tmp_path)
    status, said = replay_in(tmp_path, "out")
    assert status == 3 and "still there after the change to Policy.forward" in said, said


def test_over_the_limit_nothing_is_written_and_replay_says_why(tmp_path):
    source = """
        import torch
        model = torch.nn.Linear(300, 300)
        model(torch.zeros(1, 300)).mul(0).log().sum().backward()
    """
    run = support.run(source, "--capsule-limit", "100KB", cwd=tmp_path)
    (warning,) = run.report["warnings"]
    assert run.status == 3 and warning["code"] == "FF0003" and "--capsule-limit 3" in warning["message"]
    assert not list(tmp_path.glob("out/*/capsule*"))
    result = support.firstfault("replay", "out", cwd=tmp_path)
    assert result.status == 2 and result.stderr.startswith("firstfault: error: out has no capsule.")
    assert "it would take 3" in result.stderr


def test_a_capsule_of_the_first_format_still_opens(tmp_path):
    status, said = replay_in(tmp_path, SAMPLE)
    assert status == 3 and "\nReproduced.\n" in said, said
    assert "the gradient of sqrt became Inf" in said and "the capsule's copy of it was used" in said


@pytest.mark.parametrize("name", ["torch", "sharded"])
def test_a_capsule_of_the_first_release_that_holds_our_objects(tmp_path, name):
    replaying.check_released(name, tmp_path)


def rewritten(**fields):
    """Return a change to a manifest that leaves its checksum right."""

    def change(text):
        manifest = {name: value for name, value in json.loads(text).items() if name != "crc32"} | fields
        return json.dumps({**manifest, "crc32": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())}).encode()

    return change


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("capsule.json", rewritten(format=2), "has format 2, and this firstfault reads 1"),
        ("capsule.json", rewritten(framework="mlx"), "cannot replay a capsule from mlx"),
        ("capsule.json", rewritten(framework="flwr"), "cannot replay a capsule from flwr"),
        ("capsule.json", rewritten(program={"modules": 1}), "cannot load the capsule"),
        ("capsule.json", rewritten(fault={"code": 1}), "capsule.json is damaged"),
        ("capsule.json", lambda data: data[:100], "capsule.json is damaged"),
        ("capsule.json", lambda data: data.replace(b'"offset": 0', b'"offset": 9'), "capsule.json is damaged"),
        ("capsule.json", None, "capsule.json: No such file"),
        ("tensors.safetensors", lambda data: data[:-1], "tensors.safetensors is damaged"),
        ("objects.pickle", lambda data: data[::-1], "objects.pickle is damaged"),
    ],
)
def test_a_damaged_capsule_gets_one_line(tmp_path, name, change, complaint):
    file = shutil.copytree(SAMPLE, tmp_path / "capsule") / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    result = support.firstfault("replay", "capsule", cwd=tmp_path)
    assert result.status == 2 and complaint in result.stderr and result.stderr.count("\n") == 1


def test_a_run_without_a_fault_has_nothing_to_replay(tmp_path):
    support.run("pass", cwd=tmp_path)
    result = support.firstfault("replay", "out", cwd=tmp_path)
    assert (result.status, result.stderr) == (2, "firstfault: error: out has no fault to replay\n")
