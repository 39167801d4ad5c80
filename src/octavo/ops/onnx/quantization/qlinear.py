"""Products of quantized tensors: an exact integer product, and then one multiplier."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from octavo.dtypes.elements import FLOATS, is_integer
from octavo.graph.dims import Size, product
from octavo.graph.expression import quantize
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import BYTES, along, require_dtype, require_shape, scalar, widen
from octavo.ops.core.table import composite
from octavo.ops.core.windows import window_attributes
from octavo.ops.onnx.math.matmul import per_row, product_shape
from octavo.ops.onnx.quantization.linear import (
    STORAGE,
    broadcastable,
    dequantized,
    scaled_sum,
    stored,
)
from octavo.ops.onnx.tensor.movement import reshaped


def requantize(
    acc: Value,
    bias: Value | None,
    depth: Size,
    x_scale: Value,
    w_scale: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    """Quantize an integer product. The bias and the scales broadcast against it."""
    multiplier = compute(lambda x, w, y: widen(x) * widen(w) / widen(y), x_scale, w_scale, y_scale)
    # A sum and its bias are within 2**32.
    small = (
        acc.dtype == np.int32
        and multiplier.is_constant
        and (abs(multiplier.constant) <= 0.25).all()
    )
    convert = (
        partial(quantize, fits_int32=True) if small and is_integer(y_zero_point.dtype) else stored
    )
    return compute(convert, scaled_sum(acc, bias, multiplier, depth), y_zero_point)


@composite("QLinearConv", BYTES)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    acc = op.ConvInteger(x, w, x_zero_point, w_zero_point, **window_attributes(locals()))
    if b:
        require_dtype(b, np.int32, "B")
        require_shape(b, w.shape[:1], "B")
    return requantize(
        acc,
        b and along(b, 1, acc.ndim),
        product(w.shape[1:]),
        scalar(x_scale, "x_scale"),
        broadcastable(w_scale, acc.shape, axis=1),
        scalar(y_scale, "y_scale"),
        scalar(y_zero_point, "y_zero_point"),
    )


@composite("QLinearMatMul", BYTES | (STORAGE & FLOATS))
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    shape = product_shape(a.shape, b.shape)
    a = a if a.ndim > 1 else reshaped(a, (1, *a.shape))
    b = b if b.ndim > 1 else reshaped(b, (*b.shape, 1))
    if is_integer(a.dtype) and is_integer(b.dtype):
        acc = op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    else:
        one = np.float32(1)
        rows = compute(dequantized, a, one, per_row(a_zero_point))
        acc = op.MatMul(rows, compute(dequantized, b, one, b_zero_point))
    output = per_row(y_scale), per_row(y_zero_point)
    return reshaped(requantize(acc, None, a.shape[-1], per_row(a_scale), b_scale, *output), shape)
