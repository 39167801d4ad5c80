"""Lower interpolation and RoiAlign."""

from __future__ import annotations

import numpy as np

from octavo.compiler.lowering.layout import channels_last
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.dims import Shape, Size, product, typical
from octavo.graph.nodes import Node, Value, constant
from octavo.jit.values import F32, F64, LANES
from octavo.kernels.access import Access
from octavo.kernels.sampling.roi_align import RoiAlign
from octavo.kernels.sampling.weighted_gather import WeightedGather
from octavo.runtime.buffers import View, merge_axes


def weighted_gather(schedule: Schedule, node: Node) -> None:
    """Whole vectors load only along an axis on which the tables do not change. If no such axis is
    contiguous, and each element is read more than once, transposing first is quicker."""
    (x, places, weights), (result,) = map(schedule.view, node.operands), node.outputs
    if x.dtype.kind not in "iu" and x.dtype not in (F32, F64):
        raise NoKernel(f"kernels do not interpolate {x.dtype}")
    axis, taps, shape = node.attributes["axis"], places.shape[0], result.shape
    tables = [view.broadcast_to((taps, *shape)) for view in (places, weights)]

    def walk(x: View, *more: View) -> list[tuple[Size, Shape]]:
        """Return the merged axes, with the strides of the source, the tables and any more views."""
        strides = [
            x.window(axis, 0, 1).broadcast_to(shape).strides,
            *(table.strides[1:] for table in tables),
            *(view.strides for view in more),
        ]
        order = x.order()
        axes = merge_axes(
            tuple(shape[a] for a in order), [tuple(steps[a] for a in order) for steps in strides]
        )
        return [(1, (0,) * len(strides))] * (2 - len(axes)) + axes

    length, steps = walk(x)[-1]
    is_reread = typical(taps * shape[axis]) >= 2 * typical(x.shape[axis])
    if is_reread and (steps != (1, 0, 0) or typical(length) < LANES // 2):
        uniform = [a for a in x.order() if a != axis and places.shape[a + 1] == 1]
        if long := [a for a in uniform if typical(shape[a]) >= LANES]:
            x = schedule.dense_copy(x, [*(a for a in x.order() if a != long[-1]), long[-1]])
    output = schedule.allocate(result, x.order())
    if walk(x, output)[-1][1][-1] != 1:
        output = View.dense(result.dtype, shape, x.order())
    *outer, rows, length = (size for size, _ in walk(x, output))
    strides = list(zip(*(steps for _, steps in walk(x, output)), strict=True))
    kernel = WeightedGather(
        *(tuple(outer), rows, length, taps, x.strides[axis]),
        Access(x.address, strides[0]),
        Access(places.address, (*strides[1], tables[0].strides[0])),
        Access(weights.address, (*strides[2], tables[1].strides[0])),
        Access(output.address, strides[3]),
    )
    schedule.add(kernel, "sample", output, multiply_adds=product(shape) * taps)
    schedule.place(result, output)


def roi_align(schedule: Schedule, node: Node) -> None:
    (x, boxes, numbers), (result,) = map(schedule.view, node.operands), node.outputs
    if odd := [view.dtype for view in (x, boxes) if view.dtype != F32]:
        raise NoKernel(f"the kernel does not take {odd[0]}")
    if numbers.dtype.kind not in "iu":
        raise NoKernel(f"its indices are {numbers.dtype}")
    attributes, order = node.attributes, channels_last(4)
    output = schedule.allocate(result, order)
    output = output if output.is_unit(1) else View.dense(F32, result.shape, order)
    scale: Value = constant(np.float32(attributes["spatial_scale"]))
    (count, channels, *bins), (images, _, height, width) = result.shape, x.shape
    # Transposing the image pays only if the samples read a good part of it.
    samples = product(bins) * count * (attributes["sampling_ratio"] or 2) ** 2
    if 4 * typical(samples) > typical(images * height * width):
        x = schedule.with_unit_stride(x, 1)
    kernel = RoiAlign(
        *(count, (bins[0], bins[1]), images, (height, width), channels),
        averages=attributes["mode"] == "avg",
        half_pixel=attributes["coordinate_transformation_mode"] == "half_pixel",
        sampling_ratio=attributes["sampling_ratio"],
        scale=Access.of(schedule.view(scale)),
        source=Access.of(x.transpose(order)),
        boxes=Access.of(boxes),
        image_numbers=Access.of(numbers),
        output=Access.of(output.transpose(order)),
    )
    schedule.add(kernel, "sample", output)
    schedule.place(result, output)
