"""GEMM with a short K, such as a mobile network's pointwise convolutions and an image's first.

There the epilogue takes as long as the products. So a tile is small, and goes from the registers
straight through the epilogue, while the processor already multiplies the next one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from octavo.graph.dims import ceil_div, product, typical
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import min_size, unravel
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES, Index, Vec, join
from octavo.kernels.access import Access
from octavo.kernels.gemm.blocking import Blocking, short_blocking_for
from octavo.kernels.gemm.core import PackRows, core_regions
from octavo.kernels.gemm.driver import Section, gemm_cycles
from octavo.kernels.gemm.epilogue import EpilogueEmitter
from octavo.kernels.gemm.im2col import Im2col
from octavo.kernels.gemm.microkernel import Block, Microkernel, Tile
from octavo.runtime.kernel import Job, Kernel, Regions, Stream
from octavo.runtime.staging import at_run_time

# A row's bytes times the vectors that it meets at once. Beyond this, larger tiles gain more.
_MAX_TILE_BYTES = 384
_MIN_ROWS = 32
# Rows that have to be copied are gathered this many at a time.
_GATHERED = Tile(16, 1, coarse=True)


@dataclass(frozen=True)
class ShortGemm(Kernel):
    """The first of the `tiles` covers as many columns as it can, and any second one the rest. They
    have the same number of accumulators."""

    batch: tuple[Index, ...]
    source: Im2col
    tiles: tuple[Tile, ...]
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
        # LLVM is clumsy with an epilogue whose length is not a power of two.
        count, panels = 8 if target.registers >= 32 else 4, ceil_div(n, LANES)
        widest = next(x for x in (4, 2, 1) if x < count and x <= panels)
        widths = dict.fromkeys((widest, math.gcd(panels, widest)))
        tiles = tuple(Tile(count // vectors, vectors) for vectors in widths)
        row_bytes = source.k * source.source.dtype.itemsize
        blocking = short_blocking_for(product(batch), source.m, n, source.k, row_bytes)
        is_matrix = not source.axes and len(source.shape) == 1
        source = source.shared(is_matrix and microkernel.reads_in_place(target, source.k))
        section = Section(tiles[-1].shared_n(n), microkernel, at_run_time(section.epilogue))
        return cls(at_run_time(batch), source, tiles, section, blocking)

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
        blocking, n, widest = self.blocking, self.section.n, self.tiles[0]
        epilogue = EpilogueEmitter(b, self.section.epilogue, widest.height * widest.width)
        packed = b.variable(-1)
        for task in job.tasks():
            number = task // blocking.chunks
            *batch, within = unravel(number, (*self.batch, blocking.blocks))
            first_row = b.index(within * blocking.block_rows)
            count = min_size(b.index(blocking.block_rows), self.source.m - first_row)
            microkernel, source = self.section.microkernel.within(batch), self.source.within(batch)
            block = Block(b, widest, source.k, n, first_row, count, job.scratch)
            with b.when(packed.value.differs(number)):
                packed.value = number
                _pack(block, microkernel, source)
            rows = _packed_rows(block, microkernel, source)
            for tile, span in self._spans(b, task - number * blocking.chunks):
                multiply = microkernel.direct_multiplier(replace(block, tile=tile), span.start)

                def results(group: list[Vec]) -> list[tuple[Index, Vec]]:
                    accumulators = multiply([rows.at(row) for row in group])
                    sums = (join([total.value for total in row]) for row in accumulators)
                    return [(first_row + row, x) for row, x in zip(group, sums, strict=True)]

                epilogue.finish_groups(batch, count, span, results)
        epilogue.close()

    def _spans(self, b: Builder, chunk: Vec) -> Iterator[tuple[Tile, Span]]:
        """Loop over a chunk's columns."""
        n, size, (*wider, last) = self.section.n, self.blocking.chunk_columns, self.tiles
        start, stop = chunk * size, min_size(chunk * size + size, n)
        for tile in wider:
            whole = stop - stop % tile.width
            yield from (
                (tile, Span(x, tile.width, None)) for x in b.range(start, whole, tile.width)
            )
            start = whole
        yield from ((last, span) for span in b.spans(stop, start, total=n, lanes=last.width))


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
