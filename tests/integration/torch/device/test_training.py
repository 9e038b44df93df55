"""ResNet-50 and GPT-2, trained as they are on a GPU. Without one, small versions of them take the device path."""

import tempfile

import pytest
import torch
from integration.torch.device.simulated import simulate_graphs
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetForImageClassification
from verdicts import check, outcome
from watched import identical, seed

import firstfault

BATCH, STEPS, BAD = 4, 6, 13
STYLES = ("foreach", "fused", "foreach scaler", "fused scaler", "compile", "reduce-overhead", "graph")


def resnet(size, is_faulty):
    tiny = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
    sizes = {"full": {}, "shallow": {"depths": [1, 1, 1, 1]}, "tiny": tiny}[size]
    model = ResNetForImageClassification(ResNetConfig(num_labels=10, **sizes)).to(memory_format=torch.channels_last)
    images = torch.randn(BATCH * STEPS, 3, *[32 if size == "tiny" else 224] * 2)
    if is_faulty:
        images[BAD, 0, 0, 0] = torch.nan

    def loss_of(model, images, labels):
        return F.cross_entropy(model(images).logits, labels)

    return model, TensorDataset(images, torch.randint(10, (len(images),))), loss_of


def gpt2(size, is_faulty):
    tiny = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **{"full": {}, "shallow": {"n_layer": 2}, "tiny": tiny}[size]))
    tokens = torch.randint(model.config.vocab_size, (BATCH * STEPS, 8 if size == "tiny" else 256))
    mask = torch.ones(tokens.shape)
    if is_faulty:
        mask[BAD] = 0

    def loss_of(model, tokens, mask):
        losses = F.cross_entropy(model(tokens).logits.transpose(1, 2), tokens, reduction="none")
        return ((losses * mask).sum(1) / mask.sum(1)).mean()

    return model, TensorDataset(tokens, mask), loss_of


def train(build, device, style, is_faulty=False):
    is_compiled, on_gpu = style in ("compile", "reduce-overhead"), device == "cuda"
    model, data, loss_of = build(("shallow" if is_compiled else "full") if on_gpu else "tiny", is_faulty)
    run = model = model.to(device).train()
    if is_compiled:
        options = {"mode": None if style == "compile" else style} if on_gpu else {"backend": "aot_eager"}
        run = torch.compile(model, **options)
    kind = {"fused": True} if "fused" in style else {"foreach": True}
    optimizer = (torch.optim.SGD if style == "graph" else torch.optim.AdamW)(model.parameters(), lr=1e-5, **kind)
    scaler = torch.amp.GradScaler(device, init_scale=4.0, enabled="scaler" in style)

    def step(*batch):
        with torch.autocast(device, torch.float16 if "scaler" in style else torch.bfloat16, cache_enabled=False):
            loss = loss_of(run, *batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    graph = static = None
    for number, batch in enumerate(DataLoader(data, BATCH, num_workers=2 if on_gpu else 1, pin_memory=on_gpu)):
        batch = [tensor.to(device, non_blocking=True) for tensor in batch]
        if style != "graph" or number < 2:
            optimizer.zero_grad()
            step(*batch)
            continue
        if graph is None:
            graph, static = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
            optimizer.zero_grad()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # another thread pins the batches
                step(*static)
        for tensor, values in zip(static, batch, strict=True):
            tensor.copy_(values)
        graph.replay()
    return model


@pytest.fixture(params=STYLES)
def style(request, device, monkeypatch):
    if device == "cpu" and request.param == "reduce-overhead":
        pytest.skip("needs CUDA")
    if device == "cpu" and request.param == "graph":
        simulate_graphs(monkeypatch)
    return request.param


@pytest.mark.parametrize("build", [resnet, gpt2])
def test_a_healthy_run_is_unharmed(device, style, build):
    seed()
    model, report = outcome(lambda: train(build, device, style))
    assert (report["verdict"], report["coverage"]["steps"]) == ("healthy", STEPS), report
    assert len(report["coverage"]["unwatched"]) == (style == "graph")
    seed()
    plain = train(build, device, style)
    if device == "cpu":
        assert identical(model, plain)
    else:  # where some kernels add in any order
        torch.testing.assert_close([*model.parameters()], [*plain.parameters()], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("build", "expected"), [(resnet, {"code": "FF0501"}), (gpt2, {"op": "div"})])
def test_a_planted_fault_is_named(device, style, build, expected):
    seed()
    with tempfile.TemporaryDirectory() as folder:
        try:
            with firstfault.watch(out=folder, capsule_limit=0) as watch:
                train(build, device, style, is_faulty=True)
            first = watch.report["findings"][0]  # a GradScaler skips the step
        except firstfault.Fault as stop:
            first = stop.report["fault"]
    if style == "graph":
        check(first, code="FF0002", line="graph.replay()")
    elif build is resnet and "scaler" in style:
        check(first, sample=BAD, step=BAD // BATCH)
    else:
        check(first, sample=BAD, step=BAD // BATCH, **expected)
