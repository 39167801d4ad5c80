"""float32 GEMM. Each result is one chain of fused multiply-adds in the order of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo.jit.math import fma
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, LANES, Index, Vec
from octavo.kernels.gemm.layouts.float_panels import FloatPanels
from octavo.kernels.gemm.microkernel import (
    Accumulators,
    Block,
    Microkernel,
    Prefetcher,
    Problem,
    Tile,
    accumulate,
)
from octavo.runtime.kernel import Regions


def multiply_add(total: Vec, x: Vec, w: Vec) -> Vec:
    return fma(x, w, total)


@dataclass(frozen=True)
class FloatMicrokernel(Microkernel):
    accumulator = F32
    layout = FloatPanels

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return problem.activations == F32 and problem.blocks is None

    def row_bytes(self, k: Index) -> Index:
        # An odd number of cache lines, so that a tile's rows do not compete for the same sets.
        return (k // 32 * 2 + 3) * 64

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {"rows": (F32, rows * self.row_bytes(k) // 4)}

    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        pitch = self.row_bytes(block.k) // 4
        return block.scratch["rows"] + top * pitch + row * pitch

    def padding(self, block: Block) -> Vec:
        return block.b.constant(0, F32)

    def panels(self, block: Block, column: Index) -> tuple[list[Pointer], Prefetcher]:
        size = FloatPanels(block.k, block.n).panel_bytes
        panels = [self.weights.at() + number * size for number in block.panel_numbers(column)]
        return [p.view(F32) for p in panels], Prefetcher(block, panels, size, 64)

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        b = block.b
        panels, prefetcher = self.panels(block, column)

        def multiply(top: Index, height: int) -> None:
            rows = [self.staging(block, top, row) for row in range(height)]
            accumulators = [[b.variable(b.constant(0, F32, LANES)) for _ in panels] for _ in rows]
            _add_products(rows, panels, block.k, accumulators, prefetcher)
            block.store(top, accumulators)

        return multiply

    @classmethod
    def gemv(
        cls,
        row: Pointer,
        panels: Sequence[Pointer],
        k: Index,
        accumulators: Sequence[Variable],
        prefetcher: Prefetcher | None = None,
    ) -> None:
        _add_products([row], panels, k, [accumulators], prefetcher)


def _add_products(
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    k: Index,
    accumulators: Accumulators,
    prefetcher: Prefetcher | None,
) -> None:
    prefetch = prefetcher.stepper(len(rows)) if prefetcher else lambda: None

    def weights(i: Index) -> list[Vec]:
        prefetch()
        return [(panel + i * LANES).load(LANES) for panel in panels]

    steps = rows[0].b.range(k)
    accumulate(steps, accumulators, weights, lambda i, row: rows[row][i].splat(), multiply_add)
