"""Lower convolution and pooling, with channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from octavo.compiler.filters import centred
from octavo.compiler.fusion import Chain
from octavo.compiler.lowering.epilogues import complete, whole_tail
from octavo.compiler.lowering.gemm import GemmOperands, add_step, as_gemm, describe
from octavo.compiler.lowering.gemm_operands import Weights, packed_zero_points
from octavo.compiler.lowering.layout import channels_last
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.lowering.winograd import as_winograd
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Dim, product
from octavo.graph.expression import Expr, operand, transform, walk
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32, I8, I32, LANES
from octavo.kernels.access import Access
from octavo.kernels.conv.depthwise import CHANNELS, Depthwise, fits_float32
from octavo.kernels.conv.depthwise_i8 import DotDepthwise
from octavo.kernels.conv.pooling import Pool, pool_lanes
from octavo.kernels.gemm.epilogue import span_widths
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import transpose
from octavo.ops.core.windows import Window, window_of
from octavo.ops.onnx.nn.pooling import counted_padding
from octavo.ops.onnx.tensor.movement import reshaped
from octavo.runtime.buffers import View
from octavo.runtime.staging import at_run_time, multiple_at_run_time


def convolution(schedule: Schedule, chains: Sequence[Chain]) -> None:
    """Use a depthwise kernel or Winograd's where one applies, and otherwise im2col and a GEMM."""
    (chain,) = chains
    node = chain.anchor
    x, w = node.operands[:2]
    if node.op == "Conv" and x.dtype != F32:
        raise NoKernel(f"convolutions of {x.dtype} have no kernel")
    if any(isinstance(size, Dim) for size in w.shape[2:]):
        raise NoKernel("the size of its kernel depends on the inputs")
    window = window_of(x.shape[2:], w.shape[2:], node.attributes)
    source = schedule.with_unit_stride(schedule.view(x), 1)
    if _is_depthwise(node, window):
        _depthwise(schedule, chain, window, source)
        return
    draft = _gemm_operands(schedule, node, window, source).draft(chain, whole_tail(schedule, chain))
    # Images have many rows, so code for fewer heights of tile costs them little.
    kernel = as_winograd(schedule, draft, partial(as_gemm, schedule, [draft], coarse=True))
    add_step(schedule, kernel, "conv", [draft])


def _is_depthwise(node: Node, window: Window) -> bool:
    """Whether each channel has one filter of its own, of a kind that the depthwise kernel takes."""
    (x, w), groups = node.operands[:2], node.attributes["group"]
    known = all(value.is_constant for value in (w, node.input(3)) if value)
    exact = x.dtype == F32 or fits_float32(math.prod(window.kernel))
    apart = w.shape[:2] == (groups, 1) and groups > 1
    return apart and known and exact and x.ndim <= 4 and _is_compact(window)


def _gemm_operands(schedule: Schedule, node: Node, window: Window, source: View) -> GemmOperands:
    (x, w), groups = node.operands[:2], node.attributes["group"]
    columns, zero_points, weight_zero_points = w.shape[0] // groups, None, None
    if given := node.input(2):
        shape = (groups, x.shape[0], *window.output, 1)
        zero_points = View(schedule.view(given).address, shape, (0,) * len(shape))
    if given := node.input(3):
        spread = schedule.view(given).broadcast_to(w.shape[:1])
        (step,) = spread.strides
        weight_zero_points = View(spread.address, (groups, columns), (step * columns, step))
    weights = Weights(
        _matrices(schedule, w, groups),
        (groups,),
        packed_zero_points(schedule, node, weight_zero_points),
    )
    axes = _window_axes(x, window)
    if set(window.kernel) == {1} and {*window.pads_before, *window.pads_after} == {0}:
        for axis, stride in enumerate(window.strides):
            source = source.window(axis + 2, 0, window.output[axis], stride)
        axes = ()
    arrange, order = partial(_by_group, groups), channels_last(x.ndim)
    return GemmOperands(schedule, arrange(source), zero_points, weights, 1, axes, arrange, order)


def _by_group(groups: int, view: View) -> View:
    """[image, channel, ...] becomes [group, image, ..., channel]."""
    (images, channels, *rest), (image_step, step, *steps) = view.shape, view.strides
    width = channels // groups
    strides = (step * width * (groups > 1), image_step, *steps, step)
    return View(view.address, (groups, images, *rest, width), strides)


def _matrices(schedule: Schedule, filters: Value, groups: int) -> Value | View:
    """Return each group's filters as a matrix, with a row for each tap and channel."""
    columns, depth = filters.shape[0] // groups, product(filters.shape[1:])
    order = channels_last(filters.ndim)
    if filters.is_constant:
        return transpose(reshaped(transpose(filters, order), (groups, columns, depth)), (0, 2, 1))
    rows = schedule.dense_copy(schedule.view(filters), order)
    return View(rows.address, (groups, depth, columns), (depth * columns, 1, depth))


def _window_axes(x: Value, window: Window) -> tuple[WindowAxis, ...]:
    fields = zip(
        x.shape[2:],
        window.kernel,
        window.strides,
        window.dilations,
        window.pads_before,
        strict=True,
    )
    return tuple(WindowAxis(*axis) for axis in fields)


def _is_compact(window: Window) -> bool:
    """The kernel stages all that a row of windows spans, whether or not it is only padding."""
    return math.prod(window.extents[:-1]) * (window.extents[-1] + 64 * window.strides[-1]) <= 2**20


