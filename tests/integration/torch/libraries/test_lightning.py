"""Lightning, whose optimizer runs the whole step as a closure, and whose validation runs in inference mode."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, fault_of, finding_of, identical, outcome, seed, table, unharmed

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def fit(data, *, root=False, manual=False, validation=None, **options):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.gain = Net(nn.Dropout(0.1), nn.BatchNorm1d(8)), nn.Parameter(torch.ones(()))
            self.automatic_optimization = not manual

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, number):
            x, y = batch
            loss = F.mse_loss(self(x), y)
            if root:
                loss = loss + (self.gain * (x[:, 0] - 0.5)).sqrt().mean()
            self.log("loss", loss, on_epoch=True)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, number):
            self.log("validation", F.mse_loss(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    settings = {"accelerator": "cpu", "max_epochs": 2, "enable_progress_bar": False, "enable_model_summary": False}
    task, trainer = Task(), lightning.Trainer(**settings, logger=lightning.pytorch.loggers.CSVLogger("."), **options)
    trainer.fit(task, DataLoader(data, batch_size=8), DataLoader(validation or table(16), batch_size=8))
    return task


RECIPES = {
    "plain": ({}, 1),
    "manual": ({"manual": True}, 1),
    "full": ({"accumulate_grad_batches": 2, "precision": "bf16-mixed", "gradient_clip_val": 1.0}, 2),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_run_is_unchanged(recipe):
    options, batches = RECIPES[recipe]
    unharmed(lambda: fit(table(), **options), steps=16 // batches)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (-1.0, {"phase": "forward", "op": "log", "module": "net.features", "line": "torch.log(x)"}),
        (0.5, {"phase": "backward", "op": "sqrt", "line": ".sqrt()"}),
        (float("nan"), {"phase": "input", "code": "FF0501"}),
    ],
)
def test_a_fault_is_named(recipe, value, expected):
    options, batches = RECIPES[recipe]
    fault = fault_of(lambda: fit(table(r35=value), root=value == 0.5, **options))
    check(fault, step=4 // batches, sample=35, **expected)


def test_a_fault_in_validation_is_named():
    fault = finding_of(lambda: fit(table(), validation=table(32, r20=-1.0)))
    check(fault, step=8, op="log", line="torch.log(x)", sample=20)


def test_it_goes_on_under_skip_and_warn():
    task, report = outcome(lambda: fit(table(r35=-1.0), gradient_clip_val=1.0), on_fault="skip")
    assert (report["fault"]["sample"], report["coverage"]["steps"]) == (35, 14)
    assert all(tensor.isfinite().all() for tensor in task.state_dict().values())
    task, report = outcome(lambda: fit(table(r35=-1.0)), on_fault="warn")
    seed()
    assert (report["fault"]["sample"], identical(task, fit(table(r35=-1.0)))) == (35, True)
