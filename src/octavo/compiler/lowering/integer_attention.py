"""Lower attention of bytes."""

from __future__ import annotations

from operator import index

from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.nodes import Node
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.attention.integer import IntegerAttention
from octavo.runtime.buffers import View

# Heads next to one another, as the product that follows wants them.
_HEADS_INNER = (0, 2, 1, 3)


def integer_attention(schedule: Schedule, node: Node) -> None:
    q, k, v = (schedule.with_unit_stride(schedule.view(value)) for value in node.operands[:3])
    (batch, heads, queries, depth), (keys, value_depth) = q.shape, v.shape[2:]
    (result,), bias = node.outputs, None
    if given := node.input(5):
        view = schedule.view(given)
        view = view if view.strides[2] == 0 else schedule.with_unit_stride(view, 2)
        bias = Access.of(view.broadcast_to((batch, heads, queries, keys)))
    scales = [schedule.view(value) for value in node.operands[3:5]]
    output = schedule.allocate(result, _HEADS_INNER)
    output = output if output.is_unit(3) else View.dense(F32, result.shape, _HEADS_INNER)
    kernel = IntegerAttention(
        *(batch, heads, queries, keys, index(depth), index(value_depth)),
        q=Access.of(q),
        k=Access.of(k),
        v=Access.of(v),
        q_scale=Access.of(scales[0]),
        k_scale=Access.of(scales[1]),
        bias=bias,
        output=Access.of(output),
    )
    work = kernel.multiply_adds()
    schedule.add(kernel, "attention", output, arithmetic="uint8 x uint8", multiply_adds=work)
    schedule.place(result, output)
