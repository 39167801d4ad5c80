"""Cumulative sums and products along an axis."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import Index, ceil_div
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import min_size
from octavo.jit.values import LANES
from octavo.kernels.access import Access
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job

# With several vectors side by side, a step uses whole cache lines and waits for no other.
_COLUMNS = 2 * LANES


@dataclass(frozen=True)
class CumulativeSum(LineKernel):
    """The axes are `outer` and then `length`. An `exclusive` sum leaves out its own element.

    Vectors run `across` the last outer axis if that is contiguous.
    """

    outer: tuple[Index, ...]
    length: Index
    source: Access
    output: Access
    exclusive: bool
    multiplies: bool
    across: bool

    def lines(self) -> tuple[Index, ...]:
        return (*self.outer[:-1], ceil_div(self.outer[-1], _COLUMNS)) if self.across else self.outer

    def line_cycles(self) -> Index:
        return (8 if self.across else 3) * self.length + 8

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        if not self.across:
            self._accumulate(b, line, Span(0, 1, None))
            return
        first, columns = line[-1] * _COLUMNS, self.outer[-1]
        stop = min_size(first + _COLUMNS, columns)
        for span in b.spans(stop, first, total=columns, lanes=_COLUMNS):
            self._accumulate(b, (*line[:-1], span.start), span)

    def _accumulate(self, b: Builder, line: tuple[Index, ...], span: Span) -> None:
        # Only a negative zero leaves every first element as it is.
        identity = 1 if self.multiplies else 0.0 if self.exclusive else -0.0
        total = b.variable(b.constant(identity, self.output.dtype, span.lanes))
        source, output = self.source.within(line), self.output.within(line)
        for i in b.range(self.length):
            before, x = total.value, source.at(i).load(span.lanes, span.count)
            total.value = before * x if self.multiplies else before + x
            output.at(i).store(before if self.exclusive else total.value, span.count)
