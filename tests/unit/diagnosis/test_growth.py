"""Which histories of norms accuse the aggregation."""

import pytest

from firstfault._diagnosis.federation.growth import RoundNorms, inflating_rounds, warning_about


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
def test_momentum_and_adam_from_a_model_of_zeros_are_innocent(rounds):
    adam = [(number + 0.01, number + 1) for number in range(rounds)]
    for norms in (history(0, *momentum_from_zero(rounds)), history(0, *adam)):
        assert (inflating_rounds(norms), warning_about(norms)) == ([], None)


def test_momentum_that_carries_one_clients_huge_update_is_innocent():
    assert not inflating_rounds(history(5, (5.1, 5.1), (4e6, 1e6), (1e6, 1.9e6)))


def test_clients_that_all_diverge_under_a_mild_server_rate_are_not_the_servers_fault():
    assert not inflating_rounds(history(1, *((3 * 4**number, 4 ** (number + 1)) for number in range(12))))
