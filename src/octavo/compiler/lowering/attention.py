"""Lower attention."""

from __future__ import annotations

from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.nodes import Node
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.attention.softmax_attention import DecodingAttention, TiledAttention
from octavo.runtime.buffers import View

# Heads next to one another, as the product that follows wants them.
_HEADS_INNER = (0, 2, 1, 3)


def attention(schedule: Schedule, node: Node) -> None:
    (result,), bias, visible = node.outputs, node.input(3), node.input(4)
    if result.dtype != F32 or (bias and bias.dtype != F32):
        raise NoKernel(f"attention in {result.dtype} has no kernel")
    q, k, v = (schedule.with_unit_stride(schedule.view(value)) for value in node.operands[:3])
    (batch, heads, queries, depth), (_, shared_heads, keys, value_depth) = q.shape, v.shape
    added = seen = None
    if bias:
        view = schedule.view(bias)
        view = view if view.strides[2] == 0 else schedule.with_unit_stride(view, 2)
        added = Access.of(view.broadcast_to((batch, heads, queries, keys)))
    if visible:
        seen = Access.of(schedule.view(visible).broadcast_to((batch, queries)))
    output = schedule.room_for(result, _HEADS_INNER)
    output = output if output.is_unit(3) else View.dense(F32, result.shape, _HEADS_INNER)
    sizes = (batch, heads, heads // shared_heads, queries, keys, depth, value_depth)
    operands = (Access.of(q), Access.of(k), Access.of(v))
    for kind in (DecodingAttention, TiledAttention):
        kernel = kind(*sizes, node.attributes["scale"], *operands, added, seen, Access.of(output))
        if kernel.tasks() != 0:
            reason = "the model computes attention in float"
            schedule.add(
                kernel, "attention", output, multiply_adds=kernel.multiply_adds(), reason=reason
            )
    schedule.place(result, output)
