"""Programs that only evaluate, and exceptions that a NaN caused."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, finding_of, outcome, table, train, unharmed

USES = {
    "a number": lambda out, y: F.mse_loss(out, y).item(),
    "an array": lambda out, y: out.detach().numpy(),
    "a decision": lambda out, y: (out > 0).float().mean().item(),
    "nothing": lambda out, y: out,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_is_diagnosed(use, mode):
    def program():
        model = Net().eval()
        with mode():
            return [USES[use](model(x), y) for x, y in DataLoader(table(r19=-1.0), 8)]

    check(finding_of(program), step=0, op="log", module="features", sample=19)


def test_an_evaluation_that_forgot_no_grad_is_diagnosed():
    def program():
        model = Net()
        return [F.mse_loss(model(x), y).item() for x, y in batches(r19=-1.0)]

    check(finding_of(program), op="log", module="features")


def test_a_bad_output_after_training_is_a_finding_and_under_stop_a_fault():
    def program():
        model = train(Net(), batches()).eval()
        with torch.no_grad():
            return model(torch.tensor([[1.0, 1, 1, -1]])).tolist()

    check(finding_of(program), step=8, op="log")
    check(fault_of(program, on_fault="stop"), step=8, op="log")


@pytest.mark.parametrize(
    "use",
    [
        lambda out, x: out[x[:, 0] > 0].mean(),
        lambda out, x: out.nanmean(),
        lambda out, x: out[out == out].sum(),
        lambda out, x: (out > 0)[x[:, 0] > 0].float().mean(),
        lambda out, x: torch.where(x[:, :1] > 0, out, 0).sum(),
    ],
)
def test_rows_that_the_program_leaves_out_are_healthy(use):
    def program():
        model = Net()
        with torch.no_grad():
            return [torch.tensor(use(model(x), x).item()) for x, _ in batches(r19=-1.0, r40=-1.0)]

    unharmed(program)


def test_masked_logits_are_healthy():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 1.9, -math.inf)

    def program():
        model = Masked(4, 4)
        with torch.no_grad():
            return [torch.from_numpy(model(x).numpy()) for x, _ in batches()]

    unharmed(program)


def test_a_metric_of_zero_over_zero_warns_in_training_and_stops_nothing():
    def program():
        model = train(Net(), batches())
        with torch.no_grad():
            positives = (model(batches()[0][0]) > 99).sum()
            print((positives / positives).item())
        return train(model, batches())

    unharmed(program, steps=16, warnings=["FF0107"])


@pytest.mark.parametrize("where", ["labels", "inputs"])
def test_missing_values_that_leave_for_numpy_after_training_only_warn(where):
    def program():
        model = train(Net(), batches())
        x, y = batches()[0]
        (y if where == "labels" else x)[3] = torch.tensor(math.nan)
        with torch.no_grad():
            nn.L1Loss(reduction="none")(model(x), y).numpy()
        return model

    unharmed(program, warnings=["FF0502"])


def sample(out):
    return torch.distributions.Normal(out, 1.0, validate_args=True).sample()  # compiling turns the default off


def assertion(out):
    assert not out.isnan().any()


RAISERS = {
    "distribution": (sample, "ValueError"),
    "multinomial": (lambda out: torch.multinomial(out.T.softmax(1), 1), "RuntimeError"),
    "cholesky": (lambda out: torch.linalg.cholesky(out @ out.T + torch.eye(8)), "_LinAlgError"),
    "svd": (lambda out: torch.linalg.svd(out @ out.T), "_LinAlgError"),
    "bce": (lambda out: F.binary_cross_entropy(out.sigmoid(), torch.ones(8, 1)), "RuntimeError"),
    "assertion": (assertion, "AssertionError"),
}


@pytest.mark.parametrize("name", RAISERS)
@pytest.mark.parametrize("in_module", [False, True])
def test_an_exception_is_traced_to_its_nan(name, in_module):
    raiser, error = RAISERS[name]

    class Raising(Net):
        def forward(self, x):
            out = super().forward(x)
            if in_module:
                raiser(out)
            return out

    def loss(out, y):
        raiser(out)
        return F.mse_loss(out, y)

    fault = fault_of(lambda: train(Raising(), DataLoader(table(r19=-1.0), 8), loss=loss))
    check(fault, step=2, op="log", module="features", sample=19)
    assert error.lstrip("_") in fault["notes"][0]


@pytest.mark.parametrize(
    "mistake", [lambda out: out @ out, lambda out: torch.linalg.cholesky(-torch.eye(2)), lambda out: int("information")]
)
def test_an_exception_of_the_programs_own_stays_its_own(mistake):
    def loss(out, y):
        labels = torch.where(y > 1, math.nan, y)
        known = ~labels.isnan()
        mistake(out)
        return F.mse_loss(out[known], labels[known])

    with pytest.raises((RuntimeError, ValueError)):
        outcome(lambda: train(Net(), batches(), loss=loss))


def test_a_program_that_exits_at_a_bad_loss_is_diagnosed():
    def loss(out, y):
        loss = F.mse_loss(out, y)
        if not math.isfinite(loss.item()):
            sys.exit(1)
        return loss

    check(fault_of(lambda: train(Net(), batches(r19=-1.0), loss=loss)), step=2, op="log")
