"""softmax(q k^T * scale + bias) v in float32, with memory that is linear in the length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.graph.dims import Size, ceil_div, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.math import exp2_of_negative, fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I32, I64, LANES, Index, Vec, join, transpose
from octavo.kernels.access import Access, load_span
from octavo.kernels.contraction.floats import multiply_add
from octavo.kernels.contraction.product import accumulate
from octavo.kernels.extent import Extent
from octavo.runtime.kernel import Bound, Job, Kernel, Regions, least, unravel

# With fewer queries than this, a vector of queries would be mostly empty.
_FEW = 4
# Exporters mask with a bias below this, which no score can make up for.
_MASKED = -1e30


@dataclass(frozen=True)
class Attention(Kernel):
    """Operands have strides for batch, head and position, and their last axis is contiguous.

    `bias` has a stride for keys too, and `visible` only for batch and query. A plan holds both
    subclasses, and for any number of queries just one of them has tasks.
    """

    batch: Bound
    heads: Bound
    group: Bound
    queries: Bound
    keys: Bound
    depth: Bound
    value_depth: Bound
    scale: float
    q: Access
    k: Access
    v: Access
    bias: Access | None
    visible: Access | None
    output: Access
    extent: Bound = None

    def has_many_queries(self) -> Bound:
        return least(1, self.queries // _FEW)

    def multiply_adds(self) -> Size:
        pairs = self.batch * self.heads * self.queries * self.keys
        return least(1, self.tasks()) * pairs * (self.depth + self.value_depth)

    def _seen(self, b: Builder, image: Index, span: Span) -> Vec:
        """How many keys each query sees."""
        keys = b.index(self.keys).cast(I32)
        if not self.visible:
            return keys.splat()
        return (
            load_span(self.visible.at(image), self.visible.strides[1], span)
            .at_least(0)
            .at_most(keys)
        )


def _safe(peak: Vec) -> Vec:
    """A query whose scores are all -inf gets weights of zero, rather than NaN."""
    return peak.equals(-math.inf).select(0.0, peak)


def _weight(score: Vec, peak: Vec) -> Vec:
    return exp2_of_negative((score - peak) * (1 / math.log(2)))


def _reciprocal(total: Vec) -> Vec:
    return total.equals(0.0).select(0.0, 1.0 / total)


@dataclass(frozen=True)
class TiledAttention(Attention):
    """Vectors run across sixteen queries. So the softmax needs no sum across lanes, keys and values
    are read as they lie, and only the queries and the results are transposed."""

    def tasks(self) -> Bound:
        return self.has_many_queries() * self.batch * self.heads * ceil_div(self.queries, LANES)

    def cycles(self) -> Size:
        return self.multiply_adds() // 10

    def regions(self) -> Regions:
        keys = self.keys + LANES  # A last tile may run past the end.
        return {
            "queries": (F32, round_up(self.depth, LANES) * LANES),
            "results": (F32, round_up(self.value_depth, LANES) * LANES),
            "keys": (F32, keys * self.depth),
            "values": (F32, keys * self.value_depth),
            "scores": (F32, keys * LANES),
        }

    def emit(self, b: Builder, job: Job) -> None:
        scratch, extent = job.scratch, Extent(b, self.extent)
        height, copied = min(LANES, b.target.registers * 3 // 4), b.variable(-1)
        strips = ceil_div(self.queries, LANES)
        for task in job.tasks():
            image, head, number = unravel(task, (self.batch, self.heads, strips))
            first = b.index(number * LANES)
            span = Span(first, LANES, least(self.queries - first, LANES))
            shared = b.index(image * self.heads + head // self.group)
            with b.when(copied.value.differs(shared)):
                copied.value = shared
                self._copy_head(b, scratch, image, head // self.group, height)
            self._load_queries(b, scratch["queries"], self.q.at(image, head, first), span.used)
            seen = self._seen(b, image, span)
            bias = self.bias.at(image, head) if self.bias else None
            keys = self._unmasked(b, b.index(seen.reduce(Vec.at_least)), bias, span)
            peak = self._score(b, scratch, keys, height, seen, bias, span)
            _softmax(b, scratch["scores"], keys, _safe(peak))
            self._weigh_values(b, scratch, keys, height)
            self._store(
                b, scratch["results"], self.output.at(image, head, first), span.used, extent
            )
        extent.publish()

    def _copy_head(
        self, b: Builder, scratch: dict[str, Pointer], image: Index, head: Index, height: int
    ) -> None:
        """A head's rows lie far apart, at strides that would compete for a few cache sets."""
        parts = (self.k, scratch["keys"], self.depth), (self.v, scratch["values"], self.value_depth)
        for source, copy, depth in parts:
            for key in b.range(self.keys):
                (copy + key * depth).copy_from(source.at(image, head, key), depth)
        (scratch["keys"] + self.keys * self.depth).fill(b.constant(0, F32), height * self.depth)

    def _load_queries(self, b: Builder, queries: Pointer, first: Pointer, count: Index) -> None:
        for part in b.spans(self.depth):
            rows = [
                first + (least(count - 1, i) * self.q.strides[2] + part.start) for i in range(LANES)
            ]
            for i, column in enumerate(transpose([row.load(LANES, part.count) for row in rows])):
                (queries + (part.start + i) * LANES).store(column)

    def _store(
        self, b: Builder, results: Pointer, output: Pointer, count: Index, extent: Extent
    ) -> None:
        for part in b.spans(self.value_depth):
            square = results + part.start * LANES
            columns = [(square + i * LANES).load(LANES) for i in range(LANES)]
            for i, row in enumerate(transpose(columns)):
                (square + i * LANES).store(row)
            for query in b.range(count, nonempty=True):
                result = (square + query * LANES).load(LANES)
                extent.include(result, part)
                (output + (query * self.output.strides[2] + part.start)).store(result, part.count)

    def _bias(self, bias: Pointer, key: Index, span: Span) -> Vec:
        assert self.bias
        return load_span(bias + key * self.bias.strides[3], self.bias.strides[2], span)

    def _unmasked(self, b: Builder, keys: Vec, bias: Pointer | None, span: Span) -> Vec:
        """Leave out the last keys if the bias gives them no weight beside the first key."""
        if bias is None:
            return keys
        count, unused = b.variable(keys), ~b.first_lanes(span.used)
        with (
            b.when(keys > 0),
            b.when(_all(unused | (self._bias(bias, 0, span) > _MASKED / 2))),
            b.loop() as proceed_if,
        ):
            proceed_if(_all(unused | (self._bias(bias, count.value - 1, span) < _MASKED)))
            count.value -= 1
        return count.value

    def _score(
        self,
        b: Builder,
        scratch: dict[str, Pointer],
        keys: Vec,
        height: int,
        seen: Vec,
        bias: Pointer | None,
        span: Span,
    ) -> Vec:
        """Write the scores, and return each query's highest."""
        scores, peak = scratch["scores"], b.variable(b.constant(-math.inf, F32, LANES))

        def note(key: Index, score: Vec, *, all_see: bool) -> None:
            score = (
                fma(score, self.scale, self._bias(bias, key, span)) if bias else score * self.scale
            )
            if not all_see:
                score = (seen > b.index(key).cast(I32)).select(score, -math.inf)
            (scores + key * LANES).store(score)
            peak.value = score.at_least(peak.value)

        fewest = b.first_lanes(span.used).select(seen, keys.cast(I32)).reduce(Vec.at_most)
        for first in b.range(0, keys, height):
            matrix = scratch["keys"] + first * self.depth
            tile = _product(
                b,
                height,
                scratch["queries"],
                self.depth,
                lambda k, row: (matrix + row * self.depth)[k],
            )
            with b.branch(first + height <= keys.at_most(b.index(fewest))) as (whole, edge):
                with whole:
                    for row, score in enumerate(tile):
                        note(first + row, score, all_see=True)
                with edge:
                    (scores + first * LANES).store(join(tile))
                    for key in b.range(first, least(first + height, keys), nonempty=True):
                        note(key, (scores + key * LANES).load(LANES), all_see=False)
        return peak.value

    def _weigh_values(
        self, b: Builder, scratch: dict[str, Pointer], keys: Vec, height: int
    ) -> None:
        def tile(first: Index, rows: int) -> None:
            values = scratch["values"] + first
            sums = _product(
                b,
                rows,
                scratch["scores"],
                keys,
                lambda key, row: (values + key * self.value_depth)[row],
            )
            (scratch["results"] + first * LANES).store(join(sums))

        whole = self.value_depth - self.value_depth % height
        for first in b.range(0, whole, height):
            tile(first, height)
        if not isinstance(whole, int):
            for first in b.range(whole, self.value_depth):
                tile(first, 1)
        elif self.value_depth > whole:
            tile(whole, self.value_depth - whole)


