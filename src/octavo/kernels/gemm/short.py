"""GEMM with a short K, such as a mobile network's pointwise convolutions and an image's first.

There the epilogue takes as long as the products. So a tile is small, and goes from the registers
straight through the epilogue, while the processor already multiplies the next one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.graph.dims import ceil_div, product, typical
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size, unravel
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES, Index, Vec, join
from octavo.kernels.access import Access
from octavo.kernels.gemm.blocking import Blocking, short_blocking_for
from octavo.kernels.gemm.core import PackRows, core_regions
from octavo.kernels.gemm.driver import Section, gemm_cycles
from octavo.kernels.gemm.epilogue import (
    EpilogueEmitter,
    lanes_in_registers,
    span_widths,
    spans_of_widths,
)
from octavo.kernels.gemm.im2col import Im2col
from octavo.kernels.gemm.microkernel import Block, Microkernel, Tile
from octavo.runtime.kernel import Job, Kernel, Regions, Stream
from octavo.runtime.staging import at_run_time, multiple_at_run_time

# A row's bytes times the vectors that it meets at once. Beyond this, larger tiles gain more.
_MAX_TILE_BYTES = 384
_MIN_ROWS = 32
# Rows that have to be copied are gathered this many at a time.
_GATHERED = Tile(16, 1, coarse=True)


@dataclass(frozen=True)
class ShortGemm(Kernel):
    """`widths` are the tiles', from `span_widths`."""

    batch: tuple[Index, ...]
    source: Im2col
    widths: tuple[int, ...]
    section: Section
    blocking: Blocking

    @staticmethod
    def suits(source: Im2col, section: Section) -> bool:
        if not isinstance(section.n, int) or not section.microkernel.keeps_in_registers():
            return False
        size = typical(source.k) * source.source.dtype.itemsize * min(4, ceil_div(section.n, LANES))
        return 0 < size <= _MAX_TILE_BYTES and typical(source.m) >= _MIN_ROWS

    @classmethod
    def of(
        cls, target: Target, batch: tuple[Index, ...], source: Im2col, section: Section
    ) -> ShortGemm:
        n, microkernel = section.n, section.microkernel
        assert isinstance(n, int)
        widths = span_widths(target, n)
        row_bytes = source.k * source.source.dtype.itemsize
        blocking = short_blocking_for(product(batch), source.m, n, source.k, row_bytes)
        is_matrix = not source.axes and len(source.shape) == 1
        source = source.shared(is_matrix and microkernel.reads_in_place(target, source.k))
        section = Section(
            multiple_at_run_time(n, widths[-1]), microkernel, at_run_time(section.epilogue)
        )
        return cls(at_run_time(batch), source, widths, section, blocking)

    def tasks(self) -> Index:
        return product(self.batch) * self.blocking.blocks * self.blocking.chunks

    def cycles(self) -> Index:
        return gemm_cycles(self.batch, self.source, [self.section])

    def stream(self) -> Stream:
        return self.section.stream(self.source.k, self.blocking)

    def regions(self) -> Regions:
        rows = _GATHERED.height if self.source.in_place else self.blocking.max_rows
        return core_regions(self.section.microkernel, _GATHERED, self.source, rows)

    def emit(self, b: Builder, job: Job) -> None:
        blocking, n = self.blocking, self.section.n
        epilogue = EpilogueEmitter(b, self.section.epilogue, lanes_in_registers(b.target))
        packed = b.variable(-1)
        for task in job.tasks():
            number = task // blocking.chunks
            *batch, within = unravel(number, (*self.batch, blocking.blocks))
            first_row = b.index(within * blocking.block_rows)
            count = min_size(b.index(blocking.block_rows), self.source.m - first_row)
            microkernel, source = self.section.microkernel.within(batch), self.source.within(batch)
            block = Block(b, _GATHERED, source.k, n, first_row, count, job.scratch)
            with b.when(packed.value.differs(number)):
                packed.value = number
                _pack(block, microkernel, source)
            rows = _packed_rows(block, microkernel, source)
            start = (task - number * blocking.chunks) * blocking.chunk_columns
            stop = min_size(start + blocking.chunk_columns, n)
            for span in spans_of_widths(b, self.widths, start, stop, n):
                tile = Tile(epilogue.lanes // span.lanes, span.lanes // LANES)
                multiply = microkernel.direct_multiplier(replace(block, tile=tile), span.start)

                def results(group: list[Vec]) -> list[tuple[Index, Vec]]:
                    accumulators = multiply(rows, group)
                    sums = (join([total.value for total in row]) for row in accumulators)
                    return [(first_row + row, x) for row, x in zip(group, sums, strict=True)]

                epilogue.finish_groups(batch, count, span, results)
        epilogue.close()


def _pack(block: Block, microkernel: Microkernel, source: Im2col) -> None:
    if source.in_place:
        microkernel.pack_tile(block, 0, 1)  # This only notes the zero point.
    else:
        pack = PackRows(source, microkernel, _GATHERED, tuple(block.scratch.items()))
        pack.bind(block.b)(block.first_row, block.rows)


def _packed_rows(block: Block, microkernel: Microkernel, source: Im2col) -> Access:
    if source.in_place:
        return Access(source.source.at(block.first_row), source.source.strides)
    pitch = microkernel.row_bytes(source.k) // source.source.dtype.itemsize
    return Access(microkernel.staging(block, 0, 0), (pitch,))
