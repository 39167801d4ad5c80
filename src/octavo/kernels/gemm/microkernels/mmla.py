"""8-bit and 4-bit GEMM with Arm's `usmmla`, which multiplies two rows by two columns over eight
steps of K, in the time that a dot product takes for half that work.

It wants eight consecutive bytes of each row and column, but stored panels have four of each column.
So a panel is interleaved into scratch memory, once for a whole block of rows, and rows are
interleaved in pairs as they are packed. Short tiles would not repay that, and use the dot product.

A pair of rows has two vectors of accumulators. Of every four columns, the first vector has the
first two, for both rows, and the second has the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo.graph.dims import round_up
from octavo.jit.indices import is_constant
from octavo.jit.math import fma
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I8, I32, I64, LANES, U8, Index, Vec, zip_groups
from octavo.kernels.gemm.microkernel import Block, Problem, Tile
from octavo.kernels.gemm.microkernels.dot_i8 import DotMicrokernel
from octavo.kernels.gemm.microkernels.q4 import DotMultiplier, Q4DotMicrokernel
from octavo.runtime.kernel import Regions

# A register holds eight bytes of each of two rows, so they are interleaved this many at a time.
_STEP = 16


def _zip(x: Vec, y: Vec, unit: int) -> list[Vec]:
    """Interleave within each sixteen bytes, in units of four or eight."""
    wide = I32 if unit == 4 else I64
    return [part.view(x.dtype) for part in zip_groups(x.view(wide), y.view(wide))]


def _interleave_rows(upper: Pointer, lower: Pointer, k: Index) -> None:
    """Of every sixteen bytes, `upper` gets both rows' first eight, and `lower` their last eight."""
    for i in upper.b.range(0, k, _STEP):
        places = upper + i, lower + i
        parts = _zip(places[0].load(_STEP), places[1].load(_STEP), 8)
        for place, part in zip(places, parts, strict=True):
            place.store(part)


def _store_interleaved(panel: Pointer, i: Index, first: Vec, second: Vec) -> None:
    """Write the two quads of weights from row `i` on."""
    for half, columns in enumerate(_zip(first, second, 4)):
        (panel + (i + 4 * half) * LANES).store(columns)


def _add_step(
    accumulators: Sequence[Sequence[Variable]],
    rows: Sequence[Pointer],
    panel: Pointer,
    add: Callable[[Vec, Vec, Vec], Vec],
) -> None:
    """Multiply the next sixteen bytes of interleaved rows by an interleaved panel."""
    repeated = [lane % _STEP for lane in range(4 * LANES)]
    for i in range(2):
        # The rows stay in registers while the weights pass through, as there is no room for both.
        activations = [row.load(_STEP).shuffle(repeated) for row in rows[i::2]]
        for half in range(2):
            weights = (panel + (8 * i + 4 * half) * LANES).load(4 * LANES)
            for pair, x in zip(accumulators, activations, strict=True):
                pair[half].value = add(pair[half].value, x, weights)


