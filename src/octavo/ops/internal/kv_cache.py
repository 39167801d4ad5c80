"""Appending to a KV cache, and the forms in which it holds keys and values."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.graph.assumptions import require_at_most
from octavo.graph.expression import Expr, apply, literal, quantize
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import compute
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    constants,
    require_dtype,
    require_rank,
    require_shape,
    widen,
)
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to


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
    max_kept = min(past.shape[2], present.shape[2] - added)
    for b, kept in enumerate(start.tolist()):
        if not 0 <= kept <= max_kept:
            raise InvalidIndexError(f"a past length is {kept}, but must be from 0 to {max_kept}")
        present[b, :, :kept] = past[b, :, :kept]
        present[b, :, kept : kept + added] = new[b]
    return present


def to_int8(x: Value, scale: Value) -> Value:
    return compute(lambda x, scale: quantize(widen(x) / scale, literal(0, np.int8)), x, scale)


@composite("octavo.QuantizeRows", WIDE_FLOATS)
def quantize_rows(x: Value) -> tuple[Value, Value]:
    """Return symmetric int8 values, and a float32 scale for each row."""

    def scale_of(row: Expr) -> Expr:
        return apply("max", apply("row_max", apply("abs", widen(row))) / 127, 2**-126)

    scales = compute(scale_of, x)
    return to_int8(x, scales), scales


@composite("octavo.DequantizeRows", frozenset({"int8"}))
def dequantize_rows(integers: Value, scales: Value, like: Value | None = None) -> Value:
    """The result is float32, or has the type of `like`. Attention that reads a float32 one takes
    the integers and the scales instead."""
    rows = compute(dequantized, integers, scales)
    return cast_to(rows, like.dtype) if like else rows


def dequantized(integers: Expr, scales: Expr) -> Expr:
    return integers.cast(np.float32) * scales
