"""Replace each byte by its entry in a table of 256."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import xor

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size
from octavo.jit.memory import Pointer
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
        for task in job.tasks():
            first: Index = task * _PIECE
            stop = min_size(first + _PIECE, self.length)
            whole, look_up = stop - stop % _WIDTH, table_reader(self.table.at())
            for i in b.range(first, whole, _WIDTH):
                self.output.at(i).store(look_up(self.source.at(i).load(_WIDTH)))
            _one_by_one(self.table.at(), self.source.at(whole), self.output.at(whole), stop - whole)


def table_reader(table: Pointer) -> Callable[[Vec], Vec]:
    """Return a function that looks up a vector of uint8, whose length is whole registers."""
    b = table.b
    shuffle, permute = b.target.byte_shuffle(), b.target.word_permutation()
    if permute:
        return _by_words(table, permute)
    if shuffle:
        return _by_shuffles(table, shuffle)
    if extend := b.target.table_look_up():
        return _by_quarters(table, extend)

    def look_up(x: Vec) -> Vec:
        staging = b.stack(U8, x.lanes)
        staging.store(x)
        _one_by_one(table, staging, staging, x.lanes)
        return staging.load(x.lanes)

    return look_up


def _one_by_one(table: Pointer, source: Pointer, output: Pointer, count: Index) -> None:
    for i in table.b.range(count):
        output[i] = table[source[i]]


def _by_words(table: Pointer, permute: Callable[[Vec, Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
    """Each word of this form of the table has an entry, and above it the entry 128 further."""
    low, high = ((table + start).load(128).cast(U16) for start in (0, 128))
    words = low | high << 8
    quarters = [words[i : i + 32] for i in range(0, 128, 32)]

    def pick(index: Vec) -> Vec:
        first, second = (permute(quarters[i], index, quarters[i + 1]) for i in (0, 2))
        return (index & 64).differs(0).select(second, first)

    def look_up(x: Vec) -> Vec:
        if x.lanes > _WIDTH:
            return join([look_up(x[i : i + _WIDTH]) for i in range(0, x.lanes, _WIDTH)])
        even, odd = pick(x.view(U16)), pick(x.view(U16) >> 8)
        under, over = (even & 255) | odd << 8, even >> 8 | (odd & 0xFF00)
        return (x.view(I8) < 0).select(over.view(U8), under.view(U8))

    return look_up


def _by_quarters(table: Pointer, extend: Callable[[Vec, Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
    quarters = {first: (table + first).load(64) for first in range(0, 256, 64)}

    def look_up(x: Vec) -> Vec:
        results = indices = [x[i : i + 16] for i in range(0, x.lanes, 16)]
        for first, entries in quarters.items():
            results = [extend(y, entries, i ^ first) for y, i in zip(results, indices, strict=True)]
        return join(results)

    return look_up


def _by_shuffles(table: Pointer, shuffle: Callable[[Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
    """A shuffle reads one row of sixteen entries, and gives 0 for a negative index. So as an index
    goes down by 16, it collects the differences between rows, up to its own. The table's quarters
    share those indices, and the top two bits choose among their results."""
    rows = [(table + 16 * i).load(16) for i in range(16)]
    differences = [row ^ rows[i - 1] if i % 4 else row for i, row in enumerate(rows)]

    def look_up(x: Vec) -> Vec:
        indices, quarters = [(x & 63).view(I8) - 16 * i for i in range(4)], []
        for first in range(0, 16, 4):
            steps = zip(differences[first:], indices, strict=False)
            quarters.append(
                reduce(xor, (shuffle(join([y] * (x.lanes // 16)), i) for y, i in steps))
            )
        is_odd = (x + x).view(I8) < 0
        low, high = (is_odd.select(quarters[i + 1], quarters[i]) for i in (0, 2))
        return (x.view(I8) < 0).select(high, low)

    return look_up
