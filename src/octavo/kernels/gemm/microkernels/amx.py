"""Exact 8-bit GEMM with AMX's `tdpbusd`, which multiplies 16 rows by 16 columns over 64 steps of K.

Sixteen quads of a stored panel are already a tile register of weights, so those are loaded where
they lie. Rows are copied, to start on cache lines. Four registers accumulate 32 rows of two panels,
or 16 rows of four. The last few rows of a block use the dot product.

Vectors reach a tile register only through the cache, and its load waits until their stores have got
there. So whatever vectors prepare is written once for a block, ahead of all its products.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.memory import Pointer
from octavo.jit.targets.amx import TILE_ROW_BYTES, TILE_ROWS
from octavo.jit.targets.target import Target
from octavo.jit.values import I8, I32, LANES, U8, Index
from octavo.kernels.gemm.microkernel import Block, Problem, Tile
from octavo.kernels.gemm.microkernels.dot_i8 import DotMicrokernel
from octavo.runtime.kernel import Regions

# How far along K one product goes.
_STEP = TILE_ROW_BYTES
# The first registers accumulate. Then come two for activations and two for weights.
_ACCUMULATORS = 4
_ACTIVATIONS, _WEIGHTS = (4, 5), (6, 7)
# The dot product takes this many rows in about the time that it takes to load weights as a tile.
_FEW_ROWS = 4


@dataclass(frozen=True)
class AmxTile(Tile):
    row_unit = TILE_ROWS

    @property
    def heights(self) -> list[int]:
        return [2, _FEW_ROWS, TILE_ROWS, self.height]


@dataclass(frozen=True)
class AmxMicrokernel(DotMicrokernel):
    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        """A shorter K would not repay loading and storing the accumulators, nor would one panel
        repay copying the rows."""
        pays = problem.m > _FEW_ROWS and problem.k >= _STEP and problem.n > LANES
        return bool(target.tile_registers) and pays and super().supports(target, problem)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        """It is as wide as the dot product's, which shares the tile and its epilogue."""
        return AmxTile(2 * TILE_ROWS, super().tile(target, n).vectors)

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        return False

    def keeps_in_registers(self) -> bool:
        return False

    def row_bytes(self, k: Index) -> Index:
        """An odd number of cache lines, so that a tile's rows do not compete for the same sets."""
        return (ceil_div(k, _STEP) // 2 * 2 + 1) * _STEP

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        own = {"tails": (I8, _STEP * tile.width), "column_terms": (I32, tile.width)}
        return {**super().regions(tile, rows, k), **own}

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        super().pack_tile(block, top, height)
        if self.weight_zero_points and self.is_shifted(U8) and not self.has_row_zero_points():
            factors = block.scratch["factors"] + top
            factors.fill(factors[0], height)  # `_write_starts` takes the rows one by one.

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        b, multiply_by_dots = block.b, super().multiplier(block, column)
        if block.tile.height <= _FEW_ROWS:
            return multiply_by_dots
        assert b.target.tile_registers
        tiles, (panels, prefetcher) = b.target.tile_registers(b), self.panels(block, column)
        tails = [block.scratch["tails"] + i * _STEP * LANES for i in range(len(panels))]
        pitch, accumulators_pitch = self.row_bytes(block.k), block.tile.width * I32.itemsize
        with b.when(b.index(block.rows) > _FEW_ROWS):
            self._write_starts(block, column)
            _copy_tails(panels, tails, block.k)
            tiles.configure()

        def start(register: int, top: Index, vector: int) -> None:
            if self._has_row_terms:
                tiles.load(register, block.accumulators(top) + vector * LANES, accumulators_pitch)
            elif self.is_shifted(U8):
                tiles.load(register, block.scratch["column_terms"] + vector * LANES, 0)
            else:
                tiles.clear(register)

        def weights(vector: int, i: Index) -> Pointer:
            stored, is_whole = panels[vector] + i * LANES, b.index(i + _STEP) <= block.k
            return Pointer.at(is_whole.select(stored.address, tails[vector].address), I8)

        def multiply(top: Index, height: int) -> None:
            if height <= _FEW_ROWS:
                return multiply_by_dots(top, height)
            tops = [top + row for row in range(0, height, TILE_ROWS)]
            rows = [self.staging(block, first, 0) for first in tops]
            together = _ACCUMULATORS // len(tops)
            groups = [range(len(panels))[i : i + together] for i in range(0, len(panels), together)]
            prefetch = prefetcher.line_stepper(_STEP // 4 // len(groups))
            for group in groups:
                places = list(itertools.product(group, range(len(tops))))
                for register, (vector, half) in enumerate(places):
                    start(register, tops[half], vector)
                for i in b.range(0, block.k, _STEP):
                    # Tile registers are not renamed, so each is loaded just before its first use,
                    # when its last has had the most time to finish.
                    for register, (vector, half) in enumerate(places):
                        if half == 0:
                            tiles.load(_WEIGHTS[vector % 2], weights(vector, i), TILE_ROW_BYTES)
                        if vector == group[0]:
                            tiles.load(_ACTIVATIONS[half], rows[half] + i, pitch)
                        tiles.multiply(register, _ACTIVATIONS[half], _WEIGHTS[vector % 2])
                    prefetch()
                for register, (vector, half) in enumerate(places):
                    first = block.accumulators(tops[half]) + vector * LANES
                    tiles.store(register, first, accumulators_pitch)
            return None

        return multiply

    @property
    def _has_row_terms(self) -> bool:
        return bool(self.weight_zero_points) or self.has_row_zero_points()

    def _write_starts(self, block: Block, column: Index) -> None:
        """Store the zero points' terms, for every row if they differ and otherwise for one."""
        shifted = self.is_shifted(U8)
        if self._has_row_terms:
            for row in block.b.range(block.rows, nonempty=True):
                block.store(row, self.corrections(block, column, row, 1, shifted=shifted))
        elif shifted:
            (terms,) = self.corrections(block, column, 0, 1, shifted=True)
            for vector, term in enumerate(terms):
                (block.scratch["column_terms"] + vector * LANES).store(term.value)


def _copy_tails(panels: list[Pointer], tails: list[Pointer], k: Index) -> None:
    """Pad a last, partial step of weights with zeros, so that what follows a row is ignored."""
    b = panels[0].b
    whole = b.index(k - k % _STEP)
    with b.when(whole < k):
        for i in b.range(0, _STEP, 4):
            inside = whole + i < k
            for panel, tail in zip(panels, tails, strict=True):
                quad = (panel + inside.select(whole + i, 0) * LANES).load(4 * LANES)
                (tail + i * LANES).store(inside.select(quad, 0))
