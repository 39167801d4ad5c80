"""Lower convolution and pooling, with channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from octavo.compiler.filters import centred
from octavo.compiler.lowering.layout import channels_last
from octavo.compiler.lowering.products import (
    PendingProduct,
    arithmetic_of,
    describe,
    packed,
    whole_vectors,
)
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.lowering.winograd import as_winograd
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Dim, product
from octavo.graph.expression import Expr, operand, transform, walk
from octavo.graph.nodes import Node, Value
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I8, I32
from octavo.kernels.access import Access
from octavo.kernels.byte_windows import ByteWindows
from octavo.kernels.contraction.kernel import Contraction
from octavo.kernels.contraction.patches import Patches, Slide
from octavo.kernels.epilogue import Epilogue
from octavo.kernels.windows import Windows, fits_float32
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import transpose
from octavo.ops.core.windows import Window, window_of
from octavo.ops.onnx.nn.pooling import counted_padding
from octavo.ops.onnx.tensor.movement import reshaped
from octavo.runtime.buffers import View
from octavo.runtime.kernel import late


def convolution(schedule: Schedule, node: Node) -> None:
    x, w = node.operands[:2]
    if node.op == "Conv" and x.dtype != F32:
        raise NoKernel(f"convolutions of {x.dtype} have no kernel")
    if any(isinstance(size, Dim) for size in w.shape[2:]):
        raise NoKernel("the size of its kernel depends on the inputs")
    window = window_of(x.shape[2:], w.shape[2:], node.attributes)
    source = schedule.with_unit_stride(schedule.view(x), 1)
    pending = _depthwise if _is_depthwise(node, window) else _dense
    schedule.deferred[node.outputs[0]] = pending(schedule, node, window, source)


def _is_depthwise(node: Node, window: Window) -> bool:
    """Whether each channel has one filter of its own, of a kind that the windows kernel takes."""
    (x, w), groups = node.operands[:2], node.attributes["group"]
    known = all(value.is_constant for value in (w, node.input(3)) if value)
    exact = x.dtype == F32 or fits_float32(math.prod(window.kernel))
    apart = w.shape[:2] == (groups, 1) and groups > 1
    return apart and known and exact and x.ndim <= 4 and _is_compact(window)


def _dense(schedule: Schedule, node: Node, window: Window, source: View) -> PendingProduct:
    (x, w), groups = node.operands[:2], node.attributes["group"]
    columns, zero_points, weight_zero_points = w.shape[0] // groups, None, None
    if given := node.input(2):
        shape = (groups, x.shape[0], *window.output, 1)
        zero_points = View(schedule.view(given).address, shape, (0,) * len(shape))
    if given := node.input(3):
        spread = schedule.view(given).broadcast_to(w.shape[:1])
        (step,) = spread.strides
        weight_zero_points = View(spread.address, (groups, columns), (step * columns, step))
    panels = packed(schedule, _matrices(schedule, w, groups), (groups,))
    slides = _slides(x, window)
    if set(window.kernel) == {1} and {*window.pads_before, *window.pads_after} == {0}:
        for axis, stride in enumerate(window.strides):
            source = source.window(axis + 2, 0, window.output[axis], stride)
        slides = ()
    return PendingProduct(
        schedule,
        node,
        "conv",
        _by_group(groups, source),
        slides,
        batched=1,
        product=arithmetic_of(schedule, node, panels, zero_points, weight_zero_points),
        arrange=partial(_by_group, groups),
        order=channels_last(x.ndim),
        finalize=lambda direct: as_winograd(schedule, node, direct) or _shared(direct),
    )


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


def _shared(kernel: Contraction) -> Contraction:
    """A network's convolutions come in dozens of sizes, and a kernel for each is slow to
    compile."""
    patches = kernel.patches
    slides = tuple(replace(slide, size=late(slide.size)) for slide in patches.slides)
    channels = whole_vectors(patches.channels, 32) if kernel.tile.height <= 8 else patches.channels
    patches = Patches(late(patches.source), late(patches.shape), channels, slides, patches.adjacent)
    columns = whole_vectors(kernel.columns)
    tile = replace(kernel.tile, coarse=True)
    return replace(
        kernel, patches=patches, columns=columns, tile=tile, epilogue=late(kernel.epilogue)
    )


def _slides(x: Value, window: Window) -> tuple[Slide, ...]:
    fields = zip(
        x.shape[2:],
        window.kernel,
        window.strides,
        window.dilations,
        window.pads_before,
        strict=True,
    )
    return tuple(Slide(*axis) for axis in fields)


def _is_compact(window: Window) -> bool:
    """The kernel stages all that a row of windows spans, whether or not it is only padding."""
    return math.prod(window.extents[:-1]) * (window.extents[-1] + 64 * window.strides[-1]) <= 2**20


def _depthwise(schedule: Schedule, node: Node, window: Window, source: View) -> PendingWindows:
    weights = call("octavo.PackTaps", node.operands[1], node.input(3))
    fields = {"mode": "dot", "weights": schedule.view(weights).address}
    if (given := node.input(2)) and not (given.is_constant and not given.constant.any()):
        fields["zero_point"] = schedule.view(given).address
    kernel = ByteWindows if _suits_dot(schedule.target, node, window) else Windows
    return PendingWindows(schedule, node, "depthwise", window, source, fields, kernel)


def _suits_dot(target: Target, node: Node, window: Window) -> bool:
    """Whether a window's columns fill most of a quad, and its weights are int8 once centred."""
    if node.op == "Conv" or not (target.has_dot and target.has_fma) or len(window.kernel) < 2:
        return False
    if window.kernel[0] < 3 or max(window.kernel) > 8 or window.strides[1] > window.kernel[1]:
        return False
    given = node.input(3)
    taps = centred(node.operands[1].constant, given.constant if given else None)
    return bool((taps == taps.astype(I8)).all())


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


