"""A healthy step waits for its device once at most, and takes none of its memory."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from integration.torch.device.simulated import Allocations, Waits
from torch import nn
from torch.nn import functional as F
from watched import Net, batches, identical, outcome, seed

import firstfault
from firstfault import _native


def clip_by_hand(parameters):
    factor = (0.5 / torch.stack([parameter.grad.norm() for parameter in parameters]).norm()).clamp(max=1.0)
    for parameter in parameters:
        parameter.grad.mul_(factor)


def program(device, style, waits=None):
    model = Net(*(nn.BatchNorm1d(8) for _ in range(5))).to(device)
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    fused = {"fused": True} if "fused" in style else {}
    if "two optimizers" in style:
        first, second = model.body.parameters(), model.head.parameters()
        optimizers = [torch.optim.AdamW(first, **fused), torch.optim.AdamW(second, **fused)]
    else:
        optimizers = [torch.optim.AdamW(model.parameters(), **fused)]
    scaler = torch.amp.GradScaler(device, init_scale=4.0, enabled="scaler" in style)
    data = [(x.to(device), y.to(device)) for x, y in batches()]

    def backward(x, y):
        if "teacher" in style:
            with torch.no_grad():
                y = y + teacher(x).tanh()
        scaler.scale(F.mse_loss(model(x), y)).backward()

    for step, (x, y) in enumerate(data):
        with counting(waits, step, device):
            model.zero_grad()
            if "closure" in style:
                optimizers[0].step(lambda x=x, y=y: backward(x, y))
                continue
            backward(x, y)
            if style in ("clip", "fused clip"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            elif style == "safe clip":
                firstfault.clip_grad_norm_(model.parameters(), 0.5)
            elif "clip by hand" in style:
                clip_by_hand(list(model.parameters()))
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                if "teacher" in style:
                    for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                        average.lerp_(weight, 0.1)
                elif "evaluation" in style:
                    F.mse_loss(teacher(x), y).sqrt()
    return [*model.state_dict().values(), *teacher.state_dict().values()]


@contextlib.contextmanager
def counting(waits, step, device):
    """The first steps meet the model, the optimizer and what is written between steps."""
    if waits is None or step < 2:
        yield
        return
    waits.step = step
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")  # which lets only a wait for an event pass
    try:
        yield
    finally:
        waits.step = None
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def waits_of(device, style, monkeypatch, **options):
    seed()
    plain = program(device, style)
    waits = Waits(monkeypatch)
    watched, report = outcome(lambda: program(device, style, waits), **options)
    assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], [])
    assert report["coverage"]["steps"] == (16 if "two optimizers" in style else 8)
    assert identical(watched, plain)
    return waits


STYLES = "plain, clip, safe clip, clip by hand, closure, teacher, evaluation"
FUSED = "fused, fused scaler, fused clip, fused clip by hand, fused closure, fused two optimizers, fused teacher"


@pytest.mark.parametrize("policy", ["auto", "stop"])
@pytest.mark.parametrize("style", FUSED.split(", "))
def test_a_fused_step_waits_only_for_earlier_steps(device, style, policy, monkeypatch):
    waits = waits_of(device, style, monkeypatch, on_fault=policy)
    assert waits.own == {}
    assert len(waits.all) >= 5


@pytest.mark.parametrize(
    ("style", "policy"),
    [
        *((style, policy) for style in STYLES.split(", ") for policy in ("auto", "skip")),
        ("fused", "warn"),
        ("fused", "skip"),
        ("fused scaler", "skip"),
    ],
)
def test_any_other_step_waits_once(device, style, policy, monkeypatch):
    waits = waits_of(device, style, monkeypatch, on_fault=policy)
    assert waits.all == {step: ["an event"] for step in range(2, 8)}


@pytest.mark.parametrize("policy", ["auto", "skip"])
def test_each_optimizer_waits_once(device, policy, monkeypatch):
    waits = waits_of(device, "two optimizers", monkeypatch, on_fault=policy)
    assert waits.all == {step: ["an event"] * 2 for step in range(2, 8)}


@pytest.mark.usefixtures("switch")
def test_nothing_is_read_late_if_the_user_asks(monkeypatch):
    monkeypatch.setenv("FIRSTFAULT_DEVICE_WAIT", "1")
    waits = waits_of("cpu", "fused", monkeypatch)
    assert waits.own == waits.all != {}


def test_an_evaluation_waits_only_for_earlier_batches(device, monkeypatch):
    waits = Waits(monkeypatch)

    def evaluate():
        model, total = Net(nn.BatchNorm1d(8)).to(device).eval(), 0
        for step, (x, y) in enumerate([(x.to(device), y.to(device)) for x, y in batches()]):
            with counting(waits, step, device), torch.no_grad():
                total = total + F.mse_loss(model(x), y)
        return total.item()

    assert outcome(evaluate)[1]["verdict"] == "healthy"
    assert (waits.own, len(waits.all)) == ({}, 6)


def wide(device, width, fused):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_the_bytes_that_watching_allocates_do_not_grow_with_the_model(device, fused):
    def extra(width):
        with Allocations(device) as plain:
            wide(device, width, fused)

        def counted():
            with Allocations(device) as watched:
                wide(device, width, fused)
            return watched.bytes

        allocated, report = outcome(counted)
        assert (report["verdict"], report["coverage"]["steps"]) == ("healthy", 8)
        return allocated - plain.bytes

    small, large = extra(16), extra(512)  # 1 kB and 1 MB of weights
    assert 0 < small < 40_000
    assert large - small <= (20_000 if device == "cuda" else 0)  # the kernel has 64 bytes for each 32,768 values


def test_the_copies_of_buffers_are_kept_on_the_host_on_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")

    def held():
        model = nn.Sequential(*(nn.BatchNorm1d(8192) for _ in range(200))).cuda()  # 13 MB of buffers
        x = torch.randn(2, 8192, device="cuda")
        with torch.no_grad():
            before = torch.cuda.memory_allocated()
            model(x)
            return torch.cuda.memory_allocated() - before

    assert outcome(held)[0] < 1 << 20


@pytest.mark.parametrize("fused", [False, True])
def test_a_deleted_model_is_let_go_before_the_next_is_built(device, fused):
    def program():
        model = nn.Linear(4, 1, device=device)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused or None)
        for x, y in batches():
            optimizer.zero_grad()
            F.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        weight = weakref.ref(model.weight)
        del model, optimizer
        nn.Linear(4, 1, device=device)
        gc.collect()
        return weight() is None

    assert outcome(program)[0]


@pytest.mark.usefixtures("switch")
def test_the_engine_reads_no_tensor_under_the_switch():
    survey = _native.survey_tensors([torch.ones(3)])
    assert (survey.norms, len(survey.elsewhere)) == ([0.0], 1)
