"""Lower the gathers, the scatters, table look-ups and cumulative sums."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import NamedTuple

from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.dtypes.elements import Element
from octavo.graph.dims import Shape, product, typical
from octavo.graph.nodes import Node
from octavo.jit.values import F32, F64
from octavo.kernels.access import Access
from octavo.kernels.elementwise.tables import LookUp
from octavo.kernels.indexing.cumulative_sum import CumulativeSum
from octavo.kernels.indexing.divisor_check import RefuseZeroDivisors
from octavo.kernels.indexing.gather_scatter import REDUCTIONS, Coordinate, IndexedCopy
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.shorthand import zero_of
from octavo.runtime.buffers import View, merge_axes


class _Addressing(NamedTuple):
    """How the elements that a node gathers or scatters lie in its data.

    `axes` has the data's axis for each axis of those elements, or None if it only picks an index.
    `indices` has a view of their shape for each of the data's axes that is indexed.
    """

    axes: Sequence[int | None]
    indices: dict[int, View]


def _has_arithmetic(dtype: Element) -> bool:
    return dtype.kind in "iu" or dtype in (F32, F64)


def _addressing(schedule: Schedule, node: Node, shape: Shape) -> _Addressing:
    data, given = node.operands[:2]
    if given.dtype.kind != "i" and not (given.dtype.kind == "u" and given.dtype.itemsize < 8):
        raise NoKernel(f"its indices are {given.dtype}")
    if data.dtype.itemsize > 8:
        raise NoKernel(f"kernels do not move {data.dtype}")
    indices = schedule.view(given)

    def spread(view: View, before: int, rank: int) -> View:
        strides = (*[0] * before, *view.strides[:rank], *[0] * (len(shape) - before - rank))
        return View(view.address, shape, strides)

    if node.op.endswith("ND"):
        batch, last = node.attributes.get("batch_dims", 0), given.ndim - 1
        count = index(given.shape[last])
        return _Addressing(
            [*range(batch), *[None] * (last - batch), *range(batch + count, data.ndim)],
            {batch + i: spread(indices.window(last, i, 1), 0, last) for i in range(count)},
        )
    axis = node.attributes["axis"] % data.ndim
    first, rank = (axis, given.ndim) if node.op == "Gather" else (0, data.ndim)
    chosen = [None] * (given.ndim if node.op == "Gather" else 1)
    axes = [*range(axis), *chosen, *range(axis + 1, data.ndim)]
    return _Addressing(axes, {axis: spread(indices, first, rank)})


def _indexed_copy(
    data: View, at: _Addressing, rows: View, *, scatters: bool, reduction: str = "none"
) -> IndexedCopy:
    own = tuple(0 if axis is None else data.strides[axis] for axis in at.axes)
    ends = [View(data.address, rows.shape, own), rows]
    views = [*(map(View.as_bits, ends) if reduction == "none" else ends), *at.indices.values()]
    views = views if scatters else [view.transpose(rows.order()) for view in views]
    axes = merge_axes(views[0].shape, [view.strides for view in views])
    width = axes.pop()[0] if axes and axes[-1][1] == (1, 1, *[0] * len(at.indices)) else 1
    *outer, length = [size for size, _ in axes] or [1]
    table, other, *indices = (
        Access(view.address, tuple(strides[i] for _, strides in axes))
        for i, view in enumerate(views)
    )
    coordinates = tuple(
        Coordinate(access, data.shape[axis], data.strides[axis])
        for access, axis in zip(indices, at.indices, strict=True)
    )
    return IndexedCopy(tuple(outer), length, width, table, coordinates, other, scatters, reduction)


def gather(schedule: Schedule, node: Node) -> None:
    (data, indices), (result,) = node.operands, node.outputs
    source = schedule.view(data)
    if node.op == "Gather" and indices.is_constant and product(indices.shape) == 1:
        axis, (position,) = node.attributes["axis"] % data.ndim, indices.integers()
        row = source.window(axis, position if position >= 0 else data.shape[axis] + position, 1)
        strides = (*row.strides[:axis], *[0] * indices.ndim, *row.strides[axis + 1 :])
        schedule.place(result, View(row.address, result.shape, strides))
        return
    at = _addressing(schedule, node, result.shape)
    # Whole rows are copied only if the result's innermost axis is the source's.
    keeps_axes = node.op == "Gather" and indices.ndim == 1 and not data.is_constant
    natural = View.dense(result.dtype, result.shape, source.order() if keeps_axes else None)
    wanted = schedule.allocate(result, natural.order())
    inner = [axis for axis in natural.order() if result.shape[axis] != 1][-1:]
    output = wanted if all(map(wanted.is_unit, inner)) else natural
    schedule.add(_indexed_copy(source, at, output, scatters=False), "gather", output)
    schedule.place(result, output)


def scatter(schedule: Schedule, node: Node) -> None:
    (data, _, updates), (result,) = node.operands, node.outputs
    reduction = node.attributes["reduction"]
    if reduction != "none" and not (reduction in REDUCTIONS and _has_arithmetic(data.dtype)):
        raise NoKernel(f'the kernel has no reduction "{reduction}" in {data.dtype}')
    at, rows = _addressing(schedule, node, updates.shape), schedule.view(updates)
    output = schedule.allocate(result)
    schedule.copy(schedule.view(data), output)
    schedule.add(
        _indexed_copy(output, at, rows, scatters=True, reduction=reduction), "scatter", output
    )
    schedule.place(result, output)


def write_row(schedule: Schedule, row: View, stack: View, position: View) -> None:
    """Copy `row` to the position along the stack's first axis that one int64 gives."""
    indices = View(position.address, row.shape, (0,) * len(row.shape))
    at = _Addressing(range(1, len(stack.shape)), {0: indices})
    schedule.add(_indexed_copy(stack, at, row, scatters=True), "scatter", stack)


