"""Normalizations. Each brings its axes last and applies one expression over rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Element, from_onnx
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import Dim, product
from octavo.graph.expression import Expr, Operand, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice, working_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    along,
    expand,
    flatten_from,
    require_shape,
    require_stretches,
    transpose,
    widen,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.softmax import along_axis
from octavo.ops.onnx.tensor.movement import reshaped


class Moments(NamedTuple):
    """What a normalization knows about a row. Unless it centers the row, `deviation` is the row."""

    mean: Expr
    deviation: Expr
    variance: Expr

    def inverse_spread(self, epsilon: float) -> Expr:
        return 1 / apply("sqrt", self.variance + epsilon)

    def standardized(self, epsilon: float) -> Expr:
        return self.deviation * self.inverse_spread(epsilon)


def from_moments(
    function: Callable[..., Expr], rows: Value, *others: Value, center: bool = True
) -> Value:
    """Compute `function(moments, *others)` over the last axis of `rows`."""
    length, dtype = rows.shape[-1], working_dtype(rows.dtype)

    def with_moments(count: Operand, x: Expr, *rest: Expr) -> Expr:
        mean = apply("row_sum", widen(x)) / count
        deviation = widen(x) - mean if center else widen(x)
        variance = apply("row_sum", deviation * deviation) / count
        return function(Moments(mean, deviation, variance), *(e.cast(dtype) for e in rest))

    if isinstance(length, Dim):
        return compute(with_moments, cast_to(as_value(length), dtype), rows, *others)
    return compute(lambda *operands: with_moments(length, *operands), rows, *others)


def normalize(
    x: Value,
    scale: Value,
    bias: Value | None,
    epsilon: float,
    *,
    axis: int = -1,
    center: bool = True,
    dtype: Element | None = None,
) -> Value:
    """Standardize `x` over the axes from `axis` on, then scale and shift it."""
    axis = normalize_axis(axis, x.ndim)
    result_type = x.dtype if dtype is None else dtype

    def as_rows(parameter: Value) -> Value:
        require_stretches(parameter, x.shape, "the scale or bias")
        if axis == x.ndim - 1:
            return parameter
        leading = parameter.shape[: axis - x.ndim]
        return flatten_from(expand(parameter, (*leading, *x.shape[axis:])), len(leading))

    def affine(moments: Moments, scale: Expr, bias: Expr | None = None) -> Expr:
        y = moments.standardized(epsilon) * scale
        return (y if bias is None else y + bias).cast(result_type)

    parameters = map(as_rows, filter(None, (scale, bias)))
    y = from_moments(affine, flatten_from(x, axis), *parameters, center=center)
    return reshaped(y, x.shape)


def statistics(
    x: Value, epsilon: float, dtype: Any, *, axis: int = -1, center: bool = True
) -> tuple[Value, Value]:
    """Return the mean and the inverse standard deviation that `normalize` uses."""
    axis = normalize_axis(axis, x.ndim)
    rows, shape = flatten_from(x, axis), (*x.shape[:axis], *[1] * (x.ndim - axis))
    mean = from_moments(lambda m: m.mean.cast(dtype), rows)
    inverse = from_moments(lambda m: m.inverse_spread(epsilon).cast(dtype), rows, center=center)
    return reshaped(mean, shape), reshaped(inverse, shape)


def _stashed(x: Value, stash_type: int) -> Value:
    """`stash_type` is the least precision to compute in, and only float64 is more than usual."""
    return cast_to(x, np.float64) if from_onnx(stash_type) == np.float64 else x


@composite("LayerNormalization", WIDE_FLOATS)
def layer_normalization(
    x: Value,
    scale: Value,
    b: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    y = normalize(_stashed(x, stash_type), scale, b, epsilon, axis=axis, dtype=x.dtype)
    return (y, *statistics(x, epsilon, from_onnx(stash_type), axis=axis)) if outputs > 1 else (y,)


@composite("RMSNormalization", WIDE_FLOATS)
@composite("SimplifiedLayerNormalization", WIDE_FLOATS)
def rms_normalization(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    x = _stashed(x, stash_type)
    y = normalize(x, scale, None, epsilon, axis=axis, center=False, dtype=scale.dtype)
    if outputs == 1:
        return (y,)
    return y, statistics(x, epsilon, from_onnx(stash_type), axis=axis, center=False)[1]


def _per_channel(x: Value, **parameters: Value) -> list[Value]:
    require_at_most(2, x.ndim, f"the input has shape {list(x.shape)}, with no channel axis")
    for name, parameter in parameters.items():
        require_shape(parameter, x.shape[1:2], name)
    return [along(parameter, 1, x.ndim) for parameter in parameters.values()]


@composite("InstanceNormalization", WIDE_FLOATS)
def instance_normalization(x: Value, scale: Value, b: Value, *, epsilon: float = 1e-5) -> Value:
    rows = flatten_from(x, 2)
    scale, b = _per_channel(rows, scale=scale, B=b)
    return reshaped(normalize(rows, scale, b, epsilon), x.shape)


@composite("GroupNormalization", WIDE_FLOATS)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    parameters = _per_channel(x, scale=scale, bias=bias)
    problem = f"{x.shape[1]} channels do not make {num_groups} equal groups"
    length = equal_share(x.shape[1], num_groups, problem) * product(x.shape[2:])
    rows = reshaped(_stashed(x, stash_type), (x.shape[0], num_groups, length))
    y = reshaped(from_moments(lambda m: m.standardized(epsilon), rows), x.shape)
    return compute(
        lambda y, scale, bias: (y * scale.cast(y.dtype) + bias.cast(y.dtype)).cast(x.dtype),
        y,
        *parameters,
    )


@composite("BatchNormalization", WIDE_FLOATS)
def batch_normalization(
    x: Value,
    scale: Value,
    b: Value,
    input_mean: Value,
    input_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    data = x if x.ndim > 1 else reshaped(x, (*x.shape, 1))
    dtype = working_dtype(x.dtype)
    mean, variance, running = input_mean, input_var, []
    if training_mode:
        rows = flatten_from(transpose(data, (1, 0, *range(2, data.ndim))), 1)
        mean = reshaped(from_moments(lambda m: m.mean, rows), rows.shape[:1])
        variance = reshaped(from_moments(lambda m: m.variance, rows), rows.shape[:1])

        def blend(old: Expr, new: Expr) -> Expr:
            return (old.cast(dtype) * momentum + new * (1 - momentum)).cast(old.dtype)

        running = [compute(blend, input_mean, mean), compute(blend, input_var, variance)]
    scale, b, mean, variance = (
        cast_to(parameter, dtype)
        for parameter in _per_channel(data, scale=scale, B=b, mean=mean, variance=variance)
    )
    factor = compute(lambda scale, v: scale / apply("sqrt", v + epsilon), scale, variance)
    y = compute(lambda x, m, f, b: ((widen(x) - m) * f + b).cast(x.dtype), data, mean, factor, b)
    return (reshaped(y, x.shape), *running)


@composite("MeanVarianceNormalization", WIDE_FLOATS)
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    reduced = sorted({normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)})
    order = [axis for axis in range(x.ndim) if axis not in reduced] + reduced
    moved = transpose(x, order)
    y = from_moments(
        lambda m: (m.deviation / (apply("sqrt", m.variance) + epsilon)).cast(x.dtype),
        flatten_from(moved, x.ndim - len(reduced)),
    )
    return transpose(reshaped(y, moved.shape), [order.index(axis) for axis in range(x.ndim)])


@composite("LpNormalization", WIDE_FLOATS)
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    check_choice("p", p, (1, 2))

    def unit(x: Expr) -> Expr:
        total = apply("row_sum", apply("abs", x) if p == 1 else x * x)
        norm = total if p == 1 else apply("sqrt", total)
        return where(apply("equal", norm, 0), 0, x / norm)

    return along_axis(unit, x, axis)


@composite("LRN", WIDE_FLOATS)
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = widen_value(x)
    squares = reshaped(op.Mul(wide, wide), (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = [(size - 1) // 2, 0, size // 2, 0]
    means = op.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)

    def damped(x: Expr, mean: Expr) -> Expr:
        return x * apply("exp", apply("log", mean * alpha + bias) * -beta)

    return cast_to(compute(damped, wide, reshaped(means, x.shape)), x.dtype)
