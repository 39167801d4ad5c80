"""Gathering and scattering: copies in which some of one side's coordinates come from data."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, Index
from octavo.kernels.access import Access
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.runtime.kernel import Job, Kernel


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
                for i in b.range(max_size(start - passed, 0), min_size(stop - passed, self.length)):
                    self._copy(b, job, [*outer, i])

    def _copy(self, b: Builder, job: Job, position: list[Index]) -> None:
        place: Pointer = self.table.at(*position)
        with b.loop() as proceed_if:
            for axis in self.coordinates:
                given = axis.indices.at(*position)[0].cast(I64)
                index = (given < 0).select(given + axis.size, given)
                inside = (index >= 0) & (index < axis.size)
                with b.when(~inside, rarely=True):
                    job.fail(given, axis.size)
                proceed_if(inside)
                place += index * axis.stride
            source, result = (place, self.rows.at(*position))[:: -1 if self.scatters else 1]
            result.copy_from(source, self.width)
            proceed_if(b.index(0).differs(0))  # The loop is only there to be left early.
