"""The KV caches of GroupQueryAttention: which tokens they hold, and in what type."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Size, maximum, product
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    along,
    count_to,
    expand,
    require_dtype,
    require_rank,
    widen_value,
)
from octavo.ops.internal.kv_cache import dequantize_rows, quantize_rows, to_int8
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _appended(past: Value, new: Value, start: Value, length: Size) -> Value:
    return call("octavo.Append", past, new, reshaped(start, start.shape[:1]), length)


@dataclass(frozen=True)
class FullCache:
    """Row `i` holds token `i`. New tokens go at `start[B, 1]`."""

    start: Value
    total: Size

    def extend(self, past: Value, new: Value) -> tuple[Value, Value]:
        """Return the rows to attend to, and the present.

        A past that is longer than `total` is a buffer with spare capacity, and keeps its length.
        """
        rows = require_rank(past, 4, "the past")[2]
        present = _appended(past, new, self.start, maximum(self.total, rows))
        if new.shape[2] != 0:
            return present, present
        require_at_most(self.total, rows, f"a shared past of {rows} tokens lacks {self.total}")
        return past, present

    def rows_of(self, positions: Value) -> Value:
        return positions

    def columns(self, queries: Size) -> Size:
        """How many rows may be attended to."""
        return self.total

    def bias_columns(self, bias: Value, queries: Size) -> Value:
        return sliced(bias, 3, 0, self.total)


@dataclass(frozen=True)
class WindowedCache:
    """`capacity` rows hold the latest tokens, from row 0. When they are full, all that the window
    no longer needs are evicted at once. A step first appends to a longer copy, and evicts after."""

    capacity: Size
    start: Value
    stop: Value
    evicted_before: Value
    evicted_after: Value

    @classmethod
    def of(cls, past: Value | None, window: int, start: Value, stop: Value) -> WindowedCache:
        if past is None or window <= 0:
            raise InvalidValueError("sliding_window_cache needs a past and a local_window_size")
        capacity = require_rank(past, 4, "the past")[2]
        require_at_most(
            window,
            capacity,
            f"with sliding_window_cache the past is a buffer of at least {window} rows, "
            f"but it has {capacity}; start with that many rows of zeros",
        )

        def evicted(tokens: Expr, capacity: Expr) -> Expr:
            at_once = capacity - (window - 1)
            return apply("max", tokens - window, 0) / at_once * at_once

        rows = as_value(capacity, np.int32)
        return cls(capacity, start, stop, *(compute(evicted, n, rows) for n in (start, stop)))

    def extend(self, past: Value, new: Value) -> tuple[Value, Value]:
        batch, heads, added, size = new.shape
        length = self.columns(added) + 1  # The last row is zeros, for the present's unused rows.
        staged = _appended(past, new, self.rows_of(self.start), length)

        def source(head: Expr, row: Expr, stop: Expr, old: Expr, now: Expr, n: Expr) -> Expr:
            kept = where(row < stop - now, clip(row + now - old, 0, n - 1), n - 1)
            return head * n.cast(np.int64) + kept.cast(np.int64)

        sources = compute(
            source,
            reshaped(count_to(batch * heads, np.int64), (batch, heads, 1)),
            count_to(self.capacity),
            *(along(x, 0, 3) for x in (self.stop, self.evicted_before, self.evicted_after)),
            as_value(length, np.int32),
        )
        return staged, op.Gather(reshaped(staged, (batch * heads * length, size)), sources)

    def rows_of(self, positions: Value) -> Value:
        return op.Sub(positions, self.evicted_before)

    def columns(self, queries: Size) -> Size:
        return self.capacity + queries

    def bias_columns(self, bias: Value, queries: Size) -> Value:
        """The bias has a column for every token, evicted or not."""
        _, heads, rows, total = require_rank(bias, 4, "attention_bias")
        columns = compute(
            lambda row, evicted, total: apply("min", row + evicted, total - 1),
            count_to(self.columns(queries)),
            along(self.evicted_before, 0, 4),
            as_value(total, np.int32),
        )
        outer = (self.start.shape[0], heads, rows)
        indices = expand(columns, (*outer, self.columns(queries)))
        return op.GatherElements(expand(bias, (*outer, total)), indices, axis=3)


@dataclass(frozen=True)
class Cached:
    """Keys or values after a step: `rows` to attend to, with any scales, and the outputs."""

    rows: Value
    present: Value
    row_scales: Value | None = None
    channel_scales: Value | None = None
    present_scales: Value | None = None

    def cut(self, length: Size) -> Cached:
        scales = self.row_scales
        if scales and self.present_scales:
            scales = sliced(scales, 2, 0, length)
        return replace(self, rows=sliced(self.rows, 2, 0, length), row_scales=scales)

    def dequantized(self) -> Value:
        return dequantize_rows(self.rows, self.row_scales) if self.row_scales else self.rows

    def scale_channels(self, x: Value) -> Value:
        """Apply the channels' scales to the queries or the results, which are far fewer."""
        if self.channel_scales is None:
            return x
        (batch, heads, length, size), kv_heads = x.shape, self.rows.shape[1]
        grouped = reshaped(widen_value(x), (batch, kv_heads, heads // kv_heads, length, size))
        scales = reshaped(self.channel_scales, (kv_heads, 1, 1, size))
        return reshaped(op.Mul(grouped, scales), x.shape)


@dataclass(frozen=True)
class CacheFormat:
    """`kind` is a `k_quant_type`. PER_TOKEN is octavo's own, for text generation: `scale` is then
    a cache too, with one column, and each new row brings its own scale."""

    kind: str
    bits: int
    scale: Value | None

    def extend(self, cache: FullCache | WindowedCache, past: Value | None, new: Value) -> Cached:
        check_choice("the cache's quant_type", self.kind, _BIT_WIDTHS)
        check_choice(f"with {self.kind}, kv_cache_bit_width", self.bits, _BIT_WIDTHS[self.kind])

        def extended(stored: Value) -> tuple[Value, Value]:
            return cache.extend(past or sliced(stored, 2, 0, 0), stored)

        if self.kind == "NONE":
            return Cached(*extended(new))
        if self.scale is None:
            raise InvalidValueError("a quantized cache needs k_scale and v_scale")
        require_dtype(self.scale, np.float32, "the cache's scale")
        if self.kind == "PER_TOKEN":
            integers, scales = quantize_rows(new)
            scales, present_scales = cache.extend(self.scale, scales)
            return Cached(*extended(integers), scales, present_scales=present_scales)

        shape = (1, new.shape[1], 1, new.shape[3]) if self.kind == "PER_CHANNEL" else (1, 1, 1, 1)
        given, wanted = product(self.scale.shape), product(shape)
        require_equal(given, wanted, f"a {self.kind} scale has {given} elements, not {wanted}")
        scale = reshaped(self.scale, shape)
        integers = to_int8(new, scale)
        rows, present = extended(integers if self.bits == 8 else _packed(integers))
        rows = rows if self.bits == 8 else _unpacked(rows)
        if self.kind == "PER_CHANNEL":
            return Cached(rows, present, channel_scales=scale)
        return Cached(rows, present, row_scales=scale)


_BIT_WIDTHS = {"NONE": (0,), "PER_TENSOR": (4, 8), "PER_CHANNEL": (4, 8), "PER_TOKEN": (8,)}


def _packed(integers: Value) -> Value:
    """Saturate to four bits, add 8, and put each even channel in the low half of a byte."""
    *outer, size = integers.shape
    require_equal(size % 2, 0, f"a 4-bit cache needs an even head size, not {size}")
    pairs = reshaped(integers, (*outer, size // 2, 2))

    def pack(*channels: Expr) -> Expr:
        low, high = ((clip(x, -8, 7) + 8).cast(np.uint8) for x in channels)
        return low + high * 16

    halves = (sliced(pairs, 4, i, i + 1) for i in range(2))
    return reshaped(compute(pack, *halves), (*outer, size // 2))


def _unpacked(packed: Value) -> Value:
    def unpack(byte: Expr, shift: Expr) -> Expr:
        return (apply("shift_right", byte, shift) & 15).cast(np.int8) - 8

    pairs = compute(unpack, reshaped(packed, (*packed.shape, 1)), np.array([0, 4], np.uint8))
    return reshaped(pairs, (*packed.shape[:3], packed.shape[3] * 2))
