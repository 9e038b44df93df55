"""Nothing is read during the capture of a CUDA graph, and its replays are checked as far as they can be seen."""

import pytest
import torch
from integration.torch.device.simulated import simulate_graphs
from torch import nn
from torch.nn import functional as F
from verdicts import check, outcome
from watched import Net, batches, fault_of, identical, seed

import firstfault


@pytest.fixture
def reads(device, monkeypatch):
    """On a GPU, a read would spoil the capture."""
    return [] if device == "cuda" else simulate_graphs(monkeypatch)


def whole_step(device, data, warm_up=2):
    model = Net(nn.BatchNorm1d(8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    inputs, targets = (tensor.to(device, copy=True) for tensor in data[0])

    def step():
        F.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(warm_up):
            step()
            optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for x, y in data:
        inputs.copy_(x)
        targets.copy_(y)
        graph.replay()
    return model


@pytest.mark.parametrize("policy", ["auto", "skip"])
def test_a_whole_step_in_a_graph_is_unharmed(device, reads, policy):
    seed()
    plain = whole_step(device, batches(2))
    seed()
    model, report = outcome(lambda: whole_step(device, batches(2)), on_fault=policy)
    assert (reads, report["verdict"], report["coverage"]["steps"]) == ([], "healthy", 34)
    assert ["CUDA graph" in what for what in report["coverage"]["unwatched"]] == [True]
    assert identical(model, plain)


def test_nan_weights_after_replays_stop_the_run(device, reads):
    with pytest.raises(firstfault.Fault) as caught:
        outcome(lambda: whole_step(device, batches(2, r40=-1.0)))
    fault = caught.value.report["fault"]
    check(fault, code="FF0002", tensor="body.0.weight", step=None, line="graph.replay()", weights_intact=False)
    assert "steps 18 to 33" in fault["cause"]
    assert reads == []


def test_a_model_whose_first_call_is_captured_is_unharmed(device, reads):
    def program():
        model, x = Net(nn.BatchNorm1d(8)).to(device).eval(), batches()[0][0].to(device)
        F.linear(x, x)  # cuBLAS cannot start up during a capture
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = model(x)
        graph.replay()
        return output.isfinite().all().item()

    assert (outcome(program)[0], reads) == (True, [])


def test_no_autograd_node_of_an_earlier_step_lasts_into_a_capture(device, reads):
    """It would bring the stream on which it was made."""

    def node_of(weight):
        with torch._C.DisableTorchFunction():
            return weight.view_as(weight).grad_fn.next_functions[0][0]

    def program():
        model = Net().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x, y in batches():
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            node_of(model.head.weight).metadata["is old"] = True
            loss.backward()
            optimizer.step()
            loss.item()
        del loss
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return dict(node_of(model.head.weight).metadata)

    assert outcome(program)[0] == {}


def graphed(device, data):
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model = torch.cuda.make_graphed_callables(model, (data[0][0].to(device, copy=True),))
    for x, y in data:
        optimizer.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    return model


def test_a_graphed_module_is_unharmed(device, reads):
    seed()
    plain = graphed(device, batches())
    seed()
    model, report = outcome(lambda: graphed(device, batches()))
    assert (reads, report["verdict"], report["coverage"]["steps"]) == ([], "healthy", 8)
    assert identical(model, plain)


def test_a_fault_in_a_graphed_module_is_diagnosed_without_the_graph(device, reads):
    check(fault_of(lambda: graphed(device, batches(r27=-1.0))), op="log", module="features", step=3)