def _all(condition: Vec) -> Vec:
    return (~condition).bits().equals(0)


def _softmax(b: Builder, scores: Pointer, keys: Vec, peak: Vec) -> None:
    """Replace scores by weights. Normalizing the results instead would be a little quicker, but
    would round their sums differently from the graph, and quantized models amplify that."""
    together = 2 if b.target.registers < 32 else 4
    (scores + keys * LANES).store(b.constant(-math.inf, F32, together * LANES))
    total = b.variable(b.constant(0, F32, LANES))
    for key in b.range(0, keys, together):
        weights = _weight((scores + key * LANES).load(together * LANES), join([peak] * together))
        (scores + key * LANES).store(weights)
        for i in range(together):
            total.value += weights[i * LANES : (i + 1) * LANES]
    factor = join([_reciprocal(total.value)] * together)
    for key in b.range(0, keys, together):
        (scores + key * LANES).store((scores + key * LANES).load(together * LANES) * factor)


def _product(
    b: Builder, rows: int, vectors: Pointer, depth: Index, scalar: Callable[[Index, int], Vec]
) -> list[Vec]:
    totals = [[b.variable(b.constant(0, F32, LANES))] for _ in range(rows)]
    accumulate(
        b.range(depth),
        totals,
        lambda k: [(vectors + k * LANES).load(LANES)],
        lambda k, row: scalar(k, row).splat(),
        multiply_add,
    )
    return [total.value for (total,) in totals]


