"""Short programs on libraries from PyPI, under the default policy: healthy, and with one planted bad sample."""

import math

import gpytorch
import lightning
import optuna
import pyro
import pytest
import torch
import torch.nn.functional as F
from gpytorch import variational
from lightning.pytorch.tuner import Tuner
from opacus import PrivacyEngine
from pyro import distributions
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetRegressor
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric import nn as geometric
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from verdicts import check
from watched import fault_of, identical, outcome, seed, table, unharmed

pytestmark = pytest.mark.filterwarnings("ignore")
PLANTED = {"r21": math.nan}


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def epochs(model, optimizer, loader, count=1):
    for _epoch in range(count):
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
    return loss.item()


def findings_of(program):
    """The program must end as it does unwatched."""
    seed()
    plain = program()
    result, report = outcome(program)
    assert report["verdict"] == "suspect", report["fault"]
    assert identical(result, plain)
    return report["findings"]


def study(data, rates):
    def objective(trial):
        model, rate = small(), trial.suggest_categorical("rate", rates)
        return epochs(model, torch.optim.SGD(model.parameters(), lr=rate), DataLoader(data, 8), 4)

    found = optuna.create_study(sampler=optuna.samplers.GridSampler({"rate": rates}, seed=0))
    found.optimize(objective)
    return [torch.tensor([math.inf if trial.value is None else trial.value for trial in found.trials])]


def test_optuna():
    unharmed(lambda: study(table(), [0.01, 0.02]))
    assert [found["kind"] for found in findings_of(lambda: study(table(), [0.01, 100.0, 200.0]))] == ["divergence"]
    check(fault_of(lambda: study(table(**PLANTED), [0.01, 0.02])), phase="input", sample=21)


def private(data, size):
    model = small()
    given = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.01), "data_loader": DataLoader(data, size)}
    wrapped, optimizer, loader = PrivacyEngine().make_private(
        module=model, noise_multiplier=1.0, max_grad_norm=1.0, **given
    )
    epochs(wrapped, optimizer, loader, 3)
    return model


def test_opacus():
    unharmed(lambda: private(table(), 16))
    assert [found["code"] for found in findings_of(lambda: private(table(), 1))] == ["FF0209"]
    check(fault_of(lambda: private(table(**PLANTED), 16)), phase="input", sample=21, weights_intact=True)


def regression(data):
    def model(x, y):
        weight = pyro.sample("weight", distributions.Normal(torch.zeros(4), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", distributions.Normal(x @ weight, 1.0), obs=y[:, 0])

    pyro.clear_param_store()
    guide = pyro.infer.autoguide.AutoNormal(model)
    inference = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
    for x, y in DataLoader(data, 8):
        inference.step(x, y)
    return guide


def test_pyro():
    unharmed(lambda: regression(table()))
    check(fault_of(lambda: regression(table(**PLANTED))), phase="input", sample=21)


def process(data):
    class Sparse(gpytorch.models.ApproximateGP):
        def __init__(self, points):
            posterior = variational.CholeskyVariationalDistribution(len(points))
            super().__init__(variational.VariationalStrategy(self, points, posterior))
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model, likelihood = Sparse(data.tensors[0][:6].clone()), gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(data))
    optimizer = torch.optim.Adam(bound.parameters(), lr=0.01)
    for x, y in DataLoader(data, 8):
        optimizer.zero_grad()
        (-bound(model(x), y[:, 0])).backward()
        optimizer.step()
    return model


def test_gpytorch():
    unharmed(lambda: process(table()))
    check(fault_of(lambda: process(table(**PLANTED))), phase="input", sample=21)


def graphs(data):
    ring = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    samples = [Data(x=x[:, None], edge_index=ring, y=y) for x, y in data]
    model = geometric.GCN(1, 8, 2, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in GraphLoader(samples, 8):
        optimizer.zero_grad()
        pooled = geometric.global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        F.mse_loss(pooled[:, 0], batch.y).backward()
        optimizer.step()
    return model


def test_pytorch_geometric():
    unharmed(lambda: graphs(table()))
    check(fault_of(lambda: graphs(table(**PLANTED))), phase="input", sample=21, weights_intact=True)


def estimator(data, rates=None):
    net = NeuralNetRegressor(small(), max_epochs=4, batch_size=8, train_split=None, verbose=0)
    x, y = (tensor.numpy() for tensor in data.tensors)
    return (GridSearchCV(net, {"lr": rates}, cv=2).fit(x, y).best_estimator_ if rates else net.fit(x, y)).module_


def test_skorch():
    unharmed(lambda: estimator(table()))
    assert findings_of(lambda: estimator(table(), [1e3, 0.01]))[0]["kind"] == "divergence"
    check(fault_of(lambda: estimator(table(**PLANTED))), phase="input", sample=21, weights_intact=True)


def tuned(data, most):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = nn.Linear(4, 1), 0.01

        def training_step(self, batch, number):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    task, trainer = Task(), lightning.Trainer(max_epochs=5, **quiet)
    options = {"max_lr": most, "num_training": 40, "early_stop_threshold": None, "update_attr": False}
    Tuner(trainer).lr_find(task, DataLoader(data, 8), min_lr=1e-4, **options)
    trainer.fit(task, DataLoader(data, 8))
    return task


def test_lightnings_tuner():
    unharmed(lambda: tuned(table(), 0.01))
    assert [found["kind"] for found in findings_of(lambda: tuned(table(), 1e6))] == ["divergence"]
    check(fault_of(lambda: tuned(table(**PLANTED), 0.01)), phase="input", sample=21, weights_intact=True)
