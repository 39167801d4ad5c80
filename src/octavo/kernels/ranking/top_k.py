"""The best elements of each row, in order."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import Index
from octavo.jit.builder import Builder
from octavo.jit.values import I64, Vec
from octavo.kernels.access import Access
from octavo.kernels.lines import LineKernel
from octavo.kernels.ranking.heap import Heap, positions_where, rank, words_per_entry
from octavo.runtime.kernel import Job, Regions


@dataclass(frozen=True)
class TopK(LineKernel):
    """The axes are `outer` and then `length`, of which `count` elements are kept.

    A heap holds the best so far, with the worst of them on top. Few later elements beat that one,
    so most vectors are passed over with one comparison.
    """

    outer: tuple[Index, ...]
    length: Index
    count: Index
    largest: bool
    source: Access
    values: Access
    positions: Access

    def lines(self) -> tuple[Index, ...]:
        return self.outer

    def line_cycles(self) -> Index:
        return self.length + 200 * self.count

    def regions(self) -> Regions:
        return {"heap": (I64, self.count * words_per_entry(self.source.dtype))}

    def _key(self, x: Vec) -> Vec:
        return rank(x) if self.largest else ~rank(x)

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        heap, count = Heap(job.scratch["heap"], self.source.dtype), self.count
        row, stride = self.source.at(*line), self.source.strides[-1]
        with b.when(b.index(count) > 0):
            # Positions are negated, so that the later of two equal elements is the worse.
            for i in b.range(count):
                heap[i] = heap.entry(self._key(row[i * stride]), -i)
            heap.arrange(count)
            rest = row + count * stride, stride, self.length - count
            for i in positions_where(*rest, lambda x: self._key(x) > heap.top()[0]):
                key = self._key(row[(i + count) * stride])
                with b.when(key > heap.top()[0]):
                    heap.sink(heap.entry(key, -(i + count)), count)
            for i in b.range(count):
                position, place = -heap.top()[1], count - 1 - i
                self.values.at(*line, place)[0] = row[position * stride]
                self.positions.at(*line, place)[0] = position
                heap.drop_top(place + 1)
