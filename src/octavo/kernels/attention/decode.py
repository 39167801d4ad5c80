"""Attention for a few queries over a long cache, which is bound by memory.

A task reads one split of one head's keys and values, once, for all the query heads of its group.
The tasks of a step's queries are neighbours, so all but the first find the split in the processor's
cache. Only the number of keys that a query sees decides its splits, and they are merged in order,
so its bits depend neither on the threads nor on the step's other queries.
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
from octavo.jit.values import F32, I64, LANES, U8, Index, Vec, join, zip_groups
from octavo.kernels.access import Access, StagedPointer, load_span
from octavo.kernels.attention.microkernels import even_tiles
from octavo.kernels.attention.operands import Operands, finite_peak, is_nan, reciprocal, weight
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.runtime.kernel import Job, Kernel, Regions

# Merging would cost more than splitting saves for fewer keys than this.
_MIN_KEYS_TO_SPLIT = 256
_MAX_SPLIT_KEYS = 512
# A cache has usually left the processor's, whose own prefetchers fall behind on narrow rows.
_PREFETCH_BYTES, _CACHE_LINE = 8192, 64
# A tile of scores is four registers of keys by a few heads, and a product is summed in eight lanes.
# On AVX2 that is twelve accumulators, and seven loads for twelve multiply-adds.
_DOT_LANES = 8


def split_count(keys: Index) -> Index:
    """An even count divides among threads better, where a model has an odd number of heads."""
    pairs = ceil_div(keys, 2 * _MAX_SPLIT_KEYS)
    return max_size(1, 2 * pairs * min_size(1, keys // _MIN_KEYS_TO_SPLIT))


def partial_size(value_depth: Index) -> Index:
    """A split's result for one head is its softmax's peak and total, and its weighed values."""
    return round_up(value_depth + 2, LANES)


@dataclass(frozen=True)
class DecodeAttention(Kernel):
    """A single split writes the output. Several write `partials`, with strides for batch, head,
    query and split, for `MergeSplits`."""

    operands: Operands
    partials: Access
    observed_range: StagedPointer | None = None

    def tasks(self) -> Index:
        x = self.operands
        return (1 - x.is_prefill) * x.batch * x.kv_heads * x.queries * split_count(x.max_keys_seen)

    def multiply_adds(self) -> Index:
        return (1 - self.operands.is_prefill) * self.operands.multiply_adds()

    def cycles(self) -> Index:
        return self.multiply_adds() // 4

    def regions(self) -> Regions:
        x = self.operands
        return {
            "queries": (F32, x.group * round_up(x.depth, LANES)),
            "scores": (F32, x.group * _MAX_SPLIT_KEYS),
            "sums": (F32, x.group * round_up(x.value_depth, LANES)),
        }

    def emit(self, b: Builder, job: Job) -> None:
        x, observer = self.operands, RangeObserver(b, self.observed_range)
        for task in job.tasks():
            place = unravel(task, (x.batch, x.kv_heads, split_count(x.max_keys_seen), x.queries))
            split = _Split(b, x, job.scratch, self.partials, *place)
            split.prefetch_scales()
            split.load_queries()
            split.multiply_keys()
            for member in b.range(x.group):
                split.softmax(member)
            split.weigh_values()
            split.store(observer)
        observer.publish()


def _head_tiles(b: Builder, group: Index) -> Iterator[tuple[Index, int]]:
    """Loop over the first member and the size of each tile of a group's heads."""
    if not isinstance(group, int):
        yield from ((member, 1) for member in b.range(group))
    elif group:
        yield from even_tiles(b, group, _max_heads(b))


def _max_heads(b: Builder) -> int:
    return 4 if b.target.registers >= 32 else 3


