"""Convolution of any rank, in floats and in integers."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from octavo.dtypes.elements import Array
from octavo.graph.assumptions import equal_share, require_equal
from octavo.graph.dims import Shape
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.operands import widened
from octavo.ops.core.shorthand import (
    BYTES,
    WIDE_FLOATS,
    constants,
    require_dtype,
    require_rank,
    require_shape,
    require_stretches,
)
from octavo.ops.core.table import Trait, operator
from octavo.ops.core.windows import window_attributes, window_of
from octavo.ops.onnx.math.matmul import centered, exact_product, require_bytes

# im2col copies about this many elements at a time.
PATCH_ELEMENTS = 1 << 21


def _output_shape(x: Value, w: Value, attributes: Mapping[str, Any]) -> Shape:
    require_rank(w, x.ndim, "W")
    window = window_of(x.shape[2:], w.shape[2:], attributes)
    group = attributes["group"]
    problem = f"weights {list(w.shape)} in {group} groups do not suit an input {list(x.shape)}"
    equal_share(w.shape[0], group, problem)
    require_equal(x.shape[1], w.shape[1] * group, problem)
    return (x.shape[0], w.shape[0], *window.output)


def _correlate(
    x: Array, w: Array, y: Array, multiply: Callable[..., Array], attributes: Mapping[str, Any]
) -> Array:
    """Fill `y` with the products of each group's filters and patches."""
    window = window_of(x.shape[2:], w.shape[2:], attributes)
    group, rank = attributes["group"], x.ndim - 2
    pads = [
        (index(a), index(b)) for a, b in zip(window.pads_before, window.pads_after, strict=True)
    ]
    depth = math.prod(w.shape[1:])
    filters = w.reshape(group, len(w) // group, depth)
    steps = [slice(None, None, step) for step in (*window.strides, *window.dilations)]
    rows = max(1, PATCH_ELEMENTS // max(1, group * depth * math.prod(y.shape[3:])))
    spatial = tuple(range(1, rank + 1))
    for image, result in zip(x, y, strict=True):
        padded = np.pad(image, [(0, 0), *pads])
        patches = sliding_window_view(padded, window.extents, spatial)[:, *steps]
        patches = np.moveaxis(patches, spatial, range(-rank, 0))
        for first in range(0, y.shape[2], rows):
            part = result[:, first : first + rows]
            columns = patches[:, *[slice(None)] * rank, first : first + rows]
            columns = columns.reshape(group, depth, math.prod(part.shape[1:]))
            part[...] = multiply(filters, columns).reshape(part.shape)
    return y


def conv_rule(x: Value, w: Value, b: Value | None = None, **attributes: Any) -> TensorType:
    shape = _output_shape(x, w, attributes)
    require_dtype(w, x.dtype, "W")
    if b:
        require_dtype(b, x.dtype, "B")
        require_shape(b, shape[1:2], "B")
    return TensorType(x.dtype, shape)


@operator("Conv", WIDE_FLOATS, rule=conv_rule, traits=Trait.CONVOLUTION)
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    attributes = window_attributes(locals())
    shape = conv_rule(*constants(x, w, b), **attributes).shape
    wide = widened(x)
    y = _correlate(wide, widened(w), np.empty(shape, wide.dtype), np.matmul, attributes)
    if b is not None:
        y += widened(b).reshape(-1, *[1] * (x.ndim - 2))
    return y.astype(x.dtype, copy=False)


def _conv_integer_rule(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> TensorType:
    require_bytes(x, x_zero_point, "x")
    require_bytes(w, w_zero_point, "w")
    shape = _output_shape(x, w, attributes)
    if x_zero_point:
        require_stretches(x_zero_point, (1,), "x_zero_point")
    if w_zero_point:
        require_stretches(w_zero_point, w.shape[:1], "w_zero_point")
    return TensorType(np.dtype(np.int32), shape)


@operator("ConvInteger", BYTES, rule=_conv_integer_rule, traits=Trait.CONVOLUTION)
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    attributes = window_attributes(locals())
    shape = _conv_integer_rule(*constants(x, w, x_zero_point, w_zero_point), **attributes).shape
    if w_zero_point is not None:
        w_zero_point = w_zero_point.reshape(-1, *[1] * (w.ndim - 1))
    x, w = centered(x, x_zero_point), centered(w, w_zero_point)
    return _correlate(x, w, np.empty(shape, np.int32), exact_product, attributes)
