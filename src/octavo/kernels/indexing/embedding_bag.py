"""Reduce bags of a table's rows in registers, dequantizing each row as it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size
from octavo.jit.math import fma
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import F32, I32, LANES, Index, Vec, interleave
from octavo.kernels.access import Access
from octavo.runtime.kernel import Job, Kernel

# A strip's accumulators take half of AVX2's registers.
_STRIP = 4 * LANES
_TASK_ELEMENTS = 1 << 14
# Rows are anywhere in memory, so the one that is this many indices ahead is prefetched.
_PREFETCH_DISTANCE, _CACHE_LINE = 16, 64


@dataclass(frozen=True)
class EmbeddingBag(Kernel):
    """`table` and `output` have contiguous rows of `width` elements, two to a byte if `packed`.

    There are `count` indices. The bag of the last of the `edges` offsets reaches to their end.
    """

    table: Access
    rows: Index
    width: int
    packed: bool
    indices: Access
    count: Index
    offsets: Access
    edges: Index
    weights: Access | None
    parameters: tuple[Access, Access] | None
    mode: str
    bags: Index
    output: Access

    def _share(self) -> Index:
        return max_size(
            1, _TASK_ELEMENTS * self.bags // ((self.count + self.bags + 1) * self.width)
        )

    def tasks(self) -> Index:
        return ceil_div(self.bags, self._share())

    def cycles(self) -> Index:
        return (self.count + self.bags) * (16 + self.width // 4)

    def emit(self, b: Builder, job: Job) -> None:
        for task in job.tasks():
            first = task * self._share()
            for bag in b.range(first, min_size(first + self._share(), self.bags)):
                following = b.index(bag + 1)
                start = self.offsets.at(bag)[0]
                stop = self.offsets.at(following.at_most(self.edges - 1))[0]
                stop = (following < self.edges).select(stop, b.index(self.count))
                with b.branch((start >= 0) & (start <= stop) & (stop <= self.count)) as arms:
                    with arms[0]:
                        self._bag(b, job, start, stop, self.output.at(bag))
                    with arms[1]:
                        job.fail((stop > self.count).select(stop, start), self.count)

    def _bag(self, b: Builder, job: Job, start: Vec, stop: Vec, output: Pointer) -> None:
        whole = self.width - self.width % _STRIP
        for column in b.range(0, whole, _STRIP):
            self._strip(b, job, start, stop, column, _STRIP, output)
        if self.width > whole:
            self._strip(b, job, start, stop, whole, self.width - whole, output)

    def _strip(
        self,
        b: Builder,
        job: Job,
        start: Vec,
        stop: Vec,
        column: Index,
        width: int,
        output: Pointer,
    ) -> None:
        counts = [min(LANES, width - at) for at in range(0, width, LANES)]
        identity = b.constant(-math.inf if self.mode == "max" else 0.0, F32, LANES)
        accumulators = [b.variable(identity) for _ in counts]
        skipped = column // 2 if self.packed else column
        for position in b.range(start, stop):
            ahead = self.indices.at(min_size(position + _PREFETCH_DISTANCE, self.count - 1))[0]
            for line in range(0, width * self.table.dtype.itemsize, _CACHE_LINE):
                (self.table.at(ahead) + skipped + line // self.table.dtype.itemsize).prefetch()
            for parameter in self.parameters or ():
                parameter.at(ahead).prefetch()
            row = self.indices.at(position)[0]
            with b.branch((row >= 0) & (row < self.rows)) as (inside, outside):
                with inside:
                    self._accumulate(
                        accumulators, counts, self.table.at(row) + skipped, row, position
                    )
                with outside:
                    job.fail(row, self.rows)
        for i, (accumulator, count) in enumerate(zip(accumulators, counts, strict=True)):
            result = accumulator.value
            if self.mode == "mean":
                result /= (stop - start).at_least(1).cast(F32).splat()
            elif self.mode == "max":
                result = (stop > start).select(result, 0.0)
            (output + column + i * LANES).store(result, count if count < LANES else None)

    def _accumulate(
        self,
        accumulators: list[Variable],
        counts: list[int],
        source: Pointer,
        row: Vec,
        position: Index,
    ) -> None:
        factor = self.weights.at(position)[0] if self.weights else None
        shift = None
        if self.parameters:
            scale, zero_point = (parameter.at(row)[0] for parameter in self.parameters)
            factor, shift = (
                scale if factor is None else scale * factor,
                zero_point.cast(F32).splat(),
            )
        for i, (accumulator, count) in enumerate(zip(accumulators, counts, strict=True)):
            x = self._load(source, i * LANES, count)
            x = x if shift is None else x - shift
            if self.mode == "max":
                x = x if factor is None else x * factor.splat()
                accumulator.value = x.differs(x).select(x, accumulator.value.at_least(x))
            elif factor is None:
                accumulator.value += x
            else:
                accumulator.value = fma(x, factor.splat(), accumulator.value)

    def _load(self, source: Pointer, column: int, count: int) -> Vec:
        if not self.packed:
            return (source + column).load(LANES, count if count < LANES else None).cast(F32)
        pairs = (source + column // 2).load(LANES // 2, count // 2 if count < LANES else None)
        return interleave([pairs << 4 >> 4, pairs >> 4]).cast(I32).cast(F32)
