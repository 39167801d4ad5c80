"""Expressions with reductions along one axis: softmax, the normalizations, sums and ranges.

Each round of reductions is one pass over a row. What a later pass needs from an earlier one waits
in scratch memory, so nothing is computed twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product
from octavo.graph.expression import Expr, walk
from octavo.graph.primitives import ROW_REDUCTIONS, extremes
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant, max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import LANES, Index, Vec, join
from octavo.kernels.access import Access, StagedPointer, load_span, store_span
from octavo.kernels.elementwise.expressions import Evaluator, Known, cost, maximum, minimum, prepare
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.kernels.elementwise.range_observer import RangeObserver
from octavo.runtime.kernel import Job, Kernel, Regions, even_tasks
from octavo.runtime.plan import THREADS

_COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "row_sum": operator.add,
    "row_max": maximum,
    "row_min": minimum,
}


@dataclass(frozen=True)
class Pass:
    """What one pass computes, in order, and which of those values later passes need."""

    computes: list[Expr]
    reduces: list[Expr]
    keeps: list[Expr]
    stores: list[Expr]


@dataclass(frozen=True)
class Result:
    expression: Expr
    output: Access


@dataclass(frozen=True)
class Rows(Kernel):
    """The axes are `outer` and then `length`, which is reduced.

    Vectors run along the rows, or else `across` them, on the last outer axis, which is quicker when
    that is the contiguous one. `varying` lists the inputs that change along a row. `others` are
    further results, each for every element or for every row. A short row is mostly a wait for its
    reductions, so `together` of them go through as one wide vector.
    """

    outer: tuple[Index, ...]
    length: Index
    across: bool
    expression: Expr
    inputs: tuple[Access, ...]
    varying: tuple[int, ...]
    output: Access
    observed_range: StagedPointer | None = None
    others: tuple[Result, ...] = ()
    together: int = 1
    threads: Index = THREADS

    def _lines(self) -> tuple[Index, ...]:
        """The shape of the set of lines, a line being one row or one vector of rows."""
        return (*self.outer[:-1], ceil_div(self.outer[-1], LANES)) if self.across else self.outer

    def _groups_per_task(self) -> Index:
        lines = TASK_ELEMENTS // (LANES if self.across else self.together)
        return max_size(1, lines // max_size(1, self.length))

    def _groups(self) -> Index:
        return ceil_div(product(self._lines()), self.together)

    def tasks(self) -> Index:
        return even_tasks(self._groups(), self._groups_per_task(), self.threads)

    def cycles(self) -> Index:
        return product(self.outer) * (self.length * (max(map(cost, self._roots())) + 12) // 20 + 50)

    def _roots(self) -> list[Expr]:
        return [self.expression, *(other.expression for other in self.others)]

    def regions(self) -> Regions:
        passes = self._passes([*map(prepare, self._roots())])
        kept = [expr for one in passes for expr in one.keeps]
        count = self.length * LANES if self.across else (self.length + LANES) * self.together
        return {str(i): (expr.dtype, count) for i, expr in enumerate(kept)}

    def _passes(self, roots: list[Expr]) -> list[Pass]:
        depth: dict[Expr, int] = {}
        moving: set[Expr] = set()
        for expr in (order := walk(roots)):
            reduces = expr.op in ROW_REDUCTIONS
            depth[expr] = max((depth[a] for a in expr.arguments), default=0) + reduces
            loads = expr.op == "operand" and expr.payload in self.varying
            if loads or (not reduces and not moving.isdisjoint(expr.arguments)):
                moving.add(expr)
        passes: list[Pass] = []
        for level in range(max(depth[root] + (root in moving) for root in roots)):
            reduced = [e for e in order if e.op in ROW_REDUCTIONS and depth[e] == level + 1]
            finished = [root for root in roots if root in moving and depth[root] == level]
            wanted, needed = {*(e.arguments[0] for e in reduced), *finished}, []
            for expr in (e for e in reversed(order) if e in moving):
                if expr in wanted:
                    needed.append(expr)
                    earlier = next((p for p in passes if expr in p.computes), None)
                    if earlier and expr.arguments:
                        earlier.keeps.extend({expr}.difference(earlier.keeps))
                    else:
                        wanted.update(expr.arguments)
            passes.append(Pass(needed[::-1], reduced, [], finished))
        return passes

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        evaluator = Evaluator(b, self.expression, LANES * self.together, self._roots()[1:])
        observer = RangeObserver(b, self.observed_range)
        tasks, lines = self.tasks(), self._lines()
        for task in job.tasks():
            for group in b.range(*(end * self._groups() // tasks for end in (task, task + 1))):
                line = group * self.together
                # Past the end, the last row is done again.
                others = (min_size(line + i, product(lines) - 1) for i in range(1, self.together))
                places = [unravel(number, lines) for number in (line, *others)]
                if not self.across:
                    self._emit_line(b, job, evaluator, observer, places, None)
                    continue
                first, total = places[0][-1] * LANES, self.outer[-1]
                for span in b.spans(min_size(first + LANES, total), first, total=total):
                    self._emit_line(b, job, evaluator, observer, [places[0][:-1]], span)
        observer.publish()

    def _emit_line(
        self,
        b: Builder,
        job: Job,
        evaluator: Evaluator,
        observer: RangeObserver,
        places: list[list[Index]],
        rows: Span | None,
    ) -> None:
        def positions() -> Iterator[tuple[Index, Span]]:
            if rows:
                yield from ((position, rows) for position in b.range(self.length))
            else:
                yield from ((0, span) for span in b.spans(self.length))

        def place(x: Access, row: list[Index], position: Index) -> tuple[Pointer, Index]:
            if rows:
                return x.at(*row, 0, position), x.strides[-2]
            return x.at(*row), x.strides[-1]

        def load(i: int, position: Index, span: Span) -> Vec:
            x = self.inputs[i]
            if all(is_constant(stride, 0) for stride in x.strides[: len(self.outer)]):
                return join([load_span(*place(x, places[0], position), span)] * len(places))
            return join([load_span(*place(x, row, position), span) for row in places])

        def store(x: Access, position: Index, span: Span, value: Vec) -> None:
            for row, part in zip(places, _parts(value), strict=True):
                first, stride = place(x, row, position)
                store_span(first, 1 if is_constant(stride, 0) else stride, span, part)

        def observe(value: Vec, span: Span) -> None:
            for part in _parts(value):
                observer.include(part, span)

        lanes = LANES * len(places)
        once = rows or Span(0, LANES, 1)
        fixed = {i: load(i, 0, once) for i in evaluator.operands if i not in self.varying}
        known = evaluator.advance({}, fixed)
        passes = self._passes(evaluator.roots)
        outputs = [self.output, *(other.output for other in self.others)]
        results = list(zip(evaluator.roots, outputs, strict=True))
        kept = {e: job.scratch[str(i)] for i, e in enumerate(e for p in passes for e in p.keeps)}
        stored: set[Expr] = set()
        for one in passes:
            accumulators = {
                e: b.variable(b.constant(_identity(e), e.dtype, lanes)) for e in one.reduces
            }
            for position, span in positions():
                here: Known = dict(known)
                slot = position * LANES if rows else span.start * len(places)
                if one is passes[len(passes) // 2] and len(passes) > 1 and not rows:
                    for row in places:
                        self._prefetch(row, span.start)
                for expr in one.computes:
                    if expr in stored:
                        here[expr] = (kept[expr] + slot).load(lanes)
                    elif expr.op == "operand":
                        here[expr] = load(expr.payload, position, span)
                    else:
                        here[expr] = evaluator.emit(expr, [here[a] for a in expr.arguments])
                for expr in one.keeps:
                    (kept[expr] + slot).store(here[expr])
                for expr, total in accumulators.items():
                    value = here[expr.arguments[0]]
                    if not rows and span.count is not None:
                        is_real = b.first_lanes(span.count)
                        value = join([is_real.select(x, _identity(expr)) for x in _parts(value)])
                    total.value = _COMBINE[expr.op](value, total.value)
                if evaluator.root in one.stores:
                    observe(here[evaluator.root], span)
                for root, output in results:
                    if root in one.stores:
                        store(output, position, span, here[root])
            stored.update(one.keeps)
            for expr, total in accumulators.items():
                reduced = (x.reduce(_COMBINE[expr.op]).splat() for x in _parts(total.value))
                known[expr] = total.value if rows else join(list(reduced))
            known = evaluator.advance(known)
        if evaluator.root in known:
            observe(known[evaluator.root], once)
        for root, output in results:
            if root in known:
                store(output, 0, once, known[root])

    def _prefetch(self, row: list[Index], start: Index) -> None:
        """A middle pass touches no memory, so it fetches the row's output and the next input."""
        for x in (*(self.inputs[i] for i in self.varying), self.output):
            if is_constant(x.strides[-1], 1) and not is_constant(x.strides[-2], 0):
                is_output = x is self.output
                (x.at(*row, start) + (0 if is_output else x.strides[-2] * self.together)).prefetch(
                    to_write=is_output
                )


def _parts(x: Vec) -> list[Vec]:
    return [x[i : i + LANES] for i in range(0, x.lanes, LANES)]


def _identity(reduction: Expr) -> float:
    if reduction.op == "row_sum":
        return 0
    return extremes(reduction.dtype)[reduction.op == "row_min"]
