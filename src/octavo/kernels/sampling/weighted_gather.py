"""Sums of gathered elements, each with a weight: every kind of interpolation."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import Index, ceil_div
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant, max_size, min_size
from octavo.jit.values import I64, LANES, Vec, join
from octavo.kernels.access import Access, load_span, store_span
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job

# A line has about this many outputs, which hides the divisions that find it.
_LINE_ELEMENTS = 1024
_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class WeightedGather(LineKernel):
    """The axes are `outer`, `rows`, and `length`, along which vectors run.

    `places` and `weights` have a last stride for the taps. A place counts `step` elements of the
    source. If the tables do not change along the length, a tap is one load of a whole vector, and
    otherwise a load for each lane.
    """

    outer: tuple[Index, ...]
    rows: Index
    length: Index
    taps: Index
    step: Index
    source: Access
    places: Access
    weights: Access
    output: Access

    def _rows_per_line(self) -> Index:
        return max_size(1, _LINE_ELEMENTS // max_size(1, self.length))

    def lines(self) -> tuple[Index, ...]:
        return *self.outer, ceil_div(self.rows, self._rows_per_line())

    def line_cycles(self) -> Index:
        return self._rows_per_line() * self.length * (self.taps + 1) // 2

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        *outer, group = line
        first, stride = group * self._rows_per_line(), self.output.strides[-1]
        is_short = isinstance(self.length, int) and self.length < 2 * LANES
        # With two vectors, more sums are in flight and the tables are read half as often.
        lanes = 2 * LANES if self._is_uniform() and not is_short else LANES
        unrolled = isinstance(self.taps, int) and self.taps <= _UNROLLED_TAPS and self._is_uniform()
        for row in b.range(first, min_size(first + self._rows_per_line(), self.rows)):
            at = [*outer, row]
            for span in b.spans(self.length, lanes=lanes):
                total = b.variable(b.constant(0, self.output.dtype, lanes))
                for tap in range(self.taps) if unrolled else b.range(self.taps):  # type: ignore[call-overload]
                    weight = load_span(self.weights.at(*at, 0, tap), self.weights.strides[-2], span)
                    term = self._read(at, tap, span).cast(weight.dtype) * weight
                    total.value += weight.equals(0).select(0, term)
                store_span(self.output.at(*at), stride, span, total.value)

    def _is_uniform(self) -> bool:
        return is_constant(self.places.strides[-2], 0)

    def _read(self, at: list[Index], tap: Index, span: Span) -> Vec:
        def start(position: Index) -> Vec:
            return self.places.at(*at, position, tap)[0].cast(I64) * self.step

        if self._is_uniform():
            return load_span(self.source.at(*at) + start(0), self.source.strides[-1], span)
        # Lanes past the end repeat the last one.
        lanes = (i if span.count is None else min_size(i, span.count - 1) for i in range(LANES))
        positions = (span.start + lane for lane in lanes)
        return join([self.source.at(*at, position)[start(position)] for position in positions])