def overlap_add(schedule: Schedule, node: Node) -> None:
    """Scatter into a view of the result that has a row starting at each element."""
    (rows, starts), (result,) = map(schedule.view, node.operands[:2]), node.outputs
    if not _has_arithmetic(result.dtype):
        raise NoKernel(f"kernels do not add {result.dtype}")
    output, step = schedule.allocate_contiguous(result), node.attributes["step"]
    schedule.copy(schedule.view(zero_of(result.dtype)).broadcast_to(result.shape), output)
    (planes, size), width = result.shape, rows.shape[2]
    table = View(output.address, (planes, size - (width - 1) * step, width), (size, 1, step))
    at = _Addressing([0, None, 2], {1: View(starts.address, rows.shape, (0, *starts.strides, 0))})
    schedule.add(_indexed_copy(table, at, rows, scatters=True, reduction="add"), "scatter", output)
    schedule.place(result, output)


def look_up(schedule: Schedule, node: Node) -> None:
    (source, table), (result,) = map(schedule.view, node.operands), node.outputs
    order = source.order()
    if not source.transpose(order).is_contiguous():
        source = schedule.dense_copy(source, order)
    output = schedule.allocate(result, order)
    if not output.transpose(order).is_contiguous():
        output = View.dense(result.dtype, result.shape, order)
    operands = (Access(view.as_bits().address, (1,)) for view in (source, table, output))
    schedule.add(LookUp(product(result.shape), *operands), "table", output)
    schedule.place(result, output)


def cumulative_sum(schedule: Schedule, node: Node) -> None:
    (x, given), (result,) = node.operands, node.outputs
    if not given.is_constant or product(given.shape) != 1:
        raise NoKernel("its axis is not one constant")
    if not _has_arithmetic(x.dtype):
        raise NoKernel(f"kernels do not add {x.dtype}")
    axis, output = normalize_axis(given.integers()[0], x.ndim), schedule.allocate(result)
    order, length = [*(a for a in output.order() if a != axis), axis], x.shape[axis]
    views = [view.transpose(order) for view in (schedule.view(x), output)]
    if node.attributes["reverse"]:
        views = [view.window(x.ndim - 1, length - 1, length, -1) for view in views]
    *outer, _ = views[0].shape
    across = bool(outer) and all(view.strides[-2] == 1 for view in views) and typical(outer[-1]) > 4
    kernel = CumulativeSum(
        *(tuple(outer), length, Access.of(views[0]), Access.of(views[1])),
        exclusive=bool(node.attributes["exclusive"]),
        multiplies=node.op == "CumProd",
        across=across,
    )
    schedule.add(kernel, "sum", output)
    schedule.place(result, output)


def refuse_zero_divisors(schedule: Schedule, node: Node) -> None:
    zeros, output = schedule.view(node.operands[0]), schedule.allocate(node.outputs[0])
    schedule.add(RefuseZeroDivisors(Access.of(zeros), Access.of(output)), "check", output)
    schedule.place(node.outputs[0], output)
