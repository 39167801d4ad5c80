"""Grouped-query attention over a cache, as language models use it."""

from dataclasses import replace

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_equal
from octavo.graph.dims import Size
from octavo.graph.expression import apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    along,
    count_to,
    refuse,
    require_rank,
    scalar,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.attention import Attending, default_scale, merge_heads, split_heads
from octavo.ops.microsoft.group_query_cache import CacheFormat, FullCache, WindowedCache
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


def _before(stop: Value, count: Value) -> Value:
    """Return the position of the first of the last `count` tokens, or 0 for a padded prompt."""
    return compute(lambda stop, count: apply("max", stop - count, 0), stop, count)


def _without_padding(x: Value, count: Value, *, axis: int) -> Value:
    """Zero all but each row's first `count` positions along an axis."""
    steps = along(count_to(x.shape[axis]), axis, x.ndim)
    return compute(lambda x, i, n: where(i < n, x, 0), x, steps, along(count, 0, x.ndim))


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
) -> tuple[Value | None, ...]:
    """Row `b` holds `seqlens_k[b] + 1` tokens after this step, of which `query_seqlens[b]` are new.
    Without that input only a first prompt may be padded. Keys and values of length 0 mean that the
    past, which another layer has written, already holds them."""
    check_choice("qk_output", qk_output, (0, 1, 2))
    check_choice("causal", causal, (0, 1))
    if bool(key) != bool(value) or bool(past_key) != bool(past_value):
        raise InvalidValueError("keys and values must be given together, and so must their pasts")
    if not causal and (local_window_size >= 0 or query_seqlens):
        raise InvalidValueError("local_window_size and query_seqlens need causal=1")
    batch, length, _ = require_rank(query, 3, "query")
    (total,) = scalar(total_sequence_length, "total_sequence_length").sizes()
    turned, v = _heads(query, key, value, num_heads, kv_num_heads)
    added = v.shape[2]
    require_equal(added * (added - length), 0, f"{length} queries cannot have {added} new keys")

    stop = compute(lambda last: last + 1, reshaped(cast_to(seqlens_k, np.int32), (batch, 1)))
    count = reshaped(query_seqlens, (batch, 1)) if query_seqlens else as_value(length, np.int32)
    first = _before(stop, count)
    positions = op.Add(first, count_to(length))

    if q_norm_weight or k_norm_weight:
        weights = q_norm_weight, k_norm_weight
        epsilons = [qk_norm_epsilon if e is None else e for e in (q_norm_epsilon, k_norm_epsilon)]
        norms = zip(_apart(turned, num_heads), weights, epsilons, strict=True)
        turned = [
            normalize(x, weight, None, epsilon, center=False) if weight else x
            for x, weight, epsilon in norms
        ]
    if do_rotary == 1:
        if not (cos_cache and sin_cache):
            raise InvalidValueError("do_rotary needs cos_cache and sin_cache")
        if query_seqlens:  # Padding may lie beyond the tables.
            rows = _without_padding(position_ids or positions, count, axis=1)
        else:
            rows = _rotary_positions(position_ids, positions, total)
        cos, sin = op.Gather(cos_cache, rows), op.Gather(sin_cache, rows)
        turned = [
            rotate(x, sliced(cos, 1, 0, n), sliced(sin, 1, 0, n), int(rotary_interleaved == 1))
            for x, n in zip(turned, (length, added), strict=False)
        ]
    q, k = _apart(turned, num_heads)
    start = first if added == length else _before(stop, as_value(added, np.int32))
    if query_seqlens:
        require_equal(added, length, "query_seqlens needs as many new keys as queries")
        k, v, start = _without_padding(k, count, axis=2), _without_padding(v, count, axis=2), first

    cache: FullCache | WindowedCache = FullCache(start, total)
    if sliding_window_cache == 1:
        refuse(qk_output=qk_output)
        require_equal(added, length, "sliding_window_cache needs as many new keys as queries")
        cache = WindowedCache.of(past_key, local_window_size, start, stop)
    formats = [
        CacheFormat(kind, kv_cache_bit_width, scales)
        for kind, scales in ((k_quant_type, k_scale), (v_quant_type, v_scale))
    ]
    keys, values = formats[0].extend(cache, past_key, k), formats[1].extend(cache, past_value, v)
    if attention_bias or qk_output:
        keys, values = keys.cut(cache.columns(length)), values.cut(cache.columns(length))

    visible = cache.rows_of(compute(lambda i: i + 1, positions)) if causal else None
    if not head_sink and smooth_softmax == 1:
        head_sink = as_value(np.zeros(1, np.float32))
    attending = Attending(
        *(keys.scale_channels(q), keys.dequantized(), values.dequantized()),
        default_scale(q, scale or None),
        attention_bias and widen_value(cache.bias_columns(attention_bias, length)),
        visible,
        cache.rows_of(stop),
        head_sink,
        softcap=max(softcap, 0),
        window=max(local_window_size, 0),
    )
    if local_window_size == 0:
        attending = replace(attending, visible=as_value([[0]], np.int32))
    if qk_output:
        stages = attending.stages(hidden=0)
        y, scores = stages.y, cast_to(stages.masked if qk_output == 1 else stages.weights, q.dtype)
    else:
        y, scores = attending.result(), None
    y = merge_heads(cast_to(values.scale_channels(y), q.dtype))
    return y, keys.present, values.present, scores, keys.present_scales, values.present_scales
