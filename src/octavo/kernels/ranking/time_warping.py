"""The table of dynamic time warping."""

from __future__ import annotations

import math
from dataclasses import dataclass

from octavo.graph.dims import Index
from octavo.jit.builder import Builder
from octavo.jit.values import F32, I8
from octavo.kernels.access import Access
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job, Regions


@dataclass(frozen=True)
class WarpingMoves(LineKernel):
    """Writes where the cheapest path to each cell comes from: 0 for the diagonal, 1 for above and
    2 for the left. Only one row of totals is kept."""

    height: Index
    width: Index
    costs: Access
    moves: Access

    def lines(self) -> tuple[Index, ...]:
        return (1,)

    def line_cycles(self) -> Index:
        return 10 * self.height * self.width

    def regions(self) -> Regions:
        return {"totals": (F32, self.width)}

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        totals, never = job.scratch["totals"], b.constant(math.inf, F32)
        totals.fill(never, self.width)
        for row in b.range(self.height):
            diagonal, before = (
                b.variable(b.index(row).equals(0).select(0, never)),
                b.variable(never),
            )
            for column in b.range(self.width):
                both, above, left = diagonal.value, totals[column], before.value
                by_both, by_above = (both < above) & (both < left), (above < both) & (above < left)
                min_cost = by_both.select(both, by_above.select(above, left))
                totals[column] = before.value = self.costs.at(row, column)[0] + min_cost
                diagonal.value = above
                self.moves.at(row, column)[0] = 2 - 2 * by_both.cast(I8) - by_above.cast(I8)
