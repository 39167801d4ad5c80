"""Grouped-query attention over a cache, as language models use it."""

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.dims import Size, maximum
from octavo.graph.expression import apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    count_to,
    refuse,
    require_rank,
    scalar,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.attention import (
    add_biases,
    attend,
    attend_in_stages,
    default_scale,
    hide_keys,
    merge_heads,
    split_heads,
    window_bias,
)
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.normalization import normalize
from octavo.ops.onnx.nn.rotary import rotate
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _rotary_positions(position_ids: Value | None, positions: Value, total: Size) -> Value:
    """A first prompt counts up from the first of the given positions, and ignores the others."""
    if position_ids is None:
        return positions
    first = sliced(sliced(position_ids, 0, 0, 1), 1, 0, 1)
    return compute(
        lambda given, first, step, past: where(past > 0, given, first + step.cast(first.dtype)),
        *(position_ids, first, positions, total - positions.shape[1]),
    )


def _heads(
    query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> tuple[list[Value], Value]:
    """Return the queries and keys, and the values.

    Packed queries and keys are neighbours, and stay one tensor so that one node turns them.
    """
    if key and value:
        return [split_heads(query, heads), split_heads(key, kv_heads)], split_heads(value, kv_heads)
    packed, both = split_heads(query, heads + 2 * kv_heads), heads + kv_heads
    return [sliced(packed, 1, 0, both)], sliced(packed, 1, both, both + kv_heads)


def _apart(turned: list[Value], heads: int) -> list[Value]:
    if len(turned) == 2:
        return turned
    (both,) = turned
    return [sliced(both, 1, 0, heads), sliced(both, 1, heads, both.shape[1])]


def _appended(past: Value | None, new: Value, start: Value, total: Size) -> Value:
    """A past that is longer than `total` is a buffer with room to spare, and keeps its length."""
    past = past or sliced(new, 2, 0, 0)
    capacity = maximum(total, require_rank(past, 4, "the past")[2])
    return call("octavo.Append", past, new, reshaped(start, start.shape[:1]), capacity)


@composite("com.microsoft.GroupQueryAttention", WIDE_FLOATS)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """Row `b` holds `seqlens_k[b] + 1` tokens after this step. A first prompt may be padded."""
    refuse(
        k_scale=k_scale,
        v_scale=v_scale,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        query_seqlens=query_seqlens,
        sliding_window_cache=sliding_window_cache,
    )
    check_choice("qk_output", qk_output, (0, 1, 2))
    if bool(key) != bool(value) or bool(past_key) != bool(past_value):
        raise InvalidValueError("keys and values must be given together, and so must their pasts")
    batch, length, _ = require_rank(query, 3, "query")
    (total,) = scalar(total_sequence_length, "total_sequence_length").sizes()
    last = reshaped(cast_to(seqlens_k, np.int32), (batch, 1))
    start = compute(lambda last, n: apply("max", last + 1 - n, 0), last, as_value(length, np.int32))
    positions = op.Add(start, count_to(length))

    turned, v = _heads(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight or k_norm_weight:
        weights, epsilons = (q_norm_weight, k_norm_weight), (q_norm_epsilon, k_norm_epsilon)
        norms = zip(_apart(turned, num_heads), weights, epsilons, strict=True)
        turned = [
            normalize(x, weight, None, epsilon or qk_norm_epsilon, center=False) if weight else x
            for x, weight, epsilon in norms
        ]
    if do_rotary:
        if not (cos_cache and sin_cache):
            raise InvalidValueError("do_rotary needs cos_cache and sin_cache")
        rows = _rotary_positions(position_ids, positions, total)
        cos, sin = op.Gather(cos_cache, rows), op.Gather(sin_cache, rows)
        turned = [rotate(x, cos, sin, rotary_interleaved) for x in turned]
    q, k = _apart(turned, num_heads)

    present = k, v = _appended(past_key, k, start, total), _appended(past_value, v, start, total)
    visible = compute(lambda last: last + 1, last)
    if causal:
        visible = compute(lambda position, last: apply("min", position, last) + 1, positions, last)
    if attention_bias or qk_output:
        k, v = sliced(k, 2, 0, total), sliced(v, 2, 0, total)
    bias = attention_bias and widen_value(sliced(attention_bias, 3, 0, total))
    if local_window_size > 0:
        bias = add_biases(bias, window_bias(positions, k.shape[2], local_window_size - 1, q.dtype))
    scale = default_scale(q, scale or None)
    if not head_sink and smooth_softmax == 1:
        head_sink = as_value(np.zeros(1, np.float32))
    if not (softcap or head_sink or qk_output):
        return merge_heads(attend(q, k, v, bias, visible, scale)), *present
    stages = attend_in_stages(q, k, v, bias, visible, scale, softcap=softcap, sinks=head_sink)
    scores = hide_keys(stages.products, visible, 0) if qk_output == 1 else stages.weights
    return merge_heads(stages.y), *present, scores
