"""Exact 8-bit GEMM on operands that are widened to 16-bit words, less their zero points.

At best it has half the speed of `acc16`, but it does not scan the activations first. So it is the
quicker one where there is little work to spread that scan over, and for images, which use their
whole range.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I16, I32, LANES, Index, Vec
from octavo.kernels.gemm.layouts.byte_panels import BytePanels
from octavo.kernels.gemm.microkernel import Block, Problem, Tile, accumulate
from octavo.kernels.gemm.microkernels.int8 import Int8Microkernel
from octavo.runtime.kernel import Regions


@dataclass(frozen=True)
class WidenedMicrokernel(Int8Microkernel):
    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        """It suits a large M with a short K, a small N, or an image's colours as channels."""
        colours = problem.image_channels is not None and problem.image_channels <= 4
        suits = (colours or problem.n <= 32 or problem.k <= 24) and problem.m >= 32
        return suits and target.has_pair_products and super().supports(target, problem)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        return one_panel_tile(target)

    @classmethod
    def gemv_tile(cls) -> None:
        return None

    def compiled_n(self, n: Index) -> Index:
        return n if _ends_in_half_panel(n) else super().compiled_n(n)

    def row_bytes(self, k: Index) -> Index:
        return 2 * _pitch(k)

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {"gathered": (self.dtype, rows * _pitch(k)), **word_regions(rows, k)}

    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        gathered = block.scratch["gathered"] + (top + row) * _pitch(block.k)
        return block.row_in_place(top + row) or gathered

    def only_reads(self, k: Index) -> bool:
        return is_constant(k % 8, 0)

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        widen_rows(self, block, top, height)

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        widen_panel(self, block, column)

        def multiply(top: Index, height: int) -> None:
            for half in block.b.either(_is_half(block, column)):
                multiply_words(block, top, height, LANES // 2 if half else LANES)

        return multiply


def one_panel_tile(target: Target) -> Tile:
    """A product and its sum are two instructions here, so one panel already hides the loads."""
    return Tile(height=min(8, target.registers * 3 // 4), vectors=1)


def _pitch(k: Index) -> Index:
    return ceil_div(k, LANES) * LANES


def word_regions(rows: Index, k: Index) -> Regions:
    return {"words": (I16, rows * _pitch(k)), "panel": (I16, _pitch(k) * LANES)}


def widen_rows(microkernel: Int8Microkernel, block: Block, top: Index, height: Index) -> None:
    """Write a tile as int16 `[16 activations][row][16]`. Within a quad the even activations come
    first, to meet the low bytes of the weights' words."""
    b, words = block.b, block.scratch["words"] + top * _pitch(block.k)
    evens_first = [lane & -4 | (0, 2, 1, 3)[lane & 3] for lane in range(LANES)]
    shared, per_row = (
        microkernel.row_zero_point(block, 0).cast(I16).splat(),
        microkernel.has_row_zero_points(),
    )
    for row in b.range(height, nonempty=True):
        zero_point = microkernel.row_zero_point(block, top + row).cast(I16) if per_row else shared
        first = microkernel.staging(block, top, row)
        for span in b.spans(block.k, unrolled=True):
            x = (first + span.start).load(LANES, span.count if block.in_place else None)
            x = x.cast(I16) - zero_point
            if span.count is not None:
                x = b.first_lanes(span.count).select(x, 0)
            (words + (span.start * block.tile.height + row * LANES)).store(x.shuffle(evens_first))


def widen_panel(microkernel: Int8Microkernel, block: Block, column: Index) -> None:
    b, ((panel,), _) = block.b, microkernel.panels(block, column)
    points = b.constant(0, I16, 2 * LANES)
    if given := microkernel.weight_zero_points:
        lanes = 1 if is_constant(given.strides[-1], 0) else LANES
        points = ((given.at(column).load(lanes) & 0xFFFF) * 0x10001).splat().view(I16)
    for quad in b.range(BytePanels(block.k, block.n).quads):
        pairs = (panel + quad * 4 * LANES).view(I16).load(2 * LANES)
        for half, weights in enumerate((pairs << 8 >> 8, pairs >> 8)):
            (block.scratch["panel"] + (2 * quad + half) * 2 * LANES).store(weights - points)


def multiply_words(
    block: Block,
    top: Index,
    height: int,
    lanes: int,
    each_turn: Callable[[Index], None] = lambda _: None,
) -> None:
    """Multiply a widened tile by the first `lanes` columns of the widened panel."""
    b, rows = block.b, block.scratch["words"] + top * _pitch(block.k)
    k = block.k if is_constant(block.k % 4, 0) else ceil_div(block.k, 4) * 4
    accumulators = [[b.variable(b.constant(0, I32, lanes))] for _ in range(height)]
    add_word_products(
        b, accumulators, rows, block.tile.height, [block.scratch["panel"]], k, each_turn
    )
    block.store(top, accumulators)


def _ends_in_half_panel(n: Index) -> bool:
    return isinstance(n, int) and 0 < n % LANES <= LANES // 2


def _is_half(block: Block, column: Index) -> Vec | bool:
    """Whether only the first half of a panel is in use, where that is worth its own code."""
    if not isinstance(block.n, int) or not _ends_in_half_panel(block.n):
        return False
    return block.n < LANES or block.b.index(column) > block.n - LANES


def add_word_products(
    b: Builder,
    accumulators: list[list[Variable]],
    activations: Pointer,
    rows: int,
    panels: Sequence[Pointer],
    k: Index,
    each_turn: Callable[[Index], None] = lambda _: None,
    group: int = LANES,
) -> None:
    """Multiply int16 activations, `[group of K][row][group]`, by panels of int16 weights,
    `[pair][16][2]`."""
    lanes = accumulators[0][0].value.lanes
    for span in b.spans(k, lanes=group):
        w, x = [panel + span.start * LANES for panel in panels], activations + span.start * rows
        each_turn(span.start)
        pairs = ceil_div(span.used, 2)
        unrolled = len(accumulators) > 4 and group == LANES
        accumulate(
            range(pairs) if isinstance(pairs, int) and unrolled else b.range(pairs),
            accumulators,
            lambda pair: [(panel + pair * 2 * LANES).load(2 * lanes) for panel in w],
            lambda pair, row: (x + row * group).view(I32)[pair].splat(lanes).view(I16),
            b.target.add_pair_sums,
        )
