"""Gathering and scattering: copies in which some of one side's coordinates come from data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import add, mul

import numpy as np

from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import maximum, minimum
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.runtime.kernel import Job, Kernel

REDUCTIONS = {"add": add, "mul": mul, "max": maximum, "min": minimum}
_U64 = np.dtype(np.uint64)


@dataclass(frozen=True)
class Coordinate:
    """Indices into an axis of `size` elements, `stride` apart. Negative ones count from its end."""

    indices: Access
    size: Index
    stride: Index


@dataclass(frozen=True)
class IndexedCopy(Kernel):
    """At each position of `outer` and `length`, copies `width` contiguous elements.

    They go from `table`, moved by the coordinates, to `rows`, or if it `scatters`, the other way.
    A scatter is one task, so that the last of several writes to a place is the one that stays.
    """

    outer: tuple[Index, ...]
    length: Index
    width: Index
    table: Access
    coordinates: tuple[Coordinate, ...]
    rows: Access
    scatters: bool
    # How a scatter combines an update with what is there.
    reduction: str = "none"

    def _count(self) -> Index:
        return product(self.outer) * self.length

    def _share(self) -> Index:
        return max_size(1, self._count() if self.scatters else TASK_ELEMENTS // (self.width + 8))

    def tasks(self) -> Index:
        return ceil_div(self._count(), self._share())

    def cycles(self) -> Index:
        return self._count() * (self.width // 4 + 4 * len(self.coordinates) + 1)

    def emit(self, b: Builder, job: Job) -> None:
        for task in job.tasks():
            start = task * self._share()
            stop = min_size(start + self._share(), self._count())
            for line in b.range(start // self.length, ceil_div(stop, self.length), nonempty=True):
                outer, passed = unravel(line, self.outer), line * self.length
                table, rows = self.table.within(outer), self.rows.within(outer)
                indices = [axis.indices.within(outer) for axis in self.coordinates]
                for i in b.range(max_size(start - passed, 0), min_size(stop - passed, self.length)):
                    with ExitStack() as checks:
                        place = table.at(i)
                        for axis, given in zip(self.coordinates, indices, strict=True):
                            index = checks.enter_context(_checked(job, given.at(i)[0], axis.size))
                            place += index * axis.stride
                        self._copy(*(place, rows.at(i))[:: -1 if self.scatters else 1])

    def _copy(self, source: Pointer, result: Pointer) -> None:
        if self.reduction == "none":
            result.copy_from(source, self.width)
            return
        for span in result.b.spans(self.width):
            old, new = ((x + span.start).load(span.lanes, span.count) for x in (result, source))
            (result + span.start).store(REDUCTIONS[self.reduction](old, new), span.count)


@contextmanager
def _checked(job: Job, given: Vec, size: Index) -> Iterator[Vec]:
    """Yield an index counted from the front, in a block that is skipped if it is out of range."""
    b, given = given.b, given.cast(I64)
    index = given + ((given >> 63) & size)
    is_outside = index.view(_U64) >= b.index(size).view(_U64)
    with b.branch(is_outside) as (outside, inside):
        with inside:
            yield index
        with outside:
            job.fail(given, size)
