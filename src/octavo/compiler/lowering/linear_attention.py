"""Lower linear attention."""

from __future__ import annotations

import math
from operator import index

from octavo.compiler.lowering.maps import elementwise
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.expression import apply, operand
from octavo.graph.nodes import Node
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.linear_attention import LinearAttention
from octavo.runtime.buffers import View


def linear_attention(schedule: Schedule, node: Node) -> None:
    if len(node.outputs) > 2 or any(value.dtype != F32 for value in node.operands):
        raise NoKernel("the kernel takes float32, and gives only the last state")
    (query, key, value, *_), past, decay, beta = node.operands, *map(node.input, (3, 4, 5))
    query_heads, key_heads = node.attributes["q_num_heads"], node.attributes["kv_num_heads"]
    heads = node.attributes["v_num_heads"] or key_heads
    readers, (batch, length, _) = max(query_heads, heads), query.shape
    key_size, value_size = index(key.shape[2]) // key_heads, index(value.shape[2]) // heads
    if not key_size or not value_size:
        raise NoKernel("the heads are empty")

    def by_head(view: View, count: int) -> Access:
        """Split the last axis into heads. Where it has one number, all the heads share that."""
        *leading, step = view.broadcast_to(view.shape).strides
        size = index(view.shape[2]) // count
        return Access(view.address, (*leading, step * size, step if size > 1 else 0))

    kept = None
    if decay:
        exponentials = View.dense(F32, decay.shape)
        step = elementwise(apply("exp", operand(0, F32)), [schedule.view(decay)], exponentials)
        schedule.add(step, "elementwise", exponentials)
        kept = by_head(exponentials, heads)
    output = schedule.allocate(node.outputs[0])
    output = output if output.is_unit(-1) else View.dense(F32, output.shape)
    states = [schedule.allocate(state) for state in node.outputs[1:]]
    present = states[0] if states else View.dense(F32, (batch, heads, key_size, value_size))
    kernel = LinearAttention(
        batch,
        length,
        heads=heads,
        readers=readers // heads,
        query_share=readers // query_heads,
        key_share=heads // key_heads,
        key_size=key_size,
        value_size=value_size,
        scale=node.attributes["scale"] or 1 / math.sqrt(key_size),
        query=by_head(schedule.view(query), query_heads),
        key=by_head(schedule.view(key), key_heads),
        value=by_head(schedule.with_unit_stride(schedule.view(value)), heads),
        kept=kept,
        rates=by_head(schedule.view(beta), heads) if beta else None,
        past=Access.of(schedule.view(past)) if past else None,
        output=by_head(output, readers),
        present=Access.of(present),
    )
    work = batch * length * key_size * value_size * (heads * (1 + bool(beta)) + readers)
    schedule.add(kernel, "attention", output, present, multiply_adds=work)
    for result, view in zip(node.outputs, (output, present), strict=False):
        schedule.place(result, view)
