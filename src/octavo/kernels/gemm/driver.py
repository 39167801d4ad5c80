"""The GEMM driver: the loop nest that every matrix product and convolution shares.

A thread packs a block of rows into its own cache, then takes the weights a few panels at a time:
it multiplies each tile of rows by them, and passes the accumulators through the epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product, typical
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES, Index, Vec
from octavo.kernels.elementwise.expressions import cost
from octavo.kernels.gemm.blocking import Blocking, blocking_for
from octavo.kernels.gemm.core import MultiplyPanels, PackRows, core_regions, list_lines
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import Im2col
from octavo.kernels.gemm.microkernel import Microkernel, Tile
from octavo.runtime.kernel import Job, Kernel, Regions, Stream
from octavo.runtime.plan import THREADS
from octavo.runtime.staging import (
    RunTimeSize,
    always_at_run_time,
    at_run_time,
    select_at_run_time,
)

# A piece of a window that is shorter than this, in bytes, is not worth a loop of its own.
_SHORTEST_PIECE = 32
# A thread prefetches its next block if it has at least this many.
_MIN_BLOCKS = 3


@dataclass(frozen=True)
class Section:
    """One matrix of weights, with N columns, and what becomes of its results."""

    n: Index
    microkernel: Microkernel
    epilogue: Epilogue

    def stream(self, k: Index, blocking: Blocking) -> Stream:
        size = blocking.chunk_columns // LANES * self.microkernel.panel_bytes(k)
        return Stream(self.microkernel.weights.pointer, size, blocking.chunks)


def gemm_cycles(batch: tuple[Index, ...], source: Im2col, sections: Sequence[Section]) -> Index:
    per_result = source.k + 2 * cost(sections[0].epilogue.expression)
    return product(batch) * (source.m + 4) * sum(x.n for x in sections) * per_result // 40


@dataclass(frozen=True)
class Gemm(Kernel):
    """For each position in `batch`, multiply the rows of `source` by each section's weights.

    The sections' microkernels differ only in their addresses. A task takes its share of each
    section in turn, so an epilogue may read an earlier one's results in the same place, if they
    have equal N.
    """

    batch: tuple[Index, ...]
    source: Im2col
    tile: Tile
    sections: tuple[Section, ...]
    # Each section's N as its microkernel gets it.
    compiled_n: tuple[Index, ...]
    blocking: Blocking
    # How much of the source to prefetch for the next block.
    upcoming_bytes: Index

    @classmethod
    def of(
        cls,
        target: Target,
        batch: tuple[Index, ...],
        source: Im2col,
        tile: Tile,
        sections: Sequence[Section],
    ) -> Gemm:
        """A network's layers come in dozens of sizes, and code for each would be slow to compile.
        So this leaves to run time every size that costs nothing there."""
        widths = tuple(section.n for section in sections)
        first = sections[0].microkernel
        row = first.row_bytes(source.k), first.row_cost
        blocking = blocking_for(product(batch), source.m, widths, source.k, *row, tile)
        upcoming = _upcoming_bytes(source, blocking)
        source = source.shared(_reads_in_place(target, source, first))
        compiled_n = tuple(x.microkernel.compiled_n(x.n) for x in sections)
        shared = tuple(
            Section(tile.shared_n(x.n), x.microkernel, at_run_time(x.epilogue)) for x in sections
        )
        return cls(at_run_time(batch), source, tile, shared, compiled_n, blocking, upcoming)

    def tasks(self) -> Index:
        return product(self.batch) * self.blocking.blocks * self.blocking.chunks

    def cycles(self) -> Index:
        return gemm_cycles(self.batch, self.source, self.sections)

    def stream(self) -> Stream:
        return self.sections[0].stream(self.source.k, self.blocking)

    def regions(self) -> Regions:
        microkernel = self.sections[0].microkernel
        return core_regions(microkernel, self.tile, self.source, self.blocking.max_rows)

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        tile, blocking, scratch = self.tile, self.blocking, tuple(job.scratch.items())
        epilogues = [EpilogueEmitter(b, section.epilogue) for section in self.sections]
        widths = [section.n for section in self.sections]
        packed, frontier = b.variable(-1), b.variable(0)
        next_step = job.upcoming()
        for task in job.tasks():
            block = task // blocking.chunks
            *batch, number = unravel(block, (*self.batch, blocking.blocks))
            first_row = b.index(number * blocking.block_rows)
            rows = min_size(b.index(blocking.block_rows), self.source.m - first_row)
            microkernels = [section.microkernel.within(batch) for section in self.sections]
            matrices = list(zip(microkernels, self.compiled_n, strict=True))
            with b.when(packed.value.differs(block)):
                packed.value = block
                source = self.source.within(batch)
                packer = microkernels[0].packing_for(matrices)
                frontier.value = PackRows(source, packer, tile, scratch).bind(b)(first_row, rows)
            for turn in b.range(len(matrices)):
                microkernel, n = select_at_run_time(turn, matrices)
                core = MultiplyPanels.of(
                    microkernel, tile, self.source, n, (first_row, rows), scratch
                )
                multiply = core.bind(b)
                part = task - block * blocking.chunks
                start, stop = self._share(part, select_at_run_time(turn, widths))
                position = task, part, b.index(turn)
                address, size = self._afterwards(position, microkernels, frontier.value, next_step)
                # A tile's prefetches can cover half as much as its weights.
                size = size.at_most(
                    self._tile_bytes * max_size(2, ceil_div(rows, tile.height)) // 2
                )
                for column in b.range(start, stop, tile.width, nonempty=len(widths) == 1):
                    lines = b.variable(0)
                    for i in _on_turn(b, turn, len(epilogues)):
                        lines.value = self._lines(
                            b, epilogues[i], widths[i], batch, first_row, column
                        )
                    is_last = b.index(column + tile.width) >= stop
                    multiply(column, lines.value, address, is_last.select(size, 0))
                    for i in _on_turn(b, turn, len(epilogues)):
                        for place, span in tile.spans(b, widths[i], column, epilogues[i].lanes):
                            first: Pointer = job.scratch["accumulators"] + place
                            epilogues[i].finish(
                                batch,
                                rows,
                                span,
                                lambda row: (
                                    first_row + row,
                                    (first + row * tile.width).load(span.lanes),
                                ),
                            )
        for epilogue in epilogues:
            epilogue.close()

    @property
    def _tile_bytes(self) -> Index:
        return self.tile.vectors * self.sections[0].microkernel.panel_bytes(self.source.k)

    def _afterwards(
        self,
        position: tuple[Vec, Vec, Vec],
        microkernels: Sequence[Microkernel],
        next_source: Vec,
        next_step: tuple[Vec, Vec, Vec],
    ) -> tuple[Vec, Vec]:
        """Return the address and size of what a thread needs after a task's turn at a section."""
        (task, part, turn), (last_task, step_weights, step_size) = position, next_step
        ends_task = turn >= len(microkernels) - 1
        ends_block = ends_task & (part + 1 >= self.blocking.chunks)
        turn, part = ends_task.select(0, turn + 1), ends_task.select(part + 1, part)
        matrices = [
            (x.weights.at().address, y.n) for x, y in zip(microkernels, self.sections, strict=True)
        ]
        first, n = select_at_run_time(turn, matrices)
        column = self._share(ends_block.select(0, part), n)[0]
        weights = first + column // self.tile.width * self._tile_bytes
        wants_source = ends_block & (task.b.index(self.upcoming_bytes) > 0)
        ends_share = ends_task & task.equals(last_task)
        address = ends_share.select(step_weights, wants_source.select(next_source, weights))
        size = wants_source.select(task.b.index(self.upcoming_bytes), self._tile_bytes)
        return address, ends_share.select(step_size, size)

    def _share(self, part: Vec, n: Index) -> tuple[Vec, Vec]:
        """Return the columns that a task's tiles start between, in a section whose chunks the tasks
        share evenly."""
        first, stop, chunk = part, part + 1, self.blocking.chunk_columns
        if len(self.sections) > 1:
            own = ceil_div(n, chunk)
            first, stop = (end * own // self.blocking.chunks for end in (first, stop))
        return first * chunk, min_size(stop * chunk, n)

    def _lines(
        self,
        b: Builder,
        epilogue: EpilogueEmitter,
        n: Index,
        batch: list[Index],
        row: Index,
        column: Index,
    ) -> Vec:
        """List the cache lines that the epilogue will touch, for the microkernel to prefetch."""
        lines = epilogue.lines(batch, row, column, self.tile.width)
        return list_lines(b, lines, epilogue.starts_line(column) | (self.tile.vectors > 1))


def _upcoming_bytes(source: Im2col, blocking: Blocking) -> Index:
    """Nothing, if a thread's next block is unlikely to be the following one, or if the rows are
    too far apart to fetch what lies between them."""
    if typical(source.bytes_per_row) > 2 * typical(source.k) * source.source.dtype.itemsize:
        return RunTimeSize(0)
    is_long = min_size(1, blocking.blocks // (_MIN_BLOCKS * THREADS))
    return always_at_run_time(is_long * blocking.block_rows * source.bytes_per_row)


def _reads_in_place(target: Target, source: Im2col, microkernel: Microkernel) -> bool:
    length = source.piece_length
    is_long = not source.axes or typical(length) * source.source.dtype.itemsize >= _SHORTEST_PIECE
    return is_long and microkernel.reads_in_place(target, length)


def _on_turn(b: Builder, turn: Index, count: int) -> Iterator[int]:
    """Emit a block for each section, which runs only on its turn."""
    for section in range(count):
        with b.when(turn.equals(section)) if isinstance(turn, Vec) else nullcontext():
            yield section
