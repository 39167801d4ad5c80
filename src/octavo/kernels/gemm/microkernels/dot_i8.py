"""Exact 8-bit GEMM on targets that have a dot product instruction, such as VNNI's or Arm's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from octavo.dtypes.elements import Element
from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, LANES, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.byte_panels import STRETCH
from octavo.kernels.gemm.microkernel import (
    Accumulators,
    Block,
    DirectMultiplier,
    Prefetcher,
    Problem,
    accumulate,
    quad_at,
)
from octavo.kernels.gemm.microkernels.int8 import Int8Microkernel, retyped


@dataclass(frozen=True)
class DotMicrokernel(Int8Microkernel):
    is_indirect = True

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return target.has_dot and super().supports(target, problem)

    @classmethod
    def activations(cls, target: Target) -> Element:
        return target.dot_input

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        as_they_are = self.dtype == target.dot_input and not self.weight_zero_points
        return as_they_are and is_constant(piece_length % 4, 0)

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        b, wanted = block.b, block.b.target.dot_input
        if self.weight_zero_points:  # Otherwise what follows a row meets only weights of zero.
            for row in b.range(height, nonempty=True):
                self.complete_row(block, top, row)
        if self.dtype != wanted:
            # This may run a stretch into the next tile, which is not gathered yet.
            first, lanes = self.staging(block, top, 0), 2 * STRETCH
            for k in b.range(0, height * self.row_bytes(block.k), lanes):
                (first.view(wanted) + k).store(retyped((first + k).load(lanes), wanted))
        if self.is_shifted(wanted):
            for row in b.range(height if self.has_row_zero_points() else 1, nonempty=True):
                zero_point = retyped(self.row_zero_point(block, top + row), wanted)
                block.scratch["factors"][top + row] = -zero_point.cast(I32)

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        wanted, (panels, prefetcher) = block.b.target.dot_input, self.panels(block, column)

        def multiply(top: Index, height: int) -> None:
            shifted, is_whole = self.is_shifted(wanted), height == block.tile.height
            accumulators = self.corrections(block, column, top, height, shifted=shifted)
            quads = block.b.target.dots_unrolled if is_whole else 1
            length = block.piece_length
            whole = length - length % (4 * quads) if quads > 1 else length
            for start, rows in block.pieces(top, height, wanted):
                weights = [panel + start * LANES for panel in panels]
                _add_products(rows, weights, (0, whole, quads), accumulators, prefetcher)
                if quads > 1:
                    _add_products(rows, weights, (whole, length, 1), accumulators, prefetcher)
            block.store(top, accumulators)

        return multiply

    def keeps_in_registers(self) -> bool:
        return not self.has_row_zero_points()

    def direct_multiplier(self, block: Block, column: Index) -> DirectMultiplier:
        b, wanted, panels = block.b, block.b.target.dot_input, self.panels(block, column)[0]
        symmetric = replace(self, weight_zero_points=None)
        (firsts,) = symmetric.corrections(block, column, 0, 1, shifted=self.is_shifted(wanted))
        points = list(map(self.weight_zero_point, block.panel_numbers(column)))

        def start(row: Index, first: Vec, point: Vec | None) -> Variable:
            return b.variable(
                first if point is None else first - point * block.scratch["row_sums"][row]
            )

        def multiply(rows: Access, numbers: Sequence[Index]) -> Accumulators:
            terms = [(first.value, point) for first, point in zip(firsts, points, strict=True)]
            accumulators = [[start(row, *term) for term in terms] for row in numbers]
            activations = [rows.at(row).view(wanted) for row in numbers]
            _add_products(activations, panels, (0, block.k, 1), accumulators, None)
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
        _add_products([row], panels, (0, k, 1), [accumulators], prefetcher)


def _add_products(
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    loop: tuple[Index, Index, int],
    accumulators: Accumulators,
    prefetcher: Prefetcher | None,
) -> None:
    """`loop` is where to start and stop along K, and how many quads to take in a turn."""
    b, (start, stop, quads) = rows[0].b, loop

    def weights(i: Index) -> list[Vec]:
        return [(panel + i * LANES).load(4 * LANES) for panel in panels]

    prefetch = prefetcher.stepper(len(rows), quads) if prefetcher else lambda: None
    for first in b.range(start, stop, 4 * quads):
        prefetch()
        steps = (first + 4 * quad for quad in range(quads))
        accumulate(steps, accumulators, weights, lambda i, r: quad_at(rows[r] + i), b.target.dot)
