"""Operators that ONNX Runtime had before ONNX did, as their standard successors."""

from collections.abc import Sequence

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import product
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import evaluate, op
from octavo.ops.core.operands import ARITHMETIC, check_choice, single_size
from octavo.ops.core.shorthand import WIDE_FLOATS, along, move_axis, require_rank, scalar
from octavo.ops.core.table import composite
from octavo.ops.core.windows import window_attributes
from octavo.ops.onnx.tensor.movement import reshaped


@composite("com.microsoft.GridSample", WIDE_FLOATS)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Value:
    check_choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    mode = mode.removeprefix("bi")
    return op.GridSample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@composite("com.microsoft.Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return op.Trilu(x, k, upper=upper)


@composite("com.microsoft.GatherND")
def gather_nd(data: Value, indices: Value) -> Value:
    return op.GatherND(data, indices)


@composite("com.microsoft.Pad")
def pad(data: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    amounts = reshaped(pads, (product(pads.shape),))
    return op.Pad(data, amounts, value and scalar(value, "value"), mode=mode)


def _range_of_arrays(start: Array, limit: Array, delta: Array | None = None) -> Array:
    step = np.ones((), start.dtype) if delta is None else delta
    return evaluate("Range", [start, limit, step], {})[0]


@composite("com.microsoft.Range", ARITHMETIC, prepared=lambda _: _range_of_arrays)
def arange(start: Value, limit: Value, delta: Value | None = None) -> Value:
    step = scalar(delta, "delta") if delta else np.ones((), start.dtype)
    return op.Range(scalar(start, "start"), scalar(limit, "limit"), step)


@composite("com.microsoft.ExpandDims")
def expand_dims(x: Value, axis: Value) -> Value:
    return op.Unsqueeze(x, [single_size(axis, "axis")])


@composite("com.microsoft.Unique")
def unique(x: Value) -> tuple[Value, Value, Value]:
    require_rank(x, 1, "the input")
    values, _, inverse, counts = op.Unique(x, sorted=0, outputs=4)
    return values, inverse, counts


@composite("com.microsoft.ConvTransposeWithDynamicPads", WIDE_FLOATS)
def conv_transpose(
    x: Value,
    w: Value,
    padding: Value | None = None,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    attributes = window_attributes(locals())
    pads = padding.integers() if padding else None
    return op.ConvTranspose(x, w, b, output_padding=output_padding, pads=pads, **attributes)


@composite("com.microsoft.UnfoldTensor")
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """Windows along an axis. A new last axis runs through each."""
    axis = normalize_axis(dim, x.ndim)
    require_at_most(1, min(size, step), f"size={size} and step={step} must be positive")
    length = x.shape[axis]
    require_at_most(size, length, f"a window of {size} is longer than its axis, {length}")
    starts = along(op.Range(0, length - size + 1, step), 0, 2)
    return move_axis(op.Gather(x, op.Add(starts, op.Range(0, size, 1)), axis=axis), axis + 1, -1)
