"""Attention for many queries, in memory that is linear in the length.

Vectors run across a strip of sixteen queries. So the softmax needs no sum across lanes, keys and
values are read as they lie, and only the queries and the results are transposed.

The softmax is online, as in FlashAttention: each block of keys rescales the sums so far. Blocks
start at multiples of their size, so a query's bits owe nothing to its strip or its task.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant, min_size, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import BOOL, F32, I32, I64, LANES, Index, Vec, join
from octavo.kernels.access import Access, StagedPointer, load_span
from octavo.kernels.attention.microkernels import (
    KEY_BLOCK,
    SCORES_SIZE,
    MultiplyKeys,
    TransposeSquares,
    WeighValues,
    highest_of,
    strip_size,
    tile_height,
)
from octavo.kernels.attention.operands import Operands, finite_peak, is_nan, reciprocal, weight
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.runtime.kernel import Job, Kernel, Regions

# Exporters mask with a bias below this, which no score can make up for.
_MASKED = -1e30
_INFINITY = 0x7F800000
# A task has two strips, which share each key that they load, if there are at least this many.
# Fewer would leave threads of a large machine without a task.
_MIN_STRIPS_TO_PAIR = 64
# What each strip of a task keeps between blocks: a vector of each of these, and its range of keys.
_STATE = {
    **dict.fromkeys(("peaks", "totals", "highest_products", "factors"), F32),
    **{"firsts": I32, "stops": I32, "range": I64},
}


@dataclass(frozen=True)
class PrefillAttention(Kernel):
    operands: Operands
    observed_range: StagedPointer | None = None

    def _task_queries(self) -> Index:
        x = self.operands
        strips = x.batch * x.heads * ceil_div(x.queries, LANES)
        return LANES + LANES * min_size(1, strips // _MIN_STRIPS_TO_PAIR)

    def tasks(self) -> Index:
        x = self.operands
        return x.is_prefill * x.batch * x.heads * ceil_div(x.queries, self._task_queries())

    def multiply_adds(self) -> Index:
        return self.operands.is_prefill * self.operands.multiply_adds()

    def cycles(self) -> Index:
        return self.multiply_adds() // 10

    def regions(self) -> Regions:
        x = self.operands
        keys = x.is_prefill * (x.keys + LANES)  # A last tile may run past the end.
        return {
            **{name: (dtype, 2 * LANES) for name, dtype in _STATE.items()},
            "queries": (F32, 2 * strip_size(x.depth)),
            "scores": (F32, 2 * SCORES_SIZE),
            "results": (F32, 2 * strip_size(x.value_depth)),
            "mended": (F32, strip_size(x.value_depth)),
            "keys": (F32, keys * x.depth),
            "values": (F32, keys * x.value_depth),
        }

    def emit(self, b: Builder, job: Job) -> None:
        x, observer = self.operands, RangeObserver(b, self.observed_range)
        packed, size = _PackedHead(b, x, job.scratch), self._task_queries()
        shape = x.batch, x.heads, ceil_div(x.queries, size)
        for number in job.tasks():
            image, head, part = unravel(number, shape)
            queries = b.index(x.queries - part * size).at_most(size)
            task = _Task(
                b, x, job.scratch, image, head, part * size, b.index(ceil_div(queries, LANES))
            )
            for strip in task.strips():
                strip.begin()
            packed.cover(image, head // x.group, *task.key_range())
            for strip in task.strips():
                strip.drop_masked_tail(packed.is_finite.value)
                strip.load_queries()
            task.attend()
            for strip in task.strips():
                with b.when(~strip.normalize(), rarely=True):
                    strip.mend()
                strip.store(observer)
        observer.publish()


class _PackedHead:
    """A thread's float32 copy of a range of one head's keys and values. In the operands their rows
    may lie far apart, at strides that would compete for a few cache sets."""

    def __init__(self, b: Builder, x: Operands, scratch: dict[str, Pointer]) -> None:
        self._b, self._x, self._scratch = b, x, scratch
        self._head, self._start, self._stop = (b.variable(-1) for _ in range(3))
        # Whether the keys are finite. It is worked out only where a NaN guard makes it matter.
        self.is_finite = b.variable(b.index(0).equals(0))

    def cover(self, image: Index, head: Index, start: Vec, stop: Vec) -> None:
        b, x, keys = self._b, self._x, self._scratch["keys"]
        number = b.index(image * x.kv_heads + head)
        is_apart = (start < self._start.value) | (start > self._stop.value)
        with b.when(self._head.value.differs(number) | is_apart):
            self._head.value, self._start.value, self._stop.value = number, start, start
            self.is_finite.value = b.index(0).equals(0)
        with b.when(stop > self._stop.value):
            rows = image, head, self._stop.value, stop
            self._copy(x.k, x.k_scale, keys, x.depth, *rows)
            self._copy(x.v, x.v_scale, self._scratch["values"], x.value_depth, *rows)
            (keys + stop * x.depth).fill(b.constant(0, F32), tile_height(b) * x.depth)
            if x.zero_nan_rows and x.bias:
                fresh = keys + self._stop.value * x.depth
                self.is_finite.value &= _all_finite(fresh, (stop - self._stop.value) * x.depth)
            self._stop.value = stop

    def _copy(
        self,
        source: Access,
        scales: Access | None,
        copy: Pointer,
        depth: Index,
        image: Index,
        head: Index,
        start: Vec,
        stop: Vec,
    ) -> None:
        for key in self._b.range(start, stop, nonempty=True):
            for part in self._b.spans(depth, unrolled=True):
                row = (source.at(image, head, key) + part.start).load(LANES, part.count).cast(F32)
                row = row * scales.at(image, head, key)[0] if scales else row
                (copy + (key * depth + part.start)).store(row, part.count)


@dataclass(frozen=True)
class _Task:
    """`count` strips of one head, from the position `query` on."""

    b: Builder
    x: Operands
    scratch: dict[str, Pointer]
    image: Index
    head: Index
    query: Index
    count: Vec

    def strips(self) -> Iterator[_Strip]:
        return (_Strip(self, number) for number in self.b.range(self.count, nonempty=True))

    def key_range(self) -> tuple[Vec, Vec]:
        first, last = _Strip(self, 0), _Strip(self, self.count - 1)
        return first.start.at_most(last.start), first.stop.at_least(last.stop)

    def attend(self) -> None:
        b, (start, stop) = self.b, self.key_range()
        for block in b.range(start - start % KEY_BLOCK, stop, KEY_BLOCK):
            is_pair = self._is_pair(block)
            width = is_pair.select(2, 1) if isinstance(is_pair, Vec) else 1
            for number in b.range(0, self.count, width, nonempty=True):
                strip = _Strip(self, number)
                key, count = strip.within(block)
                with b.when(count > 0):
                    for paired in b.either(is_pair):
                        strip.multiply_keys(key, count, 1 + paired)
                    for member in b.range(width, nonempty=True):
                        _Strip(self, number + member).softmax(key, count)
                    for paired in b.either(is_pair):
                        strip.weigh_values(key, count, 1 + paired)

    def _is_pair(self, block: Index) -> Vec | bool:
        """Two strips go through a block together if they see the same part of it."""
        if self.b.target.registers < 32:
            return False
        first, last = (_Strip(self, number).within(block) for number in (0, self.count - 1))
        return first[0].equals(last[0]) & first[1].equals(last[1]) & (self.count > 1)


class _Strip:
    """Emits the stages of one of a task's strips, whose state is all in scratch memory. Its queries
    see only keys from `start` to `stop`."""

    def __init__(self, task: _Task, number: Index) -> None:
        self._b, self._x, self._scratch, self._number = task.b, task.x, task.scratch, number
        self._image, self._head, self._query = task.image, task.head, task.query

    def state(self, name: str) -> Pointer:
        return self._scratch[name] + self._number * LANES

    @property
    def queries(self) -> Pointer:
        return self._scratch["queries"] + self._number * strip_size(self._x.depth)

    @property
    def scores(self) -> Pointer:
        return self._scratch["scores"] + self._number * SCORES_SIZE

    @property
    def results(self) -> Pointer:
        return self._scratch["results"] + self._number * strip_size(self._x.value_depth)

    @property
    def start(self) -> Vec:
        return self.state("range")[0]

    @property
    def stop(self) -> Vec:
        return self.state("range")[1]

    def within(self, block: Index) -> tuple[Vec, Vec]:
        """Return the first of a block's keys that any query sees, and how many follow."""
        start = self.start.at_least(block)
        return start, self.stop.at_most(block + KEY_BLOCK) - start

    def _span(self) -> Span:
        query = self._query + self._number * LANES
        return Span(query, LANES, min_size(self._x.queries - query, LANES))

    def begin(self) -> None:
        b, x, span, ends = self._b, self._x, self._span(), self.state("range")
        # Lanes past the last query copy the first, so that they widen no range.
        firsts, stops = (
            b.first_lanes(span.used).select(keys, keys[0])
            for keys in x.key_range(b, self._image, span)
        )
        self.state("firsts").store(firsts)
        self.state("stops").store(stops)
        # After the range of keys that any query sees comes the range that all see.
        ends[0] = b.index(firsts.reduce(Vec.at_most)) if x.window else 0
        ends[1] = b.index(stops.reduce(Vec.at_least) if x.visible else stops[0])
        if x.visible:
            ends[2] = b.index(firsts.reduce(Vec.at_least)) if x.window else 0
            ends[3] = b.index(stops.reduce(Vec.at_most))
        sink = x.sinks.at(self._head)[0] if x.sinks else b.constant(-math.inf, F32)
        total = weight(sink, finite_peak(sink)) if x.sinks else b.constant(0, F32)
        self.state("peaks").store(sink.splat())
        self.state("totals").store(total.splat())
        self.results.fill(b.constant(0, F32), strip_size(x.value_depth))

    def _mask(self, mask: Access, span: Span, key: Index) -> Vec:
        first = mask.at(self._image, self._head) + key * mask.strides[3]
        return load_span(first, mask.strides[2], span)

    def _sees(self, key: Index) -> Vec:
        position = self._b.index(key).cast(I32)
        sees = self.state("stops").load(LANES) > position
        return sees & (self.state("firsts").load(LANES) <= position) if self._x.window else sees

    def drop_masked_tail(self, keys_are_finite: Vec) -> None:
        """Leave out the last keys if the bias gives them no weight beside the first key. Under a
        NaN guard, even such a key empties its row by not being finite."""
        b, bias = self._b, self._x.bias
        if bias is None or self._x.window:
            return
        stop, span = b.variable(self.stop), self._span()
        is_unused = ~b.first_lanes(span.used)
        with (
            b.when((stop.value > 0) & keys_are_finite),
            b.when(_all(is_unused | (self._mask(bias, span, 0) > _MASKED / 2))),
            b.loop() as proceed_if,
        ):
            proceed_if(_all(is_unused | (self._mask(bias, span, stop.value - 1) < _MASKED)))
            stop.value -= 1
        self.state("range")[1] = stop.value

    def load_queries(self) -> None:
        b, x, span, queries = self._b, self._x, self._span(), self.queries
        first = x.q.at(self._image, self._head, span.start)
        for i in b.range(LANES):
            row = first + min_size(span.used - 1, i) * x.q.strides[2]
            for part in b.spans(x.depth, unrolled=True):
                q = x.scaled_query((row + part.start).load(LANES, part.count))
                (queries + (part.start + i) * LANES).store(q)
        TransposeSquares().bind(b)(queries.address, strip_size(x.depth))

    def multiply_keys(self, first: Vec, count: Vec, strips: int) -> None:
        keys = self._scratch["keys"] + first * self._x.depth
        pointers = self.queries, keys, self.scores, self.state("highest_products")
        MultiplyKeys(self._x.depth, strips).bind(self._b)(*(p.address for p in pointers), count)

    def weigh_values(self, first: Vec, count: Vec, strips: int) -> None:
        depth = self._x.value_depth
        values = self._scratch["values"] + first * depth
        pointers = self.scores, values, self.state("factors"), self.results
        WeighValues(depth, strips).bind(self._b)(*(p.address for p in pointers), count)

    def softmax(self, first: Vec, count: Vec) -> None:
        """Replace a block's products by weights, and leave the factors for the earlier results.
        Several keys go together, since one exponential is a long chain of instructions."""
        b, scores = self._b, self.scores
        together = 2 if b.target.registers < 32 else 4
        is_changed = self._finish_scores(first, count)
        (scores + count * LANES).store(b.constant(-math.inf, F32, 4 * LANES))
        earlier = self.state("peaks").load(LANES)
        known = is_changed.select(earlier, self.state("highest_products").load(LANES))
        peak = b.variable(known.at_least(earlier))
        for key in b.range(is_changed.select(0, count - count % tile_height(b)), count, 4):
            four = [(scores + (key + i) * LANES).load(LANES) for i in range(4)]
            peak.value = highest_of(four).at_least(peak.value)
        self.state("peaks").store(peak.value)
        shift, total = finite_peak(peak.value), b.variable(b.constant(0, F32, LANES))
        self.state("factors").store(factor := weight(earlier, shift))
        for key in b.range(0, count, together, nonempty=True):
            rows = scores + key * LANES
            weights = weight(rows.load(together * LANES), join([shift] * together))
            rows.store(weights)
            for i in range(together):
                total.value += weights[i * LANES : (i + 1) * LANES]
        self.state("totals").store(fma(self.state("totals").load(LANES), factor, total.value))

    def _finish_scores(self, first: Vec, count: Vec) -> Vec:
        """Turn a block's products into scores, and return whether that may have changed any."""
        b, x, span, stop = self._b, self._x, self._span(), first + count
        scores, is_changed = self.scores + first * -LANES, b.constant(0, BOOL)
        if x.changes_products or x.bias:
            is_changed = self._has_effect(first, count)
            for key in b.range(first, is_changed.select(stop, first)):
                row = scores + key * LANES
                row.store(x.score(row.load(LANES), lambda mask: self._mask(mask, span, key)))
        if x.visible:
            shared_start, shared_stop = self.state("range")[2], self.state("range")[3]
            start = (shared_start > first).select(first, shared_stop.at_least(first))
            is_changed |= start < stop
            for key in b.range(start, stop):
                row = scores + key * LANES
                row.store(self._sees(key).select(row.load(LANES), -math.inf))
        return is_changed

    def _has_effect(self, first: Vec, count: Vec) -> Vec:
        """Whether a block's scores differ from its products. A padding mask is mostly zeros."""
        b, x, bias = self._b, self._x, self._x.bias
        if x.changes_products or not bias or not all(map(is_constant, bias.strides[2:], (0, 1))):
            return count > 0
        row, bits = (
            bias.at(self._image, self._head, 0, first),
            b.variable(b.constant(0, I32, LANES)),
        )
        for span in b.spans(count):
            bits.value |= abs((row + span.start).load(LANES, span.count)).view(I32)
        return ~_all(bits.value.equals(0))

    def normalize(self) -> Vec:
        """Divide the results by the weights' sum, and return whether all are finite. Adding zero
        drops the sign that a zero may have from a block that its query did not see."""
        b, results, factor = self._b, self.results, reciprocal(self.state("totals").load(LANES))
        largest = b.variable(b.constant(0, I32, LANES))
        for start in b.range(0, self._x.value_depth * LANES, LANES):
            (results + start).store(result := fma((results + start).load(LANES), factor, 0.0))
            largest.value = largest.value.at_least(_magnitude(result))
        return _all(largest.value < _INFINITY)

    def mend(self) -> None:
        """Mend results that are not finite but should be: the sum overflowed before its division,
        a weight of zero met a value that its query does not see, or a NaN guard applies."""
        b, x, span, mended = self._b, self._x, self._span(), self._scratch["mended"]
        total, shift = (
            self.state("totals").load(LANES),
            finite_peak(self.state("peaks").load(LANES)),
        )
        mended.fill(b.constant(0, F32), strip_size(x.value_depth))
        for key in b.range(self.start, self.stop):
            product = b.variable(b.constant(0, F32, LANES))
            for i in b.range(x.depth):
                q = (self.queries + i * LANES).load(LANES)
                product.value = fma(q, self._scratch["keys"][key * x.depth + i], product.value)
            score = x.score(product.value, lambda mask: self._mask(mask, span, key))
            share, sees = weight(score, shift) * reciprocal(total), self._sees(key)
            share = is_nan(total).select(0.0, share) if x.zero_nan_rows else share
            for column in b.range(x.value_depth):
                sums = (mended + column * LANES).load(LANES)
                added = fma(share, self._scratch["values"][key * x.value_depth + column], sums)
                (mended + column * LANES).store(sees.select(added, sums))
        for start in b.range(0, x.value_depth * LANES, LANES):
            old, new = ((rows + start).load(LANES) for rows in (self.results, mended))
            (self.results + start).store((abs(old) < math.inf).select(old, new))

    def store(self, observer: RangeObserver) -> None:
        b, x, span, results = self._b, self._x, self._span(), self.results
        TransposeSquares().bind(b)(results.address, strip_size(x.value_depth))
        for query in b.range(span.used, nonempty=True):
            output = x.output.at(self._image, self._head, span.start + query)
            for part in b.spans(x.value_depth, unrolled=True):
                result = (results + (part.start + query) * LANES).load(LANES)
                observer.include(result, part)
                (output + part.start).store(result, part.count)


def _all(condition: Vec) -> Vec:
    return (~condition).bits().equals(0)


def _magnitude(x: Vec) -> Vec:
    """Floats without their signs order as their bits do, and NaN comes after infinity."""
    return abs(x).view(I32)


def _all_finite(first: Pointer, count: Index) -> Vec:
    b = first.b
    largest = b.variable(b.constant(0, I32, LANES))
    for span in b.spans(count):
        elements = (first + span.start).load(LANES, span.count)
        largest.value = largest.value.at_least(_magnitude(elements))
    return _all(largest.value < _INFINITY)
