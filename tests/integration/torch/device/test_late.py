"""A fault that is found one step late gets the answer, and the run the ending, that it would have had at once."""

import copy
import math
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, identical, outcome, report_of, seed, table

import firstfault
from firstfault._numeric.device import measure


class Run:
    def __init__(self, device, fused=False):
        seed()
        self.model = Net(nn.BatchNorm1d(8), nn.Dropout(0.1)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, fused=fused or None)
        self.device, self.finished = device, 0

    def train(self, data, after=lambda: None):
        seed()
        for batch, (x, y) in enumerate(data):
            self.optimizer.zero_grad()
            F.mse_loss(self.model(x.to(self.device)), y.to(self.device)).backward()
            self.optimizer.step()
            self.finished = batch + 1
            after()
        return self


def checkpoint_of(report):
    (path,) = [saved["path"] for saved in report["saved"] if saved["kind"] == "checkpoint"]
    return torch.load(path)


@pytest.fixture(params=[True, False], ids=["gated", "awaited"])
def fused(request):
    return request.param


def test_stop_leaves_and_saves_the_last_good_weights(device, fused, tmp_path):
    run, good = Run(device, fused), Run(device, fused).train(DataLoader(table(24), 8))
    report = report_of(lambda: run.train(DataLoader(table(r27=-1.0), 8)), out=tmp_path)
    check(report["fault"], op="log", step=3, sample=27, context={"batch": 3}, weights_intact=True)
    assert run.finished == (4 if fused else 3)
    assert identical(run.model, good.model)
    assert not hasattr(run.optimizer, "found_inf")
    saved = checkpoint_of(report)
    assert identical(list(saved["model"].values()), good.model)
    torch.testing.assert_close(saved["optimizer"]["state"], good.optimizer.state_dict()["state"], rtol=0, atol=0)


