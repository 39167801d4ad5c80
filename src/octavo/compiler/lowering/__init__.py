"""Choose a layout for each value and a kernel for each node."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from octavo.compiler.lowering import (
    attention,
    indexing,
    maps,
    movement,
    products,
    recurrence,
    windows,
)
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.lowering.siblings import join_siblings
from octavo.graph.nodes import Graph, Node
from octavo.jit.targets.target import Target
from octavo.ops.core.interpreter import blaming
from octavo.ops.core.table import lookup

_LOWERINGS: dict[str, Callable[[Schedule, Node], None]] = {
    "Reshape": movement.reshape,
    "Transpose": movement.transpose,
    "Slice": movement.slice_axes,
    "Expand": movement.expand,
    "Concat": movement.concat,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather,
    "GatherND": indexing.gather,
    "ScatterElements": indexing.scatter,
    "ScatterND": indexing.scatter,
    "octavo.Recur": recurrence.recurrence,
    "CumSum": indexing.running_sum,
    "octavo.LookUp": indexing.look_up,
    "Range": movement.count,
    "octavo.Sizes": movement.sizes,
    "octavo.Append": movement.append,
    "octavo.Map": maps.lower_map,
    "octavo.Extent": maps.extent,
    "MatMul": products.matrix_product,
    "MatMulInteger": products.matrix_product,
    "com.microsoft.MatMulNBits": products.nibble_product,
    "Conv": windows.convolution,
    "ConvInteger": windows.convolution,
    "MaxPool": windows.pool,
    "AveragePool": windows.pool,
    "octavo.Attention": attention.attention,
}


def lower(graph: Graph, target: Target, float_reasons: Mapping[str, str]) -> Schedule:
    schedule = Schedule(graph, target, float_reasons, maps.copy)
    for node in schedule.nodes:
        schedule.node = node
        with blaming(node):
            try:
                if node.op not in _LOWERINGS:
                    delegated = lookup(node.op).form == "delegated"
                    raise NoKernel(
                        f"{node.op} is delegated to onnx.reference"
                        if delegated
                        else f"{node.op} has no kernel"
                    )
                _LOWERINGS[node.op](schedule, node)
            except NoKernel as reason:
                schedule.run_in_numpy(node, str(reason))
    for value, result in zip(graph.outputs, schedule.outputs, strict=True):
        schedule.copy(schedule.view(value), result)
    schedule.steps = join_siblings(schedule.steps)
    products.expect_lone_rows(schedule)
    return schedule
