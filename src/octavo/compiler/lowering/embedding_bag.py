"""Lower `octavo.EmbeddingBag`."""

from __future__ import annotations

from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.nodes import Node
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.indexing.embedding_bag import EmbeddingBag
from octavo.runtime.buffers import View
from octavo.runtime.staging import at_run_time


def embedding_bag(schedule: Schedule, node: Node) -> None:
    (table, indices, offsets), (result,) = node.operands[:3], node.outputs
    bags, width = result.shape
    if result.dtype != F32 or not isinstance(width, int) or not width:
        raise NoKernel("the kernel gives float32 rows of a known width")
    rows, weights, parameters = table.shape[0], node.input(3), None
    if (scales := node.input(4)) and (zero_points := node.input(5)):
        scale, shift = (schedule.view(p).broadcast_to((rows,)) for p in (scales, zero_points))
        parameters = Access.of(scale), Access.of(shift)
    output = schedule.allocate(result)
    output = output if output.is_unit(-1) else View.dense(F32, result.shape)
    kernel = EmbeddingBag(
        table=Access.of(schedule.with_unit_stride(schedule.view(table))),
        rows=at_run_time(rows),
        width=width,
        packed=bool(node.attributes["packed"]),
        indices=Access.of(schedule.view(indices)),
        count=indices.shape[0],
        offsets=Access.of(schedule.view(offsets)),
        edges=offsets.shape[0],
        weights=Access.of(schedule.view(weights)) if weights else None,
        parameters=parameters,
        mode=node.attributes["mode"],
        bags=bags,
        output=Access.of(output),
    )
    schedule.add(kernel, "gather", output)
    schedule.place(result, output)
