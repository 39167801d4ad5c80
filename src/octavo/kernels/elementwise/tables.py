"""Replace each byte by its entry in a table of 256."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size
from octavo.jit.values import I8, U8, U16, Index, Vec, join
from octavo.kernels.access import Access
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.runtime.kernel import Job, Kernel

_PIECE, _WIDTH = 2 * TASK_ELEMENTS, 64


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
        return self.length // 4

    def emit(self, b: Builder, job: Job) -> None:
        shuffle, permute = b.target.byte_shuffle(), b.target.word_permutation()
        for task in job.tasks():
            first: Index = task * _PIECE
            stop = min_size(first + _PIECE, self.length)
            if shuffle:
                whole = stop - stop % _WIDTH
                look_up = self._by_words(permute) if permute else self._by_shuffles(shuffle)
                for i in b.range(first, whole, _WIDTH):
                    self.output.at(i).store(look_up(self.source.at(i).load(_WIDTH)))
                first = whole
            for i in b.range(first, stop):
                self.output.at(i)[0] = self.table.at()[self.source.at(i)[0]]

    def _by_words(self, permute: Callable[[Vec, Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
        """Each word of this form of the table has an entry, and above it the entry 128 further."""
        low, high = (self.table.at(start).load(128).cast(U16) for start in (0, 128))
        words = low | high << 8
        quarters = [words[i : i + 32] for i in range(0, 128, 32)]

        def pick(index: Vec) -> Vec:
            first, second = (permute(quarters[i], index, quarters[i + 1]) for i in (0, 2))
            return (index & 64).differs(0).select(second, first)

        def look_up(x: Vec) -> Vec:
            even, odd = pick(x.view(U16)), pick(x.view(U16) >> 8)
            under, over = (even & 255) | odd << 8, even >> 8 | (odd & 0xFF00)
            return (x.view(I8) < 0).select(over.view(U8), under.view(U8))

        return look_up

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
