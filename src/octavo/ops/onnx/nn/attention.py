"""ONNX's own attention operators."""

import math
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, from_onnx
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Dim, Size
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, evaluate, op
from octavo.ops.core.interpreter import Body
from octavo.ops.core.operands import check_choice, working_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    constants,
    count_to,
    expand,
    require_shape,
)
from octavo.ops.core.table import composite, operator
from octavo.ops.internal.attention import (
    Attending,
    add_biases,
    bias_where,
    default_scale,
    merge_heads,
    split_heads,
)
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# Further than any sequence is long, yet two of these fit in int32.
_FAR = 2**29


def _mask_bias(mask: Value, keys: Size, dtype: Any) -> Value:
    """Return the mask as a bias. Keys beyond the end of a short mask are hidden."""
    is_bool = mask.dtype == np.bool_
    bias = bias_where(lambda kept: kept, dtype, mask) if is_bool else cast_to(mask, dtype)
    missing = keys - mask.shape[-1] if mask.ndim else 0
    if isinstance(missing, Dim) and isinstance(mask.shape[-1], Dim):
        missing = require_equal(missing, 0, "attn_mask is not as long as the keys")
    if not isinstance(missing, Dim) and missing <= 0:
        return bias
    require_at_most(0, missing, "attn_mask is longer than the keys")
    hidden = expand(as_value(dtype.type(-math.inf)), (*mask.shape[:-1], missing))
    return op.Concat(bias, hidden, axis=-1)


@composite("Attention", WIDE_FLOATS)
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    require_at_most(-1, min(left_window_size, right_window_size), "a window's size is below -1")
    if bool(past_key) != bool(past_value) or (past_key and nonpad_kv_seqlen):
        raise InvalidValueError("give both past_key and past_value, or nonpad_kv_seqlen, or none")
    q = query if query.ndim == 4 else split_heads(query, q_num_heads)
    k, v = (x if x.ndim == 4 else split_heads(x, kv_num_heads) for x in (key, value))
    offset = as_value(past_key.shape[2] if past_key else 0, np.int32)
    if past_key:
        k, v = op.Concat(past_key, k, axis=2), op.Concat(past_value, v, axis=2)
    (batch, _, queries, _), keys = q.shape, k.shape[2]

    lengths = visible = None
    if nonpad_kv_seqlen:
        require_shape(nonpad_kv_seqlen, (batch,), "nonpad_kv_seqlen")
        lengths = reshaped(cast_to(nonpad_kv_seqlen, np.int32), (batch, 1))
        offset = op.Sub(lengths, as_value(queries, np.int32))
    # How many keys a query sees from its own position on, and how many in all.
    reach = 1 if is_causal else right_window_size + 1 if 0 <= right_window_size < _FAR else _FAR
    window = left_window_size + reach if 0 <= left_window_size < _FAR else 0
    if window or reach < _FAR:
        steps = reshaped(count_to(queries), (1, queries))
        visible = compute(lambda offset, step: offset + step + reach, offset, steps)

    is_double = softmax_precision and from_onnx(softmax_precision) == np.float64
    dtype = np.dtype(np.float64) if is_double else working_dtype(q.dtype)
    bias = add_biases(attn_mask and _mask_bias(attn_mask, keys, dtype))
    operands = cast_to(q, dtype), k, v, default_scale(q, scale), bias, visible, lengths
    attending = Attending(*operands, softcap=max(softcap, 0), window=window)
    if outputs < 4:
        y, scores = attending.result(), []
    else:
        y, *stages = attending.stages()
        scores = [cast_to(stages[qk_matmul_output_mode], q.dtype)]
    y = cast_to(y, q.dtype)
    return y if query.ndim == 4 else merge_heads(y), k, v, *scores


@operator("ai.onnx.preview.FlexAttention", WIDE_FLOATS, pure=False)
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *outer: Any,
    captured: int = 0,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int = 0,
) -> Array:
    """Attention whose scores and probabilities each pass through a graph."""
    queries, keys, values = constants(q, k, v)
    dtype = from_onnx(softmax_precision) if softmax_precision else working_dtype(q.dtype)

    def modified(body: Body | None, x: Array) -> Array:
        return body([x, *outer[:captured]])[0] if body else x

    stages = Attending(queries, keys, values, default_scale(queries, scale)).stages()
    scores = modified(score_mod, stages.products.constant.astype(dtype))
    weights = modified(prob_mod, evaluate("Softmax", [scores], {})[0])
    shared = np.repeat(v.astype(dtype), q.shape[1] // v.shape[1], axis=1)
    return evaluate("MatMul", [weights, shared], {})[0].astype(v.dtype)
