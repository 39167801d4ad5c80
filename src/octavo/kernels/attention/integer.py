"""Attention of bytes, for many queries.

As in the float kernel, vectors run across a strip of sixteen queries. Each lane is a word of as
many neighbouring terms of a sum as the target multiplies at once: four bytes, or two int16.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import min_size, unravel
from octavo.jit.math import ROUNDER
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I8, I16, I32, LANES, U8, Index, Vec, interleave, transpose
from octavo.kernels.access import Access, load_span
from octavo.kernels.attention.operands import finite_peak, is_nan, weight
from octavo.runtime.kernel import Job, Kernel, Regions

_ZERO_POINT, _HEAVIEST = 128, 255
# The regions are sized for words of two terms.
_MIN_TERMS = 2


@dataclass(frozen=True)
class IntegerAttention(Kernel):
    """The tensors are those of `octavo.IntegerAttention`, with contiguous features."""

    batch: Index
    heads: Index
    queries: Index
    keys: Index
    depth: int
    value_depth: int
    q: Access
    k: Access
    v: Access
    q_scale: Access
    k_scale: Access
    bias: Access | None
    output: Access

    def tasks(self) -> Index:
        return self.batch * self.heads * ceil_div(self.queries, LANES)

    def multiply_adds(self) -> Index:
        return self.batch * self.heads * self.queries * self.keys * (self.depth + self.value_depth)

    def cycles(self) -> Index:
        return self.multiply_adds() // 30

    def regions(self) -> Regions:
        keys = self.keys + LANES  # A last tile may run past the end.
        words = ceil_div(self.depth, _MIN_TERMS * LANES) * LANES
        columns = ceil_div(self.value_depth, LANES) * LANES
        return {
            "queries": (I32, words * LANES),
            "keys": (I32, keys * words),
            "key_offsets": (I32, keys),
            "key_scales": (F32, keys),
            "values": (I32, keys // _MIN_TERMS * columns),
            "value_offsets": (I32, columns),
            "scores": (F32, keys * LANES),
            "weights": (I32, keys // _MIN_TERMS * LANES),
            "results": (F32, LANES * LANES),
        }

    def emit(self, b: Builder, job: Job) -> None:
        stages, packed = _Stages(b, self, job.scratch), b.variable(-1)
        for task in job.tasks():
            sizes = (self.batch, self.heads, ceil_div(self.queries, LANES))
            image, head, strip = unravel(task, sizes)
            with b.when(packed.value.differs(number := b.index(image * self.heads + head))):
                stages.pack_keys(image, head)
                stages.pack_values(image, head)
                packed.value = number
            first = b.index(strip * LANES)
            span = Span(first, LANES, min_size(self.queries - first, LANES))
            stages.pack_queries(image, head, span)
            total = stages.exponentiate(stages.score(image, head, span))
            stages.weigh_values(self.output.at(image, head, first), span, total)


class _Stages:
    """A dot product takes its first operand as either uint8 or int8. Queries are signed and weights
    are not, so one of the two is off by 128, and its accumulators start at what makes up for it."""

    def __init__(self, b: Builder, x: IntegerAttention, scratch: dict[str, Pointer]) -> None:
        self._b, self._x, self._scratch, target = b, x, scratch, b.target
        self._terms, self._signed, self._first = (
            (4, I8, target.dot_input) if target.has_dot else (2, I16, I16)
        )
        # Sixteen accumulators hide a dot product's latency, where the registers hold that many.
        self._height = LANES if target.registers >= 32 else 4
        self._row_words = ceil_div(x.depth, self._terms * LANES) * LANES
        self._key_words = ceil_div(x.keys, self._terms)

    def _multiply(self, total: Vec, x: Vec, y: Vec) -> Vec:
        target = self._b.target
        multiply = target.dot if target.has_dot else target.add_pair_sums
        return multiply(total, x.view(self._first), y.view(self._signed))

    def _centred(self, codes: Vec) -> Vec:
        return (codes ^ _ZERO_POINT).view(I8).cast(self._signed)

    def _with_offset(self, total: Vec, words: Vec) -> Vec:
        """Add the products with 128 as uint8, which is -128 as int8."""
        return self._multiply(total, self._b.constant(_ZERO_POINT, U8, 4 * LANES), words)

    def _row_parts(self) -> Iterator[tuple[int, int, int]]:
        """Yield the first feature, the number of features and the first word of each vector."""
        width = self._terms * LANES
        for start in range(0, self._x.depth, width):
            yield start, min(width, self._x.depth - start), start // self._terms

    def pack_keys(self, image: Index, head: Index) -> None:
        """Keys past the last one copy it, so that they raise no query's highest score."""
        b, x, scratch, width = self._b, self._x, self._scratch, self._terms * LANES
        for key in b.range(ceil_div(x.keys, self._height) * self._height):
            real, offset = min_size(key, x.keys - 1), b.constant(0, I32, LANES)
            for start, count, word in self._row_parts():
                row = self._centred((x.k.at(image, head, real) + start).load(width, count))
                words = b.first_lanes(count, width).select(row, 0).view(I32)
                (scratch["keys"] + (key * self._row_words + word)).store(words)
                offset = self._with_offset(offset, words) if self._first == U8 else offset
            scratch["key_offsets"][key] = -offset.reduce(Vec.__add__)
            scratch["key_scales"][key] = x.k_scale.at(image, head, real)[0]

    def _panel(self, column: Index) -> Pointer:
        """Return sixteen columns of the values, as `[word of keys, column]`."""
        return self._scratch["values"] + column * self._key_words

    def pack_values(self, image: Index, head: Index) -> None:
        b, x = self._b, self._x
        for part in b.spans(x.value_depth):
            offset = b.variable(b.constant(0, I32, LANES))
            for word in b.range(self._key_words):
                keys = (min_size(word * self._terms + i, x.keys - 1) for i in range(self._terms))
                rows = [(x.v.at(image, head, i) + part.start).load(LANES, part.count) for i in keys]
                words = self._centred(interleave(rows)).view(I32)
                (self._panel(part.start) + word * LANES).store(words)
                if self._first == I8:
                    offset.value = self._with_offset(offset.value, words)
            (self._scratch["value_offsets"] + part.start).store(-offset.value)

    def pack_queries(self, image: Index, head: Index, span: Span) -> None:
        x, last = self._x, span.used - 1
        firsts = [x.q.at(image, head, span.start + min_size(last, i)) for i in range(LANES)]
        for start, count, word in self._row_parts():
            rows = [(first + start).load(self._terms * LANES, count) for first in firsts]
            rows = rows if self._first == U8 else list(map(self._centred, rows))
            for i, column in enumerate(transpose([row.view(I32) for row in rows])):
                (self._scratch["queries"] + (word + i) * LANES).store(column)

    def _tile(
        self, offsets: Pointer, vectors: Pointer, words: Pointer, strides: tuple[int, int], k: Index
    ) -> list[Vec]:
        """For each row, sum the products of `k` vectors with as many words. `strides` are between
        the rows' words, and between one row's."""
        b = self._b
        sums = [b.variable(offsets[row].splat()) for row in range(self._height)]
        for step in b.range(k):
            vector, first = (vectors + step * LANES).load(LANES), words + step * strides[1]
            for row, total in enumerate(sums):
                total.value = self._multiply(total.value, vector, first[row * strides[0]].splat())
        return [total.value for total in sums]

    def score(self, image: Index, head: Index, span: Span) -> Vec:
        """Write the scores, and return what to subtract from each query's."""
        b, x, scratch = self._b, self._x, self._scratch
        q_scale = load_span(x.q_scale.at(image, head), x.q_scale.strides[2], span)
        peak = b.variable(b.constant(-math.inf, F32, LANES))
        for first in b.range(0, x.keys, self._height):
            tile = self._tile(
                scratch["key_offsets"] + first,
                scratch["queries"],
                scratch["keys"] + first * self._row_words,
                (self._row_words, 1),
                ceil_div(x.depth, self._terms),
            )
            for row, product in enumerate(tile):
                score = product.cast(F32) * scratch["key_scales"][first + row] * q_scale
                if x.bias:
                    key = min_size(first + row, x.keys - 1)
                    biases = x.bias.at(image, head) + key * x.bias.strides[3]
                    score += load_span(biases, x.bias.strides[2], span)
                (scratch["scores"] + (first + row) * LANES).store(score)
                peak.value = score.at_least(peak.value)
        (scratch["scores"] + x.keys * LANES).store(b.constant(-math.inf, F32, self._terms * LANES))
        return finite_peak(peak.value)

    def exponentiate(self, peak: Vec) -> Vec:
        """Write the weights, and return their sum, which is NaN if a score is."""
        b, scratch, bits = self._b, self._scratch, 32 // self._terms
        total = b.variable(b.constant(0, F32, LANES))
        for word in b.range(self._key_words):
            scores = scratch["scores"] + word * (self._terms * LANES)
            words, part = b.constant(0, I32, LANES), b.constant(0, F32, LANES)
            for i in range(self._terms):
                rounded = weight((scores + i * LANES).load(LANES), peak) * _HEAVIEST + ROUNDER
                words |= (rounded.view(I32) & _HEAVIEST) << i * bits
                part = part + (rounded - ROUNDER) if i else rounded - ROUNDER
            words = (words.view(U8) ^ _ZERO_POINT).view(I32) if self._first == I8 else words
            (scratch["weights"] + word * LANES).store(words)
            total.value += part
        return total.value

    def weigh_values(self, output: Pointer, span: Span, total: Vec) -> None:
        b, x, scratch, square = self._b, self._x, self._scratch, self._scratch["results"]
        for part in b.spans(x.value_depth):
            for first in b.range(0, LANES, self._height):
                offsets = scratch["value_offsets"] + (part.start + first)
                words = self._panel(part.start) + first
                tile = self._tile(offsets, scratch["weights"], words, (1, LANES), self._key_words)
                for row, sums in enumerate(tile):
                    mean = is_nan(total).select(0.0, sums.cast(F32) / total.at_least(1.0))
                    (square + (first + row) * LANES).store(mean)
            columns = [(square + i * LANES).load(LANES) for i in range(LANES)]
            for i, results in enumerate(transpose(columns)):
                (square + i * LANES).store(results)
            for query in b.range(span.used, nonempty=True):
                results = (square + query * LANES).load(LANES)
                (output + (query * x.output.strides[2] + part.start)).store(results, part.count)
