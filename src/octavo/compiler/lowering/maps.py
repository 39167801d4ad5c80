"""Lower elementwise arithmetic, row reductions and copies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from octavo.compiler.fusion import Chain
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.passes.merging import domain_of, expression_of, reduces
from octavo.graph.dims import Dim, Shape, product, typical
from octavo.graph.expression import Expr, operand, operands_used
from octavo.graph.nodes import Node, Value
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, LANES
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import cost, obstacle
from octavo.kernels.elementwise.pointwise import Elementwise
from octavo.kernels.elementwise.rows import Result, Rows
from octavo.kernels.elementwise.strips import Strips
from octavo.kernels.elementwise.transposing import Transposing
from octavo.kernels.gemm.epilogue import span_widths
from octavo.ops.core.build import expression_shapes
from octavo.runtime.buffers import Address, View, dense_strides, merge_axes
from octavo.runtime.staging import at_run_time, multiple_at_run_time

# Trailing axes with up to this many elements are too short to fill vectors by themselves.
_BLOCK_ELEMENTS = 12
# A block multiplies the code of an expression, so a costlier one than this gets a smaller block.
_BLOCK_COST, _COSTLY_BLOCK_ELEMENTS = 16, 4
# Rows of any multiple of this length need no code for a tail.
_SHARED_LENGTH = 4 * LANES
# A band of longer rows would leave the first-level cache.
_LONGEST_IN_STRIPS = 1536
# Longer rows gain little from going through a reduction together.
_SHORT_ROW = 256


def lower_map(schedule: Schedule, chains: Sequence[Chain]) -> None:
    (chain,) = chains
    node, observed = chain.anchor, schedule.observed_range(chain)
    expr, expressions, domain = expression_of(node), node.attributes["expressions"], domain_of(node)
    if reason := obstacle(expr, schedule.target):
        raise NoKernel(reason)
    used = operands_used(*expressions)
    unused = View.dense(expr.dtype, ())
    views = [schedule.view(value) if i in used else unused for i, value in enumerate(node.operands)]
    views = [view.broadcast_to(domain) for view in views]
    largest = max(views, key=_bytes_read, default=unused)
    outputs = [schedule.allocate(v, largest.order() if views else None) for v in node.outputs]
    if any(map(reduces, expressions)):
        outputs = [_stored_as_vectors(output, largest) for output in outputs]
        schedule.add(
            _rows(schedule.target, node, views, outputs, observed), "rows", *outputs, name=node.name
        )
    else:
        kernel = elementwise(expr, views, outputs[0], observed)
        schedule.add(
            _in_strips(kernel, schedule.target) or kernel, "elementwise", *outputs, name=node.name
        )
    schedule.place_results(chain, outputs[0], observed)
    for result, output in zip(node.outputs[1:], outputs[1:], strict=True):
        schedule.place(result, output)


def _stored_as_vectors(wanted: View, rows: View) -> View:
    """Rows are not transposed in registers, so a copy does that quicker than their own stores."""
    innermost = rows.order()[-1]
    if wanted.shape != rows.shape or wanted.is_unit(innermost) or not rows.is_unit(innermost):
        return wanted
    is_long = typical(rows.shape[innermost]) >= LANES
    return View.dense(wanted.dtype, wanted.shape, rows.order()) if is_long else wanted


def _bytes_read(view: View) -> int:
    return typical(
        product(n for n, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    )


def copy(schedule: Schedule, source: View, destination: View) -> None:
    if source.dtype.itemsize > 8:
        identity = Node("Identity", [Value()], [Value()])
        schedule.call(identity, [source], [destination], f"kernels do not move {source.dtype}")
        return
    bits = source.as_bits()
    schedule.add(
        elementwise(operand(0, bits.dtype), [bits], destination.as_bits()), "copy", destination
    )


def elementwise(
    expr: Expr, inputs: Sequence[View], output: View, observed_range: Address | None = None
) -> Elementwise:
    """Walk in the output's order, along axes that are as long as the operands' strides allow.

    If that would read an input one element at a time, reorder it in registers instead: by walking
    in its order when its innermost axes are short, and by transposing tiles when they are long.
    """
    views = [*inputs, output]
    max_elements = _BLOCK_ELEMENTS if cost(expr) <= _BLOCK_COST else _COSTLY_BLOCK_ELEMENTS
    axes, block = _walk(views, len(inputs), max_elements)
    steps = axes[-1][1]
    scattered = [i for i in range(len(inputs)) if steps[i] not in (0, 1)]
    turned: tuple[int, ...] = ()
    if scattered and not block and steps[-1] == 1:
        leader = max(scattered, key=lambda i: _bytes_read(inputs[i]))
        own_axes, own_block = _walk(views, leader, max_elements)
        across = next((axis for axis in axes if axis[1][leader] == 1), None)
        if own_block and own_axes[-own_block - 1][1][-1] == 1:
            axes, block = own_axes, own_block
        elif across and min(typical(across[0]), typical(axes[-1][0])) >= LANES:
            axes = [*(axis for axis in axes[:-1] if axis is not across), across, axes[-1]]
            turned = tuple(i for i in scattered if across[1][i] == 1)
    shape: Any = tuple(size for size, _ in axes)
    *accesses, stored = _accesses(views, axes)
    along = len(axes) - block - 1
    # The sizes of a network's layers are left to run time where they do not shape the code.
    length = shape[along] if block else multiple_at_run_time(shape[along], _SHARED_LENGTH)
    *accesses, stored = (_with_shared_strides(x, along - bool(turned)) for x in (*accesses, stored))
    fields = (at_run_time(shape[:along]), length, shape[along + 1 :], expr, tuple(accesses), stored)
    return (
        Transposing(*fields, observed_range, turned)
        if turned
        else Elementwise(*fields, observed_range)
    )


def _in_strips(kernel: Elementwise, target: Target) -> Strips | None:
    """Bytes are bound by arithmetic, of which a short row's loop and its columns' own are much."""
    length, used = kernel.length, operands_used(kernel.expression)
    if type(kernel) is not Elementwise or kernel.block or not kernel.outer or not kernel.output:
        return None
    if not isinstance(length, int) or not LANES <= length <= _LONGEST_IN_STRIPS:
        return None
    steps = {i: kernel.inputs[i].strides[-2:] for i in used}
    leader = next((i for i, (down, across) in steps.items() if down != 0 and across == 1), None)
    if leader is None or (0, 1) not in steps.values() or typical(kernel.outer[-1]) < LANES:
        return None
    is_plain = kernel.output.strides[-1] == 1 and all(x in (0, 1) for _, x in steps.values())
    # Wider elements are bound by memory, which is quicker to read in order.
    if not is_plain or max(x.dtype.itemsize for x in (kernel.inputs[leader], kernel.output)) > 1:
        return None
    widths = span_widths(target, length)
    return Strips(
        *(kernel.outer, multiple_at_run_time(int(length), widths[-1]), (), kernel.expression),
        *(kernel.inputs, kernel.output, kernel.observed_range, leader),
        widths=widths,
    )


def _with_shared_strides(access: Access, outer: int) -> Access:
    """Leave to run time the outer strides, and any other that is too long for a shuffle."""
    strides = (
        at_run_time(x) if i < outer or typical(x) > _SHARED_LENGTH else x
        for i, x in enumerate(access.strides)
    )
    return Access(access.pointer, tuple(strides))


def _walk(
    views: Sequence[View], leader: int, max_elements: int
) -> tuple[list[tuple[Any, Shape]], int]:
    """Return the merged axes in one view's order, and how many of the last make a block: short
    axes through which that view is dense, as it is along the axis before them."""
    ordered = [view.transpose(views[leader].order()) for view in views]
    axes = _merged(ordered, ordered[-1].shape)
    for block in range(len(axes) - 1):
        sizes = tuple(size for size, _ in axes[-block - 2 :])
        dense = tuple(steps[leader] for _, steps in axes[-block - 2 :]) == dense_strides(sizes)
        known = not any(isinstance(size, Dim) for size in sizes[1:])
        fills_half = known and sizes[-1] > LANES // 2 and all(s in (0, 1) for s in axes[-1][1])
        if fills_half or not (dense and known and 0 < math.prod(sizes[1:]) <= max_elements):
            return axes, block
    return axes, len(axes) - 1


def _merged(views: Sequence[View], shape: Shape) -> list[tuple[Any, Shape]]:
    axes = merge_axes(shape, [view.strides for view in views])
    return axes if axes else [(1, (1,) * len(views))]


def _accesses(views: Sequence[View], axes: Sequence[tuple[Any, Shape]]) -> list[Access]:
    return [
        Access(view.address, tuple(steps[i] for _, steps in axes)) for i, view in enumerate(views)
    ]


def _rows(
    target: Target,
    node: Node,
    inputs: Sequence[View],
    outputs: Sequence[View],
    observed_range: Address | None,
) -> Rows:
    (expr, *others), domain = node.attributes["expressions"], domain_of(node)
    shapes = expression_shapes([expr, *others], [value.shape for value in node.operands])
    if any(e.op in ROW_REDUCTIONS and shapes[e.arguments[0]][-1] != domain[-1] for e in shapes):
        raise NoKernel("its reductions are over rows of different lengths")
    largest, last = max(inputs, key=_bytes_read), len(domain) - 1
    order = [*(axis for axis in largest.order() if axis != last), last]
    views = [
        view.transpose(order) for view in (*inputs, *(x.broadcast_to(domain) for x in outputs))
    ]
    outer = _merged(views, views[0].shape[:-1])
    across = (
        not largest.is_unit(last)
        and outer[-1][1][inputs.index(largest)] == 1
        and typical(outer[-1][0]) >= LANES // 2
    )
    accesses = _accesses(views, [*outer, (domain[-1], tuple(v.strides[-1] for v in views))])
    accesses = [_with_shared_strides(x, len(outer) - across) for x in accesses]
    loaded, (stored, *further) = tuple(accesses[: len(inputs)]), accesses[len(inputs) :]
    varying = tuple(i for i, value in enumerate(node.operands) if value.shape[-1:] == domain[-1:])
    length = multiple_at_run_time(domain[-1], LANES)
    shape, results = (
        tuple(n if across else at_run_time(n) for n, _ in outer),
        tuple(map(Result, others, further)),
    )
    is_short = isinstance(length, int) and length <= _SHORT_ROW and typical(product(shape)) >= LANES
    together = (4 if target.registers >= 32 else 2) if is_short and not across else 1
    fields = loaded, varying, stored, observed_range, results, together
    return Rows(shape, length, across, expr, *fields)


def observe_range(schedule: Schedule, node: Node) -> None:
    """Read a value once more for its range, since the step that wrote it could not find that."""
    x, result = schedule.view(node.operands[0]), View.dense(F32, (2,), kind="zeroed")
    reading = elementwise(operand(0, x.dtype), [x], x, result.address)
    schedule.add(dataclasses.replace(reading, output=None), "range", result)
    schedule.place(node.outputs[0], result)
