"""The attention that every form of it comes down to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.graph.assumptions import equal_share
from octavo.graph.dims import Shape
from octavo.graph.expression import Expr, apply, literal, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import as_value, call, compute, op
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
)
from octavo.ops.core.table import Trait, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# Scores are computed about this many at a time, so that memory is linear in the lengths.
SCORE_ELEMENTS = 1 << 22
# The types that keys and values may have besides the queries', and that kernels widen as they read.
NARROW_CACHES = (np.dtype(np.int8), np.dtype(np.float16))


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
    keep: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    lengths: Value | None = None,
    **_: float,
) -> TensorType:
    batch, heads, queries, size = require_rank(q, 4, "the query")
    kv_heads, keys = require_rank(k, 4, "the key")[1:3]
    require_shape(k, (batch, kv_heads, keys, size), "the key")
    require_shape(v, (batch, kv_heads, keys, *v.shape[-1:]), "the value")
    for x, name in ((k, "the key"), (v, "the value")):
        if x.dtype not in NARROW_CACHES:
            require_dtype(x, q.dtype, name)
    equal_share(heads, kv_heads, f"{heads} query heads cannot share {kv_heads} key heads")
    optional: list[tuple[Value | None, Any, Shape, str]] = [
        (bias, q.dtype, (batch, heads, queries, keys), "the mask or bias"),
        (visible, np.int32, (batch, queries), "the key counts"),
        (keep, np.bool_, (batch, heads, queries, keys), "the mask"),
        (sinks, q.dtype, (heads,), "the sinks"),
        (k_scale, q.dtype, (batch, kv_heads, keys, 1), "the keys' scales"),
        (v_scale, q.dtype, (batch, kv_heads, keys, 1), "the values' scales"),
        (lengths, np.int32, (batch, 1), "the lengths"),
    ]
    for given, dtype, shape, name in optional:
        if given:
            require_rank(given, len(shape), name)
            require_dtype(given, dtype, name)
            require_stretches(given, shape, name)
    return TensorType(q.dtype, (batch, heads, queries, v.shape[3]))


@operator("octavo.Attention", WIDE_FLOATS, rule=_attention_rule, traits=Trait.ATTENTION)
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    visible: Array | None = None,
    keep: Array | None = None,
    sinks: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    lengths: Array | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
    window: int = 0,
    zero_nan_rows: int = 0,
) -> Array:
    """`softmax(where(keep, cap(q k^T * scale), 0) + bias) v`, where `k` and `v` are first
    multiplied by their scales. Neighbouring query heads share a key head.

    A query sees its first `visible` keys, or just the last `window` of those, but none past its
    sequence's entry in `lengths`. Other keys and values have no effect, whatever they hold, and a
    query that sees nothing gives zeros. A sink is a score for each head that takes part in the
    softmax but has no value. With `zero_nan_rows`, weights that are NaN become zeros.
    """
    given = constants(q, k, v, bias, visible, keep, sinks, k_scale, v_scale, lengths)
    y, dtype = np.zeros(_attention_rule(*given).shape, q.dtype), working_dtype(q.dtype)
    (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
    k, v = (
        x.astype(dtype, copy=False) if factor is None else x * widened(factor)
        for x, factor in ((k, k_scale), (v, v_scale))
    )
    stops = np.broadcast_to(keys if visible is None else visible, (batch, queries)).astype(np.int64)
    starts = stops - window if window else np.zeros_like(stops)
    stops = (stops if lengths is None else np.minimum(stops, lengths)).clip(0, keys)
    starts = starts.clip(0, stops)
    sink = np.asarray(-np.inf if sinks is None else sinks, dtype).reshape(-1, 1, 1)
    # Queries that are taken together multiply each other's values by zero.
    step = max(1, SCORE_ELEMENTS // max(1, heads * keys)) if np.isfinite(v).all() else 1
    for b, chunk in np.ndindex(batch, -(-queries // step)):
        rows = slice(chunk * step, (chunk + 1) * step)
        start, stop = starts[b, rows, None], stops[b, rows, None]
        seen, positions = slice(start.min(), stop.max()), np.arange(start.min(), stop.max())
        grouped = (kv_heads, heads // kv_heads * len(start))
        scores = widened(q[b, :, rows]).reshape(*grouped, size) @ k[b, :, seen].mT
        scores = scores.reshape(heads, len(start), len(positions))
        scores *= scale
        if softcap:
            scores = np.tanh(scores / softcap) * softcap
        if keep is not None:
            is_kept = np.broadcast_to(keep, (batch, heads, queries, keys))[b, :, rows, seen]
            np.copyto(scores, 0, where=~is_kept)
        if bias is not None:
            scores += np.broadcast_to(bias, (batch, heads, queries, keys))[b, :, rows, seen]
        np.copyto(scores, -np.inf, where=(positions < start) | (positions >= stop))
        peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=np.finfo(dtype).min), sink)
        weights = np.exp(np.subtract(scores, peak, out=scores), out=scores)
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True) + np.exp(sink - peak), 1)
        if zero_nan_rows:
            weights[np.isnan(weights)] = 0
        sums = weights.reshape(*grouped, len(positions)) @ v[b, :, seen]
        y[b, :, rows] = sums.reshape(y[b, :, rows].shape)
    return y


class Stages(NamedTuple):
    """An attention's result, and its scores `[B, H, Sq, Sk]` after each stage."""

    y: Value
    products: Value
    capped: Value
    masked: Value
    weights: Value