def test_a_clip_that_overflows_closes_the_gate(device):
    model = nn.Linear(4, 4).to(device)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True), []

    def program():
        for step, (x, _) in enumerate(batches()):
            before.append(copy.deepcopy(model.weight.detach()))
            optimizer.zero_grad()
            (model(x.to(device)).sum() * (1e20 if step == 3 else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    check(fault_of(program), phase="clip", step=3, weights_intact=True)
    assert identical([model.weight], [before[3]])


@pytest.mark.parametrize("options", [{"on_fault": "warn"}, {"ignore": "FF0102"}], ids=["warn", "ignore"])
def test_a_run_that_goes_on_is_never_gated_or_put_back(device, options, tmp_path):
    run = Run(device, fused=True)
    with firstfault.watch(out=tmp_path, **options) as watch:
        run.train(batches(r27=-1.0))
    assert (watch.report["fault"] or {"step": 3})["step"] == 3
    assert run.model.head.weight.isnan().all()
    assert identical(run.model, Run(device, fused=True).train(batches(r27=-1.0)).model)


def test_skip_ends_as_a_run_that_never_had_the_bad_batch(device, fused):
    def program(data):
        run = Run(device, fused)
        run.model.body[2].p = 0.0
        return run.train(data).model

    skipped, report = outcome(lambda: program(batches(r27=-1.0)), on_fault="skip")
    assert [skip["step"] for skip in report["skips"]] == [3]
    assert identical(skipped, program(batches()[:3] + batches()[4:]))


SAVES = {
    "state_dict": lambda run, path: torch.save(run.model.state_dict(), path),
    "whole model": lambda run, path: torch.save(run.model, path),
    "optimizer": lambda run, path: path.write_text(str(run.optimizer.state_dict().keys())),
    "numbers": lambda run, path: path.write_text(str(run.model.head.weight.detach().cpu().numpy())),
}


@pytest.mark.parametrize("how", SAVES)
def test_a_check_is_settled_before_state_is_saved(device, how, tmp_path):
    run = Run(device, fused=True)
    fault = fault_of(lambda: run.train(batches(r27=-1.0), lambda: SAVES[how](run, tmp_path / str(run.finished))))
    check(fault, op="log", step=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]


@pytest.mark.parametrize("ending", ["end", "exception", "thread"])
def test_the_last_step_is_checked(device, ending):
    def program():
        run, data = Run(device, fused=True), DataLoader(table(r63=-1.0), 8)
        if ending == "thread":
            (thread := threading.Thread(target=run.train, args=(data,))).start()
            return thread.join()
        run.train(data)
        if ending == "exception":
            torch.distributions.Normal(run.model.head.bias, 1.0)

    check(fault_of(program), op="log", step=7, sample=63, weights_intact=True)


def test_a_moving_average_of_the_weights_is_not_blamed(device, fused):
    def program():
        model = Net().to(device)
        teacher = nn.Linear(8, 1).to(device).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused or None)
        for x, y in batches(r43=-1.0):
            with torch.no_grad():
                target = teacher(y.to(device).expand(-1, 8))
            optimizer.zero_grad()
            F.mse_loss(model(x.to(device)), target).backward()
            optimizer.step()
            teacher.weight.data.lerp_(model.head.weight.data, 0.1)

    check(fault_of(program), op="log", step=5, module="features")


def test_an_input_that_the_next_batch_overwrites_is_replayed_as_it_was(device):
    def reused():
        inputs = torch.ones(8, 4, device=device)
        for x, y in batches(r27=-1.0):
            yield inputs.copy_(x), y

    check(fault_of(lambda: Run(device, fused=True).train(reused())), op="log", step=3, confidence="reproduced")


def test_what_a_replay_cannot_bring_back_is_told_without_made_up_counts(device):
    calls = iter(range(1000))

    def program():
        run = Run(device, fused=True)
        run.model.head.weight.register_hook(lambda gradient: gradient * (math.nan if next(calls) == 4 else 1))
        run.train(batches())

    fault = fault_of(program)
    check(fault, code="FF0002", step=4, cause="1 of 6 gradients are not finite.", line=".backward()")


def test_a_weight_that_its_optimizer_damaged_is_dated_to_that_step(device, fused):
    run = Run(device, fused)

    def spoil():
        run.optimizer.param_groups[0]["lr"] = math.inf if run.finished == 4 else 0.01

    fault = fault_of(lambda: run.train(batches(), spoil))
    check(fault, code="FF0402", step=4, phase="optimizer", line="optimizer.step()", context={"batch": 4})
    assert fault["weights_intact"] is False


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * parameter.grad / parameter.grad.abs()


@pytest.mark.parametrize("reads_loss", [False, True])
def test_an_update_is_run_again_when_its_gradients_are_gone(device, reads_loss):
    def program():
        model = nn.Linear(4, 1).to(device)
        optimizer = Signed(model.parameters())
        for step, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            loss = F.mse_loss(model((x * torch.tensor([step != 4, 1, 1, 1])).to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            if reads_loss:
                loss.item()

    fault = fault_of(program)
    check(fault, op="div", step=4, phase="optimizer", tensor="weight", line="parameter.grad.abs()")
    assert fault["confidence"] == ("reproduced" if reads_loss else "inferred")


def test_a_step_that_a_scaler_skipped_on_the_device_is_not_counted(device):
    def program():
        run, scaler = Run(device, fused=True), torch.amp.GradScaler(device, init_scale=4.0)
        for batch, (x, y) in enumerate(batches()):
            run.optimizer.zero_grad()
            loss = F.mse_loss(run.model(x.to(device)), y.to(device)) * (1e38 if batch == 3 else 1)
            scaler.scale(loss).backward()
            scaler.step(run.optimizer)
            scaler.update()
        return run.optimizer

    optimizer, report = outcome(program)
    assert (report["verdict"], report["coverage"]["steps"]) == ("healthy", 7)
    assert {int(state["step"]) for state in optimizer.state.values()} == {7}


@pytest.mark.parametrize("order", [("div_", "mul_"), ("mul_", "div_")])
def test_of_two_writes_to_a_weight_the_one_that_spoils_it_is_named(device, order):
    run = Run(device)

    @torch.no_grad()
    def constrain():
        for name in order:
            getattr(run.model.head.weight, name)(0.0 if (name, run.finished) == ("div_", 4) else 1.0)

    check(fault_of(lambda: run.train(batches(), constrain)), op="div", tensor="head.weight")


def test_a_weight_whose_memory_is_freed_after_a_write_is_not_read(device, monkeypatch):
    """FSDP does so with the parameters that it gathers."""
    run, norms = Run(device), measure.norms

    def with_memory(tensors):
        assert all(tensor.untyped_storage().nbytes() for tensor in tensors)
        return norms(tensors)

    @torch.no_grad()
    def constrain():
        gathered = nn.Parameter(torch.ones(8, device=device))
        gathered.clamp_(-1, 1).untyped_storage().resize_(0)

    monkeypatch.setattr(measure, "norms", with_memory)
    assert outcome(lambda: run.train(batches(), constrain))[1]["verdict"] == "healthy"


def test_a_step_is_replayed_although_its_network_has_been_frozen_since(device):
    def program():
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step, (x, y) in enumerate(batches()[:4]):
            model.requires_grad_().zero_grad()
            penalty = (model.head.weight * (step != 3)).square().sum().sqrt()
            (F.mse_loss(model(x.to(device)), y.to(device)) + penalty).backward()
            optimizer.step()
            model.requires_grad_(False)

    check(fault_of(program), op="sqrt", phase="backward", step=3)


def test_skip_drops_a_step_whose_clip_makes_nan(device):
    def program():
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            F.mse_loss(model(x.to(device)), y.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), math.nan if step == 3 else 1.0)
            optimizer.step()

    assert [skip["step"] for skip in outcome(program, on_fault="skip")[1]["skips"]] == [3]


def test_a_diagnosis_leaves_the_attributes_of_parameters_alone(device):
    """Opacus counts the forward passes there."""

    def program():
        run = Run(device)
        weight, run.model.head.weight.passes = run.model.head.weight, 0
        run.model.register_forward_pre_hook(lambda *_: setattr(weight, "passes", weight.passes + 1))
        run.train(batches(r27=-1.0))
        return weight.passes

    assert outcome(program, on_fault="warn")[0] == 8
