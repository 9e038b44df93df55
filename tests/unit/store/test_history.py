"""The history and the facts that a run stores."""

import json
import signal

import pytest
import torch
from support import run
from torch import nn
from torch.utils.data import DataLoader
from watched import Net, batches, outcome, table, train

from firstfault._base.settings import Settings
from firstfault._report.formats import json as json_reporter
from firstfault._runtime.session import Session
from firstfault._store import event_log

pytestmark = pytest.mark.slow  # it trains with PyTorch


def test_the_history_has_the_programs_own_numbers():
    def program():
        model, seen = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x, y in batches():
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            head = torch.cat([parameter.grad.flatten() for parameter in model.head.parameters()])
            seen.append((loss.item(), head.norm().item()))
            optimizer.step()
        return seen

    seen, report = outcome(program)
    (entry,) = report["history"]
    assert (entry["steps"], entry["learning_rate"]) == (list(range(8)), [0.05] * 8)
    assert list(entry["layers"]) == ["body.0", "head"]
    assert entry["loss"] == pytest.approx([loss for loss, _ in seen], rel=1e-4)
    assert entry["layers"]["head"] == pytest.approx([norm for _, norm in seen], rel=1e-4)
    assert json.loads(json_reporter.render(report)) == report


def test_the_facts_of_a_run():
    facts = outcome(lambda: train(Net(), DataLoader(table(60), batch_size=6)))[1]["facts"]
    assert facts["versions"]["torch"] == torch.__version__
    assert any(name.endswith("watched.py") for name in facts["code"])
    assert not any(name.startswith("/") or "firstfault/" in name for name in facts["code"])
    assert facts["inputs"] == [{"shape": [6, 4], "dtype": "float32"}]
    assert facts["datasets"] == [{"kind": "TensorDataset", "size": 60}]
    (model,) = facts["models"]
    assert (model["values"], model["parameters"][2]) == (
        49,
        {"name": "head.weight", "shape": [1, 8], "dtype": "float32"},
    )
    assert 0 < facts["timings"]["step_seconds"] <= facts["timings"]["seconds"]


def test_a_new_model_for_each_client_is_one_entry_and_another_model_is_another():
    def program():
        for _ in range(10):
            train(Net(), batches())
        train(nn.Linear(4, 1), batches())

    first, second = outcome(program)[1]["history"]
    assert (first["steps"], second["steps"]) == (list(range(80)), list(range(80, 88)))


def test_a_thousand_layers_keep_the_report_small():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(1000)), nn.Linear(4, 1))
    report = outcome(lambda: train(model, batches()[:2]))[1]
    layers = list(report["history"][0]["layers"])
    assert len(layers) <= 48 and layers[0].startswith("0 .. ") and layers[-1].endswith(" .. 1000")
    assert len(json_reporter.render(report)) < 50_000


def test_a_private_event_log_holds_only_the_pace(tmp_path):
    from firstfault import _native

    session, steps = Session(str(tmp_path), Settings(private=True)), _native.History()
    session.record("torch")
    session.metadata.attach(steps, ["a.weight"])
    session.metadata.dataset("Patients", 31_337)
    session.metadata.inputs([torch.zeros(31_337, 3)])
    for step in range(3):
        steps.add(step, 0.5, 0.1, 1.0, None, b"")
    (path,) = event_log.paths(str(tmp_path))
    assert _native.read_series(path.encode(), 0).count == 0 < event_log.load(path).step_seconds
    assert b"31337" not in tmp_path.joinpath(path).read_bytes()


def test_the_history_survives_sigkill(tmp_path):
    source = """
        import os, signal
        from firstfault import _native; from firstfault._runtime import process

        session, steps = process.join_run(), _native.History()
        session.record("torch")
        session.metadata.attach(steps, [])
        for step in range(100_000):
            steps.add(step, step, 0.1, 1.0, None, b"")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run(source, cwd=tmp_path)
    (entry,) = result.report["history"]
    assert result.status in (3, -signal.SIGKILL)
    assert len(entry["steps"]) <= 200 and entry["steps"][-64:] == entry["loss"][-64:] == list(range(99_936, 100_000))
    assert entry["gradient_norm"][0] is None and "train.py" in result.report["facts"]["code"]
