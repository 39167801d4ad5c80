"""The two halves of a GEMM that know nothing of its epilogue, and so are shared subroutines.

They hold nearly all of a GEMM's code, and one copy of each serves many layers and models.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.indices import Odometer
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, U8, Index, Multiple, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.epilogue import Line
from octavo.kernels.gemm.im2col import Im2col, Windows
from octavo.kernels.gemm.microkernel import Block, Microkernel, Tile
from octavo.runtime.kernel import Regions, Subroutine, unknown

Scratch = tuple[tuple[str, Pointer], ...]


@dataclass(frozen=True)
class PackRows(Subroutine):
    """Gather a block of rows and pack each tile. The last row repeats to fill the last tile.
    Returns the address of what the next block will read."""

    source: Im2col
    microkernel: Microkernel
    tile: Tile
    scratch: Scratch

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (first_row, rows), source, microkernel = arguments, self.source, self.microkernel
        b.reduces_strength = not microkernel.is_indirect
        plain = not source.axes and len(source.shape) == 1 and microkernel.only_reads(source.k)
        in_place = Access(source.source.at(first_row), source.source.strides) if plain else None
        block = Block(b, self.tile, source.k, 0, first_row, rows, dict(self.scratch), in_place)
        cursor, padding = Odometer(b, source.shape, first_row), microkernel.padding(block)
        whole_stop = source.whole_stop(b)
        for top in b.range(0, rows, self.tile.height, nonempty=True):
            height = block.tile_height(top)
            if not in_place:
                self._gather(block, top, height, cursor, whole_stop, padding)
            microkernel.pack_tile(block, top, height)
        last = [first_row + rows] if in_place else cursor.position
        b.ret(Windows(source, last).frontier().address)

    def _gather(
        self, block: Block, top: Index, height: Vec, cursor: Odometer, whole_stop: Vec, padding: Vec
    ) -> None:
        b, microkernel, done = block.b, self.microkernel, block.b.variable(0)

        def note(i: Index, number: Index, first: Pointer) -> None:
            if microkernel.is_indirect:
                block.note_piece(top + row + i, number, first)

        with b.loop() as proceed_if:
            row, position = done.value, cursor.position
            left = block.rows - top - row
            count = (whole_stop - position[-1]).at_most(height - row).at_most(left).at_least(1)
            count = Windows(self.source, position).gather(
                count, lambda i: microkernel.staging(block, top, row + i), padding, note
            )
            cursor.advance(count - b.index(count >= left))
            done.value = row + count
            proceed_if(done.value < height)


@dataclass(frozen=True)
class MultiplyPanels(Subroutine):
    """Multiply every tile of a packed block by the panels at one column. The other arguments are
    what to prefetch: the result of `list_lines`, and the address and size for `Block.upcoming`."""

    microkernel: Microkernel
    tile: Tile
    k: Index
    n: Index
    first_row: Vec
    rows: Vec
    scratch: Scratch
    piece_length: Index

    @classmethod
    def of(
        cls,
        microkernel: Microkernel,
        tile: Tile,
        source: Im2col,
        n: Index,
        rows: tuple[Vec, Vec],
        scratch: Scratch,
    ) -> MultiplyPanels:
        """Forget as much of K as costs nothing, so that more layers share the code. `rows` are the
        block's first and their number."""
        b, k = rows[0].b, source.k
        length: Index = 0
        if microkernel.is_indirect:
            k, length = (unknown(b, x) for x in (k, source.piece_length if source.in_place else k))
        elif isinstance(k, Multiple):
            k = Multiple(k, 32)
        n = unknown(b, n) if isinstance(n, Vec) else n
        return cls(microkernel.for_any_k(b), tile, k, n, *rows, scratch, length)

    def emit(self, b: Builder, *arguments: Vec) -> None:
        column, lines, address, size = arguments
        sizes = self.k, self.n, self.first_row, self.rows
        block = Block(
            b, self.tile, *sizes, dict(self.scratch), None, self.piece_length, (address, size)
        )
        multiply = self.microkernel.multiplier(block, column)
        for top in b.range(0, self.rows, self.tile.height, nonempty=True):
            _prefetch_rows(b, Pointer.at(lines, I64), top, self.tile.height)
            height = self.microkernel.height(block, top)
            for candidate in reversed(self.tile.heights):
                with b.when(height.equals(candidate)):
                    multiply(top, candidate)
        self.microkernel.complete(block, column)


def core_regions(microkernel: Microkernel, tile: Tile, source: Im2col, rows: Index) -> Regions:
    """Return the scratch memory that both halves share, for a block of this many rows."""
    pieces = math.prod(source.pieces) if source.in_place else 1
    return {
        "accumulators": (microkernel.accumulator, rows * tile.width),
        "addresses": (I64, pieces * (rows + tile.height) if microkernel.is_indirect else 0),
        **microkernel.regions(tile, rows, source.k),
    }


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
