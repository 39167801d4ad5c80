"""float32 GEMM whose weights stay packed, in 2, 4 or 8 bits, until they are in cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I32, LANES, U32, Index, Vec
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanel
from octavo.kernels.gemm.microkernel import Block, Prefetcher, Problem, Tile
from octavo.kernels.gemm.microkernels.f32 import FloatMicrokernel
from octavo.kernels.gemm.microkernels.q4 import BlockedMicrokernel
from octavo.runtime.kernel import Regions


@dataclass(frozen=True)
class WeightOnlyMicrokernel(BlockedMicrokernel, FloatMicrokernel):
    """Gives the same bits as a `FloatMicrokernel` of the dequantized weights."""

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return problem.blocks is not None and not problem.quantizes_activations

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        return False

    def keeps_in_registers(self) -> bool:
        return False

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        floats = tile.vectors * self.blocks.depth * LANES
        return {**super().regions(tile, rows, k), "panels": (F32, floats)}

    def _rows(self, block: Block, panels: list[NibblePanel]) -> Iterator[tuple[Index, list[Vec]]]:
        """Loop over the rows of weights, giving each one's number and its part of each panel."""
        b, layout = block.b, self.blocks
        per_word, mask = 32 // layout.bits, 2**layout.bits - 1
        ahead = block.tile.vectors * layout.panel_bytes
        whole, rest = divmod(layout.depth, layout.block)
        for first, stop, length in ((0, whole, layout.block), (whole, whole + bool(rest), rest)):
            for number in b.range(first, stop):
                scales = [panel.scales(number) for panel in panels]
                points = [panel.zero_points(number) for panel in panels]
                for offset, count in _stretches(block, length, per_word):
                    k = number * layout.block + offset
                    words = [panel.word(k).view(U32) for panel in panels]
                    for panel in panels:
                        (panel.first + (ahead + k // per_word * 64)).prefetch()
                    for i in range(count):
                        fields = [(word >> layout.bits * i & mask).view(I32) for word in words]
                        yield k + i, list(map(_dequantized, fields, points, scales))

    def panels(self, block: Block, column: Index) -> tuple[list[Pointer], Prefetcher]:
        layout = self.blocks
        packed = self.packed_panels(block, column)
        floats = [block.scratch["panels"] + i * layout.depth * LANES for i in range(len(packed))]
        with block.b.when(block.b.index(block.rows) > block.tile.short):
            for k, vectors in self._rows(block, packed):
                for panel, weights in zip(floats, vectors, strict=True):
                    (panel + k * LANES).store(weights)
        return floats, Prefetcher(
            block, [panel.first for panel in packed], layout.panel_bytes, 2 * layout.bits + 2
        )

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        b, from_floats = block.b, super().multiplier(block, column)
        packed = self.packed_panels(block, column)

        def multiply(top: Index, height: int) -> None:
            if height > block.tile.short:
                return from_floats(top, height)
            rows = [self.staging(block, top, row) for row in range(height)]
            accumulators = [[b.variable(b.constant(0, F32, LANES)) for _ in packed] for _ in rows]
            for k, vectors in self._rows(block, packed):
                for row, row_accumulators in zip(rows, accumulators, strict=True):
                    for total, weights in zip(row_accumulators, vectors, strict=True):
                        total.value = fma(row[k].splat(), weights, total.value)
            return block.store(top, accumulators)

        return multiply


def _stretches(block: Block, length: int, size: int) -> Iterator[tuple[Index, int]]:
    """Loop over whole stretches of a range and then the rest, giving each start and length."""
    for start in block.b.range(0, length - length % size, size):
        yield start, size
    if length % size:
        yield length - length % size, length % size


def _dequantized(fields: Vec, zero_points: Vec, scales: Vec) -> Vec:
    return (fields.cast(zero_points.dtype) - zero_points).cast(F32) * scales
