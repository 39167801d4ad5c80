"""Random operators."""

import numpy as np
import pytest

from octavo.graph.nodes import constant
from octavo.ops.core.build import evaluate, op
from octavo.ops.onnx.math import randomness


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": (9999,), "mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomNormalLike", [np.zeros(9999, np.int8)], {"dtype": 11}, 0, 1),
        ("RandomUniform", [], {"shape": (9999,), "low": -1.0, "high": 2.0}, 0.5, 0.866),
        ("RandomUniformLike", [np.zeros(9999, np.float16)], {}, 0.5, 0.289),
        ("Bernoulli", [np.full(9999, 0.2)], {}, 0.2, 0.4),
        ("Multinomial", [np.float32([[0, -np.inf, 0]])], {"sample_size": 9999}, 1, 1),
    ],
)
def test_distributions(name, inputs, attributes, mean, deviation):
    def draw(**seed):
        return evaluate(name, inputs, attributes | seed)[0]

    drawn = draw(seed=1.5)
    wide = drawn.astype(float)
    np.testing.assert_allclose([wide.mean(), wide.std()], [mean, deviation], atol=0.03)
    np.testing.assert_array_equal(drawn, draw(seed=1.5))
    assert (draw() != draw()).any()
    built = getattr(op, name)(*map(constant, inputs), **attributes)
    assert not built.is_constant
    assert built.type == (drawn.dtype, drawn.shape)


def test_uniform_values_do_not_round_up_to_the_limit():
    attributes = {"shape": (99999,), "dtype": 10, "seed": 0.0}
    assert evaluate("RandomUniform", [], attributes)[0].max() < 1


def test_a_global_seed_repeats_the_sequence_of_draws(monkeypatch):
    def draws(seed):
        randomness.set_seed(seed)
        return [evaluate("RandomNormal", [], {"shape": (4,)})[0].tolist() for _ in range(2)]

    monkeypatch.setattr(randomness, "_seeds", [])
    first, second = draws(-7)
    assert first != second
    assert draws(-7) == [first, second] != draws(8)
