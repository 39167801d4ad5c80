"""What the exact 8-bit microkernels share: their weights, and the algebra of zero points.

Zero points stay out of the inner loop, because

    sum((x - zx) * (w - zw)) = sum(x * w) - zx * sum(w) - zw * sum(x - zx)

and the column sums are packed with the weights. All of it wraps in int32 alike.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from octavo.dtypes.elements import Element
from octavo.graph.dims import round_up
from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I8, I32, I64, LANES, U8, U16, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.byte_panels import STRETCH, BytePanels
from octavo.kernels.gemm.microkernel import Block, Microkernel, Operands, Prefetcher, Problem, Tile
from octavo.runtime.kernel import Regions


@dataclass(frozen=True)
class Int8Microkernel(Microkernel):
    """`dtype` is the activations'. The zero points are as in `Operands`."""

    accumulator = I32
    layout = BytePanels

    dtype: Element
    zero_point: Access | int
    weight_zero_points: Access | None

    @classmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        return problem.activations.itemsize == 1

    @classmethod
    def of(cls, problem: Problem, operands: Operands) -> Self:
        points = operands.zero_point, operands.weight_zero_points
        return cls(operands.weights, problem.activations, *points)

    @classmethod
    def activations(cls, target: Target) -> Element:
        """The type that the multiplying instruction takes activations in."""
        return U8

    def row_bytes(self, k: Index) -> Index:
        return round_up(k, STRETCH)

    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        return {
            "factors": (I32, rows),
            "row_sums": (I32, rows),
            "rows": (U8, rows * self.row_bytes(k) + STRETCH),
        }

    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        pitch = self.row_bytes(block.k)
        return block.scratch["rows"].view(self.dtype) + top * pitch + row * pitch

    def padding(self, block: Block) -> Vec:
        return self.row_zero_point(block, 0)

    def row_zero_point(self, block: Block, row: Index) -> Vec:
        if isinstance(self.zero_point, int):
            return block.b.constant(self.zero_point, self.dtype)
        row = block.first_row + block.b.index(row).at_most(block.rows - 1)
        return self.zero_point.at(row)[0]

    def complete_row(self, block: Block, top: Index, row: Index) -> None:
        """Pad a gathered row with its zero point, and note its sum if the weights need that."""
        b, first, pitch = block.b, self.staging(block, top, row), round_up(block.k, STRETCH)
        zero_point = self.row_zero_point(block, top + row)
        if not is_constant(block.k % STRETCH, 0):
            (first + block.k).fill(zero_point, pitch - block.k)
        if self.weight_zero_points:
            total = b.variable(b.constant(0, I32, LANES))
            for i in b.range(0, pitch, STRETCH):
                pairs = retyped((first + i).load(STRETCH), U8).view(U16)
                total.value += ((pairs & 255) + (pairs >> 8)).cast(I32)
            padding = retyped(zero_point, U8).cast(I64) * pitch
            whole = total.value.reduce(Vec.__add__)
            block.scratch["row_sums"][top + row] = whole - padding.cast(I32)

    def has_row_zero_points(self) -> bool:
        return not (isinstance(self.zero_point, int) or is_constant(self.zero_point.strides[-1], 0))

    def is_shifted(self, wanted: Element) -> bool:
        """Whether the zero point may be other than 0 once the activations have this type."""
        shift = 0 if self.dtype == wanted else 128 if wanted == U8 else -128
        return not isinstance(self.zero_point, int) or self.zero_point + shift != 0

    def panels(self, block: Block, column: Index) -> tuple[list[Pointer], Prefetcher]:
        size = BytePanels(block.k, block.n).panel_bytes
        first = self.weights.at().view(I8)
        panels = [first + number * size for number in block.panel_numbers(column)]
        return panels, Prefetcher(block, panels, size, 64)

    def weight_zero_point(self, panel: Index) -> Vec | None:
        """Return a panel's zero points, as a scalar if they are all one."""
        if not (points := self.weight_zero_points):
            return None
        return points.at(panel * LANES).load(1 if is_constant(points.strides[-1], 0) else LANES)

    def corrections(
        self, block: Block, column: Index, top: Index, height: int, *, shifted: bool
    ) -> list[list[Variable]]:
        """Return a tile of accumulators that start at the zero points' terms."""
        b, scratch = block.b, block.scratch
        sums = (self.weights.at() + BytePanels(block.k, block.n).sums_at).view(I32)
        accumulators: list[list[Variable]] = [[] for _ in range(height)]
        for number in block.panel_numbers(column):
            start, point = b.constant(0, I32, LANES), self.weight_zero_point(number)
            column_sums = (sums + number * LANES).load(LANES) if shifted else start
            for row, row_accumulators in enumerate(accumulators):
                if shifted and (row == 0 or self.has_row_zero_points()):
                    start = column_sums * scratch["factors"][top + row]
                own = start if point is None else start - point * scratch["row_sums"][top + row]
                row_accumulators.append(b.variable(own))
        return accumulators


def retyped(x: Vec, dtype: Element) -> Vec:
    """Move bytes between int8 and uint8 by adding or subtracting 128."""
    return x if x.dtype == dtype else (x.view(U8) ^ 128).view(dtype)
