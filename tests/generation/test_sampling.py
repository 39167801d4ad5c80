"""Sampling draws from the distribution that sorting the whole vocabulary would give."""

import numpy as np
import pytest

from octavo.errors import InvalidValueError
from octavo.generation.sampling import Sampler, Sampling


def fractions(count):
    """Stands for a random generator, and gives evenly spaced numbers."""
    return iter((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize("size", [7, 2048, 3001])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.8), (600, 0.95), (0, 0)])
def test_the_distribution(size, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal(size, np.float32) * 3
    logits[::5] = -np.inf
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order].astype(float) / 0.7)
    kept = np.cumsum(weights) - weights <= top_p * weights.sum()
    expected = np.zeros(size)
    expected[order[kept]] = weights[kept] / weights[kept].sum()

    sampler = Sampler(Sampling(0.7, top_k, top_p, 1), [0], fractions(500))
    counts = np.bincount([sampler.choose(logits.copy()) for _ in range(500)], minlength=size)
    assert np.abs(counts - 500 * expected).max() <= 1.01 and not counts[expected == 0].any()


def test_the_penalty_lowers_tokens_of_the_prompt_and_the_answer():
    sampler = Sampler(Sampling(0, 0, 1, 2), [0, 0, 9], float)
    assert [sampler.choose(np.float32([5, 4, 3, 2])) for _ in range(3)] == [1, 2, 0]
    assert sampler.choose(np.float32([-2, -2, -2, -3])) == 3


@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1), (0, 0.1), (2, 0)])
def test_tokens_that_tie_all_stay_and_greedy_takes_the_first(top_k, top_p):
    logits = np.full(5000, -9, np.float16)
    logits[[17, 1030, 4999]] = 0, -0.0, 0
    sampler = Sampler(Sampling(0.5, top_k, top_p, 1), [0], fractions(3))
    assert [sampler.choose(logits) for _ in range(3)] == [17, 1030, 4999]
    assert Sampler(Sampling(0, 0, 1, 1), [0], float).choose(logits) == 17


@pytest.mark.parametrize("temperature", [1e-6, 1, 1e300])
def test_the_extreme_random_numbers_choose_no_impossible_token(temperature):
    logits = np.full(3000, -np.inf, np.float32)
    logits[1500:2100] = -3e38
    sampler = Sampler(Sampling(temperature, 10**30, 1, 1), [0], iter([0, 1]).__next__)
    assert [sampler.choose(logits.copy()) for _ in range(2)] == [1500, 2099]


@pytest.mark.parametrize(
    ("logits", "peak"),
    [([1, np.nan], "nan"), ([np.inf, 1], "inf"), ([-np.inf], "-inf"), ([], "-inf")],
)
def test_logits_that_are_not_numbers_are_an_error(logits, peak):
    with pytest.raises(InvalidValueError, match=f"logits of {peak}"):
        Sampler(Sampling(1, 0, 1, 1), [0], float).choose(np.float32(logits))
