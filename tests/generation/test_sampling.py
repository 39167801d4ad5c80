"""Sampling draws from the distribution that sorting the whole vocabulary would give."""

import numpy as np
import pytest

from octavo.errors import InvalidValueError
from octavo.generation.sampling import Sampler, Sampling


class Fractions:
    """Stands for a random generator, and gives evenly spaced numbers."""

    def __init__(self, count):
        self.random = iter((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize("size", [7, 3001])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.8), (600, 0.95), (0, 0)])
def test_the_distribution(size, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal(size, np.float32) * 3
    logits[::5] = -np.inf
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order].astype(float) / 0.7)
    kept = np.cumsum(weights) - weights <= top_p * weights.sum()
    expected = np.zeros(size)
    expected[order[kept]] = weights[kept] / weights[kept].sum()

    sampler = Sampler(Sampling(0.7, top_k, top_p, 1), [0], Fractions(500))
    counts = np.bincount([sampler.choose(logits.copy()) for _ in range(500)], minlength=size)
    assert np.abs(counts - 500 * expected).max() <= 1.01 and not counts[expected == 0].any()


def test_the_penalty_lowers_tokens_of_the_prompt_and_the_answer():
    sampler = Sampler(Sampling(0, 0, 1, 2), [0, 0], None)
    assert [sampler.choose(np.float32([5, 4, 3, 2])) for _ in range(3)] == [1, 2, 0]
    assert sampler.choose(np.float32([-2, -2, -2, -3])) == 3


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(InvalidValueError, match="logits of nan"):
        Sampler(Sampling(1, 0, 1, 1), [0], None).choose(np.float32([1, np.nan]))
