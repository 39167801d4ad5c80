"""Quantizing and dequantizing, and the arithmetic that follows an integer product."""

from collections.abc import Callable

import numpy as np

from octavo.dtypes.elements import (
    FLOATS,
    INTEGERS,
    Array,
    Element,
    from_onnx,
    is_integer,
    name_of,
)
from octavo.errors import InvalidTypeError
from octavo.graph import expression
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim, Shape, Size, ceil_div, product
from octavo.graph.expression import Expr, apply, literal, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import working_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    along,
    count_to,
    require_dtype,
    require_shape,
    widen,
)
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import saturated
from octavo.ops.onnx.tensor.movement import reshaped, sliced

STORAGE = (INTEGERS | FLOATS) - WIDE_FLOATS - {"int64", "uint64"}
_SET_ASIDE = 2**28


def is_per_tensor(parameter: Value) -> bool:
    return product(parameter.shape) == 1


def _check_parameter(parameter: Value, shape: Shape, axis: int, block_size: int) -> None:
    require_at_most(0, block_size, f"block_size is {block_size}, but must not be negative")
    if is_per_tensor(parameter):
        return
    axis = normalize_axis(axis, len(shape))
    if block_size:
        blocks = (*shape[:axis], ceil_div(shape[axis], block_size), *shape[axis + 1 :])
        require_shape(parameter, blocks, "the scale or zero point")
    else:
        require_shape(parameter, shape[axis : axis + 1], "the scale or zero point")


def broadcastable(parameter: Value, shape: Shape, axis: int = 1, block_size: int = 0) -> Value:
    """Arrange a scale or zero point to broadcast against a tensor of this shape."""
    _check_parameter(parameter, shape, axis, block_size)
    if is_per_tensor(parameter):
        return reshaped(parameter, ())
    axis = normalize_axis(axis, len(shape))
    if not block_size:
        return along(parameter, axis, len(shape))
    blocks = op.Div(count_to(shape[axis], np.int64), block_size)
    return op.Gather(parameter, blocks, axis=axis)


