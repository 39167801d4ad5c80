"""The inner loops of `acc16`, over one panel of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import BOOL, I16, I32, LANES, U8, Index, Vec
from octavo.kernels.gemm.layouts.byte_panels import QUADS, STRETCH, BytePanels
from octavo.kernels.gemm.microkernel import Block, Prefetcher, accumulate, quad_at


def sum_centre(block: Block, panel: Pointer, centre: Vec, by_quad: Vec) -> None:
    """Write the centre's share of the sums up to the end of each stretch, or of each quad."""
    b, shares, centre = block.b, block.scratch["shares"], centre.cast(U8).splat(4 * LANES)
    quads = BytePanels(block.k, block.n).quads
    running = b.variable(b.constant(0, I16, 2 * LANES))
    shares.store(running.value)

    def add(first: Index, count: int) -> None:
        for quad in range(count):
            weights = (panel + (first + quad) * 4 * LANES).load(4 * LANES)
            running.value += b.target.pair_products(centre, weights)
        (shares + (first + count) * 2 * LANES).store(running.value)

    # Mostly every segment is whole stretches, and writing the rest would only crowd the cache.
    coarse = by_quad.select(0, block.k // STRETCH * QUADS)
    for first in b.range(0, coarse, QUADS):
        add(first, QUADS)
    for first in b.range(coarse, quads):
        add(first, 1)


class SegmentList:
    """Writes a tile's segments as pairs: the quad that they stop at, and their length in quads.
    Equal short segments share an entry, while a length of `QUADS` is one segment of any number of
    stretches."""

    def __init__(self, block: Block, entries: Pointer) -> None:
        self._block, self._entries = block, entries
        self.words, self._length = block.b.variable(0), block.b.variable(0)
        # Whether any whole stretch has several segments.
        self.splits = block.b.variable(block.b.constant(0, BOOL))

    def add(self, stretch: Index, length: Vec, joins: Vec) -> None:
        block, stop = self._block, (self._block.b.index(stretch) + 1) * QUADS
        self.splits.value |= (length < QUADS) & (stop * 4 <= block.k)
        if not is_constant(block.k % STRETCH, 0):
            stop = stop.at_most(BytePanels(block.k, block.n).quads)
            length = length.at_most(stop & -stop)
        extends = length.equals(self._length.value) & ((length < QUADS) | joins)
        self.words.value += extends.select(0, 2)
        self._length.value = length
        for i, word in enumerate((stop, length)):
            self._entries[self.words.value + (i - 2)] = word.cast(I32)


@dataclass(frozen=True)
class Segments:
    """Adds segments of one tile's activations, times one panel, to the tile's sums.

    If the activations are `centred`, a segment starts from the centre's share, negated. The first
    segment adds to `earlier` rather than to the sums, which then need no clearing.
    """

    block: Block
    height: int
    activations: Pointer
    panel: Pointer
    sums: Pointer
    centred: bool
    earlier: Variable
    prefetcher: Prefetcher

    def add(self, entries: Pointer, words: Vec) -> None:
        """Follow what a `SegmentList` wrote."""
        b, first = self.block.b, self.block.b.variable(0)
        for word in b.range(0, words, 2, nonempty=True):
            stop, length = (b.index(entries[word + i]) for i in range(2))
            with b.branch(length.equals(QUADS)) as (long, short):
                with long:
                    self._add_long(first.value, stop)
                with short:
                    self._add_short(first.value, stop, length)
            first.value = stop

    def _add_long(self, first: Vec, stop: Vec) -> None:
        b, quad = self.block.b, self.block.b.variable(first)
        accumulators = self._begin(first, stop)
        with b.loop() as proceed_if:
            self._continue(accumulators, quad.value, range(1, QUADS))
            quad.value += QUADS
            proceed_if(quad.value < stop)
            self._continue(accumulators, quad.value, range(1))
        self._end(accumulators)

    def _add_short(self, first: Vec, stop: Vec, length: Vec) -> None:
        """Any branch within so short a segment is costly, so a full tile has a loop for each
        length."""
        b = self.block.b
        unrolled = (4, 2, 1) if self.height == self.block.tile.height else ()
        for known in unrolled or [length]:
            with b.when(length.equals(known)):
                for quad in b.range(first, stop, known, nonempty=True):
                    accumulators = self._begin(quad, quad + known)
                    rest = range(1, known) if isinstance(known, int) else b.range(1, known)
                    self._continue(accumulators, quad, rest)
                    self._end(accumulators)

    def _begin(self, first: Index, stop: Index) -> list[list[Variable]]:
        b = self.block.b
        start = b.constant(0, I16, 2 * LANES)
        if self.centred:
            shares = self.block.scratch["shares"]
            ends = [(shares + quad * 2 * LANES).load(2 * LANES) for quad in (first, stop)]
            start = ends[0] - ends[1]

        def begin(start: Vec, activations: Vec, weights: Vec) -> Vec:
            """All rows have one start, so it is added to the products and needs no copy."""
            products = b.target.pair_products(activations, weights)
            return products if start.is_zero else b.target.add_in_order(products, start)

        accumulators = [[b.variable(start)] for _ in range(self.height)]
        self._continue(accumulators, first, range(1), begin)
        return accumulators

    def _continue(
        self,
        accumulators: list[list[Variable]],
        first: Index,
        quads: Iterable[Index],
        add: Callable[[Vec, Vec, Vec], Vec] | None = None,
    ) -> None:
        """Add some quads, counted from `first` and in its stretch."""
        weights = self.panel + first * 4 * LANES
        activations = self.activations + (
            first * 4 + (self.block.b.index(first) & -QUADS) * (4 * (self.block.tile.height - 1))
        )
        for quad in quads:
            if isinstance(quad, int) and quad % 2 == 0:
                self.prefetcher.step(self.height, 2)
            accumulate(
                [quad],
                accumulators,
                lambda quad: [(weights + quad * 4 * LANES).load(4 * LANES)],
                lambda quad, row: quad_at(activations + (row * STRETCH + quad * 4)),
                add or self.block.b.target.add_pair_products,
            )

    def _end(self, accumulators: list[list[Variable]]) -> None:
        sums, ones = self.sums, self.block.b.constant(1, I16, 2 * LANES)
        for row, (accumulator,) in enumerate(accumulators):
            before = (Pointer.at(self.earlier.value, I32) + row * LANES).load(LANES)
            (sums + row * LANES).store(
                before + self.block.b.target.pair_sums(accumulator.value, ones)
            )
        self.earlier.value = sums.address
