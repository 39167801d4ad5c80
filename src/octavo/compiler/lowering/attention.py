"""Lower attention."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.compiler.fusion import Chain
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.dims import Dim, Shape
from octavo.graph.nodes import Node, Value
from octavo.jit.indices import planned
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.attention.decode import DecodeAttention, MergeSplits, partial_size, split_count
from octavo.kernels.attention.operands import Operands
from octavo.kernels.attention.prefill import PrefillAttention
from octavo.runtime.buffers import View

# Heads next to one another, as the product that follows wants them.
_HEADS_INNER = (0, 2, 1, 3)


def attention(schedule: Schedule, chains: Sequence[Chain]) -> None:
    (chain,) = chains
    node, observed = chain.anchor, schedule.observed_range(chain)
    (result,) = node.outputs
    if result.dtype != F32:
        raise NoKernel(f"attention in {result.dtype} has no kernel")
    output = schedule.allocate(result, _HEADS_INNER)
    output = output if output.is_unit(3) else View.dense(F32, result.shape, _HEADS_INNER)
    x = _operands(schedule, node, output)

    rows = (x.batch, x.heads, (1 - x.is_prefill) * x.queries, split_count(x.max_keys_seen))
    partials = Access.of(View.dense(F32, tuple(map(planned, (*rows, partial_size(x.value_depth))))))
    decode, prefill = DecodeAttention(x, partials, observed), PrefillAttention(x, observed)
    merge = MergeSplits(*rows, x.value_depth, partials, x.output, x.zero_nan_rows, observed)
    work = ((decode, decode.multiply_adds()), (merge, 0), (prefill, prefill.multiply_adds()))
    for kernel, multiply_adds in work:
        if kernel.tasks() != 0:
            reason = "the model computes attention in float"
            schedule.add(kernel, "attention", output, multiply_adds=multiply_adds, reason=reason)
    schedule.place_results(chain, output, observed)


def _operands(schedule: Schedule, node: Node, output: View) -> Operands:
    q, k, v = (schedule.with_unit_stride(schedule.view(value)) for value in node.operands[:3])
    bias, visible, keep, sinks, k_scale, v_scale, lengths = map(node.input, range(3, 10))
    (batch, heads, queries, depth), (_, kv_heads, keys, value_depth) = q.shape, v.shape

    def stretched(value: Value | None, shape: Shape) -> Access | None:
        return Access.of(schedule.view(value).broadcast_to(shape)) if value else None

    def mask(value: Value | None) -> Access | None:
        """The prefill kernel loads sixteen queries at a time."""
        if value is None:
            return None
        view = schedule.view(value)
        view = view if view.strides[2] == 0 else schedule.with_unit_stride(view, 2)
        return Access.of(view.broadcast_to((batch, heads, queries, keys)))

    return Operands(
        *(batch, kv_heads, heads // kv_heads, queries, keys, depth, value_depth),
        q=Access.of(q),
        k=Access.of(k),
        v=Access.of(v),
        output=Access.of(output),
        bias=mask(bias),
        visible=stretched(visible, (batch, queries)),
        keep=mask(keep),
        sinks=stretched(sinks, (heads,)),
        k_scale=stretched(k_scale, (batch, kv_heads, keys, 1)),
        v_scale=stretched(v_scale, (batch, kv_heads, keys, 1)),
        lengths=stretched(lengths, (batch, 1)),
        scale=node.attributes["scale"],
        softcap=node.attributes["softcap"],
        window=node.attributes["window"],
        zero_nan_rows=bool(node.attributes["zero_nan_rows"]),
        is_square=isinstance(queries, Dim) and queries == keys,
    )
