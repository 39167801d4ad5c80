"""The loop over time of a recurrent layer, as `octavo.Recur` defines it.

The weights of all the gates of sixteen units lie together, so a unit's sums go straight from
registers into its cell, and the gates give the processor independent chains.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from octavo.dtypes.elements import Element
from octavo.graph.dims import ceil_div
from octavo.graph.expression import Expr
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I32, LANES, U8, Index, Vec
from octavo.kernels.access import Access, load_span, store_span
from octavo.kernels.elementwise.expressions import Evaluator
from octavo.kernels.gemm.layouts.byte_panels import STRETCH
from octavo.kernels.gemm.microkernel import Microkernel
from octavo.runtime.kernel import Job, Kernel, Regions

# Rows of a batch that share each pass over the weights.
_ROWS = 4


@dataclass(frozen=True)
class Recurrence(Kernel):
    """`weights` is a panel for each `[direction][sixteen units][gate]`, which the `microkernel`'s
    GEMV multiplies by a state in the type `activations`. From int8 weights `weight_offset` has been
    taken, and their `column_sums` are `[direction][sixteen units][gate][16]`. Other operands are as
    in the operator.
    """

    microkernel: type[Microkernel]
    activations: Element
    steps: Index
    batch: Index
    size: int
    backward: tuple[int, ...]
    ends: tuple[int, ...]
    expressions: tuple[Expr, ...]
    quantizer: tuple[Expr, ...]
    vector_count: int
    x: Access
    weights: Access
    column_sums: Access | None
    weight_offset: int
    vectors: Access
    initial: Access
    lengths: Access
    y: Access
    final: Access

    @property
    def states(self) -> int:
        return len(self.expressions) // len(self.ends)

    @property
    def pitch(self) -> int:
        return ceil_div(self.size, LANES) * LANES

    @property
    def padded_size(self) -> int:
        """The rows of byte weights, with their padding."""
        return ceil_div(self.size, STRETCH) * STRETCH

    def _rows(self) -> Index:
        """A quantizer takes the range of the whole batch, which is then one task."""
        return max_size(1, self.batch) if self.quantizer else _ROWS

    def tasks(self) -> Index:
        return len(self.backward) * ceil_div(self.batch, self._rows())

    def multiply_adds(self) -> Index:
        return self.steps * self.batch * (len(self.backward) * self.ends[-1] * self.size**2)

    def cycles(self) -> Index:
        return self.multiply_adds() // 8

    def regions(self) -> Regions:
        state_size = self._rows() * self.pitch
        return {
            "states": (F32, self.states * state_size),
            "source": (self.activations, self._rows() * 2 * self.padded_size),
            "sums": (I32, self._rows()),
        }

    def emit(self, b: Builder, job: Job) -> None:
        for task in job.tasks():
            groups = ceil_div(self.batch, self._rows())
            direction, group = unravel(task, (len(self.backward), groups))
            first = group * self._rows()
            rows = min_size(b.index(self._rows()), self.batch - first)
            _Task(self, b, job, b.index(direction), first, rows).run()


class _Coding(NamedTuple):
    """A staged byte stands for `(byte + offset) * scale`."""

    scale: Vec
    offset: Vec


@dataclass(frozen=True)
class _Task:
    """One direction of `rows` rows of the batch, from `first`."""

    kernel: Recurrence
    b: Builder
    job: Job
    direction: Vec
    first: Index
    rows: Index

    def run(self) -> None:
        kernel, b, states = self.kernel, self.b, range(self.kernel.states)
        for row in b.range(self.rows):
            length = self._length(row)
            with b.when((length < 0) | (length > kernel.steps), rarely=True):
                self.job.fail(length, kernel.steps + 1)
            for state in states:
                given = kernel.initial.at(state, self.direction, self.first + row)
                for span in b.spans(kernel.size):
                    values = load_span(given, kernel.initial.strides[-1], span)
                    (self._state(state, row) + span.start).store(values)
        is_backward = self.direction.equals(0).select(kernel.backward[0], kernel.backward[-1]) > 0
        for step in b.range(kernel.steps):
            t = is_backward.select(kernel.steps - 1 - b.index(step), step)
            for phase, (first, end) in enumerate(pairwise([0, *kernel.ends])):
                coding = self._stage(phase)
                for span in self._there_and_back(step):
                    for row in b.range(self.rows):
                        with b.when(t < self._length(row)):
                            self._update(phase, range(first, end), t, row, span, coding)
            for row in b.range(self.rows):
                self._put(0, row, kernel.y, t, t < self._length(row))
        for row in b.range(self.rows):
            for state in states:
                self._put(state, row, kernel.final, state, None)

    def _there_and_back(self, step: Index) -> Iterator[Span]:
        """Cover the units, starting where the last step ended, whose weights are still in cache."""
        b, size, pitch = self.b, self.kernel.size, self.kernel.pitch
        for position in b.range(0, pitch, LANES):
            start = (
                (b.index(step) & 1).equals(0).select(b.index(position), pitch - LANES - position)
            )
            yield Span(start, LANES, (size - start).at_most(LANES) if size < pitch else None)

    def _length(self, row: Index) -> Vec:
        return self.b.index(self.kernel.lengths.at(self.first + row)[0])

    def _state(self, state: int, row: Index) -> Pointer:
        """The lanes past the last unit stay zero."""
        return self.job.scratch["states"] + (row * self.kernel.states + state) * self.kernel.pitch

    def _source(self, row: Index) -> Pointer:
        """A row of the state, as the microkernel's GEMV reads it."""
        return self.job.scratch["source"] + row * (2 * self.kernel.padded_size)

    def _put(self, state: int, row: Index, result: Access, at: Index, kept: Vec | None) -> None:
        for span in self.b.spans(self.kernel.size):
            values = (self._state(state, row) + span.start).load(LANES)
            values = values if kept is None else kept.select(values, 0.0)
            first = result.at(at, self.direction, self.first + row)
            store_span(first, result.strides[-1], span, values)

    def _stage(self, state: int) -> _Coding | None:
        """Set aside the state that is multiplied while it changes."""
        b, pitch = self.b, self.kernel.pitch
        if not self.kernel.quantizer:
            for row in b.range(self.rows):
                self._source(row).copy_from(self._state(state, row), pitch)
            return None
        above, below = (b.variable(b.constant(0, F32, LANES)) for _ in range(2))
        for row in b.range(self.rows):
            for start in b.range(0, pitch, LANES):
                values = (self._state(state, row) + start).load(LANES)
                above.value = values.at_least(above.value)
                below.value = (-values).at_least(below.value)
        evaluator = Evaluator(b, self.kernel.quantizer[0], others=self.kernel.quantizer[1:])
        ends = (end.value.reduce(Vec.at_least).splat() for end in (above, below))
        known = evaluator.advance({}, dict(enumerate(ends, 1)))
        lowest = evaluator.advance(known, {0: b.constant(-math.inf, F32, LANES)})[evaluator.root]
        microkernel, dtype = self.kernel.microkernel, self._source(0).dtype
        offset = lowest + 128 * (dtype != U8)
        for row in b.range(self.rows):
            total = b.variable(b.constant(0, I32, LANES))
            for start in b.range(0, pitch, LANES):
                values = (self._state(state, row) + start).load(LANES)
                whole = evaluator.advance(known, {0: values})[evaluator.root]
                total.value += whole
                codes = (whole - offset).cast(dtype)
                microkernel.store_gemv_row(self._source(row), start, codes)
            self.job.scratch["sums"][row] = total.value.reduce(Vec.__add__)
        return _Coding(known[evaluator.roots[1]], offset)

    def _products(self, gates: range, row: Index, span: Span, coding: _Coding | None) -> list[Vec]:
        """Multiply a staged row by the weights of sixteen units in some gates."""
        kernel, b, at = self.kernel, self.b, (self.direction, span.start // LANES)
        microkernel = kernel.microkernel
        accumulators = [b.variable(b.constant(0, microkernel.accumulator, LANES)) for _ in gates]
        panels = [kernel.weights.at(*at, gate) for gate in gates]
        k = kernel.padded_size if coding else kernel.size
        microkernel.gemv(self._source(row), panels, k, accumulators)
        if coding is None:
            return [total.value for total in accumulators]
        assert kernel.column_sums
        from_weights = self.job.scratch["sums"][row].splat() * kernel.weight_offset
        return [
            total.value
            + coding.offset * kernel.column_sums.at(*at, gate).load(LANES)
            + from_weights
            for gate, total in zip(gates, accumulators, strict=True)
        ]

    def _update(
        self, phase: int, gates: range, t: Vec, row: Index, span: Span, coding: _Coding | None
    ) -> None:
        kernel, states, all_gates = self.kernel, self.kernel.states, range(self.kernel.ends[-1])
        products = dict(zip(gates, self._products(gates, row, span, coding), strict=True))
        places = [self._state(state, row) + span.start for state in range(states)]
        x, vectors = kernel.x, kernel.vectors
        operands = [
            *(place.load(LANES) for place in places),
            *(
                load_span(x.at(t, self.first + row, self.direction, gate), x.strides[-1], span)
                for gate in all_gates
            ),
            *map(products.get, all_gates),
            *(
                load_span(vectors.at(self.direction, i), vectors.strides[-1], span)
                for i in range(kernel.vector_count)
            ),
            *([coding.scale, self.job.scratch["sums"][row].splat()] if coding else []),
        ]
        first, *others = kernel.expressions[phase * states :][:states]
        evaluator = Evaluator(self.b, first, others=others)
        used = {i: v for i, v in enumerate(operands) if v is not None and i in evaluator.operands}
        known = evaluator.advance({}, used)
        for place, root in zip(places, evaluator.roots, strict=True):
            place.store(known[root], span.count)
