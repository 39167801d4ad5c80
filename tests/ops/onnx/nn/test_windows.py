import numpy as np
import pytest
from support.onnx_text import parse
from support.peer import Draw, Free, check, expansion

from octavo import InferenceSession
from octavo.errors import InvalidValueError
from octavo.graph.nodes import constant
from octavo.ops.core.build import call, evaluate, op
from octavo.ops.onnx.quantization.linear import scaled_sum

WINDOWS = [
    ((9,), (3,), {"strides": [2], "pads": [2, 1]}),
    ((7, 8), (3, 2), {"dilations": [2, 3], "pads": [1, 0, 2, 1]}),
    ((7, 8), (3, 3), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
    ((7, 8), (4, 3), {"strides": [1, 2], "auto_pad": "SAME_LOWER"}),
    ((4, 5, 6), (2, 3, 1), {"strides": [1, 2, 2], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize(("spatial", "kernel", "window"), WINDOWS)
def test_convolutions(spatial, kernel, window, group):
    draw, window = Draw(), {**window, "group": group}
    x, w = (2, 4, *spatial), (8, 4 // group, *kernel)
    check("Conv", Free(draw.floats(*x), "n _ h"), draw.floats(*w), draw.floats(8), **window)
    x, w, zero = Free(draw.bytes(*x), "n _ h"), draw.bytes(*w), np.uint8(120)
    check("ConvInteger", x, w, zero, np.uint8(131), **window)
    scales, bias = (draw.scales(), draw.scales(8), np.float32(0.3)), draw.integers(-999, 999, 8)
    check("QLinearConv", x, scales[0], zero, w, scales[1], zero, scales[2], zero, bias, **window)


def test_convolution_in_several_bands_of_rows():
    draw = Draw()
    check("Conv", Free(draw.floats(1, 8, 200, 200)), draw.floats(2, 8, 3, 3), tolerance=1e-4)


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize(
    ("spatial", "kernel", "window"),
    [
        ((5,), (16,), {"strides": [8], "pads": [4, 4]}),
        ((5,), (2,), {"strides": [3], "output_padding": [2]}),
        ((9,), (3,), {"strides": [2], "pads": [7, 6]}),
        ((4, 5), (3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 2], "output_padding": [1, 0]}),
        ((4, 5), (3, 4), {"strides": [2, 3], "dilations": [3, 2]}),
        ((4, 5), (3, 2), {"strides": [1, 2], "dilations": [2, 4]}),
        ((4, 5), (3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((4, 5), (3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((2, 3, 4), (2, 2, 3), {"strides": [2, 2, 1]}),
    ],
)
def test_conv_transpose(spatial, kernel, window, group):
    draw = Draw()
    x = Free(draw.floats(2, 4, *spatial), "n _ h")
    check(
        "ConvTranspose",
        x,
        draw.floats(4, 3, *kernel),
        draw.floats(3 * group),
        group=group,
        **window,
    )


@pytest.mark.parametrize("parameters", [(), (3,)])
def test_conv_transpose_keeps_its_weights_quantized(parameters):
    draw, window = Draw(), {"strides": [2, 2], "group": 2}
    x = draw.floats(1, 4, 3, 3)
    w = op.DequantizeLinear(
        draw.bytes(4, 3, 3, 3), draw.scales(*parameters), draw.bytes(*parameters)
    )
    b = op.DequantizeLinear(draw.integers(-99, 99, 6), draw.scales(6), axis=0)
    y = call("ConvTranspose", x, w, b, **window)
    check("ConvTranspose", Free(x), w.constant, b.constant, expected=[y.constant], **window)
    while y.producer.op != "Conv":
        y = y.producer.inputs[0]
    assert [value.producer.op for value in y.producer.inputs[1:]] == ["DequantizeLinear"] * 2


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(("spatial", "kernel", "window"), WINDOWS[:4])
def test_pooling(spatial, kernel, window, ceil_mode):
    draw, window = Draw(), {**window, "kernel_shape": kernel, "ceil_mode": ceil_mode}
    x = Free(draw.floats(2, 3, *spatial), "n _ h")
    check("MaxPool", Free(draw.integers(-128, 0, 2, 3, *spatial, dtype=np.int8)), **window)
    check("LpPool", x, p=3, **window)
    for flag in (0, 1):
        check("MaxPool", x, outputs=2, storage_order=flag, **window)
    check("AveragePool", x, **window)
    if not ceil_mode or max(window.get("dilations", [1])) == 1:
        check("AveragePool", x, count_include_pad=1, **window)


def test_a_dilated_average_that_includes_padding_divides_by_the_whole_kernel():
    x, expected = Free(np.ones((1, 1, 4), np.float32), "n _ w"), np.float32([[[1, 0.5]]])
    window = {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1}
    check("AveragePool", x, count_include_pad=1, expected=[expected], **window)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("pad", "expected"), [(0, [1, 1, 1]), (1, [2 / 3, 1, 1, 1 / 2])])
def test_an_average_does_not_count_what_ceil_mode_reaches_past_the_padding(pad, expected, fuse):
    model = parse(f"""g (float[1, 1, W] x) => (y) {{
        y = AveragePool<kernel_shape = [3], strides = [2], pads = [{pad}, {pad}], ceil_mode = 1,
            count_include_pad = 1>(x)
    }}""")
    (y,) = InferenceSession(model, fuse=fuse).run(None, {"x": np.ones((1, 1, 6), np.float32)})
    np.testing.assert_allclose(y, [[expected]], 1e-6)


@pytest.mark.parametrize("name", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(name):
    x = Draw().floats(2, 3, 4, 5)
    reduce = {"A": np.mean, "M": np.max, "L": np.linalg.norm}[name[6]]
    check(name, Free(x, "n _ h w"), expected=[reduce(x, axis=(2, 3), keepdims=True)])


def test_a_kernel_that_does_not_fit_is_refused():
    with pytest.raises(InvalidValueError, match="does not fit"):
        evaluate("Conv", [np.ones((1, 1, 2), np.float32), np.ones((1, 1, 3), np.float32)], {})


@pytest.mark.parametrize("bias", [5, 2**31 - 1])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_never_overflows_the_sum(bias, sign):
    values = (constant(np.int32(sign * 65025)), constant(np.int32(sign * bias)))
    y = scaled_sum(*values, constant(np.float32(0.5)), depth=1)
    assert y.constant == np.float32(sign * (65025 + bias)) / 2


def test_qlinear_matmul():
    draw = Draw()
    a, b = (Free(draw.bytes(2, 5, 9), "n m"), draw.scales(), draw.bytes()), draw.bytes(9, 4)
    inputs = *a, b, draw.scales(4), draw.bytes(4), np.float32(0.2), np.uint8(100)
    check("QLinearMatMul", *inputs)
    assert expansion("QLinearMatMul", inputs, {}) == ["MatMulInteger", "octavo.Map", "octavo.Map"]


def test_a_transposed_convolution_to_a_fixed_shape_takes_a_symbolic_one():
    text = """g (float[N, 2, W] x) => (y) {
        y = ConvTranspose<output_shape = [10], strides = [2]>(x, w)
    }"""
    x, w = Draw().floats(1, 2, 4), Draw(1).floats(2, 3, 3)
    (y,) = InferenceSession(parse(text, w=w)).run(None, {"x": x})
    check("ConvTranspose", x, w, output_shape=[10], strides=[2], expected=[y])
