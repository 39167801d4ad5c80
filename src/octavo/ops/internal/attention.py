"""The attention that every form of it comes down to, and the cache of keys and values."""

import math
from collections.abc import Callable
from functools import reduce
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidIndexError
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import Size
from octavo.graph.expression import Expr, apply, literal, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import widened, working_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    constants,
    count_to,
    require_dtype,
    require_rank,
    require_shape,
    require_stretches,
    transpose,
    widen_value,
)
from octavo.ops.core.table import operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# Scores are computed about this many at a time, so that memory is linear in the lengths.
SCORE_ELEMENTS = 1 << 22


def split_heads(x: Value, heads: int) -> Value:
    """Turn `[B, S, H * D]` into `[B, H, S, D]`."""
    batch, length, hidden = require_rank(x, 3, "the input")
    size = equal_share(hidden, heads, f"{hidden} features do not make {heads} equal heads")
    return transpose(reshaped(x, (batch, length, heads, size)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    """Turn `[B, H, S, D]` into `[B, S, H * D]`."""
    batch, heads, length, size = x.shape
    return reshaped(transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _attention_rule(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    visible: Value | None = None,
    **_: float,
) -> TensorType:
    batch, heads, queries, size = require_rank(q, 4, "the query")
    kv_heads, keys = require_rank(k, 4, "the key")[1:3]
    require_shape(k, (batch, kv_heads, keys, size), "the key")
    require_shape(v, (batch, kv_heads, keys, *v.shape[-1:]), "the value")
    require_dtype(k, q.dtype, "the key")
    require_dtype(v, q.dtype, "the value")
    equal_share(heads, kv_heads, f"{heads} query heads cannot share {kv_heads} key heads")
    if bias:
        require_rank(bias, 4, "the bias")
        require_dtype(bias, q.dtype, "the bias")
        require_stretches(bias, (batch, heads, queries, keys), "the mask or bias")
    if visible:
        require_rank(visible, 2, "the key counts")
        require_dtype(visible, np.int32, "the key counts")
        require_stretches(visible, (batch, queries), "the key counts")
    return TensorType(q.dtype, (batch, heads, queries, v.shape[3]))


@operator("octavo.Attention", WIDE_FLOATS, rule=_attention_rule)
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    visible: Array | None = None,
    *,
    scale: float,
) -> Array:
    """`softmax(q k^T * scale + bias) v`, where a query sees only its first `visible` keys.

    Neighbouring query heads share a key head. A query that sees nothing gives zeros.
    """
    y = np.zeros(_attention_rule(*constants(q, k, v, bias, visible)).shape, q.dtype)
    (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
    counts = np.broadcast_to(keys if visible is None else visible, (batch, queries)).clip(0, keys)
    step = max(1, SCORE_ELEMENTS // max(1, heads * keys))
    for b, chunk in np.ndindex(batch, -(-queries // step)):
        rows = slice(chunk * step, (chunk + 1) * step)
        count = counts[b, rows, None]
        seen, grouped = count.max(), (kv_heads, heads // kv_heads * len(count))
        scores = widened(q[b, :, rows]).reshape(*grouped, size) @ widened(k[b, :, :seen]).mT
        scores = scores.reshape(heads, len(count), seen)
        scores *= scale
        if bias is not None:
            scores += np.broadcast_to(bias, (batch, heads, queries, keys))[b, :, rows, :seen]
        np.copyto(scores, -np.inf, where=np.arange(seen) >= count)
        scores -= scores.max(axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min)
        weights = np.exp(scores, out=scores).reshape(*grouped, seen)
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1)
        y[b, :, rows] = (weights @ widened(v[b, :, :seen])).reshape(y[b, :, rows].shape)
    return y


def _append_rule(past: Value, new: Value, start: Value, length: Value) -> TensorType:
    batch, heads, added, size = require_rank(new, 4, "the new keys or values")
    require_shape(past, (batch, heads, require_rank(past, 4, "the past")[2], size), "the past")
    require_dtype(new, past.dtype, "the new keys or values")
    require_shape(start, (batch,), "the past lengths")
    require_dtype(start, np.int32, "the past lengths")
    (total,) = length.sizes()
    require_at_most(added, total, f"{added} new tokens exceed the total length of {total}")
    return TensorType(past.dtype, (batch, heads, total, size))


@operator("octavo.Append", rule=_append_rule)
def append(past: Array, new: Array, start: Array, length: Array) -> Array:
    """Row `b` holds `past[b, :, :start[b]]`, then `new[b]`, then zeros up to `length`."""
    present = np.zeros(_append_rule(*constants(past, new, start, length)).shape, past.dtype)
    added = new.shape[2]
    most = min(past.shape[2], present.shape[2] - added)
    for b, kept in enumerate(start.tolist()):
        if not 0 <= kept <= most:
            raise InvalidIndexError(f"a past length is {kept}, but must be from 0 to {most}")
        present[b, :, :kept] = past[b, :, :kept]
        present[b, :, kept : kept + added] = new[b]
    return present


class Stages(NamedTuple):
    """An attention's result, and its scores `[B, H, Sq, Sk]` after each stage."""

    y: Value
    products: Value
    capped: Value
    masked: Value
    weights: Value


def default_scale(q: Value, scale: float | None) -> float:
    return 1 / math.sqrt(index(q.shape[-1])) if scale is None else scale


def add_biases(*biases: Value | None) -> Value | None:
    """Return the sum of the biases that are present, with four axes."""
    present = [reshaped(b, (*[1] * (4 - b.ndim), *b.shape)) for b in biases if b]
    return reduce(op.Add, present) if present else None


def attend(
    q: Value, k: Value, v: Value, bias: Value | None, visible: Value | None, scale: float
) -> Value:
    """Build `octavo.Attention` in float32 or wider."""
    dtype = working_dtype(q.dtype)
    inputs = (value and cast_to(value, dtype) for value in (q, k, v, bias))
    return cast_to(call("octavo.Attention", *inputs, visible, scale=scale), q.dtype)


def attend_in_stages(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    visible: Value | None,
    scale: float,
    *,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> Stages:
    """Build attention with all its scores in memory, for when they are capped or are an output.

    A sink is a score for each head that takes part in the softmax but has no value.
    """
    dtype = working_dtype(q.dtype)
    wide, k, v = widen_value(q), cast_to(k, dtype), cast_to(v, dtype)
    bias = bias and cast_to(bias, dtype)
    shape = _attention_rule(wide, k, v, bias, visible).shape
    (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
    grouped = (batch, kv_heads, heads // kv_heads * queries)
    raw = op.MatMul(reshaped(wide, (*grouped, size)), transpose(k, (0, 1, 3, 2)))
    products = capped = compute(lambda x: x * scale, reshaped(raw, (batch, heads, queries, keys)))
    if softcap:
        capped = compute(lambda x: apply("tanh", x / softcap) * softcap, products)
    masked = op.Add(capped, bias) if bias else capped
    if visible:
        masked = hide_keys(masked, visible, -math.inf)

    def softmax(x: Expr, sink: Expr) -> Expr:
        top = apply("max", apply("max", apply("row_max", x), sink), float(np.finfo(dtype).min))
        powers = apply("exp", x - top)
        return powers / apply("max", apply("row_sum", powers) + apply("exp", sink - top), 1)

    sink = reshaped(cast_to(sinks, dtype), (*sinks.shape, 1, 1)) if sinks else dtype.type(-math.inf)
    weights = compute(softmax, masked, sink)
    y = reshaped(op.MatMul(reshaped(weights, (*grouped, keys)), v), shape)
    return Stages(*(cast_to(value, q.dtype) for value in (y, products, capped, masked, weights)))


def hide_keys(scores: Value, visible: Value, fill: float) -> Value:
    """Replace the scores of all but each query's first `visible` keys."""
    keys, counts = count_to(scores.shape[3]), _against_scores(visible)
    return compute(lambda x, key, count: where(key < count, x, fill), scores, keys, counts)


def _against_scores(per_query: Value) -> Value:
    batch, queries = per_query.shape
    return reshaped(per_query, (batch, 1, queries, 1))


def bias_where(
    allowed: Callable[..., Expr], dtype: Element, *inputs: Any, fill: float = -math.inf
) -> Value:
    """Return the bias that is 0 where `allowed(*inputs)` holds, and `fill` elsewhere."""
    zero = literal(0, working_dtype(dtype))
    return compute(lambda *operands: where(allowed(*operands), zero, fill), *inputs)


def window_bias(positions: Value, keys: Size, reach: int, dtype: Element) -> Value:
    """Hide the keys that lie more than `reach` before each query's position `[B or 1, Sq]`."""
    own, reach = _against_scores(positions), min(reach, 2**31 - 1)
    return bias_where(lambda key, own: own - key <= reach, dtype, count_to(keys), own)
