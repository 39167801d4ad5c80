"""What the prefill and decode kernels share: their operands, and the arithmetic of a score."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from octavo.jit.builder import Builder, Span
from octavo.jit.indices import min_size
from octavo.jit.math import exp_of_negative, tanh
from octavo.jit.values import I32, Index, Vec
from octavo.kernels.access import Access, load_span

# With fewer queries than this, a vector of queries would be mostly empty.
MIN_PREFILL_QUERIES = 8


@dataclass(frozen=True)
class Operands:
    """The sizes, attributes and tensors of one `octavo.Attention`.

    `q`, `k`, `v` and `output` have strides for batch, head and position, and their last axis is
    contiguous. `k` and `v` may be float32, float16 or int8, and so may have a scale for each row.
    `bias` and `keep` have a stride for keys too. `visible` and `lengths` have strides for batch
    and query, and `sinks` for the head.
    """

    batch: Index
    kv_heads: Index
    group: Index
    queries: Index
    keys: Index
    depth: Index
    value_depth: Index
    q: Access
    k: Access
    v: Access
    output: Access
    bias: Access | None
    visible: Access | None
    keep: Access | None
    sinks: Access | None
    k_scale: Access | None
    v_scale: Access | None
    lengths: Access | None
    scale: float
    softcap: float
    window: int
    zero_nan_rows: bool
    # Whether there are as many queries as keys, for any input. Then few queries are little work,
    # and do not need the decode kernel.
    is_square: bool = False

    @property
    def heads(self) -> Index:
        return self.kv_heads * self.group

    @property
    def is_prefill(self) -> Index:
        """1 or 0. A plan holds both kernels, and just one of them has tasks in any run."""
        return 1 if self.is_square else min_size(1, self.queries // MIN_PREFILL_QUERIES)

    @property
    def max_keys_seen(self) -> Index:
        return min_size(self.keys, self.window) if self.window else self.keys

    def multiply_adds(self) -> Index:
        pairs = self.batch * self.heads * self.queries * self.max_keys_seen
        return pairs * (self.depth + self.value_depth)

    def key_range(self, b: Builder, image: Index, queries: Span) -> tuple[Vec, Vec]:
        """Return the first key that each query sees, and the one after its last."""
        keys = b.index(self.keys).cast(I32).splat(queries.lanes)
        stop = keys
        if self.visible:
            stop = load_span(self.visible.at(image), self.visible.strides[1], queries).at_least(0)
        first = (stop - self.window).at_least(0) if self.window else b.constant(0, I32, stop.lanes)
        stop = stop.at_most(self.lengths.at(image)[0].at_least(0)) if self.lengths else stop
        stop = stop.at_most(keys)
        return first.at_most(stop) if self.window else first, stop

    def scaled_query(self, q: Vec) -> Vec:
        """A scale below 1 goes on the query and any other on the product, so that nothing
        overflows sooner than in the graph, wherever that applies it."""
        return q * self.scale if abs(self.scale) < 1 else q

    @property
    def _scales_products(self) -> bool:
        return abs(self.scale) >= 1 and self.scale != 1

    @property
    def changes_products(self) -> bool:
        """Whether `score` does more than to add the bias."""
        return bool(self._scales_products or self.softcap or self.keep)

    def score(self, product: Vec, load: Callable[[Access], Vec]) -> Vec:
        """Finish products of `scaled_query` and keys. `load` reads the matching part of a mask."""
        score = product * self.scale if self._scales_products else product
        if self.softcap:
            score = tanh(score * (1 / self.softcap)) * self.softcap
        if self.keep:
            score = load(self.keep).select(score, 0.0)
        return score + load(self.bias) if self.bias else score


def finite_peak(peak: Vec) -> Vec:
    """A query whose scores are all -inf gets weights of zero, rather than NaN."""
    return peak.equals(-math.inf).select(0.0, peak)


def weight(score: Vec, peak: Vec) -> Vec:
    """Return exp(score - peak)."""
    return exp_of_negative(score - peak)


def reciprocal(total: Vec) -> Vec:
    return total.equals(0.0).select(0.0, 1.0 / total)


def is_nan(x: Vec) -> Vec:
    return x.differs(x)
