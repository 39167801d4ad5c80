import ml_dtypes
import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion

from octavo.ops.core.build import evaluate

X = Free(Draw().floats(2, 6, 3, 5) * 3 + 1, "n _ h")


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax", "LpNormalization"])
def test_along_an_axis(name, axis):
    check(name, X, axis=axis)


def test_a_log_probability_near_zero_keeps_its_digits():
    (y,) = evaluate("LogSoftmax", [np.array([0, -40], np.float32)], {})
    np.testing.assert_allclose(y, [-np.exp(-40), -40], rtol=1e-6)


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_layer_normalizations(axis):
    draw, shape = Draw(), X.array.shape[axis:]
    x, scale = Free(X.array, "n"), draw.floats(*shape)
    check("LayerNormalization", x, scale, draw.floats(*shape), axis=axis, outputs=3)
    check("LayerNormalization", X, draw.floats(5), axis=axis, epsilon=0.1)
    check("RMSNormalization", x, scale, axis=axis)
    check("SimplifiedLayerNormalization", x, scale, axis=axis)


def test_layer_normalization_is_one_node():
    assert expansion("LayerNormalization", [X, Draw().floats(5)], {}) == ["octavo.Map"]


def test_normalizations_by_channel():
    draw = Draw()
    scale, bias = draw.floats(6), draw.floats(6)
    check("InstanceNormalization", X, scale, bias)
    check("GroupNormalization", X, scale, bias, num_groups=3)
    statistics = draw.floats(6), draw.scales(6)
    check("BatchNormalization", X, scale, bias, *statistics)
    check("BatchNormalization", X, scale, bias, *statistics, training_mode=1, outputs=3)
    check("MeanVarianceNormalization", X)
    check("LRN", X, size=3, alpha=0.1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_only_at_the_end(dtype):
    x, scale = (X.array * 100).astype(dtype), np.ones(5, dtype)
    for name, inputs in (("LayerNormalization", [x, scale]), ("Softmax", [x])):
        (wide,) = evaluate(name, [value.astype(np.float32) for value in inputs], {})
        check(name, Free(x, "n"), *inputs[1:], expected=[wide.astype(dtype)], tolerance=0)
