"""Finding numbers among sorted keys."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import Index, ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size
from octavo.jit.values import I64
from octavo.kernels.access import Access
from octavo.kernels.lines import LineKernel
from octavo.runtime.frame import UNKNOWN_CATEGORY
from octavo.runtime.kernel import Job

_LINE_ELEMENTS = 256


@dataclass(frozen=True)
class FindNumbers(LineKernel):
    """A binary search without branches, so that the searches for several elements overlap.

    It writes the position that goes with each element's key, or -1. A NaN key comes last.
    """

    length: Index
    key_count: int
    must_find: bool
    x: Access
    keys: Access
    positions: Access
    output: Access

    def lines(self) -> tuple[Index, ...]:
        return (ceil_div(self.length, _LINE_ELEMENTS),)

    def line_cycles(self) -> Index:
        return _LINE_ELEMENTS * 2 * (self.key_count.bit_length() + 2)

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        first, keys = line[0] * _LINE_ELEMENTS, self.keys.at()
        for i in b.range(first, min_size(first + _LINE_ELEMENTS, self.length)):
            x, slot, left = self.x.at(i)[0], b.index(0), self.key_count
            while half := left // 2:
                is_later = ~(x <= keys[slot + (half - 1)])
                slot, left = slot + (-is_later.cast(I64) & half), left - half
            key = keys[slot]
            found = x.equals(key) | (x.differs(x) & key.differs(key))
            self.output.at(i)[0] = found.select(self.positions.at(slot)[0], -1)
            if self.must_find:
                with b.when(~found, rarely=True):
                    job.fail(x, self.key_count, UNKNOWN_CATEGORY)
