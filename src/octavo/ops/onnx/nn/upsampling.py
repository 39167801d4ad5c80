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

# From this many output channels, one phase fills a convolution's tiles.
_WIDE_CHANNELS = 32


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


class _Phase(NamedTuple):
    """One of an axis's phases as a convolution of its own, with an output for each input."""

    taps: Array
    pad_before: int
    pad_after: int


def _separate_phases(axis: _Phases) -> list[_Phase] | None:
    """Return the phases in the order of the output, if each is a dense filter over all inputs."""
    stride, separate = len(axis.taps), []
    for position in range(axis.skipped, axis.skipped + stride):
        taps, lead = axis.taps[position % stride], position // stride - axis.pad_before
        (used,) = np.nonzero(taps >= 0)
        if not used.size or used[-1] - used[0] >= used.size or axis.dilation > 1:
            return None
        separate.append(_Phase(taps[used], -lead - int(used[0]), lead + int(used[-1])))
    return separate if all(min(p.pad_before, p.pad_after) >= 0 for p in separate) else None


def _phase_by_phase(
    x: Value, w: Value, b: Value | None, rows: list[_Phase], columns: list[_Phase]
) -> Value:
    """With channels last, each convolution writes its pixels straight into the result."""
    (batch, _, height, width), channels = x.shape, w.shape[1]

    def pixels(row: _Phase, column: _Phase) -> Value:
        def filters(w: Value, _: Value) -> Value:
            taps = op.Gather(op.Gather(w, row.taps, axis=2), column.taps, axis=3)
            return transpose(taps, (1, 0, 2, 3))

        pads = [row.pad_before, column.pad_before, row.pad_after, column.pad_after]
        y = op.Conv(x, _rearranged(w, 1, filters, 1, 1), b, pads=pads)
        return reshaped(y, (batch, channels, height, 1, width, 1))

    lines = [op.Concat(*(pixels(row, column) for column in columns), axis=5) for row in rows]
    shape = (batch, channels, height * len(rows), width * len(columns))
    return reshaped(op.Concat(*lines, axis=3), shape)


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
    these phases as channels, with no zeros between its inputs, and they are then interleaved.
    Where an image is doubled and has many channels, each phase is a convolution of its own."""
    attributes, rank = window_attributes(locals()), x.ndim - 2
    require_rank(w, x.ndim, "W")
    window = _transposed_window(x.shape[2:], w.shape[2:], attributes, output_padding, output_shape)
    problem = f"weights {list(w.shape)} in {group} groups do not suit an input {list(x.shape)}"
    depth = equal_share(w.shape[0], group, problem)
    axes = [_phases(window, axis, size) for axis, size in enumerate(x.shape[2:])]
    channels, phases = w.shape[1], math.prod(window.strides)
    total = group * phases * channels
    if b:
        require_shape(b, (group * channels,), "B")
    is_wide = isinstance(channels, int) and channels >= _WIDE_CHANNELS
    doubles = window.strides == (2, 2) and window.output == tuple(2 * n for n in x.shape[2:])
    if is_wide and doubles and group == 1:
        rows, columns = map(_separate_phases, axes)
        if rows and columns:
            return _phase_by_phase(x, w, b, rows, columns)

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
