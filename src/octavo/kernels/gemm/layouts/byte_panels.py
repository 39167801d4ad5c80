"""The layout of 8-bit weights that have one scale for each column."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from octavo.graph.dims import Index, ceil_div, round_up
from octavo.jit.indices import max_size, min_size
from octavo.jit.values import F32, I8, I16, I32, LANES, U8, U16, Vec, interleave

if TYPE_CHECKING:
    from octavo.jit.builder import Builder, Span
    from octavo.jit.memory import Pointer

# The weights are bounded over each *stretch* of this many rows, for segments of this many quads.
STRETCH = 32
QUADS = STRETCH // 4
SEGMENT_LENGTHS = (2, 4, 8)
# Where a stretch's bounds have their caps, their limits and their norms, and the bytes of all.
CAPS_AT, LIMITS_AT, NORMS_AT, BOUNDS_BYTES = 0, 32, 96, 128


@dataclass(frozen=True)
class BytePanels:
    """A K by N matrix as int8 `[panel][quad][16][4]`, where a *quad* is four rows. Then come the
    int32 sum of each column, the bounds of each stretch, and the centre. uint8 weights are stored
    less 128.

    The bounds tell the AVX2 microkernel which activations cannot overflow 16 bits in any column, as
    docs/avx2-overflow.md derives. The *caps* are the largest activations for a pair of rows, and
    the *centre* is half of their mean. The *limits* are the largest sums of squared activations for
    the short segments, and the *norms* are the weights' own over the whole stretch.
    """

    name: ClassVar[str] = "byte-panels-2"

    k: Index
    n: Index
    # Panels that only this target will read do without the bounds, unless it needs them.
    is_portable: bool = field(default=True, kw_only=True)

    @property
    def quads(self) -> Index:
        return ceil_div(self.k, 4)

    @property
    def panel_bytes(self) -> Index:
        return self.quads * 4 * LANES

    @property
    def sums_at(self) -> Index:
        return ceil_div(self.n, LANES) * self.panel_bytes

    @property
    def bounds_at(self) -> Index:
        return self.sums_at + 4 * round_up(self.n, LANES)

    @property
    def centre_at(self) -> Index:
        return self.bounds_at + ceil_div(self.k, STRETCH) * BOUNDS_BYTES

    @property
    def size(self) -> Index:
        return self.centre_at + 64

    def emit_packing(self, b: Builder, load: Callable[[Index, Span], Vec], packed: Pointer) -> None:
        """`load` gives a span of a row of the matrix."""
        sums = (packed + self.sums_at).view(I32)
        sums.fill(b.constant(0, I32), round_up(self.n, LANES))
        ones = b.constant(1, I16, 2 * LANES)
        bounds = _Bounds(b) if self.is_portable or not b.target.has_dot else None
        for first in b.range(0, self.k, STRETCH):
            quads = min_size(QUADS, self.quads - first // 4)
            if bounds:
                bounds.clear()
            for span in b.spans(self.n):
                panel = (packed + span.start // LANES * self.panel_bytes).view(I8)
                for quad in b.range(quads):
                    row = b.index(first + 4 * quad)
                    weights = self._quad(b, load, row, span)
                    (panel + row * LANES).store(weights)
                    pairs = b.target.pair_products(b.constant(1, U8, 4 * LANES), weights)
                    total = sums + span.start
                    total.store(total.load(LANES) + b.target.pair_sums(pairs, ones))
                    if bounds:
                        bounds.include(quad, weights, pairs)
            if bounds:
                bounds.write(packed + self.bounds_at + first // STRETCH * BOUNDS_BYTES, quads)
        if bounds:
            centre = bounds.caps.value // max_size(1, 4 * self.quads)
            (packed + self.centre_at)[0] = centre.cast(U8)

    def _quad(self, b: Builder, load: Callable[[Index, Span], Vec], row: Vec, span: Span) -> Vec:
        """Load four rows as signed bytes, column by column, with zeros beyond the matrix."""
        rows = []
        for i in range(4):
            x = load((row + i).at_most(self.k - 1), span)
            x = (x ^ 128).view(I8) if x.dtype == U8 else x
            if span.count is not None:
                x = b.first_lanes(span.count).select(x, 0)
            rows.append((row + i < self.k).select(x, 0))
        return interleave(rows)


class _Bounds:
    """Gathers the bounds of a stretch, as peaks that still have a lane for each column and pair."""

    def __init__(self, b: Builder) -> None:
        self._b, self._count = b, (len(SEGMENT_LENGTHS) + 1) * QUADS * 2 * LANES
        self._peaks = b.stack(I32, self._count)
        self._squares = [b.variable(b.constant(0, I32, 2 * LANES)) for _ in SEGMENT_LENGTHS]
        # The sum of all caps so far.
        self.caps = b.variable(0)

    def _peak(self, level: int, quad: Index) -> Pointer:
        """Level 0 has the sums of pairs, and the others the sums of squares over each segment."""
        return self._peaks + (level * QUADS + quad // (1, *SEGMENT_LENGTHS)[level]) * 2 * LANES

    def clear(self) -> None:
        self._peaks.fill(self._b.constant(0, I32), self._count)

    def include(self, quad: Index, weights: Vec, pairs: Vec) -> None:
        squares = self._b.target.pair_sums(weights.cast(I16), weights.cast(I16))
        for length, total in zip(SEGMENT_LENGTHS, self._squares, strict=True):
            total.value = self._b.index(quad % length).equals(0).select(0, total.value) + squares
        for level, x in enumerate([abs(pairs).cast(I32), *(x.value for x in self._squares)]):
            peak = self._peak(level, quad)
            peak.store(peak.load(2 * LANES).at_least(x))

    def write(self, bounds: Pointer, quads: Index) -> None:
        def largest(level: int, quad: Index) -> Vec:
            peaks = self._peak(level, quad).load(2 * LANES)
            for half in (16, 8, 4, 2):
                peaks = peaks[:half].at_least(peaks[half:])
            return peaks

        b = self._b
        for quad in b.range(QUADS):
            caps = 32767 // largest(0, quad).at_least(128)
            (bounds + CAPS_AT + 4 * quad).store(caps.cast(U8).shuffle([0, 0, 1, 1]))
            self.caps.value += (b.index(quad) < quads).select(b.index(caps[0] + caps[1]), 0)
            for level in (1, 2):
                limits = (32767**2 // largest(level, quad).at_least(1)).at_most(65534)
                ((bounds + LIMITS_AT).view(U16) + (level - 1) * LANES + 2 * quad).store(
                    limits.cast(U16)
                )
        (bounds + NORMS_AT).view(F32).store(largest(3, 0).cast(F32).apply("sqrt"))