@dataclass(frozen=True)
class DecodingAttention(Attention):
    """One query at a time, with vectors along the depth."""

    def tasks(self) -> Bound:
        return (1 - self.has_many_queries()) * self.batch * self.heads * self.queries

    def cycles(self) -> Size:
        return self.multiply_adds() // 4

    def regions(self) -> Regions:
        return {"scores": (F32, self.keys + LANES)}

    def emit(self, b: Builder, job: Job) -> None:
        scores, extent = job.scratch["scores"], Extent(b, self.extent)
        for task in job.tasks():
            image, head, query = unravel(task, (self.batch, self.heads, self.queries))
            keys = self._seen(b, image, Span(query, LANES, 1))[0].cast(I64)
            k, v = (
                Access(x.at(image, head // self.group), x.strides[2:]) for x in (self.k, self.v)
            )
            peak = b.variable(b.constant(-math.inf, F32))
            for key in b.range(keys):
                # A cache has usually left the processor's, and two streams come quicker than one.
                for part in b.spans(self.value_depth, unrolled=True):
                    (v.at(key) + part.start).prefetch()
                score = self._dot(b, self.q.at(image, head, query), k.at(key)) * self.scale
                score = score + self.bias.at(image, head, query, key)[0] if self.bias else score
                scores[key], peak.value = score, score.at_least(peak.value)
            factor = _reciprocal(_exponentiate(b, scores, keys, _safe(peak.value)))
            for part, total in self._weighed(b, scores, keys, v):
                extent.include(result := total * factor, part)
                (self.output.at(image, head, query) + part.start).store(result, part.count)
        extent.publish()

    def _dot(self, b: Builder, query: Pointer, key: Pointer) -> Vec:
        total = b.variable(b.constant(0, F32, LANES))
        for part in b.spans(self.depth, unrolled=True):
            x, y = ((first + part.start).load(LANES, part.count) for first in (query, key))
            total.value = fma(x, y, total.value)
        return total.value.reduce(Vec.__add__)

    def _weighed(
        self, b: Builder, weights: Pointer, keys: Vec, values: Access
    ) -> Iterator[tuple[Span, Vec]]:
        """Loop over the weighed sum of the values, which is taken four vectors at a time."""
        wide = self.value_depth - self.value_depth % (4 * LANES)
        fours = (
            [Span(start + i * LANES, LANES, None) for i in range(4)]
            for start in b.range(0, wide, 4 * LANES)
        )
        for parts in itertools.chain(fours, ([part] for part in b.spans(self.value_depth, wide))):
            totals = [b.variable(b.constant(0, F32, LANES)) for _ in parts]
            accumulate(
                b.range(keys),
                [totals],
                lambda key: [(values.at(key) + p.start).load(LANES, p.count) for p in parts],
                lambda key, _: weights[key].splat(),
                multiply_add,
            )
            yield from ((part, total.value) for part, total in zip(parts, totals, strict=True))


def _exponentiate(b: Builder, scores: Pointer, keys: Vec, peak: Vec) -> Vec:
    """Replace one query's scores by weights, and return their sum."""
    (scores + keys).store(b.constant(-math.inf, F32, LANES))
    total = b.variable(b.constant(0, F32, LANES))
    for key in b.range(0, keys, LANES):
        weights = _weight((scores + key).load(LANES), peak)
        (scores + key).store(weights)
        total.value += weights
    return total.value.reduce(Vec.__add__)