@dataclass(frozen=True)
class MmlaMicrokernel(DotMicrokernel):
    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return target.has_matrix_multiply and super().supports(target, problem)

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        return False

    def keeps_in_registers(self) -> bool:
        return False

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {**super().regions(tile, rows, k), "panel": (I8, round_up(k, _STEP) * LANES)}

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        super().pack_tile(block, top, height)
        with block.b.when(block.b.index(height) > block.tile.short):
            for row in block.b.range(0, height, 2, nonempty=True):
                upper, lower = (self.staging(block, top, row + i) for i in range(2))
                _interleave_rows(upper, lower, block.k)

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        b, multiply_by_dots = block.b, super().multiplier(block, column)
        if block.tile.height <= block.tile.short:
            return multiply_by_dots
        (stored,), prefetcher = self.panels(block, column)
        panel = block.scratch["panel"]
        with b.when(b.index(block.rows) > block.tile.short):
            _interleave_panel(stored, panel, block.k)

        def multiply(top: Index, height: int) -> None:
            if height <= block.tile.short:
                return multiply_by_dots(top, height)
            rows = [self.staging(block, top, row).view(U8) for row in range(height)]
            by_rows = self.corrections(block, column, top, height, shifted=self.is_shifted(U8))
            pairs = [[by_rows[row + i][0] for i in range(2)] for row in range(0, height, 2)]
            _swap_halves(pairs)
            prefetch = prefetcher.stepper(height, _STEP // 4)
            for i in b.range(0, block.k, _STEP):
                prefetch()
                _add_step(
                    pairs, [x + i for x in rows], panel + i * LANES, b.target.multiply_matrices
                )
            _swap_halves(pairs)
            return block.store(top, by_rows)

        return multiply


def _interleave_panel(stored: Pointer, panel: Pointer, k: Index) -> None:
    """The weights are padded with zeros to a whole step, so that what follows a row is ignored."""
    b = stored.b

    def quad(i: Index) -> Vec:
        if is_constant(k % _STEP, 0):
            return (stored + i * LANES).load(4 * LANES)
        inside = b.index(i) < k
        return inside.select((stored + inside.select(i, 0) * LANES).load(4 * LANES), 0)

    for i in b.range(0, round_up(k, _STEP), 8):
        _store_interleaved(panel, i, quad(i), quad(i + 4))


def _swap_halves(pairs: Sequence[Sequence[Variable]]) -> None:
    """Turn two rows of accumulators into the instruction's 2 x 2 squares, or back."""
    for upper, lower in pairs:
        upper.value, lower.value = _zip(upper.value, lower.value, 8)


@dataclass(frozen=True)
class Q4MmlaMicrokernel(Q4DotMicrokernel):
    """In a pair of packed rows, the upper ends with both scales and the lower with both sums."""

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        has_whole_steps = problem.blocks is not None and problem.blocks.block % _STEP == 0
        return target.has_matrix_multiply and has_whole_steps and super().supports(target, problem)

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {**super().regions(tile, rows, k), "doubled": (F32, 2 * self.blocks.blocks * LANES)}

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        super().pack_tile(block, top, height)
        b, size, entries = block.b, self.blocks.block, self.entries(block, top)
        with b.when(b.index(height) > block.tile.short):
            for number in b.range(self.blocks.blocks):
                for row in b.range(0, height, 2, nonempty=True):
                    upper = entries(number) + row * (size + 8)
                    _interleave_rows(upper, lower := upper + (size + 8), size)
                    scales, sums = ((x + size).view(I32) for x in (upper, lower))
                    scales[1], sums[0] = sums[0], scales[1]

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        if block.tile.height <= block.tile.short:
            return super().multiplier(block, column)
        return _MmlaMultiplier(self, block, column).multiply


class _MmlaMultiplier(DotMultiplier):
    """Here the weights are the unsigned operand, so in each square the rows alternate."""

    def few_rows(self) -> int:
        return self.block.tile.short

    def unpack(self, k: int) -> None:
        (panel,), (result,) = self._panels, self._unpacked
        for i in self.block.b.range(0, k, 8):
            quads = [panel.word(i), panel.word(i + 4)] if self._whole else panel.halves(i)
            _store_interleaved(result, i, *quads)
        for number in self.block.b.range(self._microkernel.blocks.blocks):
            for half, scales in enumerate(_doubled(panel.scales(number))):
                self._scales(number, half).store(scales)

    def _scales(self, number: Index, half: int) -> Pointer:
        return self.block.scratch["doubled"] + (2 * number + half) * LANES

    def multiply(self, top: Index, height: int) -> None:
        block, b, layout = self.block, self.block.b, self._microkernel.blocks
        if height <= block.tile.short:
            return super().multiply(top, height)
        (panel,), (unpacked,) = self._panels, self._unpacked
        sums = [block.accumulators(top) + row * LANES for row in range(height)]
        for total in sums:
            total.store(b.constant(0, F32, LANES))
        segment, prefetch = self._segment, self._prefetch[height]
        entries = self._microkernel.entries(block, top)
        for number in b.range(layout.blocks):
            entry = entries(number)
            rows = [entry + row * (layout.block + 8) for row in range(height)]
            terms = [_alternating(row.view(I32), layout.block) for row in rows[1::2]]
            points = _doubled(panel.zero_points(number)) if layout.shifted else [1, 1]
            pairs = [[b.variable(self.first_value(lambda: x * y)) for y in points] for x in terms]
            for start in b.range(0, layout.block, segment):
                prefetch()
                for i in (start + step for step in range(0, segment, _STEP)):
                    _add_step(
                        pairs,
                        [row + i for row in rows],
                        unpacked + (number * layout.block + i) * LANES,
                        lambda total, x, w: b.target.pinned(
                            b.target.multiply_matrices(total, w, x)
                        ),
                    )
            for half in range(2):
                scales = self._scales(number, half).load(LANES)
                for pair, upper, total in zip(pairs, rows[0::2], sums[half::2], strict=True):
                    factor = _alternating(upper.view(F32), layout.block) * scales
                    total.store(fma(self.as_float(pair[half].value), factor, total.load(LANES)))
        for upper, lower in zip(sums[0::2], sums[1::2], strict=True):
            first, second = upper.load(LANES), lower.load(LANES)
            for row, total in enumerate((upper, lower)):
                order = [i & -4 | i << 1 & 2 | row | (i >> 1 & 1) * LANES for i in range(LANES)]
                total.store(first.shuffle(order, second))
        return None


def _alternating(row: Pointer, block: int) -> Vec:
    """Load the two words that follow a packed block, repeated for every column."""
    return row.view(I64)[block // 8].splat(LANES // 2).view(row.dtype)


def _doubled(by_column: Vec) -> list[Vec]:
    """Return each column's value for both rows, as the two vectors of a pair have them."""
    return zip_groups(by_column, by_column)
