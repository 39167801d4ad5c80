"""Replace each byte by its entry in a table of 256."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size
from octavo.jit.values import I8, Index, Vec, join
from octavo.kernels.access import Access
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.runtime.kernel import Job, Kernel

_PIECE, _WIDTH = 4 * TASK_ELEMENTS, 64


@dataclass(frozen=True)
class LookUp(Kernel):
    """All three operands are contiguous uint8."""

    length: Index
    source: Access
    table: Access
    output: Access

    def tasks(self) -> Index:
        return ceil_div(self.length, _PIECE)

    def cycles(self) -> Index:
        return self.length // 2

    def emit(self, b: Builder, job: Job) -> None:
        shuffle = b.target.byte_shuffle()
        for task in job.tasks():
            first: Index = task * _PIECE
            stop = min_size(first + _PIECE, self.length)
            if shuffle:
                whole, look_up = stop - stop % _WIDTH, self._by_shuffles(shuffle)
                for i in b.range(first, whole, _WIDTH):
                    self.output.at(i).store(look_up(self.source.at(i).load(_WIDTH)))
                first = whole
            for i in b.range(first, stop):
                self.output.at(i)[0] = self.table.at()[self.source.at(i)[0]]

    def _by_shuffles(self, shuffle: Callable[[Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
        """A shuffle reads one row of sixteen entries, and gives 0 for a negative index. So as an
        index goes down by 16, it collects the differences between rows, up to its own."""
        rows = [join([self.table.at(16 * i).load(16)] * (_WIDTH // 16)) for i in range(16)]
        differences = [row ^ rows[i - 1] if i % 8 else row for i, row in enumerate(rows)]

        def look_up(x: Vec) -> Vec:
            total = x & 0
            for half in range(2):
                index = (x ^ 128 * half).view(I8)
                for difference in differences[8 * half :][:8]:
                    total ^= shuffle(difference, index)
                    index = index.apply("ssub.sat", 16)
            return total

        return look_up
