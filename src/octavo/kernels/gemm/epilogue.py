"""The epilogue: any elementwise expression, applied to accumulators on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo.graph.dims import ceil_div
from octavo.graph.expression import Expr
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES, U8, Index, Vec, join
from octavo.kernels.access import Access, StagedPointer, emitted, load_span, store_span
from octavo.kernels.elementwise.expressions import Evaluator
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.kernels.elementwise.tables import table_reader


@dataclass(frozen=True)
class Epilogue:
    """Operand 0 is the accumulator and `inputs` are the rest. The axes are any number of
    leading ones, then rows, then columns. With a `table` of 256, each byte becomes its entry."""

    expression: Expr
    inputs: tuple[Access, ...]
    output: Access
    observed_range: StagedPointer | None = None
    table: StagedPointer | None = None


class Line(NamedTuple):
    """A cache line that an epilogue will touch, and the bytes from it to that of the next row."""

    first: Pointer
    row_stride: Index
    is_written: bool


class EpilogueEmitter:
    """Emits an epilogue, computing each part no more often than it changes.

    An expression is one long chain of dependent instructions, so several rows, or one long span, go
    through it as one wide vector, which gives the processor independent chains to overlap.
    """

    def __init__(self, b: Builder, epilogue: Epilogue, lanes: int = 0) -> None:
        self._b, self._epilogue = b, epilogue
        self.lanes = lanes or LANES * (4 if b.target.registers >= 32 else 2)
        self._evaluator = Evaluator(b, epilogue.expression, self.lanes)
        self._observer = RangeObserver(b, epilogue.observed_range)
        self._inputs = {i: epilogue.inputs[i - 1] for i in self._evaluator.operands if i}

    def finish(
        self,
        leading: list[Index],
        count: Index,
        span: Span,
        result: Callable[[Vec], tuple[Index, Vec]],
    ) -> None:
        """Finish a span of columns in `count` rows, which must be at least one. `result` gives each
        one's row and accumulators."""
        self.finish_groups(leading, count, span, lambda group: map(result, group))

    def finish_groups(
        self,
        leading: list[Index],
        count: Index,
        span: Span,
        results_of: Callable[[list[Vec]], Iterable[tuple[Index, Vec]]],
    ) -> None:
        """Like `finish`, but `results_of` gets at once all the rows that make up `lanes`."""
        b, evaluator, output = self._b, self._evaluator, self._epilogue.output
        together = self.lanes // span.lanes
        moving = {i: x for i, x in self._inputs.items() if not is_constant(x.strides[-2], 0)}
        fixed = {
            i: join([load_span(x.at(*leading), x.strides[-1], span)] * together)
            for i, x in self._inputs.items()
            if i not in moving
        }
        known, table = evaluator.advance({}, fixed), self._epilogue.table
        look_up = None if table is None else table_reader(emitted(table))
        for top in b.range(0, count, together, nonempty=True):
            # Past the end, the last row is finished again.
            others = (b.index(top + i).at_most(count - 1) for i in range(1, together))
            group, accumulators = zip(*results_of([b.index(top), *others]), strict=True)
            loaded = {
                i: join([load_span(x.at(*leading, row), x.strides[-1], span) for row in group])
                for i, x in moving.items()
            }
            results = evaluator.advance(known, {0: join(accumulators), **loaded})[evaluator.root]
            results = look_up(results.view(U8)).view(output.dtype) if look_up else results
            parts = [results[i : i + span.lanes] for i in range(0, self.lanes, span.lanes)]
            for row, part in zip(group, parts, strict=True):
                self._observer.include(part, span)
                store_span(output.at(*leading, row), 1, span, part)

    def starts_line(self, column: Index) -> Vec:
        """Whether these columns are the first to touch their cache lines, if rows start on one."""
        return (self._b.index(column) * self._epilogue.output.dtype.itemsize & 63).equals(0)

    def lines(self, leading: list[Index], row: Index, column: Index, width: int) -> Iterator[Line]:
        """Yield what `width` results will read and write, for prefetching. Another core often holds
        those lines, and waiting for them one by one would take longer than the arithmetic."""
        output = self._epilogue.output
        for x in (*self._inputs.values(), output):
            moves = not is_constant(x.strides[-2], 0) and is_constant(x.strides[-1], 1)
            if moves or x is output:
                first, size = x.at(*leading, row, column), x.dtype.itemsize
                for offset in range(0, width, 64 // size):
                    yield Line(first + offset, x.strides[-2] * size, x is output)

    def prefetch(self, leading: list[Index], row: Index, column: Index, width: int = LANES) -> None:
        for line in self.lines(leading, row, column, width):
            line.first.prefetch(to_write=line.is_written)

    def close(self) -> None:
        self._observer.publish()


def lanes_in_registers(target: Target) -> int:
    """How many accumulators to take straight through an epilogue. They are enough to hide the
    products' latency, and a power of two, since LLVM is clumsy with any other length."""
    return LANES * (8 if target.registers >= 32 else 4)


def span_widths(target: Target, columns: int) -> tuple[int, ...]:
    """Return the widest span that suits `lanes_in_registers`, and any narrower one for the rest."""
    panels = ceil_div(columns, LANES)
    widest = next(x for x in (4, 2, 1) if x <= panels and x * LANES < lanes_in_registers(target))
    return tuple(LANES * x for x in dict.fromkeys((widest, math.gcd(panels, widest))))


def spans_of_widths(
    b: Builder, widths: Sequence[int], start: Index, stop: Index, total: Index
) -> Iterator[Span]:
    """Cover a range of `total` columns with spans of each of the `span_widths` in turn."""
    for width in widths[:-1]:
        whole = stop - stop % width
        yield from (Span(column, width, None) for column in b.range(start, whole, width))
        start = whole
    yield from b.spans(stop, start, total=total, lanes=widths[-1])