@dataclass(frozen=True)
class Attending:
    """Builds attention, in float32 or wider. The fields are as in `octavo.Attention`."""

    q: Value
    k: Value
    v: Value
    scale: float
    bias: Value | None = None
    visible: Value | None = None
    lengths: Value | None = None
    sinks: Value | None = None
    softcap: float = 0.0
    window: int = 0

    def result(self) -> Value:
        q, k, v, bias, sinks = self._widened()
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.softcap,
            "window": self._window,
        }
        inputs = q, k, v, bias, self.visible, None, sinks, None, None, self.lengths
        return cast_to(call("octavo.Attention", *inputs, **options), self.q.dtype)

    def stages(self, hidden: float = -math.inf) -> Stages:
        """Keep all the scores in memory, for when they are an output. In the masked ones, a key
        that its query does not see has the score `hidden`."""
        q, k, v, bias, sinks = self._widened()
        shape = _attention_rule(q, k, v, bias, self.visible, None, sinks).shape
        (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
        grouped = (batch, kv_heads, heads // kv_heads * queries)
        raw = op.MatMul(reshaped(q, (*grouped, size)), transpose(k, (0, 1, 3, 2)))
        raw = reshaped(raw, (batch, heads, queries, keys))
        products = capped = compute(lambda x: x * self.scale, raw)
        if self.softcap:
            capped = compute(lambda x: apply("tanh", x / self.softcap) * self.softcap, products)
        biased = op.Add(capped, bias) if bias else capped

        def softmax(x: Expr, sink: Expr) -> Expr:
            lowest = float(np.finfo(q.dtype).min)
            top = apply("max", apply("max", apply("row_max", x), sink), lowest)
            powers = apply("exp", x - top)
            return powers / apply("max", apply("row_sum", powers) + apply("exp", sink - top), 1)

        sink = reshaped(sinks, (*sinks.shape, 1, 1)) if sinks else q.dtype.type(-math.inf)
        weights = compute(softmax, self._hide(biased, -math.inf), sink)
        y = reshaped(op.MatMul(reshaped(weights, (*grouped, keys)), v), shape)
        values = y, products, capped, self._hide(biased, hidden), weights
        return Stages(*(cast_to(value, self.q.dtype) for value in values))

    @property
    def _window(self) -> int:
        return min(self.window, 2**31 - 1)

    def _widened(self) -> list[Any]:
        dtype = working_dtype(self.q.dtype)
        return [x and cast_to(x, dtype) for x in (self.q, self.k, self.v, self.bias, self.sinks)]

    def _hide(self, scores: Value, fill: float) -> Value:
        def hide(x: Expr, key: Expr, stop: Expr, length: Expr) -> Expr:
            is_seen = (key < stop) & (key < length)
            if self.window:
                is_seen &= stop - key <= self._window
            return where(is_seen, x, fill)

        if not (self.visible or self.lengths):
            return scores
        keys = scores.shape[3]
        limits = (x or as_value([[keys]], np.int32) for x in (self.visible, self.lengths))
        return compute(hide, scores, count_to(keys), *map(_against_scores, limits))


def default_scale(q: Value, scale: float | None) -> float:
    return 1 / math.sqrt(index(q.shape[-1])) if scale is None else scale


def add_biases(*biases: Value | None) -> Value | None:
    """Return the sum of the biases that are present, with four axes."""
    present = [reshaped(b, (*[1] * (4 - b.ndim), *b.shape)) for b in biases if b]
    return reduce(op.Add, present) if present else None


def _against_scores(per_query: Value) -> Value:
    batch, queries = per_query.shape
    return reshaped(per_query, (batch, 1, queries, 1))


def bias_where(
    allowed: Callable[..., Expr], dtype: Element, *inputs: Any, fill: float = -math.inf
) -> Value:
    """Return the bias that is 0 where `allowed(*inputs)` holds, and `fill` elsewhere."""
    zero = literal(0, working_dtype(dtype))
    return compute(lambda *operands: where(allowed(*operands), zero, fill), *inputs)
