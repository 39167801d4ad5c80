"""Blocked 4-bit and 8-bit weights, accumulated in 16 bits, which a segment cannot overflow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I16, I32, LANES, Index, Vec
from octavo.kernels.gemm.microkernel import Accumulators, Block, Problem, Tile
from octavo.kernels.gemm.microkernels.avx2.widened import one_panel_tile
from octavo.kernels.gemm.microkernels.q4 import Q4Microkernel, Q4Multiplier


@dataclass(frozen=True)
class Q4PairsMicrokernel(Q4Microkernel):
    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return target.has_pair_products and super().supports(target, problem)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        return one_panel_tile(target)

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        return _PairsMultiplier(self, block, column).multiply


class _PairsMultiplier(Q4Multiplier):
    def first_value(self, term: Callable[[], Vec]) -> Vec:
        return self.block.b.constant(0, I32, LANES)

    def last_value(self, accumulator: Vec, term: Callable[[], Vec]) -> Vec:
        return accumulator + term()

    def add_segment(
        self, accumulators: Accumulators, activations: Pointer, first: Index, plane: int
    ) -> None:
        b, is_whole = self.block.b, len(accumulators) == self.block.tile.height
        zeros, ones = (b.constant(value, I16, 2 * LANES) for value in range(2))
        narrow = [[b.variable(zeros) for _ in row] for row in accumulators]
        add = b.target.add_pair_products
        self.add_products(narrow, activations, first, plane, add, unrolled=is_whole)
        for accumulator, part in zip(chain(*accumulators), chain(*narrow), strict=True):
            accumulator.value += b.target.pair_sums(part.value, ones) << 4 * plane
