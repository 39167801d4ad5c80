"""Attention for a few queries over a long cache, which is bound by memory.

A task reads one split of one head's keys and values, once, for all the query heads of its group.
Splits have a fixed size and are merged in order, so the bits do not depend on the threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I64, LANES, Index, Vec, join, zip_groups
from octavo.kernels.access import Access, StagedPointer, load_span
from octavo.kernels.attention.operands import Operands, finite_peak, is_nan, reciprocal, weight
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.runtime.kernel import Job, Kernel, Regions

SPLIT_KEYS = 256
# A tile of scores is four keys by up to three heads, each summed in eight lanes. On AVX2 that is
# twelve accumulators, and seven loads for twelve multiply-adds.
_TILE_KEYS, _TILE_HEADS, _DOT_LANES = 4, 3, 8
_CACHE_LINE = 64
# A cache has usually left the processor's, and comes back sooner in several distant streams. So
# each stage fetches what the next one reads, this many parts of it at once.
_STREAMS = 4


def split_count(x: Operands) -> Index:
    return max_size(1, ceil_div(x.max_keys_seen, SPLIT_KEYS))


def partial_size(value_depth: Index) -> Index:
    """A split's result for one head is its softmax's peak and total, and its weighed values."""
    return round_up(value_depth + 2, LANES)


@dataclass(frozen=True)
class DecodeAttention(Kernel):
    """A lone split writes the output. Several write `partials`, with strides for batch, head,
    query and split, for `MergeSplits`."""

    operands: Operands
    partials: Access
    observed_range: StagedPointer | None = None

    def tasks(self) -> Index:
        x = self.operands
        return (1 - x.is_prefill) * x.batch * x.kv_heads * x.queries * split_count(x)

    def multiply_adds(self) -> Index:
        return (1 - self.operands.is_prefill) * self.operands.multiply_adds()

    def cycles(self) -> Index:
        return self.multiply_adds() // 4

    def regions(self) -> Regions:
        x = self.operands
        return {
            "queries": (F32, x.group * round_up(x.depth, LANES)),
            "scores": (F32, x.group * SPLIT_KEYS),
        }

    def emit(self, b: Builder, job: Job) -> None:
        x, observer = self.operands, RangeObserver(b, self.observed_range)
        for task in job.tasks():
            shape = x.batch, x.kv_heads, x.queries, split_count(x)
            # A thread's tasks usually follow one another.
            split, following = (
                _Split(b, x, job.scratch, self.partials, *unravel(number, shape))
                for number in (task, min_size(task + 1, math.prod(shape) - 1))
            )
            split.load_queries()
            split.multiply_keys()
            for member in b.range(x.group):
                split.softmax(member)
            for member, heads in _head_tiles(b, x.group):
                split.weigh_values(member, heads, observer, following)
        observer.publish()


def _head_tiles(b: Builder, group: Index) -> Iterator[tuple[Index, int]]:
    """Loop over the first member and the size of each tile of a group's heads."""
    if not isinstance(group, int):
        yield from ((member, 1) for member in b.range(group))
    elif group:
        small, larger = divmod(group, ceil_div(group, _TILE_HEADS))
        middle = larger * (small + 1)
        yield from ((member, small + 1) for member in b.range(0, middle, small + 1))
        yield from ((member, small) for member in b.range(middle, group, small))


