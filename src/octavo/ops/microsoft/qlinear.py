"""Quantized products, and the QLinear operators that dequantize, compute and quantize."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from octavo.dtypes.elements import to_onnx
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import (
    BYTES,
    WIDE_FLOATS,
    flatten_from,
    move_axis,
    require_dtype,
    require_rank,
    require_stretches,
    scalar,
    widen,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.core.windows import window_attributes
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import oriented
from octavo.ops.onnx.quantization.linear import STORAGE, broadcastable, scaled_sum
from octavo.ops.onnx.quantization.qlinear import requantize
from octavo.ops.onnx.tensor.movement import reshaped


@composite("com.microsoft.QuantizeLinear", WIDE_FLOATS)
def quantize_linear(
    x: Value, y_scale: Value, y_zero_point: Value | None = None, *, axis: int = 1
) -> Value:
    return op.QuantizeLinear(x, y_scale, y_zero_point, axis=axis)


@composite("com.microsoft.DequantizeLinear", STORAGE)
def dequantize_linear(
    x: Value, x_scale: Value, x_zero_point: Value | None = None, *, axis: int = 1
) -> Value:
    return op.DequantizeLinear(x, x_scale, x_zero_point, axis=axis)


@composite("com.microsoft.MatMulIntegerToFloat", BYTES)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    acc = op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    require_stretches(a_scale, acc.shape, "a_scale")
    require_stretches(b_scale, acc.shape, "b_scale")
    multiplier = compute(lambda a, b: widen(a) * widen(b), a_scale, b_scale)
    y = scaled_sum(acc, None, multiplier, a.shape[-1])
    return cast_to(op.Add(y, widen_value(bias)) if bias else y, a_scale.dtype)


@composite("com.microsoft.DynamicQuantizeMatMul", WIDE_FLOATS)
def dynamic_quantize_matmul(
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    steps, scale, zero_point = op.DynamicQuantizeLinear(cast_to(a, np.float32), outputs=3)
    y = matmul_integer_to_float(steps, b, scale, b_scale, zero_point, b_zero_point, bias)
    return cast_to(y, a.dtype)


@composite("com.microsoft.QGemm", BYTES)
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require_rank(a, 2, "A")
    require_rank(b, 2, "B")
    a, b = oriented(a, transA), oriented(b, transB)
    acc = op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    if c:
        require_dtype(c, np.int32, "C")
        require_stretches(c, acc.shape, "C")
    a_scale, b_scale = scalar(a_scale, "a_scale"), broadcastable(b_scale, acc.shape, axis=1)
    a_scale = a_scale if alpha == 1 else compute(lambda scale: scale * alpha, a_scale)
    if y_scale and y_zero_point:
        output = scalar(y_scale, "y_scale"), scalar(y_zero_point, "y_zero_point")
        return requantize(acc, c, a.shape[1], a_scale, b_scale, *output)
    if y_scale or y_zero_point:
        raise InvalidValueError("y_scale and y_zero_point must be given together")
    return scaled_sum(acc, c, op.Mul(a_scale, b_scale), a.shape[1])


def _channels_first(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


@composite("com.microsoft.QLinearConv", BYTES)
def qlinear_conv(
    x: Value,
    *parameters: Value | None,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    attributes = window_attributes(locals())
    return _channels_first(lambda x: op.QLinearConv(x, *parameters, **attributes), x, channels_last)


@composite("com.microsoft.NhwcMaxPool", BYTES)
def channels_last_max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    return _channels_first(partial(op.MaxPool, **window_attributes(locals())), x, channels_last=1)


def _in_floats(
    function: Callable[..., Value],
    inputs: Sequence[Value | None],
    y_scale: Value,
    y_zero_point: Value | None,
) -> Value:
    """Apply a float operator. `inputs` are a tensor, its scale and its zero point, in turn."""
    floats = [op.DequantizeLinear(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    like = y_zero_point or next(filter(None, inputs))
    y = function(*floats)
    return op.QuantizeLinear(
        y, y_scale, y_zero_point, output_dtype=0 if y_zero_point else to_onnx(like.dtype)
    )


def _declare_binary(name: str, function: Callable[..., Value]) -> None:
    @composite(f"com.microsoft.{name}", BYTES)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        c_scale: Value,
        c_zero_point: Value | None = None,
    ) -> Value:
        inputs = a, a_scale, a_zero_point, b, b_scale, b_zero_point
        return _in_floats(function, inputs, c_scale, c_zero_point)


_declare_binary("QLinearAdd", op.Add)
_declare_binary("QLinearMul", op.Mul)


@composite("com.microsoft.QLinearSigmoid", BYTES)
def qlinear_sigmoid(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
) -> Value:
    return _in_floats(op.Sigmoid, (x, x_scale, x_zero_point), y_scale, y_zero_point)


@composite("com.microsoft.QLinearLeakyRelu", BYTES)
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    leaky = partial(op.LeakyRelu, alpha=alpha)
    return _in_floats(leaky, (x, x_scale, x_zero_point), y_scale, y_zero_point)


@composite("com.microsoft.QLinearSoftmax", BYTES)
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """Before opset 13, a softmax covered all the axes from `axis` on."""
    axis = normalize_axis(axis, x.ndim)
    rows = x if opset >= 13 else flatten_from(x, axis)
    softmax = partial(op.Softmax, axis=axis)
    y = _in_floats(softmax, (rows, x_scale, x_zero_point), y_scale, y_zero_point)
    return reshaped(y, x.shape)


@composite("com.microsoft.QLinearConcat", WIDE_FLOATS)
def qlinear_concat(y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    """Each part is requantized first, so that bytes are joined instead of floats."""
    parts = (
        _in_floats(lambda x: x, inputs[i : i + 3], y_scale, y_zero_point)
        for i in range(0, len(inputs), 3)
    )
    return op.Concat(*parts, axis=axis)


@composite("com.microsoft.QLinearWhere", frozenset({"bool"}))
def qlinear_where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    inputs = x, x_scale, x_zero_point, y, y_scale, y_zero_point
    return _in_floats(partial(op.Where, condition), inputs, z_scale, z_zero_point)


@composite("com.microsoft.QLinearGlobalAveragePool", BYTES)
def qlinear_global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    channels_last: int = 0,
) -> Value:
    def pooled(x: Value) -> Value:
        return _in_floats(op.GlobalAveragePool, (x, x_scale, x_zero_point), y_scale, y_zero_point)

    return _channels_first(pooled, x, channels_last)


@composite("com.microsoft.QLinearAveragePool", BYTES)
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    attributes = window_attributes(locals())
    average = partial(op.AveragePool, count_include_pad=count_include_pad, **attributes)

    def pooled(x: Value) -> Value:
        return _in_floats(average, (x, x_scale, x_zero_point), y_scale, y_zero_point)

    return _channels_first(pooled, x, channels_last)
