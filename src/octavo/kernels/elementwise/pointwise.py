"""One expression over broadcast, strided operands: arithmetic, conversions and copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from octavo.graph.dims import ceil_div, product
from octavo.graph.expression import Expr, literal, operands_used, transform
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import (
    Odometer,
    is_at_least,
    is_constant,
    max_size,
    min_size,
    offset,
)
from octavo.jit.memory import Pointer
from octavo.jit.values import LANES, Index, Vec, deinterleave, interleave, join
from octavo.kernels.access import Access, StagedPointer, load_span, store_span
from octavo.kernels.elementwise.expressions import Evaluator, cost
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.kernels.elementwise.reciprocals import suits, without_division
from octavo.runtime.kernel import Job, Kernel

# A task is about this many elements: enough to hide its claim, and few enough to balance threads.
TASK_ELEMENTS = 4096
# Sixteen bytes fill half a register. A short expression has room for twice as many.
WIDE_LANES, _WIDE_COST = 2 * LANES, 12
LINE_BYTES = 64


@dataclass(frozen=True)
class Elementwise(Kernel):
    """The axes are `outer`, then `length`, along which vectors run, then `block`.

    The block is a few short axes that a vector covers whole, as in a pixel shuffle, so that the
    operands' different orders are reconciled in registers. `in_place` allows an input to be the
    output itself.
    """

    outer: tuple[Index, ...]
    length: Index
    block: tuple[int, ...]
    expression: Expr
    inputs: tuple[Access, ...]
    output: Access | None
    observed_range: StagedPointer | None = None
    in_place: bool = field(default=False, kw_only=True)

    def _cost(self) -> int:
        """Estimate the instructions for a vector, without those that its scalars need only once."""
        scalars = self.fixed_from(0)

        def hoisted(expr: Expr) -> Expr:
            leaf = expr.op == "operand" and expr.payload in scalars
            known = expr.arguments and all(x.op == "literal" for x in expr.arguments)
            return literal(0, expr.dtype) if leaf or known else expr

        return cost(transform([self.expression], hoisted)[0])

    def _division(self) -> tuple[int, Index, Index]:
        """Return the length of a piece of a row, the pieces in a row, and the pieces in a task."""
        elements = TASK_ELEMENTS * (4 if cost(self.expression) <= 2 else 1)
        piece = elements // math.prod(self.block) // WIDE_LANES * WIDE_LANES
        return piece, ceil_div(self.length, piece), max_size(1, piece // max_size(1, self.length))

    def tasks(self) -> Index:
        _, pieces, group = self._division()
        return ceil_div(product(self.outer) * pieces, group)

    def cycles(self) -> Index:
        elements = product((*self.outer, self.length, *self.block))
        return elements * (cost(self.expression) + 4 * len(self.inputs) + 4) // 20

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        observer, lanes = (
            RangeObserver(b, self.observed_range, LANES * math.prod(self.block)),
            self._lanes(),
        )
        is_whole = is_constant(self.length % lanes, 0) and not is_constant(self.length, 0)
        usual = not self.in_place and (is_whole or is_at_least(self.length, lanes))
        quicker = self.expression
        if usual is not False:
            quicker, is_suited = self.without_division(b)
            usual = usual if is_suited is True else is_suited & usual
        # Short rows and odd scales share the one loop that serves for anything.
        for long in b.either(usual):
            row = Row(b, self, quicker if long else self.expression, observer, lanes, long)
            may_be_long = long or quicker is not self.expression or self.in_place
            is_short = not (may_be_long or is_constant(self.length, 0))
            row.is_partial = is_short and lanes == LANES
            self.emit_tasks(b, job, row)
        observer.publish()

    def without_division(self, b: Builder) -> tuple[Expr, Vec | bool]:
        """Return a quicker expression, and whether it gives the same results with these scales."""
        if not b.target.has_fma:
            return self.expression, True
        quicker, scales = without_division(self.expression, self.fixed_from(0))
        is_suited: Vec | bool = True
        for scale in scales:
            is_suited = suits(self._scalar(b, scale)) & is_suited
        return quicker, is_suited

    def _scalar(self, b: Builder, expr: Expr) -> Vec:
        evaluator = Evaluator(b, expr)
        loaded = {i: self.inputs[i].at()[0].splat() for i in evaluator.operands}
        return evaluator.advance({}, loaded)[evaluator.root][0]

    def fixed_from(self, axis: int) -> list[int]:
        """Return the inputs in use that do not change along this axis or any after it."""
        used = operands_used(self.expression)
        return [i for i in used if all(is_constant(s, 0) for s in self.inputs[i].strides[axis:])]

    def emit_tasks(self, b: Builder, job: Job, row: Row) -> None:
        piece, pieces, group = self._division()
        for task in job.tasks():
            if not self.outer:
                row.emit([], *section(task, piece, self.length))
                continue
            stop = min_size(task * group + group, product(self.outer) * pieces)
            cursor = Odometer(b, (*self.outer, pieces), task * group)
            for _ in b.range(task * group, stop, nonempty=True):
                *place, part = cursor.position
                row.emit(place, *section(part, piece, self.length))
                cursor.advance()

    def along(self, position: int) -> tuple[Index, ...]:
        """Return an input's strides along the length and the block, as a row reads it."""
        return self.inputs[position].strides[len(self.outer) :]

    def _lanes(self) -> int:
        stored = self.output.strides[len(self.outer) :] if self.output else (1,)
        steps = [stored[0], *(self.along(i)[0] for i in range(len(self.inputs)))]
        width = math.prod(self.block)
        cheap_block = width < 4 or (width % 2 == 0 and is_constant(stored[0], 1))
        plain = cheap_block and all(any(is_constant(s, n) for n in (0, 1, width)) for s in steps)
        short = isinstance(self.length, int) and self.length < 4 * WIDE_LANES
        wasteful = short and self.length % WIDE_LANES
        narrow = self.expression.dtype.itemsize == 1 and self._cost() <= _WIDE_COST
        if not narrow or not plain or wasteful or (self.block and self.expression.arguments):
            return LANES
        # A tensor that is one row is seldom short, and more chains in flight hide their latency.
        return WIDE_LANES if self.outer or self.block or short else 2 * WIDE_LANES


