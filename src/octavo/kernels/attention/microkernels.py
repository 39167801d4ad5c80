"""The inner loops of the prefill kernel. They know nothing of masks or strides, so all attention
with one head size shares their code.

A strip is sixteen queries, with one vector for each channel or key. Where the registers allow, a
tile covers two strips: with one, each multiply-add needs a load, and loads set the pace.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, round_up
from octavo.jit.builder import Builder
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, LANES, Index, Vec, transpose
from octavo.runtime.kernel import Subroutine

# The softmax takes this many keys at a time, so that their scores stay in the L1 cache. Every
# target's tile divides it.
KEY_BLOCK = 96
# The elements of a strip's scores. A last tile may run past the block.
SCORES_SIZE = (KEY_BLOCK + LANES) * LANES


def strip_size(depth: Index) -> Index:
    """The elements of a strip's queries or results, which are transposed in whole squares."""
    return round_up(depth, LANES) * LANES


def tile_height(b: Builder, strips: int = 1) -> int:
    """How many rows of accumulators leave registers for the operands."""
    return min(LANES, b.target.registers * 3 // 4) // strips


@dataclass(frozen=True)
class MultiplyKeys(Subroutine):
    """Write the products of queries and `count` dense keys, rounded up to whole tiles, and
    each query's highest product in the tiles that are full."""

    depth: Index
    strips: int

    def emit(self, b: Builder, *arguments: Vec) -> None:
        *addresses, count = arguments
        queries, keys, scores, highest = (Pointer.at(address, F32) for address in addresses)
        depth, height = self.depth, tile_height(b, self.strips)
        strips = [queries + i * strip_size(depth) for i in range(self.strips)]
        highest.store(b.constant(-math.inf, F32, self.strips * LANES))
        for first in b.range(0, count, height, nonempty=True):
            rows, tile_scores = keys + first * depth, scores + first * LANES
            tile = _tile(b, height, strips, b.range(depth), rows, 1, depth)
            for strip, products in enumerate(tile):
                for row, product in enumerate(products):
                    (tile_scores + (strip * SCORES_SIZE + row * LANES)).store(product)
            with b.when(count >= first + height):
                for strip, products in enumerate(tile):
                    peak = highest + strip * LANES
                    peak.store(highest_of([*products, peak.load(LANES)]))


@dataclass(frozen=True)
class WeighValues(Subroutine):
    """Multiply each strip's results by its factors, and add `count` dense values by its weights."""

    depth: Index
    strips: int

    def emit(self, b: Builder, *arguments: Vec) -> None:
        *addresses, count = arguments
        weights, values, factors, results = (Pointer.at(address, F32) for address in addresses)
        strips = [weights + i * SCORES_SIZE for i in range(self.strips)]
        for column, height in self._columns(b):
            steps, tile_results = b.range(count, nonempty=True), results + column * LANES
            tile = _tile(b, height, strips, steps, values + column, self.depth, 1)
            for strip, rows in enumerate(tile):
                factor = (factors + strip * LANES).load(LANES)
                for row, sums in enumerate(rows):
                    result = tile_results + (strip * strip_size(self.depth) + row * LANES)
                    result.store(fma(result.load(LANES), factor, sums))

    def _columns(self, b: Builder) -> Iterator[tuple[Index, int]]:
        """Loop over the first column and the width of each tile of the results."""
        depth, height = self.depth, tile_height(b, self.strips)
        if not isinstance(depth, int):
            whole = depth - depth % height
            yield from ((column, height) for column in b.range(0, whole, height))
            yield from ((column, 1) for column in b.range(whole, depth))
        elif depth:
            yield from even_tiles(b, depth, height)


@dataclass(frozen=True)
class TransposeSquares(Subroutine):
    """Transpose each square of sixteen vectors among `count` elements, in place."""

    def emit(self, b: Builder, *arguments: Vec) -> None:
        address, count = arguments
        for start in b.range(0, count, LANES * LANES):
            square = Pointer.at(address, F32) + start
            if b.target.registers >= 32:
                _transpose_into(square, _rows(square, LANES))
                continue
            # A whole square would not fit in the registers, so it goes in quarters.
            half = LANES // 2
            for corner in (square, square + half * (LANES + 1)):
                _transpose_into(corner, _rows(corner, half))
            upper, lower = square + half, square + half * LANES
            saved = _rows(upper, half)
            _transpose_into(upper, _rows(lower, half))
            _transpose_into(lower, saved)


def _rows(corner: Pointer, size: int) -> list[Vec]:
    return [(corner + i * LANES).load(size) for i in range(size)]


def _transpose_into(corner: Pointer, rows: Sequence[Vec]) -> None:
    for i, column in enumerate(transpose(rows)):
        (corner + i * LANES).store(column)


def highest_of(vectors: Sequence[Vec]) -> Vec:
    """The order matters only beside a NaN, which spoils its query's softmax anyway."""
    half = len(vectors) // 2
    return highest_of(vectors[:half]).at_least(highest_of(vectors[half:])) if half else vectors[0]


def even_tiles(b: Builder, total: int, limit: int) -> Iterator[tuple[Index, int]]:
    """Loop over the start and size of tiles of nearly one size. A last tile with few accumulators
    would wait on its sums."""
    small, larger = divmod(total, ceil_div(total, limit))
    middle = larger * (small + 1)
    yield from ((start, small + 1) for start in b.range(0, middle, small + 1))
    yield from ((start, small) for start in b.range(middle, total, small))


def _tile(
    b: Builder,
    height: int,
    strips: Sequence[Pointer],
    steps: Iterator[Index],
    scalars: Pointer,
    step_stride: Index,
    row_stride: Index,
) -> list[list[Vec]]:
    """For each strip and row, sum `strip[step] * scalars[step, row]` over a loop."""
    sums = [[b.variable(b.constant(0, F32, LANES)) for _ in strips] for _ in range(height)]
    for step in steps:
        vectors = [(strip + step * LANES).load(LANES) for strip in strips]
        column = scalars + step * step_stride
        for row, accumulators in enumerate(sums):
            scalar = column[row * row_stride].splat()
            for vector, total in zip(vectors, accumulators, strict=True):
                total.value = fma(scalar, vector, total.value)
    return [[total.value for total in accumulators] for accumulators in zip(*sums, strict=True)]
