"""Multi-head attention, with or without its input projection."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_equal
from octavo.graph.dims import Size
from octavo.graph.expression import where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.shorthand import (
    BYTES,
    WIDE_FLOATS,
    count_to,
    refuse,
    require_rank,
    require_shape,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.attention import (
    add_biases,
    attend,
    attend_in_stages,
    bias_where,
    default_scale,
    merge_heads,
    split_heads,
)
from octavo.ops.microsoft.qlinear import matmul_integer_to_float
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# A score this far below the others has no weight in float32, so its key need not be visited.
HIDING_FILL = -10000.0


def _padding(
    mask: Value | None, q: Value, keys: Size, fill: float
) -> tuple[Value | None, Value | None]:
    """Return a bias or the counts of visible keys, for a mask in any of its forms."""
    if mask is None:
        return None, None
    batch = q.shape[0]
    if mask.ndim in (2, 3):
        shape = (mask.shape[0], 1, mask.shape[1] if mask.ndim == 3 else 1, mask.shape[-1])
        return bias_where(lambda m: m > 0, q.dtype, reshaped(mask, shape), fill=fill), None
    (count,) = require_rank(mask, 1, "a mask with neither 2 nor 3 axes")
    mask = cast_to(mask, np.int32)
    if count == 2 * batch:
        end, start = (reshaped(sliced(mask, 0, i, i + batch), (batch, 1, 1, 1)) for i in (0, batch))
        inside = count_to(keys), start, end
        return bias_where(lambda i, a, b: (a <= i) & (i < b), q.dtype, *inside, fill=fill), None
    if count == 3 * batch + 2:  # The lengths, and then where a packed batch would start each row.
        mask = sliced(mask, 0, 0, batch)
    require_shape(mask, (batch,), "the key lengths")
    if fill > HIDING_FILL:
        ends = reshaped(mask, (batch, 1, 1, 1))
        return bias_where(lambda i, end: i < end, q.dtype, count_to(keys), ends, fill=fill), None
    # Lowering every score alike hides nothing.
    return None, compute(lambda n: where(n > 0, n, 2**31 - 1), reshaped(mask, (batch, 1)))


class _Masking(NamedTuple):
    mask: Value | None
    bias: Value | None
    causal: int
    fill: float

    def restrictions(self, q: Value, k: Value) -> tuple[Value | None, Value | None]:
        """Return the `bias` and `visible` inputs of `octavo.Attention`."""
        queries, keys = q.shape[2], k.shape[2]
        padding, visible = _padding(self.mask, q, keys, self.fill)
        if self.causal:
            first = as_value(keys - queries + 1, np.int32)
            earlier = reshaped(op.Add(count_to(queries), first), (1, queries))
            visible = op.Min(earlier, visible) if visible else earlier
        return add_biases(padding, self.bias and widen_value(self.bias)), visible


def _self_attention(
    projected: Value,
    sizes: Sequence[Size] | None,
    heads: int,
    past: Value | None,
    masking: _Masking,
    scale: float | None,
    outputs: int,
) -> tuple[Value, ...]:
    """Attend over queries, keys and values that lie side by side in `projected`."""
    total = require_rank(projected, 3, "the input")[2]
    sizes = sizes or [total // 3] * 3
    require_equal(sum(sizes), total, f"the weights' {total} columns do not split into {sizes}")
    q, k, v = (
        split_heads(sliced(projected, 2, start, stop), heads)
        for start, stop in pairwise(accumulate(sizes, initial=0))
    )
    if past:
        k, v = (op.Concat(op.Gather(past, i), new, axis=2) for i, new in enumerate((k, v)))
    restrictions = masking.restrictions(q, k)
    y = merge_heads(attend(q, k, v, *restrictions, default_scale(q, scale or None)))
    if outputs == 1:
        return (y,)
    return y, op.Concat(*(reshaped(x, (1, *x.shape)) for x in (k, v)), axis=0)


@composite("com.microsoft.Attention", WIDE_FLOATS)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = HIDING_FILL,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    refuse(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length,
    )
    projected = op.MatMul(x, weights)
    projected = op.Add(projected, bias) if bias else projected
    masking = _Masking(mask_index, attention_bias, unidirectional, mask_filter_value)
    return _self_attention(projected, qkv_hidden_sizes, num_heads, past, masking, scale, outputs)


@composite("com.microsoft.QAttention", BYTES)
def quantized_attention(
    x: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = HIDING_FILL,
    past_present_share_buffer: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(
        x, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias
    )
    masking = _Masking(mask_index, None, unidirectional, mask_filter_value)
    return _self_attention(projected, None, num_heads, past, masking, scale, outputs)


def _unpacked(packed: Value) -> list[Value]:
    """Split `[B, S, H, count, D]` into `count` tensors `[B, S, H * D]`."""
    batch, length, heads, count, size = require_rank(packed, 5, "a packed input")
    return [
        reshaped(sliced(packed, 3, i, i + 1), (batch, length, heads * size)) for i in range(count)
    ]


@composite("com.microsoft.MultiHeadAttention", WIDE_FLOATS)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = HIDING_FILL,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if bool(past_key) != bool(past_value):
        raise InvalidValueError("past_key and past_value must be given together")
    if key is None:
        query, key, value = _unpacked(query)
    elif value is None:
        key, value = _unpacked(key)
    hidden = query.shape[-1]

    def as_heads(x: Value, position: int) -> Value:
        """Keys and values that already have heads come from a cache, and have had their bias."""
        if x.ndim == 4:
            return x
        if bias:
            x = op.Add(x, sliced(bias, 0, position * hidden, position * hidden + x.shape[-1]))
        return split_heads(x, num_heads)

    q, k, v = as_heads(query, 0), as_heads(key, 1), as_heads(value, 2)
    if past_key:
        k, v = op.Concat(past_key, k, axis=2), op.Concat(past_value, v, axis=2)
    masking = _Masking(key_padding_mask, attention_bias, unidirectional, mask_filter_value)
    restrictions = masking.restrictions(q, k)
    scale = default_scale(q, scale or None)
    if outputs < 4:
        return merge_heads(attend(q, k, v, *restrictions, scale)), k, v
    stages = attend_in_stages(q, k, v, *restrictions, scale)
    return merge_heads(stages.y), k, v, stages.masked