class _Split:
    """Emits the stages of one task. A member is a query head's position in its group."""

    def __init__(
        self,
        b: Builder,
        x: Operands,
        scratch: dict[str, Pointer],
        partials: Access,
        image: Index,
        kv_head: Index,
        query: Index,
        number: Index,
    ) -> None:
        self._b, self._x, self._partials = b, x, partials
        self._queries, self._scores = scratch["queries"], scratch["scores"]
        self._image, self._kv_head, self._query, self._number = image, kv_head, query, number
        first, stop = (b.index(end) for end in x.key_range(b, image, Span(query, 1, None)))
        self._start = first + number * SPLIT_KEYS
        self._count = (stop - self._start).at_least(0).at_most(SPLIT_KEYS)
        self._stream_rows = ceil_div(self._count, _STREAMS)
        self._is_lone = b.index(split_count(x)).equals(1)
        self._k, self._v = (
            Access(rows.at(image, kv_head, self._start), rows.strides[2:]) for rows in (x.k, x.v)
        )

    def _head(self, member: Index) -> Index:
        return self._kv_head * self._x.group + member

    def _query_row(self, member: Index) -> Pointer:
        return self._queries + member * ceil_div(self._x.depth, LANES) * LANES

    def _partial(self, member: Index) -> Pointer:
        return self._partials.at(self._image, self._head(member), self._query, self._number)

    def _prefetch(self, rows: Access, number: Index, size: Index) -> None:
        """Fetch one of the pieces, of `size` elements each, that dense rows divide into."""
        b, turn = self._b, self._b.index(number)
        stream = rows.at((turn & (_STREAMS - 1)) * self._stream_rows)
        first, step = (
            stream + (turn >> _STREAMS.bit_length() - 1) * size,
            _CACHE_LINE // rows.dtype.itemsize,
        )
        for offset in range(0, size, step) if isinstance(size, int) else b.range(0, size, step):
            (first + offset).prefetch()

    def load_queries(self) -> None:
        x = self._x
        for member in self._b.range(x.group):
            q = x.q.at(self._image, self._head(member), self._query)
            for part in self._b.spans(x.depth):
                row = x.scaled_query((q + part.start).load(LANES, part.count))
                (self._query_row(member) + part.start).store(row)

    def multiply_keys(self) -> None:
        b, x = self._b, self._x
        for key in b.range(0, self._count, _TILE_KEYS):
            rows = [self._k.at(min_size(self._count - 1, key + i)) for i in range(_TILE_KEYS)]
            for i in range(_TILE_KEYS):
                self._prefetch(self._v, key + i, x.value_depth)
            for member, heads in _head_tiles(b, x.group):
                zeros = b.constant(0, F32, _DOT_LANES)
                sums = [[b.variable(zeros) for _ in rows] for _ in range(heads)]
                for part in b.spans(x.depth, lanes=_DOT_LANES):
                    queries = [
                        (self._query_row(member + i) + part.start).load(_DOT_LANES)
                        for i in range(heads)
                    ]
                    for row, totals in zip(rows, zip(*sums, strict=True), strict=True):
                        k = (row + part.start).load(_DOT_LANES, part.count).cast(F32)
                        for q, total in zip(queries, totals, strict=True):
                            total.value = fma(q, k, total.value)
                for i, accumulators in enumerate(sums):
                    products = _lane_sums([total.value for total in accumulators])
                    (self._scores + ((member + i) * SPLIT_KEYS + key)).store(products)

    def _along_keys(self, first: Pointer, stride: Index, span: Span) -> Vec:
        return load_span(first + self._start * stride, stride, span)

    def _row_scales(self, scales: Access, span: Span) -> Vec:
        return self._along_keys(scales.at(self._image, self._kv_head), scales.strides[2], span)

    def softmax(self, member: Index) -> None:
        """Replace one head's products by weights that add up to 1 within the split."""
        b, x, head = self._b, self._x, self._head(member)
        scores, sink = self._scores + member * SPLIT_KEYS, b.constant(-math.inf, F32)
        if x.sinks:
            sink = b.index(self._number).equals(0).select(x.sinks.at(head)[0], sink)
        peaks = b.variable(sink.splat())
        for span in b.spans(self._count):
            product = (scores + span.start).load(LANES)
            score = x.score(
                product * self._row_scales(x.k_scale, span) if x.k_scale else product,
                lambda mask: self._along_keys(
                    mask.at(self._image, head, self._query), mask.strides[3], span
                ),
            )
            if span.count is not None:
                score = b.first_lanes(span.count).select(score, -math.inf)
            (scores + span.start).store(score)
            peaks.value = score.at_least(peaks.value)
        peak = peaks.value.reduce(Vec.at_least)
        totals, shift = b.variable(b.constant(0, F32, LANES)), finite_peak(peak)
        for key in b.range(0, self._count, LANES):
            weights = weight((scores + key).load(LANES), shift)
            (scores + key).store(weights)
            totals.value += weights
        total = totals.value.reduce(Vec.__add__)
        total = total + weight(sink, shift) if x.sinks else total
        self._partial(member)[x.value_depth], self._partial(member)[x.value_depth + 1] = peak, total
        factor = reciprocal(total)
        for span in b.spans(self._count):
            weights = (scores + span.start).load(LANES) * factor
            weights = is_nan(total).select(0.0, weights) if x.zero_nan_rows else weights
            weights = weights * self._row_scales(x.v_scale, span) if x.v_scale else weights
            (scores + span.start).store(weights)

    def weigh_values(
        self, member: Index, heads: int, observer: RangeObserver, following: _Split
    ) -> None:
        b, x = self._b, self._x
        # One register of values at a time leaves all the others to the accumulators and weights.
        lanes = LANES if b.target.registers >= 32 else LANES // 2
        for parts in self._column_tiles(max(1, min(4, b.target.registers * 3 // 4 // heads))):
            width = len(parts) * LANES
            pieces = (
                parts
                if len(parts) == 1
                else [Span(parts[0].start + i, lanes, None) for i in range(0, width, lanes)]
            )
            sums = [[b.variable(b.constant(0, F32, p.lanes)) for p in pieces] for _ in range(heads)]
            earlier = parts[0].start // width * self._count
            for key in b.range(self._count):
                following._prefetch(following._k, earlier + key, width)
                weights = [self._scores[(member + i) * SPLIT_KEYS + key] for i in range(heads)]
                for piece, totals in zip(pieces, zip(*sums, strict=True), strict=True):
                    v = (self._v.at(key) + piece.start).load(piece.lanes, piece.count).cast(F32)
                    for w, total in zip(weights, totals, strict=True):
                        total.value = fma(v, w, total.value)
            for i, accumulators in enumerate(sums):
                output = x.output.at(self._image, self._head(member + i), self._query)
                address = self._is_lone.select(output.address, self._partial(member + i).address)
                row = join([total.value for total in accumulators])
                for number, part in enumerate(parts):
                    result = row[number * LANES : (number + 1) * LANES]
                    observer.include(self._is_lone.select(result, 0.0), part)
                    (Pointer.at(address, F32) + part.start).store(result, part.count)

    def _column_tiles(self, vectors: int) -> Iterator[list[Span]]:
        """Loop over the values' columns, this many vectors at a time and then singly."""
        depth = self._x.value_depth
        wide = depth - depth % (vectors * LANES)
        for start in self._b.range(0, wide, vectors * LANES):
            yield [Span(start + i * LANES, LANES, None) for i in range(vectors)]
        yield from ([part] for part in self._b.spans(depth, wide))


def _lane_sums(vectors: Sequence[Vec]) -> Vec:
    """Return the sum of each of four vectors of eight lanes, by shuffles within 128 bits."""
    first, second = (Vec.__add__(*zip_groups(*vectors[i : i + 2])) for i in (0, 2))
    low, high = zip_groups(first.view(I64), second.view(I64))
    halves = low.view(F32) + high.view(F32)
    return halves[:4] + halves[4:]


@dataclass(frozen=True)
class MergeSplits(Kernel):
    """Weighs each split's result by its share of the whole softmax."""

    batch: Index
    heads: Index
    queries: Index
    splits: Index
    value_depth: Index
    partials: Access
    output: Access
    zero_nan_rows: bool
    observed_range: StagedPointer | None = None

    def tasks(self) -> Index:
        return min_size(1, self.splits - 1) * self.batch * self.heads * self.queries

    def cycles(self) -> Index:
        return self.tasks() * self.splits * self.value_depth // 4

    def regions(self) -> Regions:
        return {"shares": (F32, self.splits)}

    def emit(self, b: Builder, job: Job) -> None:
        observer = RangeObserver(b, self.observed_range)
        shares, depth = job.scratch["shares"], self.value_depth
        for task in job.tasks():
            row = unravel(task, (self.batch, self.heads, self.queries))
            peak, total = b.variable(b.constant(-math.inf, F32)), b.variable(b.constant(0, F32))
            for split in b.range(self.splits):
                peak.value = self.partials.at(*row, split)[depth].at_least(peak.value)
            shift = finite_peak(peak.value)
            for split in b.range(self.splits):
                partial = self.partials.at(*row, split)
                shares[split] = share = weight(partial[depth], shift) * partial[depth + 1]
                total.value += share
            factor = reciprocal(total.value)
            for part in b.spans(depth):
                sums = b.variable(b.constant(0, F32, LANES))
                for split in b.range(self.splits):
                    share = shares[split] * factor
                    share = is_nan(factor).select(0.0, share) if self.zero_nan_rows else share
                    values = (self.partials.at(*row, split) + part.start).load(LANES, part.count)
                    sums.value = fma(values, share, sums.value)
                observer.include(sums.value, part)
                (self.output.at(*row) + part.start).store(sums.value, part.count)
        observer.publish()
