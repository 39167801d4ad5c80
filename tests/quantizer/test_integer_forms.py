"""Layers besides plain products multiply in integers, in files that ONNX Runtime runs too."""

import numpy as np
import onnx
import pytest
from support.float_models import error, in_octavo, in_peer, normal, quantize
from support.onnx_text import parse

import octavo

SIZES = np.geomspace(0.01, 1, 16, dtype=np.float32)[:, None, None]
BODY = "b () => (float[6, 16] r) { r = MatMul(x, %s) }"
# The input's shape, the result's rank, the nodes and the shapes of the weights.
FORMS = {
    "one axis": ((1, 8, 30), "y = Conv<dilations = [2]>(x, w)", {"w": (16, 8, 3)}),
    "transposed": (
        (1, 8, 30),
        "y = ConvTranspose<strides = [4], pads = [2, 2]>(x, w)",
        {"w": (8, 16, 8)},
    ),
    "upsampling": (
        (1, 8, 6, 6),
        "t = ConvTranspose<strides = [2, 2]>(x, w)  r = Relu(t)  y = Conv(r, v)",
        {"w": (8, 16, 2, 2), "v": (8, 16, 1, 1)},
    ),
    "lstm": (
        (5, 2, 24),
        'every, y = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r)',
        {"w": (2, 32, 24), "r": (2, 32, 8)},
    ),
    "gru": (
        (5, 2, 24),
        "every, y = GRU<hidden_size = 8>(x, w, r)",
        {"w": (1, 24, 24), "r": (1, 24, 8)},
    ),
    "if": (
        (6, 16),
        f"""s = ReduceSum<keepdims = 0>(x)  n = Neg(s)  c = Less(s, n)
        y = If<then_branch = {BODY % "w"}, else_branch = {BODY % "v"}>(c)""",
        {"w": (16, 16), "v": (16, 16)},
    ),
    "loop": (
        (6, 16),
        """three = Constant<value_int = 3>()
        y = Loop<body = b (int64 i, bool go, float[6, 16] h) => (bool on, float[6, 16] next) {
            on = Identity(go)  p = MatMul(h, w)  next = Tanh(p) }>(three, "", x)""",
        {"w": (16, 16)},
    ),
}


def model_of(shape, nodes, **arrays):
    ends = f"(float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y)"
    return parse(f"g {ends} {{ {nodes} }}", **arrays)


def products(path, feeds):
    steps = octavo.InferenceSession(path, threads=1).profile(feeds, 1)
    return {x.arithmetic for x in steps if x.kind in ("conv", "matmul", "depthwise")}


@pytest.mark.parametrize("form", FORMS)
def test_products_are_of_bytes(form, target):
    shape, nodes, shapes = FORMS[form]
    arrays = {name: normal(i, *x, scale=0.2) for i, (name, x) in enumerate(shapes.items())}
    model = model_of(shape, nodes, **arrays)
    unseen, *samples = ({"x": normal(i, *shape)} for i in range(13))
    quantize(model, target, "static", samples)
    onnx.checker.check_model(target, full_check=True)
    assert products(target, unseen) == {"uint8 x int8"}
    for run in (in_octavo, in_peer):
        assert error(run(target, unseen), in_peer(model, unseen)) < 0.04


def test_a_depthwise_layer_has_a_scale_for_each_input_channel(target):
    weights = normal(0, 16, 1, 3, 3) / SIZES[:, None]
    model = model_of((1, 16, 8, 8), "y = Conv<group = 16>(x, w)", w=weights)
    unseen, *samples = ({"x": normal(i, 1, 16, 8, 8) * SIZES} for i in range(13))
    quantize(model, target, "static", samples)
    assert products(target, unseen) == {"uint8 x int8"}
    assert error(in_octavo(target, unseen), in_peer(model, unseen)) < 0.04


@pytest.mark.parametrize("multiplier", [1, 2])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_other_tools_scales_for_each_input_channel(multiplier, is_symmetric):
    """NNCF writes these. Zero points that differ leave the layer in float."""
    nodes = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis = 0>(w, t)  y = Conv<group = 16, pads = [1, 1, 1, 1]>(d, f, b)"""
    rng, count = np.random.default_rng(0), 16 * multiplier
    model = model_of(
        *((1, 16, 8, 8), nodes),
        s=SIZES.ravel() / 40,
        z=np.int8(np.arange(16) * (not is_symmetric)),
        w=rng.integers(-63, 64, (count, 1, 3, 3), np.int8),
        t=rng.uniform(0.01, 0.02, count).astype(np.float32),
        b=normal(1, count),
    )
    feeds = {"x": normal(0, 1, 16, 8, 8) * SIZES}
    expected = octavo.InferenceSession(model, fuse=False).run(None, feeds)[0]
    assert products(model, feeds) == {"int8 x int8" if is_symmetric else "float32 x float32"}
    assert error(in_octavo(model, feeds), expected) < 1e-6


def test_a_gate_that_the_samples_never_open_does_not_clip(target):
    nodes = """m = GlobalAveragePool(x)  e = Conv(m, w, b)  gate = Sigmoid(e)
        gated = Mul(x, gate)  y = Conv(gated, v, c)"""
    weights = {"w": 4 * np.eye(16, dtype=np.float32)[..., None, None], "v": normal(0, 64, 16, 1, 1)}
    model = model_of(
        (1, 16, 8, 8), nodes, b=np.full(16, -4, np.float32), c=normal(1, 64), **weights
    )
    report = quantize(model, target, samples=[{"x": normal(i, 1, 16, 8, 8)} for i in range(8)])
    assert {layer.precision for layer in report.layers} == {"int8 dynamic"}
    bright = {"x": normal(9, 1, 16, 8, 8) + 2}
    assert products(target, bright) == {"uint8 x int8"}
    for run in (in_octavo, in_peer):
        assert error(run(target, bright), in_peer(model, bright)) < 0.02


@pytest.mark.parametrize("window", ["strides = [2]", "dilations = [3], pads = [1, 4]"])
def test_a_convolution_of_loud_and_quiet_sound_finds_a_range_for_each_window(window, target):
    nodes = f"c = Conv<{window}>(x, w, b)  y = LpNormalization<axis = 1>(c)"
    arrays = {"w": normal(0, 256, 128, 3), "b": normal(1, 256, scale=1e-3)}
    model, loudness = model_of((1, 128, 41), nodes, **arrays), np.geomspace(1e-3, 1, 41)
    unseen, *samples = ({"x": np.float32(normal(i, 1, 128, 41) * loudness)} for i in range(5))
    report = quantize(model, target, samples=samples)
    assert [layer.precision for layer in report.layers] == ["int8 dynamic"]
    assert products(target, unseen) == {"uint8 x int8"}
    for run in (in_octavo, in_peer):
        assert error(run(target, unseen), in_peer(model, unseen)) < 0.02
