"""Which histories of norms blame the aggregation."""

import numpy as np
import pytest

from firstfault._diagnosis.federation.growth import (
    RoundNorms,
    Weights,
    any_larger,
    inflating_rounds,
    is_noise,
    warning_about,
)


def history(start, *rounds, cosine=1.0):
    """Each round is the largest client's norm, and the result's."""
    befores = [start, *(after for _, after in rounds)]
    return [RoundNorms(before, end, end, after, cosine) for before, (end, after) in zip(befores, rounds, strict=False)]


def momentum_from_zero(rounds):
    norm = velocity = 0.0
    for _ in range(rounds):
        velocity = 0.9 * velocity + 1
        yield norm + 1, (norm := norm + velocity)


def test_clients_that_have_become_unstable_do_not_clear_the_server():
    assert inflating_rounds(history(5, (5.1, 20), (36, 82)))
    assert inflating_rounds(history(5, (5.1, 20), (1e9, 2e8)))


def test_a_server_that_has_stopped_inflating_is_cleared():
    assert not inflating_rounds(history(5, (5.1, 20), (20.1, 20)))


@pytest.mark.parametrize("rounds", range(2, 40))
def test_momentum_and_adam_from_a_model_of_zeros_are_normal(rounds):
    adam = [(number + 0.01, number + 1) for number in range(rounds)]
    for norms in (history(0, *momentum_from_zero(rounds)), history(0, *adam)):
        assert (inflating_rounds(norms), warning_about(norms)) == ([], None)


def test_momentum_that_carries_one_clients_huge_update_is_normal():
    assert not inflating_rounds(history(5, (5.1, 5.1), (4e6, 1e6), (1e6, 1.9e6)))


def test_clients_that_all_diverge_under_a_mild_server_rate_are_not_the_servers_fault():
    assert not inflating_rounds(history(1, *((3 * 4**number, 4 ** (number + 1)) for number in range(12))))


def first_warning(seed, *, noise=0.0, momentum=0.0, total_weight=1.0, rounds=12):
    """Train with Flower's FedAvgM inside its privacy wrapper, whose noise reaches the momentum a round late."""

    def weights(array):
        return Weights.of(np.linalg.norm(array), array)

    random = np.random.default_rng(seed)
    sent = kept = np.linspace(-1, 1, 64)
    velocity, norms = 0, []
    for _ in range(rounds):
        updates = sent + random.normal(0, 0.01, (5, 64))
        velocity = momentum * velocity + total_weight * updates.mean(0) - kept
        kept = kept + velocity
        before, clients = weights(sent), [weights(update) for update in updates]
        after = weights(sent := kept + random.normal(0, noise, 64))
        sizes = before.norm, min(client.norm for client in clients), max(client.norm for client in clients), after.norm
        norms.append(RoundNorms(*sizes, before.cosine(after), is_noise=is_noise(before, after, clients)))
        if warning := warning_about(norms):
            return warning
    return None


@pytest.mark.parametrize("noise", [0.5, 2, 50])
def test_noise_that_momentum_carries_is_not_rescaling(noise):
    assert [seed for seed in range(40) if first_warning(seed, noise=noise, momentum=0.9)] == []


@pytest.mark.parametrize("mistake", [{"total_weight": 2}, {"total_weight": 5, "momentum": 0.9}])
def test_noise_does_not_hide_a_wrong_aggregation(mistake):
    assert all(first_warning(seed, noise=2, **mistake) for seed in range(10))


def test_a_long_step_along_the_clients_changes_is_not_noise():
    before, *changes = np.random.default_rng(0).normal(0, 1, (4, 64))
    updates = [Weights.of(8, before + change / 100) for change in changes]
    for step in (50 * sum(changes), 50 * changes[0], 50 * np.sign(sum(changes))):
        assert not is_noise(Weights.of(8, before), Weights.of(400, before + step), updates)


def test_a_number_is_no_version_of_a_scalar_weight():
    scalar = Weights.of(2.0, np.array(2.0))
    assert not any_larger(scalar, [50.0, np.array(2.0)])
    assert any_larger(scalar, [50.0, np.array(50.0)])
