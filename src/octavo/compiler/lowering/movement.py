"""Lower the operators that move data. Most only change a view."""

from __future__ import annotations

from dataclasses import replace

from octavo.compiler.lowering.layout import channels_last, parts_of
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.rewriting import permutation_of
from octavo.dtypes.bit_fields import BITS
from octavo.dtypes.elements import name_of
from octavo.graph.dims import minimum, product, typical
from octavo.graph.nodes import Node
from octavo.jit.values import F32, F64
from octavo.kernels.access import Access
from octavo.kernels.attention.cache_append import AppendRows
from octavo.kernels.indexing.sizes import Count, WriteSizes
from octavo.ops.core.build import check_fits
from octavo.ops.onnx.tensor.movement import slice_windows
from octavo.runtime.buffers import View
from octavo.runtime.plan import SPARE_ROWS


def reshape(schedule: Schedule, node: Node) -> None:
    source, (result,) = schedule.view(node.operands[0]), node.outputs
    if (view := source.reshape(result.shape)) is None:
        order = channels_last(result.ndim) if schedule.is_image(result) else None
        view = schedule.allocate(result, order)
        if not view.reshape(source.shape):
            view = View.dense(result.dtype, result.shape)
        schedule.copy(source, view.reshape(source.shape) or view)
    schedule.place(result, view)


def transpose(schedule: Schedule, node: Node) -> None:
    schedule.place(node.outputs[0], schedule.view(node.operands[0]).transpose(permutation_of(node)))


def slice_axes(schedule: Schedule, node: Node) -> None:
    view, (result,) = schedule.view(node.operands[0]), node.outputs
    for axis, (first, step) in enumerate(slice_windows(*node.inputs)):  # type: ignore[arg-type]
        view = view.window(axis, first, result.shape[axis], step)
    schedule.place(result, view)


def expand(schedule: Schedule, node: Node) -> None:
    (result,) = node.outputs
    check_fits(result.dtype, result.shape)
    schedule.place(result, schedule.view(node.operands[0]).broadcast_to(result.shape))


def bit_cast(schedule: Schedule, node: Node) -> None:
    source, (result,) = schedule.view(node.operands[0]), node.outputs
    if name_of(result.dtype) == "bool" or BITS[name_of(result.dtype)] < 8:
        raise NoKernel(f"not every byte is a {result.dtype}")
    schedule.place(result, replace(source, address=replace(source.address, dtype=result.dtype)))


def concat(schedule: Schedule, node: Node) -> None:
    sources = list(map(schedule.view, node.operands))
    largest = max(sources, key=lambda view: typical(product(view.shape)))
    whole = schedule.allocate(node.outputs[0], largest.order())
    for source, part in zip(sources, parts_of(node, whole), strict=True):
        if part.address == whole.address and any(
            (source, whole) == (schedule.inputs[i], schedule.outputs[j]) for i, j in schedule.caches
        ):
            _append(schedule, source, source.window(2, 0, 0), None, part)
        else:
            schedule.copy(source, part)
    schedule.place(node.outputs[0], whole)


def append(schedule: Schedule, node: Node) -> None:
    (result,) = node.outputs
    past, new = (schedule.with_unit_stride(schedule.view(value)) for value in node.operands[:2])
    start, output = schedule.view(node.operands[2]), schedule.allocate(result)
    output = output if output.is_unit(3) else View.dense(result.dtype, result.shape)
    _append(schedule, past, new, Access.of(start), output)
    schedule.place(result, output)


def _append(schedule: Schedule, past: View, new: View, start: Access | None, output: View) -> None:
    batch, heads, length, width = output.shape
    old, added, stored = (Access.of(view.as_bits()) for view in (past, new, output))
    sizes = (batch, heads, past.shape[2], new.shape[2], length, width)
    in_place = minimum(1, SPARE_ROWS[0]) if schedule.caches else 0
    is_cache = any(output == schedule.outputs[position] for _, position in schedule.caches)
    spare_rows = SPARE_ROWS[1] if is_cache and start else 0
    kernel = AppendRows(*sizes, old, added, start, stored, in_place, spare_rows)
    schedule.add(kernel, "append", output)


def sizes(schedule: Schedule, node: Node) -> None:
    (result,) = node.outputs
    output = View.dense(result.dtype, result.shape)
    schedule.add(WriteSizes(tuple(node.attributes["sizes"]), output.address), "sizes", output)
    schedule.place(result, output)


def count(schedule: Schedule, node: Node) -> None:
    (result,) = node.outputs
    if result.dtype.kind != "i" and result.dtype not in (F32, F64):
        raise NoKernel(f"it counts in {result.dtype}")
    first, step = (schedule.view(value).address for value in node.operands[::2])
    output = View.dense(result.dtype, result.shape)
    schedule.add(Count(result.shape[0], first, step, output.address), "sizes", output)
    schedule.place(result, output)