def _depthwise(schedule: Schedule, chain: Chain, window: Window, source: View) -> None:
    node = chain.anchor
    (_, w, *_), axes = node.operands, _two_axes(node, window)
    fields: dict[str, Any] = {}
    if (given := node.input(2)) and not (given.is_constant and not given.constant.any()):
        fields["zero_point"] = schedule.view(given).address
    if depth := _layer_depth(schedule, node, axes):
        shifts = DotDepthwise.shifts(axes[0], depth)
        weights = call(
            "octavo.PackTapColumns", w, node.input(3), shifts=shifts, depth=depth, group=CHANNELS
        )
        widths = span_widths(schedule.target, len(w.constant)) if depth == 4 else (LANES,)
        fields |= {"depth": depth, "widths": widths}
    else:
        weights = call("octavo.PackTaps", w, node.input(3))
    fields["weights"] = schedule.view(weights).address
    _add_windows(schedule, chain, window, source, DotDepthwise if depth else Depthwise, fields)


def _layer_depth(schedule: Schedule, node: Node, axes: Sequence[WindowAxis]) -> int:
    """Return the `depth` for `DotDepthwise`, or 0 if that does not suit. For a depth of four, the
    weights must be int8 once their zero points are taken off."""
    depth = 0 if node.op == "Conv" else DotDepthwise.depth_for(schedule.target, axes)
    if depth < 4:
        return depth
    given = node.input(3)
    taps = centred(node.operands[1].constant, given.constant if given else None)
    return depth if (taps == taps.astype(I8)).all() else 0


def _two_axes(node: Node, window: Window) -> Any:
    return (WindowAxis(1, 1, 1, 1, 0), *_window_axes(node.operands[0], window))[-2:]


def _with_bias_first(
    expression: Expr, inputs: Sequence[View], window: Window
) -> tuple[Expr, View] | None:
    """Integer sums are taken in float32. If they are still exact with their bias, they can start
    from it and stay floats. Return the epilogue of those, and the bias."""
    for number, view in enumerate(inputs, 1):
        source = view.buffer.source
        if view.dtype != I32 or not source or view.strides != (0, 1, *[0] * len(window.kernel)):
            continue
        (rest,) = transform([expression], partial(_as_float_sums, number))
        largest = int(np.abs(source.constant, dtype=np.int64).max())
        if operand(0, I32) not in walk([rest]) and fits_float32(math.prod(window.kernel), largest):
            return rest, view
    return None


def _as_float_sums(bias: int, expr: Expr) -> Expr:
    return operand(0, F32) if expr is (operand(0, I32) + operand(bias, I32)).cast(F32) else expr


def pool(schedule: Schedule, chains: Sequence[Chain]) -> None:
    (chain,) = chains
    node = chain.anchor
    x = node.operands[0]
    if len(node.outputs) > 1 or x.ndim > 4 or name_of(x.dtype) not in ("float32", "int8", "uint8"):
        raise NoKernel("the kernel pools float32 or bytes over one or two axes, without indices")
    window = window_of(x.shape[2:], node.attributes["kernel_shape"], node.attributes)
    channels = x.shape[1]
    lanes = LANES if isinstance(channels, Dim) else pool_lanes(x.dtype, channels)
    fields: dict[str, Any] = {"mode": "max" if node.op == "MaxPool" else "sum", "lanes": lanes}
    if node.op == "AveragePool":
        counted = counted_padding(window, node.attributes)
        fields |= {"mode": "mean", "counted_padding": counted and ((0, 0), *counted)[-2:]}
    source = schedule.with_unit_stride(schedule.view(x), 1)
    _add_windows(schedule, chain, window, source, Pool, fields)


def _add_windows(
    schedule: Schedule,
    chain: Chain,
    window: Window,
    source: View,
    kind: type[Depthwise | Pool],
    fields: dict[str, Any],
) -> None:
    """Add the step of a depthwise convolution or a pool."""
    node, tail = chain.anchor, whole_tail(schedule, chain)
    result, expression, order = tail.result, tail.expression, channels_last(tail.result.ndim)
    output = schedule.allocate(result, order)
    output = output if output.is_unit(1) else View.dense(result.dtype, result.shape, order)

    def arranged(view: View) -> View:
        view = view.transpose(order)
        if len(order) == 4:
            return view
        (images, *shape), (image_step, *strides) = view.shape, view.strides
        return View(view.address, (images, 1, *shape), (image_step, 0, *strides))

    images, rows, columns, channels = arranged(output).shape
    read, stored, *operands = (Access.of(arranged(x)) for x in (source, output, *tail.inputs))
    if node.op == "ConvInteger" and (found := _with_bias_first(expression, tail.inputs, window)):
        expression, fields = found[0], {**fields, "bias": found[1].address}
    down, across = (replace(x, size=at_run_time(x.size)) for x in _two_axes(node, window))
    unit = min(fields.get("widths", [fields.get("lanes", LANES)]))
    kernel = kind(
        shape=(*at_run_time((images, rows, columns)), multiple_at_run_time(channels, unit)),
        source=at_run_time(read),
        axes=(down, across),
        epilogue=at_run_time(tail._replace(expression=expression).epilogue(operands, stored)),
        **fields,
    )
    if isinstance(kernel, Depthwise):
        work = kernel.multiply_adds()
        schedule.add(kernel, "depthwise", output, multiply_adds=work, **describe(schedule, node))
    else:
        schedule.add(kernel, "pool", output, arithmetic=name_of(source.dtype))
    complete(schedule, chain, tail, output)
