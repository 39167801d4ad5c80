"""Pooling. A window is a box, so each definition reduces one axis at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.graph.primitives import extremes
from octavo.ops.core.build import call, op
from octavo.ops.core.operands import widened
from octavo.ops.core.shorthand import BYTES, WIDE_FLOATS, widen_value
from octavo.ops.core.table import Trait, composite, operator
from octavo.ops.core.windows import Window, window_attributes, window_of
from octavo.ops.onnx.math.casting import cast_to


def _pool_rule(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    window = window_of(x.shape[2:], attributes["kernel_shape"], attributes)
    shape = (*x.shape[:2], *window.output)
    return TensorType(x.dtype, shape), TensorType(np.dtype(np.int64), shape)


def _pooled_like(x: Array, window: Window, axis: int, fill: float) -> Array:
    shape = list(x.shape)
    shape[axis + 2] = index(window.output[axis])
    return np.full(shape, fill, x.dtype)


def _at(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * (axis + 2), part)


def reduce_windows(x: Array, window: Window, ufunc: np.ufunc, identity: float) -> Array:
    for axis, size in enumerate(x.shape[2:]):
        y = _pooled_like(x, window, axis, identity)
        for _, outputs, inputs in window.taps(axis, size):
            part = y[_at(axis, outputs)]
            ufunc(part, x[_at(axis, inputs)], out=part)
        x = y
    return x


def _first_maxima(x: Array, window: Window, positions: Array) -> Array:
    """Return the position of each window's first maximum, or -1 if it covers only padding."""
    for axis in reversed(range(x.ndim - 2)):
        best, found = _pooled_like(x, window, axis, 0), _pooled_like(positions, window, axis, -1)
        for _, outputs, inputs in window.taps(axis, x.shape[axis + 2]):
            here, there = _at(axis, outputs), _at(axis, inputs)
            better = (found[here] < 0) | ~((x[there] <= best[here]) | np.isnan(best[here]))
            np.copyto(best[here], x[there], where=better)
            np.copyto(found[here], positions[there], where=better)
        x, positions = best, found
    return positions


@operator("MaxPool", WIDE_FLOATS | BYTES, rule=_pool_rule, traits=Trait.POOL)
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    outputs: int = 1,
) -> tuple[Array, ...]:
    window = window_of(x.shape[2:], kernel_shape, window_attributes(locals()))
    wide = widened(x)
    y = reduce_windows(wide, window, np.maximum, extremes(x.dtype)[0]).astype(x.dtype, copy=False)
    if outputs == 1:
        return (y,)
    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    positions = np.arange(x.size, dtype=np.int64).reshape([x.shape[axis] for axis in order])
    return y, _first_maxima(wide, window, positions.transpose(order))


Margins = tuple[tuple[int, int], ...]


def counted_padding(window: Window, attributes: Mapping[str, Any]) -> Margins | None:
    """Return the padding before and after each axis that an average counts, or None for all of it.

    `ceil_mode` lets a window reach past the pads. PyTorch, whose exports use this, and ONNX Runtime
    leave that part out. PyTorch has no dilated averages, and for those ONNX's test case counts it.
    """
    if not attributes["count_include_pad"]:
        return ((0, 0),) * len(window.kernel)
    if (
        attributes["ceil_mode"]
        and attributes["auto_pad"] == "NOTSET"
        and max(window.dilations) == 1
    ):
        return tuple(
            zip(map(index, window.pads_before), map(index, window.pads_after), strict=True)
        )
    return None


def _divisors(window: Window, spatial: Sequence[int], counted: Margins | None) -> Array:
    if counted is None:
        return np.array(math.prod(window.kernel))
    rest = (pad - before for pad, (before, _) in zip(window.pads_before, counted, strict=True))
    window = replace(window, pads_before=tuple(rest))
    divisors = np.ones((), np.int64)
    for axis, size in enumerate(spatial):
        counts = np.zeros(index(window.output[axis]), np.int64)
        for _, outputs, _ in window.taps(axis, size + sum(counted[axis])):
            counts[outputs] += 1
        divisors = np.multiply.outer(divisors, counts)
    return divisors


@operator("AveragePool", WIDE_FLOATS, rule=_pool_rule, traits=Trait.POOL)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = window_of(x.shape[2:], kernel_shape, window_attributes(locals()))
    sums = reduce_windows(widened(x), window, np.add, 0)
    divisors = np.maximum(_divisors(window, x.shape[2:], counted_padding(window, locals())), 1)
    return (sums / divisors.astype(sums.dtype)).astype(x.dtype, copy=False)


@operator("LpPool", WIDE_FLOATS, rule=_pool_rule)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: float = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = window_of(x.shape[2:], kernel_shape, window_attributes(locals()))
    sums = reduce_windows(np.abs(widened(x)) ** p, window, np.add, 0)
    return (sums ** (1 / p)).astype(x.dtype, copy=False)


def _over_space(reduction: str, x: Value) -> Value:
    return call(reduction, x, list(range(2, x.ndim)), keepdims=1, noop_with_empty_axes=1)


@composite("GlobalAveragePool", WIDE_FLOATS)
def global_average_pool(x: Value) -> Value:
    return _over_space("ReduceMean", x)


@composite("GlobalMaxPool", WIDE_FLOATS)
def global_max_pool(x: Value) -> Value:
    return _over_space("ReduceMax", x)


@composite("GlobalLpPool", WIDE_FLOATS)
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    powers = op.Pow(op.Abs(widen_value(x)), np.float32(p))
    return cast_to(op.Pow(_over_space("ReduceSum", powers), np.float64(1 / p)), x.dtype)
