"""Integer GEMM with 4-bit or 8-bit weights that have a scale for each block of rows."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.math import ROUNDER, fma
from octavo.jit.memory import InMemory, Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I8, I16, I32, LANES, U8, Index, Vec
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanel, NibblePanels
from octavo.kernels.gemm.microkernel import (
    Accumulators,
    Block,
    Microkernel,
    Operands,
    Prefetcher,
    Problem,
    Tile,
    accumulate,
    quad_at,
)
from octavo.runtime.kernel import Regions, unknown

# A block is multiplied in segments of at most this many rows. Sixteen products of 15 and 127 fit
# in 16 bits, and each 16-bit lane takes half of a segment.
_SEGMENT = 32
_SMALLEST = 2.0**-149


def _to_int8(x: Vec) -> Vec:
    if (
        packed := x.b.target.to_bytes(x, x.b.constant(0, I8, x.lanes), fits_int32=False)
    ) is not None:
        return packed.at_least(-127)
    return (x.at_least(-127.0).at_most(127.0) + ROUNDER).view(I32).cast(I8)


@dataclass(frozen=True)
class BlockedMicrokernel(Microkernel):
    """Reads `NibblePanels`. N is left out of `blocks`, so that matrices of any width share code."""

    accumulator = F32

    blocks: NibblePanels

    @classmethod
    def of(cls, problem: Problem, operands: Operands) -> Self:
        assert problem.blocks
        return cls(operands.weights, replace(problem.blocks, columns=0))

    def panel_bytes(self, k: Index) -> Index:
        return self.blocks.panel_bytes

    def packed_panels(self, block: Block, column: Index) -> list[NibblePanel]:
        first, size = self.weights.at(), self.blocks.panel_bytes
        return [NibblePanel(first + i * size, self.blocks) for i in block.panel_numbers(column)]


@dataclass(frozen=True)
class Q4Microkernel(BlockedMicrokernel):
    """Quantizes each block of each row to int8, takes exact integer products, and scales those.

    A packed tile is `[block][row]`, each a block's integers followed by its scale and its negated
    sum. Within eight activations the even ones come first, to meet the weights' low halves.

    The halves of an 8-bit weight are two planes, which meet the same activations in turn.
    """

    row_cost = 50

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return problem.blocks is not None and problem.quantizes_activations

    def for_any_k(self, b: Builder) -> Self:
        return replace(self, blocks=replace(self.blocks, depth=cast(int, unknown(b, self._padded))))

    @property
    def _padded(self) -> int:
        return self.blocks.blocks * self.blocks.block

    @property
    def planes(self) -> int:
        return self.blocks.bits // 4

    def row_bytes(self, k: Index) -> Index:
        return self.blocks.blocks * (self.blocks.block + 8)

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {
            "scales": (F32, self.blocks.blocks + LANES),
            "gathered": (F32, tile.height * self._padded),
            "rows": (I8, rows * self.row_bytes(k)),
            "panels": (U8, tile.vectors * self._padded * self.planes * LANES),
        }

    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        return block.row_in_place(top + row) or block.scratch["gathered"] + row * self._padded

    def only_reads(self, k: Index) -> bool:
        return self._padded == self.blocks.depth

    def padding(self, block: Block) -> Vec:
        return block.b.constant(0, F32)

    def entries(self, block: Block, top: Index) -> Callable[[Index], Pointer]:
        """Return what finds a block of a tile's first row. The other rows' follow it. Call this
        outside the loop over blocks, since LLVM would leave the tile's address inside."""
        tile = block.scratch["rows"] + top * self.row_bytes(block.k)
        return lambda number: tile + number * (block.tile.height * (self.blocks.block + 8))

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        b, layout, scales = block.b, self.blocks, block.scratch["scales"]
        entries = self.entries(block, top)
        # Three short loops overlap far better than one long chain for each block would.
        for row in b.range(height, nonempty=True):
            gathered = self.staging(block, top, row)
            (gathered + layout.depth).fill(self.padding(block), self._padded - layout.depth)
            for number in b.range(layout.blocks):
                scales[number] = self._largest(gathered + number * layout.block)
            for number in b.range(0, layout.blocks, LANES):
                (scales + number).store((scales + number).load(LANES) / 127.0)
            for number in b.range(layout.blocks):
                entry = entries(number) + row * (layout.block + 8)
                self._quantize(gathered + number * layout.block, scales[number], entry)

    def _largest(self, inputs: Pointer) -> Vec:
        """Magnitudes order as their bits do, and that way NaN is the largest."""
        size, lanes = self.blocks.block, min(self.blocks.block, 2 * LANES)
        largest = inputs.b.variable(inputs.b.constant(0, I32, lanes))
        for k in inputs.b.range(0, size, lanes):
            sizes = abs((inputs + k).load(lanes)).view(I32)
            largest.value = sizes if size == lanes else largest.value.at_least(sizes)
        return largest.value.reduce(Vec.at_least).view(F32)

    def _quantize(self, inputs: Pointer, scale: Vec, entry: Pointer) -> None:
        b, size, lanes = inputs.b, self.blocks.block, min(self.blocks.block, 2 * LANES)
        evens_first = [lane & -8 | (lane & 3) << 1 | lane >> 2 & 1 for lane in range(lanes)]
        divisor = scale.splat(lanes).at_least(_SMALLEST)
        total = b.variable(b.constant(0, I16 if size <= 256 else I32, lanes // 2))
        for k in b.range(0, size, lanes):
            whole = _to_int8((inputs + k).load(lanes) / divisor)
            pairs = whole.view(I16)
            total.value += ((pairs >> 8) + (pairs << 8 >> 8)).cast(total.value.dtype)
            (entry + k).store(whole.shuffle(evens_first) if self.planes == 1 else whole)
        middle = 1 if self.blocks.shifted else 2 ** (self.blocks.bits - 1)
        (entry + size).view(F32)[0] = scale
        (entry + size).view(I32)[1] = total.value.reduce(Vec.__add__).cast(I32) * -middle


class Q4Multiplier(ABC):
    """Multiplies tiles by some panels, which it first unpacks if there are many rows."""

    def __init__(self, microkernel: Q4Microkernel, block: Block, column: Index) -> None:
        self._microkernel, self.block, layout = microkernel, block, microkernel.blocks
        self._segment = min(layout.block, _SEGMENT)
        self._panels = microkernel.packed_panels(block, column)
        firsts = [panel.first for panel in self._panels]
        self._whole = layout.bits == 8 and self.takes_whole_bytes()
        self._planes = 1 if self._whole else microkernel.planes
        # A step is eight rows of one plane.
        steps, step_bytes = (
            self._segment // 8,
            ceil_div(8 * layout.block_bytes, layout.block * self._planes),
        )
        prefetcher = Prefetcher(block, firsts, layout.panel_bytes, step_bytes)
        self._prefetch = {x: prefetcher.stepper(x, steps, alone=True) for x in block.tile.heights}
        # Whether the tile that is being emitted reads the weights as they are packed.
        self._is_packed = True
        b, k = block.b, layout.blocks * layout.block
        size = k * self._planes * LANES
        self._unpacked = [block.scratch["panels"] + i * size for i in range(len(firsts))]
        with b.when(b.index(block.rows) > self.few_rows()):
            self.unpack(k)

    def few_rows(self) -> int:
        """Up to this many rows, tiles unpack the weights as they go. Memory sets their pace, and it
        would stand idle while a panel was unpacked. A whole tile lacks the registers for that on
        most targets."""
        tile = self.block.tile
        if self.block.b.target.registers >= 32:
            return 4 * tile.height
        return max(tile.heights[:-1], default=tile.height)

    def unpack(self, k: int) -> None:
        """Write the panels' weights as bytes, in the order that taller tiles read them."""
        for i in self.block.b.range(0, 0 if self._whole else k, 8 // self._planes):
            for panel, result in zip(self._panels, self._unpacked, strict=True):
                for half, weights in enumerate(panel.halves(i)):
                    (result + (i * self._planes + 4 * half) * LANES).store(weights)

    def takes_whole_bytes(self) -> bool:
        """Whether 8-bit weights are multiplied as they are packed, rather than as two planes."""
        return False

    @abstractmethod
    def first_value(self, term: Callable[[], Vec]) -> Vec:
        """Return what a block's accumulators start at. `term` gives the zero points' term, which
        either this or `last_value` must add."""

    @abstractmethod
    def last_value(self, accumulator: Vec, term: Callable[[], Vec]) -> Vec:
        """Return a block's exact sum."""

    def as_float(self, exact: Vec) -> Vec:
        return exact.cast(F32)

    @abstractmethod
    def add_segment(
        self, accumulators: Accumulators, activations: Pointer, first: Index, plane: int
    ) -> None:
        """Add a tile's integer products over the segment that starts at row `first`."""

    def multiply(self, top: Index, height: int) -> None:
        block, few = self.block, self.few_rows()
        is_whole = height == block.tile.height > 1
        packed = not is_whole or (few >= height and block.b.index(block.rows) <= few)
        for self._is_packed in block.b.either(packed):
            self._multiply(top, height)

    def _multiply(self, top: Index, height: int) -> None:
        block, b, layout, panels = self.block, self.block.b, self._microkernel.blocks, self._panels
        places = list(itertools.product(range(height), range(len(panels))))
        first = block.accumulators(top)
        # The float sums stay in registers if those have room beside the integer ones.
        in_registers, zeros = (
            2 * len(places) <= b.target.registers * 3 // 4,
            b.constant(0, F32, LANES),
        )
        homes = {(r, i): first + (r * block.tile.width + i * LANES) for r, i in places}
        sums = {
            at: b.variable(zeros) if in_registers else InMemory(homes[at], zeros) for at in places
        }
        entries = self._microkernel.entries(block, top)
        for number in b.range(layout.blocks):
            entry = entries(number)
            tails = [entry + (row * (layout.block + 8) + layout.block) for row in range(height)]
            terms = [[partial(self._term, tail, p, number) for p in panels] for tail in tails]
            accumulators = [[b.variable(self.first_value(term)) for term in row] for row in terms]
            for start in b.range(0, layout.block, self._segment):
                for plane in range(self._planes):
                    self.add_segment(
                        accumulators, entry + start, number * layout.block + start, plane
                    )
            scales = [panel.scales(number) for panel in panels]
            for (row, i), total in sums.items():
                exact = self.last_value(accumulators[row][i].value, terms[row][i])
                factor = tails[row].view(F32)[0] * scales[i]
                total.value = fma(self.as_float(exact), factor, total.value)
        for at in places if in_registers else ():
            homes[at].store(sums[at].value)

    def add_products(
        self,
        accumulators: Accumulators,
        activations: Pointer,
        first: Index,
        plane: int,
        add: Callable[[Vec, Vec, Vec], Vec],
        *,
        unrolled: bool = False,
    ) -> None:
        """Go through a segment with `add`, which takes an accumulator, weights and activations."""
        height, pitch = len(accumulators), self._microkernel.blocks.block + 8
        later = (range if unrolled or self._is_packed else self.block.b.range)(4, self._segment, 4)
        self._prefetch[height]()
        # The first step stands apart, so that nothing is added to zero.
        accumulate(
            itertools.chain([0], later),
            accumulators,
            lambda i: self._weights(first, i, plane),
            lambda i, row: quad_at(activations + i + row * pitch),
            lambda total, x, w: add(total, w, x),
        )

    def _term(self, tail: Pointer, panel: NibblePanel, number: Index) -> Vec:
        """Return what the weights' zero points add to a row in one block."""
        negated_sum, shifted = tail.view(I32)[1].splat(), self._microkernel.blocks.shifted
        return negated_sum * panel.zero_points(number) if shifted else negated_sum

    def _weights(self, first: Index, i: Index, plane: int) -> list[Vec]:
        if self._whole:
            return [panel.word(first + i) for panel in self._panels]
        if not self._is_packed:
            quad = ((first + i) * self._planes + 4 * plane) * LANES
            return [(panel + quad).load(4 * LANES) for panel in self._unpacked]
        assert isinstance(i, int)
        word, half = (i, plane) if self._planes > 1 else (i & -8, i >> 2 & 1)
        return [panel.halves(first + word)[half] for panel in self._panels]


@dataclass(frozen=True)
class Q4DotMicrokernel(Q4Microkernel):
    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return target.has_dot and super().supports(target, problem)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        """With many registers, half of the tile's share goes to its float sums."""
        tile = super().tile(target, n)
        return Tile(height=6, vectors=2) if target.registers >= 32 and tile.vectors > 1 else tile

    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        return DotMultiplier(self, block, column).multiply


class DotMultiplier(Q4Multiplier):
    """A dot product adds the zero points' terms for free, if its accumulators start from them."""

    def takes_whole_bytes(self) -> bool:
        return self.block.b.target.dot_input == U8

    @property
    def _is_biased(self) -> bool:
        """Whether sums start at the bits of `ROUNDER`, so that a subtraction converts them. That is
        exact below 2**22."""
        fits = self._microkernel.blocks.block * 127 * 255 < 2**22
        return fits and self.block.b.target.converts_slowly

    def first_value(self, term: Callable[[], Vec]) -> Vec:
        bias = self.block.b.constant(ROUNDER, F32, LANES).view(I32)
        return term() + bias if self._is_biased else term()

    def as_float(self, exact: Vec) -> Vec:
        return exact.view(F32) - ROUNDER if self._is_biased else exact.cast(F32)

    def last_value(self, accumulator: Vec, term: Callable[[], Vec]) -> Vec:
        return accumulator

    def add_segment(
        self, accumulators: Accumulators, activations: Pointer, first: Index, plane: int
    ) -> None:
        b, height = self.block.b, len(accumulators)
        unrolled = height > 2 and (self._is_packed or b.target.unrolls_segments)

        def dot(total: Vec, w: Vec, x: Vec) -> Vec:
            """Activations go first, as in other microkernels, unless that place is unsigned."""
            total = b.target.dot(total, *((w, x) if b.target.dot_input == U8 else (x, w)))
            return b.target.pinned(total) if unrolled else total

        if not plane:
            self.add_products(accumulators, activations, first, plane, dot, unrolled=unrolled)
            return
        high = [[b.variable(b.constant(0, I32, LANES)) for _ in row] for row in accumulators]
        self.add_products(high, activations, first, plane, dot)
        for total, part in zip(itertools.chain(*accumulators), itertools.chain(*high), strict=True):
            total.value += part.value << 4
