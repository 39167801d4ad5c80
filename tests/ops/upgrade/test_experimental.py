import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, floats, parse


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = 0.5>(x)",
        "Scale<scale = 3.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "ThresholdedRelu<alpha = 0.5>(x)",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)",
        "Crop<border = [1, 2, 0, 1]>(x)",
        "Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels = 1>(x)",
        "MeanVarianceNormalization<normalize_variance = 0>(x)",
    ],
)
def test_experimental_operators(node):
    slices = {"starts": np.array([1]), "ends": np.array([-1]), "axes": np.array([3])}
    text = f"g (float[n, 3, 5, 6] x) => (float[a, b, c, d] y) {{ y = {node} }}"
    assert_matches_peer(parse(text, opset=8, **slices), x=floats(2, 3, 5, 6))
