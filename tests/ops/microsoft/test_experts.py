import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion, run_peer

from octavo.errors import OctavoError

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "tolerance": 2e-4}


def tokens(draw):
    return Free(draw.floats(5, 64), "n"), Free(draw.floats(5, 4), "n")


def quantized_layers(draw, bits=(4, 4), block_size=0, zero_points=False):
    """The inputs of a QMoE from its first weights to its zero points."""
    layers, points = [], []
    for depth, width in zip((64, 32), bits, strict=True):
        blocks = [depth // block_size] if block_size else []
        scales = draw.scales(4, 64, *blocks) / 2 ** (width - 4)
        layers += [draw.bytes(4, 64, depth * width // 8), scales, draw.floats(4, 64)]
        sizes = (64, -(-blocks[0] * width // 8)) if blocks else (8 * width,)
        points.append(draw.bytes(4, *sizes) if zero_points else None)
    return [*layers, None, None, None, *points, None]


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_float_experts(activation, normalize):
    draw, rows = Draw(), 64 if activation == "swiglu" else 32
    options = SWIGLU | {"activation_type": activation, "normalize_routing_weights": normalize}
    options |= {"swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
    layers = draw.floats(4, rows, 64) / 8, draw.floats(4, rows), draw.floats(4, 64, 32)
    check("com.microsoft.MoE", *tokens(draw), *layers, draw.floats(4, 64), **options)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "block_size"), [(2, 0), (4, 0), (8, 0), (2, 32), (4, 16)])
def test_quantized_experts(bits, block_size, zero_points):
    draw = Draw()
    inputs = *tokens(draw), *quantized_layers(draw, (bits, bits), block_size, zero_points)
    options = (
        SWIGLU | {"expert_weight_bits": bits} | ({"block_size": block_size} if block_size else {})
    )
    check("com.microsoft.QMoE", *inputs, **options)


@pytest.mark.parametrize("bits", [4, 8])
def test_accuracy_level_4_rounds_the_activations_to_bytes(bits):
    draw = Draw()
    inputs = *tokens(draw), *quantized_layers(draw, (bits, bits), 32, zero_points=True)
    options = SWIGLU | {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": 4}
    check("com.microsoft.QMoE", *inputs, **options)


def test_each_layer_may_have_its_own_bits():
    """Bytes that hold the same values as the nibbles give the same results."""
    draw = Draw()
    inputs = [*tokens(draw), *quantized_layers(draw)]
    attributes = {name: value for name, value in SWIGLU.items() if name != "tolerance"}
    expected = run_peer("com.microsoft.QMoE", inputs, attributes)
    inputs[5] = np.stack([inputs[5] & 15, inputs[5] >> 4], -1).reshape(4, 64, 32) + np.uint8(120)
    check("com.microsoft.QMoE", *inputs, fc2_expert_weight_bits=8, expected=expected, **SWIGLU)


@pytest.mark.parametrize("normalize", [0, 1])
def test_ties_and_shares_that_are_not_positive(normalize):
    draw = Draw()
    x, _ = tokens(draw)
    scores, shares = np.round(draw.floats(5, 4)), draw.floats(5, 4)
    scores[0], shares[1] = 0, 0
    options = SWIGLU | {"normalize_routing_weights": normalize}
    layers = quantized_layers(draw)
    check("com.microsoft.QMoE", x, Free(scores, "n"), *layers, Free(shares, "n"), **options)
    layers = draw.floats(4, 64, 64) / 8, None, draw.floats(4, 64, 32)
    check("com.microsoft.MoE", x, Free(scores, "n"), *layers, **options)


def test_the_shapes_of_early_exports():
    draw = Draw()
    layers = draw.floats(4, 64, 32) / 8, None, draw.floats(4, 32, 64)
    check("com.microsoft.MoE", *tokens(draw), *layers, k=2, tolerance=2e-4)


@pytest.mark.parametrize(
    ("position", "shape", "problem"),
    [(2, (3, 64, 32), "fc1_weights"), (3, (4, 63), "fc1_scales"), (7, (4, 1), "fc2_bias")],
)
def test_a_layer_of_the_wrong_shape_is_named(position, shape, problem):
    draw = Draw()
    inputs = [*tokens(draw), *quantized_layers(draw)]
    inputs[position] = np.zeros(shape, inputs[position].dtype)
    with pytest.raises(OctavoError, match=problem):
        expansion("com.microsoft.QMoE", inputs, {"activation_type": "swiglu", "swiglu_fusion": 1})


@pytest.mark.parametrize(("groups", "kept"), [(1, 1), (4, 2)])
def test_the_group_router(groups, kept):
    draw = Draw()
    inputs = Free(draw.floats(2, 3, 16), "b s"), draw.floats(16) / 4
    options = {"top_k": 3, "n_group": groups, "topk_group": kept, "router_sentinel": -99.0}
    check("com.microsoft.MoEGroupRouter", *inputs, **options)
