"""Attention for many queries, in memory that is linear in the length.

Vectors run across a strip of sixteen queries. So the softmax needs no sum across lanes, keys and
values are read as they lie, and only the queries and the results are transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import min_size, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I32, LANES, Index, Vec, join, transpose
from octavo.kernels.access import Access, StagedPointer, load_span
from octavo.kernels.attention.operands import Operands, finite_peak, is_nan, reciprocal, weight
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.runtime.kernel import Job, Kernel, Regions

# Exporters mask with a bias below this, which no score can make up for.
_MASKED = -1e30
# Values are weighed this many keys at a time, so that they and their weights stay in the L1 cache.
_KEY_BLOCK = 64


@dataclass(frozen=True)
class PrefillAttention(Kernel):
    operands: Operands
    observed_range: StagedPointer | None = None

    def tasks(self) -> Index:
        x = self.operands
        return x.is_prefill * x.batch * x.heads * ceil_div(x.queries, LANES)

    def multiply_adds(self) -> Index:
        return self.operands.is_prefill * self.operands.multiply_adds()

    def cycles(self) -> Index:
        return self.multiply_adds() // 10

    def regions(self) -> Regions:
        x = self.operands
        keys = x.is_prefill * (x.keys + LANES)  # A last tile may run past the end.
        return {
            "queries": (F32, round_up(x.depth, LANES) * LANES),
            "results": (F32, round_up(x.value_depth, LANES) * LANES),
            "keys": (F32, keys * x.depth),
            "values": (F32, keys * x.value_depth),
            "scores": (F32, keys * LANES),
        }

    def emit(self, b: Builder, job: Job) -> None:
        x, observer = self.operands, RangeObserver(b, self.observed_range)
        packed = _PackedHead(b, x, job.scratch)
        for task in job.tasks():
            image, head, number = unravel(task, (x.batch, x.heads, ceil_div(x.queries, LANES)))
            strip = _Strip(b, x, job.scratch, image, head, b.index(number * LANES))
            packed.cover(image, head // x.group, strip.start, strip.stop)
            strip.drop_masked_tail(packed.is_finite.value)
            strip.load_queries()
            total = strip.weigh_values(strip.score())
            with b.when(~strip.normalize(total), rarely=True):
                strip.weigh_values_safely(total)
            strip.store(observer)
        observer.publish()


def _tile_height(b: Builder) -> int:
    """How many vectors of accumulators leave registers for the operands."""
    return min(LANES, b.target.registers * 3 // 4)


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
            (keys + stop * x.depth).fill(b.constant(0, F32), _tile_height(b) * x.depth)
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


class _Strip:
    """Emits the stages of one task. Its queries see only keys from `start` to `stop`."""

    def __init__(
        self,
        b: Builder,
        x: Operands,
        scratch: dict[str, Pointer],
        image: Index,
        head: Index,
        query: Vec,
    ) -> None:
        self._b, self._x, self._image, self._head = b, x, image, head
        self._queries, self._keys = scratch["queries"], scratch["keys"]
        self._values, self._scores = scratch["values"], scratch["scores"]
        self._results = scratch["results"]
        self._span = Span(query, LANES, min_size(x.queries - query, LANES))
        self._is_used = b.first_lanes(self._span.used)
        # Lanes past the last query copy the first, so that they widen no range.
        self._firsts, self._stops = (
            self._is_used.select(ends, ends[0]) for ends in x.key_range(b, image, self._span)
        )
        self.start = b.index(self._firsts.reduce(Vec.at_most))
        self.stop = b.index(self._stops.reduce(Vec.at_least))

    def _mask(self, mask: Access, key: Index) -> Vec:
        first = mask.at(self._image, self._head) + key * mask.strides[3]
        return load_span(first, mask.strides[2], self._span)

    def _sees(self, key: Index) -> Vec:
        position = self._b.index(key).cast(I32)
        is_before_stop = self._stops > position
        return is_before_stop & (self._firsts <= position) if self._x.window else is_before_stop

    def drop_masked_tail(self, keys_are_finite: Vec) -> None:
        """Leave out the last keys if the bias gives them no weight beside the first key. Under a
        NaN guard, even such a key empties its row by not being finite."""
        b, bias = self._b, self._x.bias
        if bias is None or self._x.window:
            return
        stop, is_unused = b.variable(self.stop), ~self._is_used
        with (
            b.when((self.stop > 0) & keys_are_finite),
            b.when(_all(is_unused | (self._mask(bias, 0) > _MASKED / 2))),
            b.loop() as proceed_if,
        ):
            proceed_if(_all(is_unused | (self._mask(bias, stop.value - 1) < _MASKED)))
            stop.value -= 1
        self.stop = stop.value

    def load_queries(self) -> None:
        x, last = self._x, self._span.used - 1
        first = x.q.at(self._image, self._head, self._span.start)
        for part in self._b.spans(x.depth):
            rows = [first + (min_size(last, i) * x.q.strides[2] + part.start) for i in range(LANES)]
            for i, column in enumerate(transpose([row.load(LANES, part.count) for row in rows])):
                (self._queries + (part.start + i) * LANES).store(x.scaled_query(column))

    def _sink(self) -> Vec:
        sinks = self._x.sinks
        return sinks.at(self._head)[0].splat() if sinks else self._b.constant(-math.inf, F32, LANES)

    def score(self) -> Vec:
        """Write the scores, and return what to subtract from each query's."""
        b, x, scores, height = self._b, self._x, self._scores, _tile_height(self._b)
        peak = b.variable(self._sink())

        def finish(key: Index, product: Vec, *, all_see: bool) -> None:
            score = x.score(product, lambda mask: self._mask(mask, key))
            score = score if all_see else self._sees(key).select(score, -math.inf)
            (scores + key * LANES).store(score)
            peak.value = score.at_least(peak.value)

        shared_start = b.index(self._firsts.reduce(Vec.at_least))
        shared_stop = b.index(self._stops.reduce(Vec.at_most)).at_most(self.stop)
        for first in b.range(self.start, self.stop, height):
            rows = self._keys + first * x.depth
            tile = _microkernel(
                b, height, self._queries, b.range(x.depth), lambda k, i: (rows + i * x.depth)[k]
            )
            is_inside = (shared_start <= first) & (shared_stop >= first + height)
            with b.branch(is_inside) as (inside, edge):
                with inside:
                    for row, product in enumerate(tile):
                        finish(first + row, product, all_see=True)
                with edge:
                    (scores + first * LANES).store(join(tile))
                    for key in b.range(first, min_size(first + height, self.stop), nonempty=True):
                        finish(key, (scores + key * LANES).load(LANES), all_see=False)
        return finite_peak(peak.value)

    def weigh_values(self, peak: Vec) -> Vec:
        """Replace the scores by their exponentials, weigh the values by those, and return their
        sum. Blocks start at multiples of their size, so a query's bits owe nothing to its strip."""
        b, x, zeros = self._b, self._x, self._b.constant(0, F32, LANES)
        total = b.variable(weight(self._sink(), peak) if x.sinks else zeros)
        self._results.fill(b.constant(0, F32), ceil_div(x.value_depth, LANES) * LANES * LANES)
        (self._scores + self.stop * LANES).store(b.constant(-math.inf, F32, 4 * LANES))
        for block in b.range(self.start - self.start % _KEY_BLOCK, self.stop, _KEY_BLOCK):
            start, stop = self.start.at_least(block), self.stop.at_most(block + _KEY_BLOCK)
            total.value += self._exponentiate(start, stop, peak)
            for column, height in self._value_tiles():
                values, results = self._values + column, self._results + column * LANES
                tile = _microkernel(
                    b,
                    height,
                    self._scores,
                    b.range(start, stop),
                    lambda key, i: (values + key * x.value_depth)[i],
                )
                for i, sums in enumerate(tile):
                    (results + i * LANES).store((results + i * LANES).load(LANES) + sums)
        return total.value

    def _exponentiate(self, start: Vec, stop: Vec, peak: Vec) -> Vec:
        """Take several keys at a time, since one exponential is a long chain of instructions."""
        b = self._b
        together, total = 2 if b.target.registers < 32 else 4, b.variable(b.constant(0, F32, LANES))
        if self._x.window:
            before = self._scores + (start - start % together) * LANES
            before.fill(b.constant(-math.inf, F32), start % together * LANES)
            start = start - start % together
        for key in b.range(start, stop, together):
            scores = self._scores + key * LANES
            weights = weight(scores.load(together * LANES), join([peak] * together))
            scores.store(weights)
            for i in range(together):
                total.value += weights[i * LANES : (i + 1) * LANES]
        return total.value

    def _value_tiles(self) -> Iterator[tuple[Index, int]]:
        """Loop over the first column and the width of each tile of the results."""
        depth, height = self._x.value_depth, _tile_height(self._b)
        if not isinstance(depth, int):
            whole = depth - depth % height
            yield from ((column, height) for column in self._b.range(0, whole, height))
            yield from ((column, 1) for column in self._b.range(whole, depth))
        elif depth:
            # Tiles of nearly one size: a last one with few accumulators would wait on its sums.
            narrow, wider = divmod(depth, ceil_div(depth, height))
            middle = wider * (narrow + 1)
            yield from ((column, narrow + 1) for column in self._b.range(0, middle, narrow + 1))
            yield from ((column, narrow) for column in self._b.range(middle, depth, narrow))

    def normalize(self, total: Vec) -> Vec:
        """Divide the results by the weights' sum, and return whether all are finite."""
        factor, count = reciprocal(total), self._x.value_depth * LANES
        for start in self._b.range(0, count, LANES):
            (self._results + start).store((self._results + start).load(LANES) * factor)
        return _all_finite(self._results, count)

    def weigh_values_safely(self, total: Vec) -> None:
        """Mend results that are not finite but should be: the sum overflowed before its division,
        a weight of zero met a value that its query does not see, or a NaN guard applies."""
        b, x, factor = self._b, self._x, reciprocal(total)
        for column in b.range(x.value_depth):
            sums = b.variable(b.constant(0, F32, LANES))
            for key in b.range(self.start, self.stop):
                share = (self._scores + key * LANES).load(LANES) * factor
                share = is_nan(total).select(0.0, share) if x.zero_nan_rows else share
                added = fma(share, self._values[key * x.value_depth + column], sums.value)
                sums.value = self._sees(key).select(added, sums.value)
            result = self._results + column * LANES
            result.store((abs(old := result.load(LANES)) < math.inf).select(old, sums.value))

    def store(self, observer: RangeObserver) -> None:
        b, x = self._b, self._x
        output = x.output.at(self._image, self._head, self._span.start)
        for part in b.spans(x.value_depth):
            square = self._results + part.start * LANES
            columns = [(square + i * LANES).load(LANES) for i in range(LANES)]
            for i, row in enumerate(transpose(columns)):
                (square + i * LANES).store(row)
            for query in b.range(self._span.used, nonempty=True):
                result = (square + query * LANES).load(LANES)
                observer.include(result, part)
                (output + (query * x.output.strides[2] + part.start)).store(result, part.count)


def _all(condition: Vec) -> Vec:
    return (~condition).bits().equals(0)


def _all_finite(first: Pointer, count: Index) -> Vec:
    """Floats without their signs order as their bits do, and NaN comes after infinity."""
    b = first.b
    largest = b.variable(b.constant(0, I32, LANES))
    for span in b.spans(count):
        bits = abs((first + span.start).load(LANES, span.count)).view(I32)
        largest.value = largest.value.at_least(bits)
    return _all(largest.value < b.constant(math.inf, F32).view(I32))


def _microkernel(
    b: Builder,
    height: int,
    vectors: Pointer,
    steps: Iterator[Index],
    scalar: Callable[[Index, int], Vec],
) -> list[Vec]:
    """For each of `height` rows, sum `vectors[step] * scalar(step, row)` over a loop."""
    sums = [b.variable(b.constant(0, F32, LANES)) for _ in range(height)]
    for step in steps:
        vector = (vectors + step * LANES).load(LANES)
        for row, total in enumerate(sums):
            total.value = fma(scalar(step, row).splat(), vector, total.value)
    return [total.value for total in sums]
