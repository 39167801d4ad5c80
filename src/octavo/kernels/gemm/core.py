"""The two halves of a GEMM that know nothing of its epilogue, and so are shared subroutines.

They hold nearly all of a GEMM's code, and one copy of each serves many layers and models.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, U8, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.epilogue import Line
from octavo.kernels.gemm.im2col import Im2col, RowCursor
from octavo.kernels.gemm.microkernel import Block, Microkernel, Tile
from octavo.runtime.kernel import Subroutine

Scratch = tuple[tuple[str, Pointer], ...]


@dataclass(frozen=True)
class PackRows(Subroutine):
    """Gather a block of rows and pack each tile. The last row repeats to fill the last tile."""

    source: Im2col
    microkernel: Microkernel
    tile: Tile
    scratch: Scratch

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (first_row, rows), source, microkernel = arguments, self.source, self.microkernel
        plain = not source.axes and len(source.shape) == 1 and microkernel.only_reads(source.k)
        in_place = Access(source.source.at(first_row), source.source.strides) if plain else None
        block = Block(b, self.tile, source.k, 0, first_row, rows, dict(self.scratch), in_place)
        cursor, padding = RowCursor(b, source, first_row), microkernel.padding(block)
        for top in b.range(0, rows, self.tile.height, nonempty=True):
            height = block.tile_height(top)
            for row in () if in_place else b.range(height, nonempty=True):
                cursor.copy(microkernel.staging(block, top, row), padding)
                cursor.advance(b.index(top + row + 1) < rows)
            microkernel.pack_tile(block, top, height)


@dataclass(frozen=True)
class MultiplyPanels(Subroutine):
    """Multiply every tile of a packed block by the panels at one column."""

    microkernel: Microkernel
    tile: Tile
    k: Index
    n: Index
    first_row: Vec
    rows: Vec
    scratch: Scratch

    def emit(self, b: Builder, *arguments: Vec) -> None:
        column, lines = arguments
        block = Block(b, self.tile, self.k, self.n, self.first_row, self.rows, dict(self.scratch))
        multiply = self.microkernel.multiplier(block, column)
        for top in b.range(0, self.rows, self.tile.height, nonempty=True):
            _prefetch_rows(b, Pointer.at(lines, I64), top, self.tile.height)
            height = self.microkernel.height(block, top)
            for candidate in reversed(self.tile.heights):
                with b.when(height.equals(candidate)):
                    multiply(top, candidate)
        self.microkernel.complete(block, column)


def list_lines(b: Builder, lines: Iterable[Line], condition: Vec) -> Vec:
    """Return the address of a list of what to prefetch for the block's first row, if a condition
    holds: where the lines to read end, where those to write end, and then each with its stride."""
    ordered = sorted(lines, key=lambda line: line.is_written)
    listed = b.stack(I64, 2 + 2 * len(ordered))
    for i, count in enumerate((sum(not line.is_written for line in ordered), len(ordered))):
        listed[i] = condition.select(count, 0)
    for i, line in enumerate(ordered):
        listed[2 + 2 * i], listed[3 + 2 * i] = line.first.address, line.row_stride
    return listed.address


def _prefetch_rows(b: Builder, listed: Pointer, top: Index, height: int) -> None:
    for first, stop, to_write in ((0, listed[0], False), (listed[0], listed[1], True)):
        for i in b.range(first, stop):
            stride = listed[3 + 2 * i]
            line = Pointer.at(listed[2 + 2 * i], U8) + top * stride
            for _ in range(height):
                line.prefetch(to_write=to_write)
                line += stride
