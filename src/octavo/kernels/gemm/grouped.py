"""A grouped GEMM, for a mixture of experts: each row is multiplied by the matrix that it names.

One step sorts the rows into blocks that share an expert. The next runs the ordinary microkernels on
each block, so an expert's weights are read once for all its rows, and not at all if it has none.
"""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import is_constant, max_size, min_size
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I64, LANES, Index, Vec
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.gemm.core import MultiplyPanels, PackRows, Scratch, core_regions, list_lines
from octavo.kernels.gemm.im2col import Im2col
from octavo.kernels.gemm.microkernel import Microkernel, Tile
from octavo.runtime.kernel import Job, Kernel, Regions

# A task takes about this many columns of one block.
_TASK_COLUMNS = 128


@dataclass(frozen=True)
class Groups:
    """The rows, which are `slots` for each token, in the order of their experts.

    `order` has the rows' numbers. `blocks` has three numbers for each block: its expert, where it
    starts in `order`, and its rows, which are at most `block_rows` and 0 for a block not in use.
    """

    tokens: Index
    slots: Index
    experts: Index
    block_rows: Index
    order: StagedPointer
    blocks: StagedPointer

    @property
    def rows(self) -> Index:
        return self.tokens * self.slots

    @property
    def count(self) -> Index:
        return max_blocks(self.rows, self.experts, self.block_rows)


def max_blocks(rows: Index, experts: Index, block_rows: Index) -> Index:
    """Each expert has at most one block that is not full."""
    return min_size(rows, experts + rows // block_rows)


@dataclass(frozen=True)
class SortIntoGroups(Kernel):
    """A counting sort. `chosen` has each row's expert, by token and slot."""

    chosen: Access
    groups: Groups

    def tasks(self) -> Index:
        return 1

    def cycles(self) -> Index:
        return 8 * (self.groups.rows + self.groups.experts)

    def regions(self) -> Regions:
        return {"places": (I64, self.groups.experts)}

    def emit(self, b: Builder, job: Job) -> None:
        groups, places = self.groups, job.scratch["places"]
        for _ in job.tasks():
            places.fill(b.index(0), groups.experts)
            for row in b.range(groups.rows):
                expert = self._expert(b, job, row)
                places[expert] += 1
            self._list_blocks(b, places)
            for row in b.range(groups.rows):
                expert = self._expert(b, job, row)
                emitted(groups.order)[places[expert]] = b.index(row)
                places[expert] += 1

    def _expert(self, b: Builder, job: Job, row: Index) -> Vec:
        slots, count = self.groups.slots, self.groups.experts
        expert = b.index(self.chosen.at(row // slots, row % slots)[0])
        with b.when((expert < 0) | (expert >= count), rarely=True):
            job.fail(expert, count)
        return expert.at_least(0).at_most(count - 1)

    def _list_blocks(self, b: Builder, places: Pointer) -> None:
        """Also turn each expert's count of rows into the place of its first."""
        groups, blocks = self.groups, emitted(self.groups.blocks)
        blocks.fill(b.index(0), 3 * groups.count)
        start, listed = b.variable(0), b.variable(0)
        for expert in b.range(groups.experts):
            first = start.value
            stop = start.value = first + places[expert]
            places[expert] = first
            for top in b.range(first, stop, groups.block_rows):
                block = blocks + 3 * listed.value
                block[0], block[1] = b.index(expert), b.index(top)
                block[2] = (stop - top).at_most(groups.block_rows)
                listed.value += 1


@dataclass(frozen=True)
class GroupedGemm(Kernel):
    """`source` and `output` have strides for tokens and slots, and their rows are contiguous. The
    microkernel's weights have a stride for experts. Blocks of one row use the last tile."""

    groups: Groups
    source: Access
    output: Access
    k: Index
    n: Index
    compiled_n: Index
    microkernel: Microkernel
    tiles: tuple[Tile, Tile]

    @property
    def _chunks(self) -> Index:
        return ceil_div(self.n, _TASK_COLUMNS)

    def tasks(self) -> Index:
        return self.groups.count * self._chunks

    def cycles(self) -> Index:
        return (self.groups.rows + 4 * self.groups.count) * self.n * self.k // 40

    def regions(self) -> Regions:
        rows, (tile, gemv_tile) = self.groups.block_rows, self.tiles
        source = Im2col(self.source, (rows,), self.k)
        for_one_row = core_regions(self.microkernel, gemv_tile, source, 2)
        return {
            "sorted_rows": (F32, rows * self.k),
            **{
                name: (dtype, max_size(count, for_one_row[name][1]))
                for name, (dtype, count) in core_regions(
                    self.microkernel, tile, source, rows
                ).items()
            },
        }

    def emit(self, b: Builder, job: Job) -> None:
        groups, packed = self.groups, b.variable(-1)
        for task in job.tasks():
            number, part = task // self._chunks, task % self._chunks
            expert, first, rows = (emitted(groups.blocks)[3 * number + i] for i in range(3))
            order = emitted(groups.order) + first
            microkernel = self.microkernel.within([expert])
            with b.when(rows > 0):
                is_new = packed.value.differs(number)
                packed.value = number
                with b.when(is_new):
                    for row in b.range(rows, nonempty=True):
                        gathered = job.scratch["sorted_rows"] + row * self.k
                        gathered.copy_from(self._row(self.source, order[row]), self.k)
                for has_one_row in b.either(rows.equals(1)):
                    tile = self.tiles[has_one_row]
                    with b.when(is_new):
                        self._pack(b, job, microkernel, tile, rows)
                    self._multiply(b, job, microkernel, tile, order, rows, part)

    def _row(self, matrix: Access, number: Vec) -> Pointer:
        return matrix.at(number // self.groups.slots, number % self.groups.slots)

    def _sorted(self, job: Job, rows: Vec) -> Im2col:
        return Im2col(Access(job.scratch["sorted_rows"], (self.k,)), (rows,), self.k)

    def _pack(self, b: Builder, job: Job, microkernel: Microkernel, tile: Tile, rows: Vec) -> None:
        packer = microkernel.packing_for([(microkernel, self.compiled_n)])
        PackRows(self._sorted(job, rows), packer, tile, _shared(job)).bind(b)(0, rows)

    def _multiply(
        self,
        b: Builder,
        job: Job,
        microkernel: Microkernel,
        tile: Tile,
        order: Pointer,
        rows: Vec,
        part: Vec,
    ) -> None:
        """Multiply a block by one part of the columns, and store each row where it belongs."""
        sizes = self._sorted(job, rows), self.compiled_n, (b.index(0), rows)
        multiply = MultiplyPanels.of(microkernel, tile, *sizes, _shared(job)).bind(b)
        no_lines = list_lines(b, (), rows > 0)
        step, whole = tile.width, is_constant(self.n % LANES, 0)
        first, stop = (end * ceil_div(self.n, step) // self._chunks for end in (part, part + 1))
        for column in b.range(first * step, stop * step, step):
            multiply(column, no_lines, 0, 0)
            for row in b.range(rows, nonempty=True):
                sums = job.scratch["accumulators"] + row * tile.width
                output = self._row(self.output, order[row])
                for vector in range(tile.vectors):
                    start = column + vector * LANES
                    with b.when(b.index(start) < self.n):
                        count = None if whole else min_size(b.index(self.n - start), LANES)
                        (output + start).store((sums + vector * LANES).load(LANES), count)


def _shared(job: Job) -> Scratch:
    """Return the regions that an ordinary GEMM has too, so that it has the same subroutines."""
    return tuple(item for item in job.scratch.items() if item[0] != "sorted_rows")