def pool(schedule: Schedule, node: Node) -> None:
    x, result = node.operands[0], node.outputs[0]
    if len(node.outputs) > 1 or x.ndim > 4 or name_of(x.dtype) not in ("float32", "int8", "uint8"):
        raise NoKernel("the kernel pools float32 or bytes over one or two axes, without indices")
    window = window_of(x.shape[2:], node.attributes["kernel_shape"], node.attributes)
    if not _is_compact(window):
        raise NoKernel("its window spans too many positions")
    fields: dict[str, Any] = {"mode": "max"}
    if node.op == "AveragePool":
        counted = counted_padding(window, node.attributes)
        fields = {"mode": "mean", "counted_padding": counted and ((0, 0), *counted)[-2:]}
    source = schedule.with_unit_stride(schedule.view(x), 1)
    schedule.deferred[result] = PendingWindows(schedule, node, "pool", window, source, fields)


@dataclass(frozen=True)
class PendingWindows:
    """A depthwise convolution or a pool that lacks only its epilogue."""

    schedule: Schedule
    node: Node
    kind: str
    window: Window
    source: View
    fields: dict[str, Any]
    kernel: type[Windows] = Windows

    def __call__(self, expression: Expr, inputs: Sequence[View], result: Value) -> bool:
        order = channels_last(result.ndim)
        output = self.schedule.room_for(result, order)
        output = output if output.is_unit(1) else View.dense(result.dtype, result.shape, order)

        def arranged(view: View) -> View:
            view = view.transpose(order)
            if len(order) == 4:
                return view
            return View(
                view.address,
                (view.shape[0], 1, *view.shape[1:]),
                (view.strides[0], 0, *view.strides[1:]),
            )

        slides: Any = (Slide(1, 1, 1, 1, 0), *_slides(self.node.operands[0], self.window))[-2:]
        shape: Any = arranged(output).shape
        source, stored, *operands = (
            Access.of(arranged(view)) for view in (self.source, output, *inputs)
        )
        fields = self.fields
        if self.node.op == "ConvInteger" and (
            found := _with_bias_first(expression, inputs, self.window)
        ):
            expression, fields = found[0], {**fields, "bias": found[1].address}
        epilogue = Epilogue(expression, tuple(operands), stored)
        shape = (*late(shape[:3]), whole_vectors(shape[3]))
        slides = tuple(replace(slide, size=late(slide.size)) for slide in slides)
        kernel = self.kernel(
            shape=shape, source=late(source), slides=slides, epilogue=late(epilogue), **fields
        )
        summary: dict[str, Any] = {"arithmetic": name_of(self.source.dtype)}
        if kernel.mode == "dot":
            summary = {
                **describe(self.schedule, self.node),
                "multiply_adds": kernel.multiply_adds(),
            }
        self.schedule.add(kernel, self.kind, output, self.node, **summary)
        self.schedule.place(result, output)
        return True
