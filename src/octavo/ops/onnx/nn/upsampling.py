"""The operators that run a window backward: ConvTranspose and MaxUnpool."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import Shape, Size, ceil_div, maximum, product
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    expand,
    flatten_from,
    require_rank,
    require_shape,
    transpose,
    zero_of,
)
from octavo.ops.core.table import composite
from octavo.ops.core.windows import (
    Window,
    checked_attributes,
    per_axis,
    window_attributes,
)
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.quantization.linear import broadcastable, is_per_tensor
from octavo.ops.onnx.tensor.gathering import check_index_dtype, never_from_the_end
from octavo.ops.onnx.tensor.movement import require_dimensions, reshaped, sliced


def _transposed_window(
    spatial: Shape,
    kernel: Shape,
    attributes: Mapping[str, Any],
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Window:
    """Input `i` adds to the outputs `i * stride + tap * dilation - pad_before`."""
    rank, auto_pad = len(spatial), attributes.get("auto_pad", "NOTSET")
    taps, strides, dilations, pads = checked_attributes(rank, kernel, attributes)
    extra = per_axis(output_padding, rank, 0, "output_padding")
    wanted = output_shape and per_axis(output_shape[-rank:], rank, 1, "output_shape")

    def resolved(axis: int) -> tuple[Size, Size, Size]:
        extent = (taps[axis] - 1) * dilations[axis] + 1
        full = (spatial[axis] - 1) * strides[axis] + extent + extra[axis]
        before, after = pads[axis::rank]
        if not wanted and not auto_pad.startswith("SAME"):
            return before, after, full - before - after
        output = wanted[axis] if wanted else spatial[axis] * strides[axis]
        half = (maximum(full - output, 0) + (auto_pad != "SAME_UPPER")) // 2
        return half, full - output - half, output

    before, after, output = zip(*map(resolved, range(rank)), strict=True)
    for size in (*spatial, *output):
        require_at_most(1, size, f"an input of {list(spatial)} gives an output of {list(output)}")
    return Window(taps, strides, dilations, before, after, output)


class _Phases(NamedTuple):
    """One axis of a transposed convolution, as an ordinary one with a filter for each phase.

    `taps[phase, i]` is the original tap behind tap `i`, or -1. `skipped` outputs are cropped.
    """

    taps: Array
    dilation: int
    pad_before: int
    pad_after: int
    skipped: int


def _phases(window: Window, axis: int, size: Size) -> _Phases:
    stride, dilation = window.strides[axis], window.dilations[axis]
    lags, phases = np.divmod(np.arange(window.kernel[axis]) * dilation, stride)
    reach, spacing = int(lags[-1]), int(np.gcd.reduce(lags)) or 1
    taps = np.full((stride, reach // spacing + 1), -1)
    taps[phases, (reach - lags) // spacing] = np.arange(len(lags))
    cropped = index(window.pads_before[axis])
    first = min(cropped // stride, reach)
    after = index(ceil_div(cropped + window.output[axis], stride) - size)
    return _Phases(taps, spacing, reach - first, max(after, 0), cropped - first * stride)


def _rearranged(
    value: Value, channel_axis: int, move: Callable[[Value, Value], Value], groups: int, phases: int
) -> Value:
    """Return `move(value, zero)`. A quantized value is moved as integers and dequantized after,
    so that the convolution can still be fused."""
    node = value.producer
    if node and node.op == "DequantizeLinear" and not node.attributes["block_size"]:
        stored, *parameters = node.operands
        axis = node.attributes["axis"]
        if all(map(is_per_tensor, parameters)) or axis % value.ndim == channel_axis:
            zero = node.input(2) or zero_of(stored.dtype)
            moved = move(stored, broadcastable(zero, value.shape, axis))
            parameters = [
                p if is_per_tensor(p) else _for_each_phase(p, groups, phases, moved.shape[0])
                for p in parameters
            ]
            return op.DequantizeLinear(moved, *parameters, **node.attributes | {"axis": 0})
    return move(value, zero_of(value.dtype))


def _for_each_phase(vector: Value, groups: int, phases: int, total: Size) -> Value:
    """Repeat a number for each output channel, or for each channel of a group."""
    channels = total // (groups * phases)
    rows = reshaped(vector, (vector.shape[0] // channels, 1, channels))
    return reshaped(expand(rows, (groups, phases, channels)), (total,))


@composite("ConvTranspose", WIDE_FLOATS)
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Outputs that are a stride apart use the same taps. So one ordinary convolution computes all
    these phases as channels, with no zeros between its inputs, and they are then interleaved."""
    attributes, rank = window_attributes(locals()), x.ndim - 2
    require_rank(w, x.ndim, "W")
    window = _transposed_window(x.shape[2:], w.shape[2:], attributes, output_padding, output_shape)
    problem = f"weights {list(w.shape)} in {group} groups do not suit an input {list(x.shape)}"
    depth = equal_share(w.shape[0], group, problem)
    axes = [_phases(window, axis, size) for axis, size in enumerate(x.shape[2:])]
    channels, phases = w.shape[1], math.prod(window.strides)
    total = group * phases * channels

    def filters(w: Value, zero: Value) -> Value:
        for axis in reversed(range(rank)):
            # Tap -1 is the zero that is put after the last tap.
            end = expand(zero, (*w.shape[: axis + 2], 1, *w.shape[axis + 3 :]))
            w = op.Gather(op.Concat(w, end, axis=axis + 2), axes[axis].taps, axis=axis + 2)
            zero = reshaped(zero, (*zero.shape, 1)) if zero.ndim else zero
        grouped = reshaped(w, (group, depth, *w.shape[1:]))
        order = (0, *range(3, grouped.ndim, 2), 2, 1, *range(4, grouped.ndim, 2))
        return reshaped(transpose(grouped, order), (total, depth, *w.shape[3::2]))

    if b:
        require_shape(b, (group * channels,), "B")
        b = _rearranged(b, 0, lambda b, _: _for_each_phase(b, group, phases, total), group, phases)
    y = op.Conv(
        *(x, _rearranged(w, 1, filters, group, phases), b),
        dilations=[axis.dilation for axis in axes],
        group=group,
        pads=[*(axis.pad_before for axis in axes), *(axis.pad_after for axis in axes)],
    )
    batch, _, *steps = y.shape
    y = reshaped(y, (batch, group, *window.strides, channels, *steps))
    y = transpose(y, (0, 1, rank + 2, *(i for a in range(rank) for i in (rank + 3 + a, 2 + a))))
    sizes = (count * stride for count, stride in zip(steps, window.strides, strict=True))
    y = reshaped(y, (batch, group * channels, *sizes))
    for position, (axis, size) in enumerate(zip(axes, window.output, strict=True), 2):
        y = sliced(y, position, axis.skipped, axis.skipped + size)
    return y


@composite("MaxUnpool", WIDE_FLOATS)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    attributes = window_attributes(locals())
    check_index_dtype(indices)
    require_shape(indices, x.shape, "I")
    if output_shape:
        require_shape(output_shape, (x.ndim,), "output_shape")
        shape = require_dimensions(output_shape.sizes())
    else:
        window = _transposed_window(x.shape[2:], tuple(kernel_shape), attributes)
        shape = (*x.shape[:2], *window.output)
    places = compute(never_from_the_end, cast_to(indices, np.int64), product(shape))
    zeros = expand(zero_of(x.dtype), (product(shape),))
    return reshaped(op.ScatterElements(zeros, flatten_from(places, 0), flatten_from(x, 0)), shape)
