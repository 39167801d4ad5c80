import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.peer import Draw, Free, check

from octavo.dtypes.elements import element, integer_limits
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.ops.core.build import evaluate
from octavo.ops.onnx.rare.gguf import FORMATS

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16)]


@pytest.mark.parametrize("name", INTEGERS)
def test_quantizing_rounds_to_even_and_saturates(name):
    dtype = element(name)
    low, high = integer_limits(dtype)
    x = np.array([-1, 1, -3, np.inf, -np.inf, 1e30, np.nan], np.float32)
    expected = np.array([1, 1, max(low, -1), high, low, high, low]).astype(dtype)
    check("QuantizeLinear", Free(x, "n"), np.float32(2), np.ones((), dtype), expected=[expected])


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize(("axis", "block"), [(0, 0), (-1, 0), (0, 3), (1, 4), (1, 3), (1, 16)])
def test_axes_and_blocks(name, axis, block):
    draw, dtype, shape = Draw(), element(name), [6, 8]
    low, high = integer_limits(dtype)
    x = draw.floats(*shape)
    size, shape[axis] = shape[axis], -(-shape[axis] // (block or 1))
    shape = shape if block else [size]
    scale, zero = draw.scales(*shape), draw.integers(low, high + 1, *shape)

    def spread(parameter):
        if block:
            return parameter.repeat(block, axis)[:6, :8]
        return parameter if axis else parameter[:, None]

    steps = (np.rint(x / spread(scale)) + spread(zero)).clip(low, high)
    restored = ((steps - spread(zero)) * spread(scale)).astype(np.float32)
    stored, options = steps.astype(dtype), {"axis": axis, "block_size": block, "tolerance": 0}
    check("QuantizeLinear", Free(x), scale, zero.astype(dtype), expected=[stored], **options)
    check(
        "DequantizeLinear", Free(stored), scale, zero.astype(dtype), expected=[restored], **options
    )


def test_the_scale_decides_the_precision_of_the_division():
    x, scale = np.array([2.5004], np.float32), np.float16(1)
    assert evaluate("QuantizeLinear", [x, scale], {})[0] == 2
    assert evaluate("QuantizeLinear", [x, scale], {"precision": 1})[0] == 3


def test_float8_saturates_only_if_asked():
    inputs = [np.array([1e6], np.float32), np.float32(1), np.zeros((), ml_dtypes.float8_e5m2)]
    assert evaluate("QuantizeLinear", inputs, {})[0] == 57344
    assert np.isinf(evaluate("QuantizeLinear", inputs, {"saturate": 0})[0])


def test_an_int32_difference_is_exact():
    x, zero = np.array([2**31 - 1, -(2**31)], np.int32), np.int32(2**31 - 2)
    (y,) = evaluate("DequantizeLinear", [x, np.float32(1), zero], {})
    assert y.tolist() == [1, -(2**32)]


def test_parameters_that_do_not_fit_are_refused():
    x = np.zeros((2, 3), np.uint8)
    with pytest.raises(InvalidValueError, match="scale or zero point has shape"):
        evaluate("DequantizeLinear", [x, np.ones(2, np.float32)], {})
    with pytest.raises(InvalidTypeError, match="x_zero_point is int8"):
        evaluate("DequantizeLinear", [x, np.float32(1), np.int8(1)], {})


@pytest.mark.parametrize("shift", [0, 9, -9])
def test_dynamic_quantization(shift):
    check("DynamicQuantizeLinear", Free(Draw().floats(7, 9) + shift, "n"), outputs=3, tolerance=0)


@pytest.mark.parametrize("x", [[], [0, 0], [np.nan, 0]])
def test_an_empty_range_has_a_scale_of_one(x):
    y, scale, zero_point = evaluate("DynamicQuantizeLinear", [np.array(x, np.float32)], {}, 3)
    assert (y.any(), scale, zero_point) == (False, 1, 0)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks_decode_as_in_the_reference(name):
    elements, size, _ = FORMATS[name]
    x, attributes = Draw().bytes(64 * size), {"format": name, "shape": [32, 2 * elements]}
    node = helper.make_node("DequantizePacked", ["x"], ["y"], output_dtype=1, **attributes)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(node).run(None, {"x": x})
    check("DequantizePacked", Free(x), expected=expected, tolerance=0, **attributes)