def with_parameters(
    function: Callable[..., Expr],
    x: Value,
    scale: Value,
    zero_point: Value | None,
    axis: int,
    block_size: int,
) -> Value:
    """Compute `function(x, scale, zero_point)`. Whole blocks get an axis of their own."""
    parameters = [scale, zero_point] if zero_point else [scale]
    if block_size and not is_per_tensor(scale):
        axis = normalize_axis(axis, x.ndim)
        if x.shape[axis] % block_size == 0:
            before, after = (*x.shape[:axis], x.shape[axis] // block_size), x.shape[axis + 1 :]
            blocks = reshaped(x, (*before, block_size, *after))
            shaped = (
                reshaped(p, () if is_per_tensor(p) else (*before, 1, *after)) for p in parameters
            )
            return reshaped(compute(function, blocks, *shaped), x.shape)
    return compute(function, x, *(broadcastable(p, x.shape, axis, block_size) for p in parameters))


def stored(scaled: Expr, zero_point: Expr, *, saturate: bool = True) -> Expr:
    """Convert a quotient to the zero point's type, which is an integer or a narrow float."""
    if is_integer(zero_point.dtype):
        return expression.quantize(scaled, zero_point)
    shifted = scaled + zero_point.cast(scaled.dtype)
    return saturated(shifted, zero_point.dtype) if saturate else shifted.cast(zero_point.dtype)


def dequantized(x: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    """Return `(x - zero_point) * scale` in float32 or wider, with an exact difference."""
    if zero_point is not None:
        whole = np.int32 if x.dtype.itemsize < 4 else np.float64
        exact = whole if is_integer(x.dtype) else np.float32
        x = x.cast(exact) - zero_point.cast(exact)
    return x.cast(working_dtype(scale.dtype)) * widen(scale)


def _quantize_rule(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    **_: int,
) -> TensorType:
    _check_parameter(y_scale, x.shape, axis, block_size)
    dtype = from_onnx(output_dtype) if output_dtype else np.dtype(np.uint8)
    if y_zero_point:
        _check_parameter(y_zero_point, x.shape, axis, block_size)
        dtype = dtype if output_dtype else y_zero_point.dtype
        require_dtype(y_zero_point, dtype, "y_zero_point")
    if name_of(dtype) not in STORAGE:
        raise InvalidTypeError(f"there is no quantization to {dtype}")
    return TensorType(dtype, x.shape)


def _division_type(scale: Element, precision: int) -> Element:
    if precision:
        return from_onnx(precision)
    if name_of(scale) in WIDE_FLOATS:
        return scale
    return np.dtype(np.float64 if is_integer(scale) else np.float32)


@composite("QuantizeLinear", WIDE_FLOATS | {"int32"}, rule=_quantize_rule)
def quantize_linear(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = _quantize_rule(
        x, y_scale, y_zero_point, axis=axis, block_size=block_size, output_dtype=output_dtype
    ).dtype
    division = _division_type(y_scale.dtype, precision)

    def quantized(x: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
        quotient = (widen(x.cast(division)) / widen(scale.cast(division))).cast(division)
        zero_point = literal(0, dtype) if zero_point is None else zero_point
        return stored(widen(quotient), zero_point, saturate=bool(saturate))

    return with_parameters(quantized, x, y_scale, y_zero_point, axis, block_size)


def _dequantize_rule(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
) -> TensorType:
    _check_parameter(x_scale, x.shape, axis, block_size)
    if x_zero_point:
        _check_parameter(x_zero_point, x.shape, axis, block_size)
        require_dtype(x_zero_point, x.dtype, "x_zero_point")
    if name_of(x_scale.dtype) not in FLOATS:
        raise InvalidTypeError(f"x_scale is {x_scale.dtype}, but must be a float")
    return TensorType(from_onnx(output_dtype) if output_dtype else x_scale.dtype, x.shape)


@composite("DequantizeLinear", STORAGE, rule=_dequantize_rule)
def dequantize_linear(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = _dequantize_rule(
        x, x_scale, x_zero_point, axis=axis, block_size=block_size, output_dtype=output_dtype
    ).dtype
    if x_zero_point and x_zero_point.is_constant and not x_zero_point.constant.any():
        x_zero_point = None
    return with_parameters(
        lambda *operands: dequantized(*operands).cast(dtype),
        *(x, x_scale, x_zero_point, axis, block_size),
    )


@operator("octavo.ObserveRange", frozenset({"float32"}), rule=lambda x: TensorType(x.dtype, (2,)))
def observe_range(x: Array) -> Array:
    """How far the values reach above zero and below it, ignoring NaN."""
    ends = [np.fmax.reduce(x, axis=None, initial=0), np.fmin.reduce(x, axis=None, initial=0)]
    return np.abs(np.array(ends, x.dtype))


def dynamic_scale(above: Expr, below: Expr) -> Expr:
    return where(apply("equal", above + below, 0), 1, (above + below) / 255)


def dynamic_zero_point(below: Expr, scale: Expr) -> Expr:
    return expression.quantize(below / scale, literal(0, np.uint8))


@composite("DynamicQuantizeLinear", frozenset({"float32"}))
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    ends = call("octavo.ObserveRange", x)
    above, below = (reshaped(sliced(ends, 0, end, end + 1), ()) for end in (0, 1))
    scale = compute(dynamic_scale, above, below)
    zero_point = compute(dynamic_zero_point, below, scale)
    return op.QuantizeLinear(x, scale, zero_point), scale, zero_point


def _scaled_near_limit(acc: Expr, bias: Expr, multiplier: Expr) -> Expr:
    """Set part of a huge bias aside until the sum is a float. What is left lies between the same
    powers of two as the whole, so it rounds the same way unless the whole is beyond int32."""
    aside = where(bias >= 2**31 - _SET_ASIDE, literal(_SET_ASIDE, np.int32), 0)
    aside = where(bias <= _SET_ASIDE - 2**31, -_SET_ASIDE, aside)
    return ((acc + (bias - aside)).cast(np.float32) + aside.cast(np.float32)) * multiplier


def scaled_sum(acc: Value, bias: Value | None, multiplier: Value, depth: Size) -> Value:
    """Return `float32(acc + bias) * multiplier`, where `acc` sums `depth` products of bytes.

    `bias` and `multiplier` broadcast against `acc`. The addition never overflows.
    """
    if bias is None:
        return compute(lambda acc, multiplier: acc.cast(np.float32) * multiplier, acc, multiplier)
    reach = 2**31 if isinstance(depth, Dim) or not bias.is_constant else depth * 255 * 255
    fits = reach < 2**31 and np.abs(bias.constant.astype(np.int64)).max(initial=0) + reach < 2**31
    if not fits and reach < _SET_ASIDE:
        return compute(_scaled_near_limit, acc, bias, multiplier)
    exact = np.int32 if fits else np.float64

    def scaled(acc: Expr, bias: Expr, multiplier: Expr) -> Expr:
        return (acc.cast(exact) + bias.cast(exact)).cast(np.float32) * multiplier

    return compute(scaled, acc, bias, multiplier)
