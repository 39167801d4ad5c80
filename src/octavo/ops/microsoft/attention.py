"""Multi-head attention, with or without its input projection."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import index
from typing import NamedTuple

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Size
from octavo.graph.expression import where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import working_dtype
from octavo.ops.core.shorthand import (
    BYTES,
    WIDE_FLOATS,
    count_to,
    expand,
    refuse,
    require_rank,
    require_shape,
    scalar,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.attention import (
    Attending,
    add_biases,
    bias_where,
    default_scale,
    merge_heads,
    split_heads,
)
from octavo.ops.microsoft.qlinear import matmul_integer_to_float
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.rotary import rotate
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# A score this far below the others has no weight in float32, so its key need not be visited.
HIDING_FILL = -10000.0


def _padding(
    mask: Value | None, q: Value, keys: Size, fill: float, *, as_bias: bool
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
    if as_bias or fill > HIDING_FILL:
        ends = reshaped(mask, (batch, 1, 1, 1))
        return bias_where(lambda i, end: i < end, q.dtype, count_to(keys), ends, fill=fill), None
    # Lowering every score alike hides nothing.
    return None, compute(lambda n: where(n > 0, n, 2**31 - 1), reshaped(mask, (batch, 1)))


class _Masking(NamedTuple):
    mask: Value | None
    bias: Value | None
    causal: int
    fill: float

    def attending(
        self, q: Value, k: Value, v: Value, past: Size, scale: float | None, *, scores: bool = False
    ) -> Attending:
        """If the `scores` are an output, padding must lower them rather than hide its keys."""
        queries = q.shape[2]
        padding, visible = _padding(self.mask, q, k.shape[2], self.fill, as_bias=scores)
        if self.causal:
            # The first query is level with the first new key, and the last sees every key.
            sizes = (as_value(size, np.int32) for size in (past, queries, k.shape[2]))
            earlier = compute(
                lambda i, past, queries, keys: where(i + 1 < queries, past + i + 1, keys),
                *(reshaped(count_to(queries), (1, queries)), *sizes),
            )
            visible = op.Min(earlier, visible) if visible else earlier
        bias = add_biases(padding, self.bias and widen_value(self.bias))
        return Attending(q, k, v, default_scale(q, scale or None), bias, visible)


def _past_length(past: Value | None, past_sequence_length: Value | None) -> Size:
    """With `past_sequence_length`, the past is a buffer whose other rows are unused."""
    if past is None:
        return 0
    capacity = require_rank(past, 4, "the past")[2]
    if past_sequence_length is None:
        return capacity
    (length,) = scalar(past_sequence_length, "past_sequence_length").sizes()
    require_at_most(0, length, f"past_sequence_length is {length}, but must not be negative")
    return length


def _extended(
    past: Value | None, new: Value, length: Size, *, is_buffer: bool, beams: Value | None = None
) -> tuple[Value, Value]:
    """Return the keys or values to attend to, and the present. `beams` is `cache_indirection`."""
    if past is None:
        return new, new
    if not is_buffer:
        present = op.Concat(past, new, axis=2)
        return present, present
    total, capacity = length + new.shape[2], past.shape[2]
    require_at_most(total, capacity, f"{total} tokens do not fit in a past buffer of {capacity}")
    used = sliced(past, 2, 0, length)
    present = op.Concat(used, new, sliced(past, 2, total, capacity), axis=2)
    if beams is None:
        return sliced(present, 2, 0, total), present
    return op.Concat(_from_beams(used, beams), new, axis=2), present


def _from_beams(past: Value, beams: Value) -> Value:
    """Take each token of `past[B * W, H, S, D]` from the beam that `beams[B, W, S]` names."""
    (batch, width, _), (rows, heads, length, size) = require_rank(beams, 3, "the beams"), past.shape
    require_equal(batch * width, rows, f"{batch} times {width} beams do not make a batch of {rows}")
    shape = (batch, width, heads, length, size)
    chosen = reshaped(sliced(beams, 2, 0, length), (batch, width, 1, length, 1))
    tokens = op.GatherElements(reshaped(past, shape), expand(chosen, shape), axis=1)
    return reshaped(tokens, past.shape)


def _rotated(x: Value, first: Size, features: int) -> Value:
    """Apply GPT-NeoX's rotary embedding to the first `features`, from position `first`."""
    length = x.shape[2]
    frequencies = (10000.0 ** -(np.arange(0, features, 2) / features)).astype(np.float32)
    positions = reshaped(op.Add(count_to(length), as_value(first, np.int32)), (1, length, 1))
    angles = compute(lambda i, frequency: i.cast(np.float32) * frequency, positions, frequencies)
    return rotate(x, op.Cos(angles), op.Sin(angles), interleaved=0)