class Row:
    """Emits a stretch of one row, computing each part no more often than it changes.

    If rows are `long`, at least a vector, the last vector overlaps the one before it. Storing a
    value twice does no harm, and is quicker than a partial vector, above all for bytes.
    """

    def __init__(
        self,
        b: Builder,
        kernel: Elementwise,
        expression: Expr,
        observer: RangeObserver,
        lanes: int,
        long: bool,
    ) -> None:
        self._b, self._kernel, self._observer, self._long = b, kernel, observer, long
        self._lanes, self._width = lanes if long else LANES, math.prod(kernel.block)
        self._evaluator = Evaluator(b, expression, self._lanes * self._width)
        self._inputs = {i: kernel.inputs[i] for i in sorted(self._evaluator.operands)}
        self._scalars = kernel.fixed_from(0)
        # Whether the row is known to be shorter than a vector.
        self.is_partial = False
        self._uniform = self._evaluator.advance(
            {}, {i: self._spread(self._inputs[i].at()) for i in self._scalars}
        )

    def emit(
        self, place: Sequence[Index], first: Index, end: Index, staged: Mapping[int, Pointer] = {}
    ) -> None:
        """`staged` gives the row's start for the inputs that are to be read from elsewhere."""
        kernel, evaluator, axis = self._kernel, self._evaluator, len(place)
        starts = {i: staged.get(i) or x.at(*place) for i, x in self._inputs.items()}
        fixed = kernel.fixed_from(axis)
        known = evaluator.advance(
            self._uniform, {i: self._spread(starts[i]) for i in fixed if i not in self._scalars}
        )
        stored = kernel.output.at(*place) if kernel.output else None
        for span in self._spans(first, end, self._lead(stored, first)):
            loaded = {
                i: self._load(start, kernel.along(i), span)
                for i, start in starts.items()
                if i not in fixed
            }
            result = evaluator.advance(known, loaded)[evaluator.root]
            self._observer.include(result, self._widened(span))
            if kernel.output and stored:
                self._store(stored, kernel.output.strides[axis:], span, result)

    def _lead(self, stored: Pointer | None, first: Index) -> Vec | None:
        """Return how far into a cache line the output starts, if it is one long row of words.

        NumPy aligns arrays to only 16 bytes, and stores that straddle lines take a fifth longer.
        """
        kernel = self._kernel
        short = isinstance(kernel.length, int) and kernel.length < TASK_ELEMENTS
        if not (stored and kernel.output) or kernel.outer or kernel.block or short:
            return None
        if stored.dtype.itemsize < 4 or not is_constant(kernel.output.strides[0], 1):
            return None
        return ((stored + first).address & LINE_BYTES - 1) // stored.dtype.itemsize

    def _spans(self, first: Index, end: Index, lead: Vec | None) -> Iterator[Span]:
        length, lanes = self._kernel.length, self._lanes
        if self.is_partial:
            yield Span(first, lanes, end - first)
            return
        if not self._long:
            for span in self._b.spans(end - first):
                yield Span(first + span.start, lanes, span.count)
            return
        if lead is not None:
            for start in self._b.range(first - lead, end, lanes, nonempty=True):
                yield Span(min_size(max_size(start, first), end - lanes), lanes, None)
            return
        whole = is_constant(length % lanes, 0)
        for start in self._b.range(first, end, lanes, nonempty=True):
            yield Span(start if whole else min_size(start, end - lanes), lanes, None)

    def _spread(self, place: Pointer) -> Vec:
        return place[0].splat(self._lanes * self._width)

    def _places(self, strides: tuple[Index, ...]) -> tuple[list[Index], bool]:
        """Return where an operand has each element of a block, and whether that is in order."""
        positions = itertools.product(*map(range, self._kernel.block))
        places = [offset(list(at), strides[1:]) for at in positions]
        return places, self._width > 1 and all(map(is_constant, places, itertools.count()))

    def _load(self, first: Pointer, strides: tuple[Index, ...], span: Span) -> Vec:
        stride, (places, in_order) = strides[0], self._places(strides)
        if in_order and is_constant(stride, self._width):
            return load_span(first, 1, self._widened(span))
        if in_order and span.count is None:
            rows = [first + (span.start + lane) * stride for lane in range(span.lanes)]
            return join([row.load(self._width) for row in rows])
        return interleave([load_span(first + place, stride, span) for place in places])

    def _store(self, first: Pointer, strides: tuple[Index, ...], span: Span, value: Vec) -> None:
        stride, (places, in_order) = strides[0], self._places(strides)
        if in_order and is_constant(stride, self._width):
            store_span(first, 1, self._widened(span), value)
            return
        for place, part in zip(places, deinterleave(value, self._width), strict=True):
            store_span(first + place, stride, span, part)

    def _widened(self, span: Span) -> Span:
        count = None if span.count is None else span.count * self._width
        return Span(span.start * self._width, span.lanes * self._width, count)


def section(part: Index, size: int, total: Index) -> tuple[Index, Index]:
    """Return the ends of one of the parts of this size. Those of a single part are compiled in."""
    if isinstance(total, int) and total <= size:
        return 0, total
    return part * size, min_size(part * size + size, total)
