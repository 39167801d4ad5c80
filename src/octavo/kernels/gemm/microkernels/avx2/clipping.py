"""Scan a tile of activations for `acc16`: clip it, find how many products fit a 16-bit
accumulator, and list the outliers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

from octavo.dtypes.elements import Element
from octavo.jit.indices import min_size
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I8, I16, I32, I64, LANES, U8, U16, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.byte_panels import (
    BOUNDS_BYTES,
    CAPS_AT,
    LIMITS_AT,
    NORMS_AT,
    QUADS,
    SEGMENT_LENGTHS,
    STRETCH,
    BytePanels,
)
from octavo.kernels.gemm.microkernel import Block, Tile, quad_at
from octavo.kernels.gemm.microkernels.avx2.segments import SegmentList
from octavo.kernels.gemm.microkernels.int8 import Int8Microkernel, retyped
from octavo.runtime.kernel import Regions

# Beyond one outlier in this many activations, `widened` is quicker.
_ACTIVATIONS_PER_OUTLIER = 24
# An outlier's record has the offsets of its row's accumulators and of its quad of weights, which
# byte of the quad it meets, and the amount that was clipped off.
_SUMS, _QUAD, _BYTE, _LOST, _OUTLIER_WORDS = range(5)
# The largest bound that a segment may have, less a margin for rounding it in float32.
_MAX_BOUND = 32760.0


Matrices: TypeAlias = tuple[tuple[Access, Index], ...]


def clipping_regions(tile: Tile, rows: Index, pitch: Index) -> Regions:
    return {
        "windows": (I32, 4 * tile.height),
        "clipped": (I64, tile.height * (pitch // STRETCH) + 1),
        "outlier_words": (I64, 1),
        "outliers": (I32, _OUTLIER_WORDS * rows * (pitch // _ACTIVATIONS_PER_OUTLIER)),
    }


def centre_of(microkernel: Int8Microkernel, block: Block, matrices: Matrices) -> Vec:
    """Return where the zero point lies in the window. It is the same for all rows."""
    firsts = (weights.at() + BytePanels(block.k, n).centre_at for weights, n in matrices)
    middle = reduce(Vec.at_most, (first[0] for first in firsts)).cast(I32)
    if microkernel.has_row_zero_points():
        return middle
    zero_point = retyped(microkernel.row_zero_point(block, 0), U8).cast(I32)
    start = (zero_point - middle).at_most(255 - 2 * middle).at_least(0)
    return (zero_point - start).at_most(127)


class Clipper:
    """Works on the real rows of one tile, and writes them to `clipped` as `[stretch][row][32]`."""

    def __init__(
        self,
        microkernel: Int8Microkernel,
        block: Block,
        matrices: Matrices,
        centre: Vec,
        top: Index,
        clipped: Pointer,
    ) -> None:
        self._microkernel, self._block, self._top, self._clipped = microkernel, block, top, clipped
        self._rows = min_size(block.b.index(block.rows - top), block.tile.height)
        self._first = microkernel.staging(block, top, 0)
        self._pitch = microkernel.row_bytes(block.k)
        self._stride = block.in_place.strides[0] if block.in_place else self._pitch
        self._matrices, self._centre = matrices, centre
        # How many activations were clipped, and in how many places. A place is noted as a mask of
        # 32 activations above its number.
        self._count, self._places = block.b.variable(0), block.b.variable(0)

    def clip(self, segments: SegmentList) -> Vec:
        """List the segments, and return whether there are few enough outliers to use them."""
        b, per_row = self._block.b, self._microkernel.has_row_zero_points()
        for row in b.range(self._rows if per_row else 1, nonempty=True):
            zero_point = retyped(self._microkernel.row_zero_point(self._block, self._top + row), U8)
            start = zero_point.cast(I32) - self._centre
            moves = ((-start).at_least(0), start.at_least(0), start & 255)
            for i, word in enumerate((*(x * 0x01010101 for x in moves), start)):
                self._block.scratch["windows"][4 * row + i] = word
        # The bound of the segment that the next stretch may join, for each pair of a quad.
        bound = b.variable(b.constant(0, F32, 2))
        for stretch in b.range(self._pitch // STRETCH):
            *peaks, whole = self._clip_stretch(stretch)
            longest = b.index(1)
            for level, peak in enumerate(peaks):
                limit = self._bounds(
                    stretch, LIMITS_AT + level * 2 * LANES, U16, LANES, Vec.at_most
                )
                fits = peak.apply("usub.sat", limit).view(I64).differs(0).bits().equals(0)
                longest = fits.select(SEGMENT_LENGTHS[level], longest)
            # A sum of squares that has saturated may have been any that the window allows.
            squares = whole[:2].cast(F32)
            squares = (squares < 65535).select(squares, 2 * QUADS * 127**2)
            alone = squares.apply("sqrt") * self._bounds(stretch, NORMS_AT, F32, 2, Vec.at_least)
            joined = bound.value + alone
            fits, joins = ((x > _MAX_BOUND).bits().equals(0) for x in (alone, joined))
            segments.add(stretch, fits.select(QUADS, longest), joins)
            bound.value = joins.select(joined, fits.select(alone, 0.0))
        return self._count.value <= self._rows * (self._pitch // _ACTIVATIONS_PER_OUTLIER)

    def _bounds(
        self, stretch: Index, place: int, dtype: Element, lanes: int, tighter: Callable[..., Vec]
    ) -> Vec:
        """Load bounds that hold for every matrix that these rows will meet."""
        k = self._block.k
        firsts = (weights.at() + BytePanels(k, n).bounds_at for weights, n in self._matrices)
        at = stretch * BOUNDS_BYTES + place
        return reduce(tighter, ((first + at).view(dtype).load(lanes) for first in firsts))

    def _window(self, row: Index) -> list[Vec]:
        """Return what to add and then subtract, saturating, to move a window to 0; and its
        start."""
        if not self._microkernel.is_shifted(U8):
            return [self._block.b.constant(0, U8, STRETCH)] * 3
        words = self._block.scratch["windows"] + 4 * row
        return [words[i].splat(STRETCH // 4).view(U8) for i in range(3)]

    def _clip_stretch(self, stretch: Index) -> list[Vec]:
        """Return, for each length of segment, the largest sums of squares in any row."""
        b, block, centre = self._block.b, self._block, self._centre.cast(U8).splat(STRETCH)
        shifted, per_row = self._microkernel.is_shifted(U8), self._microkernel.has_row_zero_points()
        caps = self._bounds(stretch, CAPS_AT, U8, STRETCH, Vec.at_most)
        highest, shared = caps.at_most(centre + 127) if shifted else 127, self._window(0)
        peaks = [b.variable(b.constant(0, U16, LANES)) for _ in SEGMENT_LENGTHS]
        first, first_place = self._first + stretch * STRETCH, stretch * block.tile.height
        for row in b.range(self._rows, nonempty=True):
            x = retyped((first + row * self._stride).load(STRETCH), U8)
            up, down, start = self._window(row) if per_row else shared
            kept = (x.apply("uadd.sat", up) if per_row else x).apply("usub.sat", down)
            kept, place = kept.at_most(highest), first_place + row
            (self._clipped + place * STRETCH).store(kept)
            mask = (kept + start).differs(x).bits()
            block.scratch["clipped"][self._places.value] = mask << 32 | place
            self._places.value += b.index(mask.differs(0))
            self._count.value += mask.apply("ctpop")
            magnitude = abs((kept - centre).view(I8)) if shifted else kept.view(I8)
            squares = b.target.pair_products(magnitude.view(U8), magnitude).view(U16)
            for length, peak in zip(SEGMENT_LENGTHS, peaks, strict=True):
                partners = squares.shuffle([lane ^ length for lane in range(LANES)])
                squares = squares.apply("uadd.sat", partners)
                peak.value = peak.value.at_least(squares)
        return [peak.value for peak in peaks]

    def list_outliers(self) -> None:
        b, scratch, height = self._block.b, self._block.scratch, self._block.tile.height
        listed = b.variable(scratch["outlier_words"][0])
        for i in b.range(self._places.value):
            noted = scratch["clipped"][i]
            place, mask = noted & 0xFFFFFFFF, b.variable((noted >> 32) & 0xFFFFFFFF)
            stretch, row = place // height, place % height
            start = scratch["windows"][4 * row * self._microkernel.has_row_zero_points() + 3]
            with b.loop() as proceed_if:
                lane = (~mask.value & (mask.value - 1)).apply("ctpop")
                k = stretch * STRETCH + lane
                x = retyped(self._first[row * self._stride + k], U8).cast(I32)
                lost = x - start - self._clipped[place * STRETCH + lane].cast(I32)
                words = {
                    _SUMS: (self._top + row) * LANES,
                    _QUAD: (k >> 2) * 4 * LANES,
                    _BYTE: 1 << 8 * (k & 3),
                    _LOST: (lost & 0xFFFF) * 0x10001,
                }
                for j, word in words.items():
                    scratch["outliers"][listed.value + j] = b.index(word).cast(I32)
                listed.value += _OUTLIER_WORDS
                mask.value &= mask.value - 1
                proceed_if(mask.value.differs(0))
        scratch["outlier_words"][0] = listed.value


def add_outliers(block: Block, panel: Pointer) -> None:
    """One loop for the whole block has fewer mispredicted ends than one for each tile."""
    b = block.b
    for i in b.range(0, block.scratch["outlier_words"][0], _OUTLIER_WORDS):
        outlier = block.scratch["outliers"] + i
        quad = (panel + outlier[_QUAD]).load(4 * LANES)
        weights = b.target.pair_products(quad_at((outlier + _BYTE).view(U8)), quad)
        sums = block.accumulators(0) + outlier[_SUMS]
        sums.store(sums.load(LANES) + b.target.pair_sums(weights, outlier[_LOST].splat().view(I16)))