def _self_attention(
    projected: Value,
    sizes: Sequence[Size] | None,
    heads: int,
    past: Value | None,
    masking: _Masking,
    scale: float | None,
    outputs: int,
    *,
    past_sequence_length: Value | None = None,
    rotary_features: int | None = None,
) -> tuple[Value, ...]:
    """Attend over queries, keys and values that lie side by side in `projected`. With
    `rotary_features`, that many of each head are turned, or all of them if it is 0."""
    total = require_rank(projected, 3, "the input")[2]
    sizes = sizes or [total // 3] * 3
    require_equal(sum(sizes), total, f"the weights' {total} columns do not split into {sizes}")
    q, k, v = (
        split_heads(sliced(projected, 2, start, stop), heads)
        for start, stop in pairwise(accumulate(sizes, initial=0))
    )
    pasts = [past and op.Gather(past, i) for i in range(2)]
    length = _past_length(pasts[0], past_sequence_length)
    if rotary_features is not None:
        q, k = (_rotated(x, length, rotary_features or index(x.shape[3])) for x in (q, k))
    (k, present_key), (v, present_value) = (
        _extended(old, new, length, is_buffer=bool(past_sequence_length))
        for old, new in zip(pasts, (k, v), strict=True)
    )
    y = merge_heads(masking.attending(q, k, v, length, scale).result())
    if outputs == 1:
        return (y,)
    return y, op.Concat(*(reshaped(x, (1, *x.shape)) for x in (present_key, present_value)), axis=0)


def _buffer_length(shares_buffer: int, past: Value | None, length: Value | None) -> Value | None:
    """Return `past_sequence_length` where it applies, which is to a past that is a buffer."""
    if shares_buffer and past and not length:
        raise InvalidValueError("past_present_share_buffer needs past_sequence_length")
    return length if shares_buffer else None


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
    projected = op.MatMul(x, weights)
    projected = op.Add(projected, bias) if bias else projected
    masking = _Masking(mask_index, attention_bias, unidirectional, mask_filter_value)
    return _self_attention(
        *(projected, qkv_hidden_sizes, num_heads, past, masking, scale, outputs),
        past_sequence_length=_buffer_length(past_present_share_buffer, past, past_sequence_length),
        rotary_features=rotary_embedding_dim if do_rotary else None,
    )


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
    """The past's length and the beams concern only a past, and so not cross-attention."""
    if bool(past_key) != bool(past_value):
        raise InvalidValueError("past_key and past_value must be given together")
    refuse(cache_indirection=cache_indirection and past_key and not past_sequence_length)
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
    length = _past_length(past_key, past_sequence_length)
    (k, present_key), (v, present_value) = (
        _extended(old, new, length, is_buffer=bool(past_sequence_length), beams=cache_indirection)
        for old, new in ((past_key, k), (past_value, v))
    )
    masking = _Masking(key_padding_mask, attention_bias, unidirectional, mask_filter_value)
    attending = masking.attending(q, k, v, length, scale, scores=outputs > 3)
    if outputs < 4:
        return merge_heads(attending.result()), present_key, present_value
    stages = attending.stages(hidden=float(np.finfo(working_dtype(q.dtype)).min))
    return merge_heads(stages.y), present_key, present_value, stages.masked


@composite("com.microsoft.DecoderMaskedMultiHeadAttention", WIDE_FLOATS)
def decoder_masked_multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = HIDING_FILL,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float | None = None,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """MultiHeadAttention for one query. The shape of `cache_indirection` gives the beam width."""
    require_equal(require_rank(query, 3, "query")[1], 1, "the query must be a single token")
    if beam_width and past_key and not cache_indirection:
        width = scalar(beam_width, "beam_width").sizes()[0]
        require_at_most(width, 1, "a beam_width above 1 needs cache_indirection")
    if outputs > 3 and not output_qk:
        raise InvalidValueError("the qk output needs output_qk=1")
    if key is None:
        query, key, value = op.Split(query, axis=2, num_outputs=3, outputs=3)
    length = _buffer_length(past_present_share_buffer, past_key, past_sequence_length)
    return multi_head_attention(
        *(query, key, value, bias, mask_index, attention_bias),
        *(past_key, past_value, length, cache_indirection),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        outputs=outputs,
    )
