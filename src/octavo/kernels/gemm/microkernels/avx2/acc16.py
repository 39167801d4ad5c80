"""Exact 8-bit GEMM that accumulates in 16 bits, on targets whose fast instruction is `vpmaddubsw`.

That adds pairs of products in 16 bits, and widening each pair to 32 costs as much as multiplying.
So pairs are accumulated in 16 bits over a *segment* of K, and only where that is proved not to
overflow. docs/avx2-overflow.md derives the bounds.

- Activations are clipped to a window around the zero point, under caps that the weights set, so
  that no pair saturates. What is clipped off is rare in real activations; it is listed as
  *outliers* and added separately.
- By Cauchy-Schwarz, a segment's sum is at most |activations| * |weights|. The weights' side is
  packed with them, and each stretch of a tile takes the longest segment that its activations
  allow. Whole stretches join one segment while their bounds add up to less than 2**15. The 16-bit
  sums may wrap on the way, since only their final value is used.
- A tile with many outliers is left to `widened` instead, and a single row to `digits`.

Only the speed depends on the data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I16, I32, I64, LANES, U8, Index, Vec
from octavo.kernels.gemm.layouts.byte_panels import STRETCH
from octavo.kernels.gemm.microkernel import Block, Microkernel, Prefetcher, Problem, Tile
from octavo.kernels.gemm.microkernels.avx2.clipping import (
    Clipper,
    Matrices,
    add_outliers,
    centre_of,
    clipping_regions,
)
from octavo.kernels.gemm.microkernels.avx2.digits import add_digit_products, store_digits
from octavo.kernels.gemm.microkernels.avx2.segments import SegmentList, Segments, sum_centre
from octavo.kernels.gemm.microkernels.avx2.widened import (
    multiply_words,
    one_panel_tile,
    widen_panel,
    widen_rows,
    word_regions,
)
from octavo.kernels.gemm.microkernels.int8 import Int8Microkernel, retyped
from octavo.runtime.kernel import Regions

# What a block's tiles need of each panel, as bits: the centre's share at the end of each stretch,
# that share at each quad, and the weights as words.
_STRETCH_SHARES, _QUAD_SHARES, _WORDS = 1, 2, 4


@dataclass(frozen=True)
class Acc16Microkernel(Int8Microkernel):
    """A packed tile is its clipped rows and a list of segments, or if that is empty, its words."""

    # While packing, the weights and the N of each matrix whose bounds the rows must keep to.
    matrices: Matrices = ()

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return target.has_pair_products and super().supports(target, problem)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        return one_panel_tile(target)

    def packing_for(self, matrices: Sequence[tuple[Microkernel, Index]]) -> Microkernel:
        return replace(self, matrices=tuple((other.weights, n) for other, n in matrices))

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        pitch = self.row_bytes(k)
        return {
            **super().regions(tile, rows, k),
            **clipping_regions(tile, rows, pitch),
            **word_regions(rows, k),
            "gathered": (self.dtype, tile.height * pitch),
            "digits": (U8, 2 * pitch),
            "needs": (I64, 1),
            "centre": (I32, 1),
            "zeros": (I32, tile.height * LANES),
            "shares": (I16, (pitch // 4 + 1) * 2 * LANES),
            "segments": (I32, rows // tile.height * 2 * (pitch // STRETCH)),
            "segment_words": (I64, rows),
        }

    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        gathered = block.scratch["gathered"] + row * self.row_bytes(block.k)
        return block.row_in_place(top + row) or gathered

    def only_reads(self, k: Index) -> bool:
        return is_constant(k % STRETCH, 0)

    def _parts(self, block: Block, top: Index) -> tuple[Pointer, Pointer]:
        """Return a tile's clipped rows and its list of segments."""
        pitch, tile = self.row_bytes(block.k), top // block.tile.height
        entries = block.scratch["segments"] + tile * 2 * (pitch // STRETCH)
        return block.scratch["rows"] + top * pitch, entries

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        b, scratch, heights = block.b, block.scratch, block.tile.heights
        with b.when(b.index(top).equals(0)):
            scratch["needs"][0] = scratch["outlier_words"][0] = 0
        for row in b.range(height, nonempty=True):
            self.complete_row(block, top, row)
        is_one_row: Vec | bool = 1 in heights
        if is_one_row and len(heights) > 1:
            is_one_row = b.index(height).equals(1)
        for one_row in b.either(is_one_row):
            if one_row:
                self._pack_one_row(block, top)
            else:
                self._pack_rows(block, top, height)

    def _pack_one_row(self, block: Block, top: Index) -> None:
        for start in block.b.range(0, self.row_bytes(block.k), STRETCH):
            activations = retyped((self.staging(block, top, 0) + start).load(STRETCH), U8)
            store_digits(block.scratch["digits"], start, activations)
        block.scratch["factors"][top] = -retyped(self.row_zero_point(block, top), U8).cast(I32)

    def _multiply_one_row(self, block: Block, column: Index, top: Index) -> None:
        panels, prefetcher = self.panels(block, column)
        (accumulators,) = self.corrections(block, column, top, 1, shifted=self.is_shifted(U8))
        self.gemv(block.scratch["digits"], panels, block.k, accumulators, prefetcher)
        block.store(top, [accumulators])

    @classmethod
    def store_gemv_row(cls, row: Pointer, start: Index, activations: Vec) -> None:
        store_digits(row, start, activations)

    @classmethod
    def gemv(
        cls,
        row: Pointer,
        panels: Sequence[Pointer],
        k: Index,
        accumulators: Sequence[Variable],
        prefetcher: Prefetcher | None = None,
    ) -> None:
        add_digit_products(row, panels, k, accumulators, prefetcher)

    def _pack_rows(self, block: Block, top: Index, height: Index) -> None:
        scratch, (clipped, entries) = block.scratch, self._parts(block, top)
        scratch["centre"][0] = centre = centre_of(self, block, self.matrices)
        clipper = Clipper(self, block, self.matrices, centre, top, clipped)
        segments = SegmentList(block, entries)
        for few_outliers in block.b.either(clipper.clip(segments)):
            if few_outliers:
                clipper.list_outliers()
                scratch["needs"][0] |= segments.splits.value.select(_QUAD_SHARES, _STRETCH_SHARES)
                scratch["segment_words"][top] = segments.words.value
            else:
                widen_rows(self, block, top, height)
                scratch["needs"][0] |= _WORDS
                scratch["segment_words"][top] = 0

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        if block.tile.heights == [1]:
            return lambda top, _: self._multiply_one_row(block, column, top)
        b, centred, needs = block.b, self.is_shifted(U8), block.scratch["needs"][0]
        (panel,), prefetcher = self.panels(block, column)

        def needed(bits: int) -> Vec:
            return (needs & bits).differs(0)

        if centred:
            with b.when(needed(_STRETCH_SHARES | _QUAD_SHARES)):
                sum_centre(block, panel, block.scratch["centre"][0], needed(_QUAD_SHARES))
        with b.when(needed(_WORDS)):
            widen_panel(self, block, column)
        zeros = block.scratch["zeros"]
        zeros.fill(b.constant(0, I32), block.tile.height * LANES)

        def multiply(top: Index, height: int) -> None:
            if height == 1:
                return self._multiply_one_row(block, column, top)
            (rows, entries), listed = self._parts(block, top), block.scratch["segment_words"][top]
            for in_segments in b.either(listed > 0 if height == block.tile.height else True):
                if not in_segments:
                    multiply_words(block, top, height, LANES, lambda _: prefetcher.step(height, 4))
                    continue
                sums, first = block.accumulators(top), zeros
                if self.weight_zero_points:
                    block.store(top, self.corrections(block, column, top, height, shifted=False))
                    first = sums
                earlier = b.variable(first.address)
                Segments(block, height, rows, panel, sums, centred, earlier, prefetcher).add(
                    entries, listed
                )
            return None

        return multiply

    def height(self, block: Block, top: Index) -> Vec:
        """Only whole tiles have code for words, which keeps compiling short."""
        lowest = block.tile_height(top)
        in_words = (lowest > 1) & block.scratch["segment_words"][top].equals(0)
        return in_words.select(block.tile.height, lowest)

    def complete(self, block: Block, column: Index) -> None:
        if block.tile.heights != [1]:
            add_outliers(block, self.panels(block, column)[0][0])
