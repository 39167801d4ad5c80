"""float32 GEMM. Each result is one chain of fused multiply-adds in the order of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from octavo.jit.math import fma
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, LANES, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.float_panels import (
    BFloat16Panels,
    Float16Panels,
    FloatPanels,
    load_row,
)
from octavo.kernels.gemm.microkernel import (
    Accumulators,
    Block,
    DirectMultiplier,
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
    is_indirect = True
    layout: ClassVar[type[FloatPanels]] = FloatPanels

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        stored = problem.narrow_weights or "float32"
        return problem.activations == F32 and not problem.blocks and stored == cls.layout.element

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

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        return True

    def panels(self, block: Block, column: Index) -> tuple[list[Pointer], Prefetcher]:
        size, held = self.layout(block.k, block.n).panel_bytes, self.layout.held
        panels = [self.weights.at() + number * size for number in block.panel_numbers(column)]
        prefetcher = Prefetcher(block, panels, size, LANES * held.itemsize)
        return [panel.view(held) for panel in panels], prefetcher

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        b = block.b
        panels, prefetcher = self.panels(block, column)

        def multiply(top: Index, height: int) -> None:
            accumulators = [
                [b.variable(b.constant(0, F32, LANES)) for _ in panels] for _ in range(height)
            ]
            for start, rows in block.pieces(top, height, F32):
                weights = [panel + start * LANES for panel in panels]
                _add_products(rows, weights, block.piece_length, accumulators, prefetcher)
            block.store(top, accumulators)

        return multiply

    def keeps_in_registers(self) -> bool:
        return True

    def direct_multiplier(self, block: Block, column: Index) -> DirectMultiplier:
        b, panels = block.b, self.panels(block, column)[0]

        def multiply(rows: Access, numbers: Sequence[Index]) -> Accumulators:
            zeros = b.constant(0, F32, LANES)
            accumulators = [[b.variable(zeros) for _ in panels] for _ in numbers]
            _add_products(list(map(rows.at, numbers)), panels, block.k, accumulators, None)
            return accumulators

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


@dataclass(frozen=True)
class Float16Microkernel(FloatMicrokernel):
    """Widens each vector of weights as it loads it, which gives the bits of float32 weights."""

    layout = Float16Panels


@dataclass(frozen=True)
class BFloat16Microkernel(FloatMicrokernel):
    layout = BFloat16Panels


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
        return [load_row(panel, i) for panel in panels]

    steps = rows[0].b.range(k)
    accumulate(steps, accumulators, weights, lambda i, row: rows[row][i].splat(), multiply_add)
