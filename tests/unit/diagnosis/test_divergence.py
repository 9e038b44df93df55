"""Divergence detection, fed with the histories of real, seeded training runs."""

import math
from array import array

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from firstfault import _native


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Trainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.names = [name for name, _ in model.named_parameters()]
        self.history = _native.History()
        self.steps = 0
        self.warnings = []

    def step(self, loss, inputs):
        self.optimizer.zero_grad()
        loss.backward()
        norms = array("d", (parameter.grad.double().norm().item() for parameter in self.model.parameters()))
        if not math.isfinite(loss.item() + sum(norms)):
            return False
        rate, scale = self.optimizer.param_groups[0]["lr"], inputs.square().mean().sqrt().item()
        if self.history.add(self.steps, loss.item(), rate, scale, tuple(inputs.shape), norms.tobytes()):
            self.warnings.append(self.diverged())
        self.optimizer.step()
        self.steps += 1
        return True

    def diverged(self):
        return self.history.diverged(self.names)


def mlp(inputs, outputs, activation=nn.LeakyReLU):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


def regress(seed, rate=lambda _: 0.02, scale=lambda _: 1, batch=lambda _: 32, model=None, momentum=0.0):
    """Trains until a value is not finite. The loss is a sum, so a larger batch is a larger step."""
    torch.manual_seed(seed)
    model = model() if model else mlp(8, 1)
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=0, momentum=momentum))
    effect = torch.randn(8, 1) / 3
    for step in range(600):
        trainer.optimizer.param_groups[0]["lr"] = rate(step)
        x = torch.randn(batch(step), 8)
        y = x @ effect + 0.1 * torch.randn(len(x), 1)
        x = x * scale(step)
        if not trainer.step(F.mse_loss(model(x), y, reduction="sum") / 32, x):
            return trainer
    raise AssertionError("the run stayed finite")


def from_step_80(before, after):
    return lambda step: before if step < 80 else after


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("settings", "change", "words"),
    [
        ({"rate": from_step_80(0.02, 2)}, "learning rate", "from 0.02 to 2."),
        ({"rate": from_step_80(0.02, 4), "momentum": 0.9}, "learning rate", "from 0.02 to 4."),
        ({"rate": from_step_80(0.02, 2e4)}, "learning rate", "from 0.02 to 20,000."),
        ({"scale": from_step_80(1, 30)}, "input scale", "root mean square"),
        ({"batch": from_step_80(32, 4096)}, "input shape", "from [32, 8] to [4096, 8]"),
    ],
)
def test_a_change_is_dated_and_named(settings, change, words, seed):
    found = regress(seed, **settings).diverged()
    assert (found.message.code, found.onset, found.change) == ("FF0701", 80, change)
    assert words in found.message.cause


@pytest.mark.parametrize("seed", range(2))
def test_a_warm_up_that_goes_too_far_warns_before_it_overflows(seed):
    trainer = regress(seed, rate=lambda step: step / 200, model=lambda: nn.Linear(8, 1))
    (warning,) = trainer.warnings
    found = trainer.diverged()
    assert (warning.message.code, found.message.code, found.onset) == ("FF0702", "FF0701", warning.onset)
    assert 130 <= found.onset <= 200  # with exact gradients, the largest stable rate would be 1
    assert "which was rising" in found.message.cause


def test_a_rate_that_was_always_too_high():
    found = regress(0, rate=lambda _: 5).diverged()
    assert (found.onset, found.change) == (0, None)
    assert "learning rate from 5," in found.message.fix


def test_the_unstable_layer_is_named():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.calm, self.loud = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, x):
            return self.calm(x[:, :4]) + self.loud(x[:, 4:])

    found = regress(0, scale=from_step_80(1, torch.tensor([1] * 4 + [12] * 4)), model=Towers).diverged()
    assert (found.onset, found.layer) == (80, "loud")


@pytest.mark.parametrize("factor", [math.nan, 1e25])
def test_one_bad_batch_is_no_divergence(factor):
    trainer = regress(0, scale=lambda step: factor if step == 80 else 1)
    assert (trainer.steps, trainer.warnings, trainer.diverged()) == (80, [], None)


@pytest.mark.parametrize("wasserstein", [False, True])
def test_a_gan_is_noisy_and_healthy(wasserstein):
    torch.manual_seed(1)
    maker, critic = (Trainer(net, torch.optim.Adam(net.parameters(), 0.02)) for net in (mlp(2, 2), mlp(2, 1)))
    penalty = (lambda score: score) if wasserstein else F.softplus
    for _ in range(200):
        real, noise = F.normalize(torch.randn(16, 2)) * 5, torch.randn(16, 2)
        fake = maker.model(noise)
        assert critic.step((penalty(-critic.model(real)) + penalty(critic.model(fake.detach()))).mean(), real)
        assert maker.step(penalty(-critic.model(fake)).mean(), noise)
        assert (maker.diverged(), critic.diverged()) == (None, None)
    assert maker.warnings == critic.warnings == []


def test_a_policy_that_finds_rare_large_rewards_is_healthy():
    torch.manual_seed(2)
    policy = mlp(4, 21, nn.Tanh)
    trainer = Trainer(policy, torch.optim.Adam(policy.parameters(), 0.02))
    losses = []
    for _ in range(400):
        states = torch.randn(4, 4)
        output = policy(states)
        choice = torch.distributions.Categorical(logits=output[:, 1:])
        actions = choice.sample()
        advantage = (actions == 7) * 1e4 * torch.rand(4) - output[:, 0]
        loss = (advantage.square() - choice.log_prob(actions) * advantage.detach()).mean()
        losses.append(abs(loss.item()))
        assert trainer.step(loss, states)
        assert trainer.diverged() is None
    assert (trainer.warnings, max(losses) > 1e6 * min(losses)) == ([], True)


def test_a_shape_may_be_a_hash_and_a_name_need_not_be_utf8():
    history = _native.History()
    for step in range(44):
        size = 100.0 ** max(step - 39, 0)
        history.add(step, size, math.nan, math.nan, -5 if step < 40 else 2**63, array("d", [size]).tobytes())
    found = history.diverged(["caf\udce9.weight"])
    assert (found.onset, found.change, found.layer) == (40, "input shape", "caf\\udce9")


def test_norms_of_the_wrong_width_are_refused():
    with pytest.raises(ValueError, match="float64"):
        _native.History().add(0, 1.0, 0.1, 1.0, 0, b"1234")