class _Prefetcher:
    """Fetches lines at the pace that others are used. Asked for in bursts, most are dropped."""

    def __init__(self, address: Vec, itemsize: int, group: Index) -> None:
        b = address.b
        self._next, self._itemsize = b.variable(address), itemsize
        # Each tile of heads reads the same elements, and fetches its part of the next.
        self._tiles = max(1, ceil_div(group, _max_heads(b))) if isinstance(group, int) else 1

    def step(self, elements: int) -> None:
        size = ceil_div(elements * self._itemsize, self._tiles)
        for offset in range(0, size, _CACHE_LINE):
            (Pointer.at(self._next.value, U8) + offset).prefetch(level=1)
        self._next.value += size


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
        number: Index,
        query: Index,
    ) -> None:
        self._b, self._x, self._partials = b, x, partials
        self._queries, self._scores, self._sums = (
            scratch[n] for n in ("queries", "scores", "sums")
        )
        self._image, self._kv_head, self._query, self._number = image, kv_head, query, number
        first, stop = (b.index(end) for end in x.key_range(b, image, Span(query, 1, None)))
        size = ceil_div(stop - first, split_count(stop - first) * LANES) * LANES
        self._start = first + number * size
        self._count = (stop - self._start).at_least(0).at_most(size)
        self._k, self._v = (
            Access(rows.at(image, kv_head, self._start), rows.strides[2:]) for rows in (x.k, x.v)
        )
        # A thread's next task is usually the next split, or else the next head.
        is_last = self._start + size >= stop
        following = kv_head + b.index(is_last), is_last.select(first, self._start + size)
        self._following_k = x.k.at(image, *following)

    def _head(self, member: Index) -> Index:
        return self._kv_head * self._x.group + member

    def _query_row(self, member: Index) -> Pointer:
        return self._queries + member * round_up(self._x.depth, LANES)

    def _score_row(self, member: Index) -> Pointer:
        return self._scores + member * _MAX_SPLIT_KEYS

    def _sum_row(self, member: Index) -> Pointer:
        return self._sums + member * round_up(self._x.value_depth, LANES)

    def _partial(self, member: Index) -> Pointer:
        return self._partials.at(self._image, self._head(member), self._query, self._number)

    def load_queries(self) -> None:
        x = self._x
        for member in self._b.range(x.group):
            q = x.q.at(self._image, self._head(member), self._query)
            for part in self._b.spans(x.depth):
                row = x.scaled_query((q + part.start).load(LANES, part.count))
                (self._query_row(member) + part.start).store(row)

    def _prefetcher(
        self, rows: Access, following: Pointer, key: Index, depth: Index
    ) -> _Prefetcher:
        """Start some way after `key` in dense rows, or past their end in what is read next."""
        ahead = key + self._count.at_most(
            _PREFETCH_BYTES // rows.dtype.itemsize // max_size(1, depth)
        )
        places = rows.at(ahead), following + (ahead - self._count) * depth
        first = (ahead < self._count).select(*(place.address for place in places))
        return _Prefetcher(first, rows.dtype.itemsize, self._x.group)

    def prefetch_scales(self) -> None:
        for scales in filter(None, (self._x.k_scale, self._x.v_scale)):
            for key in self._b.range(0, self._count, _CACHE_LINE // scales.dtype.itemsize):
                scales.at(self._image, self._kv_head, self._start + key).prefetch()

    def multiply_keys(self) -> None:
        """Past the end, a tile repeats the last key."""
        b, x = self._b, self._x
        size = 8 if b.target.registers >= 32 else 4
        for key in b.range(0, self._count, size):
            rows = [self._k.at(min_size(self._count - 1, key + i)) for i in range(size)]
            prefetcher = self._prefetcher(self._k, self._v.at(), key, x.depth)
            for member, heads in _head_tiles(b, x.group):
                queries = [self._query_row(member + i) for i in range(heads)]
                for i, products in enumerate(_dot_products(queries, rows, x.depth, prefetcher)):
                    (self._score_row(member + i) + key).store(products)

    def _along_keys(self, first: Pointer, stride: Index, span: Span) -> Vec:
        return load_span(first + self._start * stride, stride, span)

    def _row_scales(self, scales: Access, span: Span) -> Vec:
        return self._along_keys(scales.at(self._image, self._kv_head), scales.strides[2], span)

    def softmax(self, member: Index) -> None:
        """Replace one head's products by weights that add up to 1 within the split."""
        b, x, head = self._b, self._x, self._head(member)
        scores, sink = self._score_row(member), b.constant(-math.inf, F32)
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
        accumulators, shift = b.variable(b.constant(0, F32, LANES)), finite_peak(peak)
        for key in b.range(0, self._count, LANES):
            weights = weight((scores + key).load(LANES), shift)
            (scores + key).store(weights)
            accumulators.value += weights
        total = accumulators.value.reduce(Vec.__add__)
        total = total + weight(sink, shift) if x.sinks else total
        self._partial(member)[x.value_depth], self._partial(member)[x.value_depth + 1] = peak, total
        factor = reciprocal(total)
        for span in b.spans(self._count):
            weights = (scores + span.start).load(LANES) * factor
            weights = is_nan(total).select(0.0, weights) if x.zero_nan_rows else weights
            weights = weights * self._row_scales(x.v_scale, span) if x.v_scale else weights
            (scores + span.start).store(weights)

    def weigh_values(self) -> None:
        """Take sixteen keys at a time through all the heads and columns, so that rows are read
        whole and in order."""
        b, x = self._b, self._x
        self._sums.fill(b.constant(0, F32), x.group * round_up(x.value_depth, LANES))
        for top in b.range(0, self._count, LANES):
            prefetcher = self._prefetcher(self._v, self._following_k, top, x.value_depth)
            for member, heads in _head_tiles(b, x.group):
                for columns in self._column_tiles(heads):
                    self._weigh_tile(top, [member + i for i in range(heads)], columns, prefetcher)

    def _weigh_tile(
        self, top: Index, members: list[Index], columns: list[Span], prefetcher: _Prefetcher
    ) -> None:
        b = self._b
        sums = [
            [
                b.variable((self._sum_row(member) + part.start).load(part.lanes))
                for member in members
            ]
            for part in columns
        ]
        for key in b.range(top, self._count.at_most(top + LANES), nonempty=True):
            weights = [self._score_row(member)[key] for member in members]
            values = self._v.at(key)
            prefetcher.step(sum(part.lanes for part in columns))
            for part, accumulators in zip(columns, sums, strict=True):
                v = (values + part.start).load(part.lanes, part.count).cast(F32)
                for w, total in zip(weights, accumulators, strict=True):
                    total.value = fma(v, w, total.value)
        for part, accumulators in zip(columns, sums, strict=True):
            for member, total in zip(members, accumulators, strict=True):
                (self._sum_row(member) + part.start).store(total.value)

    def _column_tiles(self, heads: int) -> Iterator[list[Span]]:
        """Loop over the values' columns, as many at a time as the registers hold and then singly.
        Each span is one register, which leaves the others to the accumulators and weights."""
        b, depth = self._b, self._x.value_depth
        width = LANES * max(1, min(4, b.target.registers * 3 // 4 // heads))
        lanes, wide = LANES if b.target.registers >= 32 else LANES // 2, depth - depth % width
        for start in b.range(0, wide, width):
            yield [Span(start + i, lanes, None) for i in range(0, width, lanes)]
        yield from ([part] for part in b.spans(depth, wide))

    def store(self, observer: RangeObserver) -> None:
        b, x = self._b, self._x
        is_lone = b.index(split_count(x.max_keys_seen)).equals(1)
        for member in b.range(x.group):
            output = x.output.at(self._image, self._head(member), self._query)
            row = Pointer.at(is_lone.select(output.address, self._partial(member).address), F32)
            for part in b.spans(x.value_depth):
                result = (self._sum_row(member) + part.start).load(LANES)
                observer.include(is_lone.select(result, 0.0), part)
                (row + part.start).store(result, part.count)


def _dot_products(
    queries: Sequence[Pointer], keys: Sequence[Pointer], depth: Index, prefetcher: _Prefetcher
) -> list[Vec]:
    """Multiply each query by four keys, or by eight, of which two share a register."""
    b, groups, together = keys[0].b, [keys[i::4] for i in range(4)], len(keys) // 4
    zeros = b.constant(0, F32, together * _DOT_LANES)
    sums = [[b.variable(zeros) for _ in groups] for _ in queries]
    for part in b.spans(depth, lanes=_DOT_LANES):
        prefetcher.step(len(keys) * _DOT_LANES)
        pieces = [join([(q + part.start).load(_DOT_LANES)] * together) for q in queries]
        for rows, accumulators in zip(groups, zip(*sums, strict=True), strict=True):
            k = join([(row + part.start).load(_DOT_LANES, part.count) for row in rows]).cast(F32)
            for q, total in zip(pieces, accumulators, strict=True):
                total.value = fma(q, k, total.value)
    return [_lane_sums([total.value for total in accumulators]) for accumulators in sums]


def _lane_sums(vectors: Sequence[Vec]) -> Vec:
    """Sum the first eight lanes of each of four vectors, and then any next eight, mostly by
    shuffles within 128 bits."""
    first, second = (Vec.__add__(*zip_groups(*vectors[i : i + 2])) for i in (0, 2))
    low, high = zip_groups(first.view(I64), second.view(I64))
    halves = low.view(F32) + high.view(F32)
    lanes = [lane for lane in range(halves.lanes) if not lane & 4]
    return halves.shuffle(lanes) + halves.shuffle([lane + 4 for lane in lanes])


@dataclass(frozen=True)
class MergeSplits(Kernel):
    """Weighs each split's result by its share of the whole softmax. If a query has only one that
    is not empty, that share is exactly 1, and the result is that of a step with a single split."""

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
            for split in b.range(self.splits):
                share = total.value.equals(0.0).select(0.0, shares[split] / total.value)
                is_dropped = is_nan(total.value)
                shares[split] = is_dropped.select(0.0, share) if self.zero_nan_rows else share
            for part in b.spans(depth):
                sums = b.variable(b.constant(0, F32, LANES))
                for split in b.range(self.splits):
                    values = (self.partials.at(*row, split) + part.start).load(LANES, part.count)
                    sums.value = fma(values, shares[split], sums.value)
                observer.include(sums.value, part)
                (self.output.at(*row) + part.start).store(sums.value, part.count)
        observer.publish()
