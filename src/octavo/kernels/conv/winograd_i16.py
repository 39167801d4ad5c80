"""Exact 3x3 integer convolution with a quarter of the multiplications (Winograd's F(4x4, 3x3)).

It is for x86, where 16-bit products cost at most twice as much as 8-bit ones.

A 6x6 patch of inputs and each filter are transformed, multiplied position by position, summed
over the channels, and transformed back into 4x4 results. With the matrices scaled to whole numbers,
both operands fit in int16 and the result is `SCALE` times the true sum, modulo 2**32. That is 64 *
9, and 9 has an inverse there, so the true sum comes back exactly if it is below `LIMIT`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product, round_up
from octavo.jit.builder import Builder
from octavo.jit.indices import Odometer, min_size
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I16, I32, I64, LANES, Index, Vec
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.gemm.blocking import even_blocks
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.kernels.gemm.microkernel import Tile
from octavo.kernels.gemm.microkernels.avx2.widened import add_word_products
from octavo.runtime.kernel import Job, Kernel, Regions
from octavo.runtime.staging import always_at_run_time

SCALE, LIMIT = 576, 2**25
# The last row should be four times this. That would overflow, so `_back` makes up for it.
FILTER_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))

SIDE, _POSITIONS = 4, 36
# Patches are multiplied in groups of these sizes, and transformed in blocks of at most this many.
_HEIGHTS, _MAX_PATCHES = (2, 4, 6), 18
# This many filters stay in the second-level cache. Then a block is one group, which keeps its
# inputs and products in the first.
_CACHED_FILTERS = 64 * 64


def _forward(x: Sequence[Vec]) -> list[Vec]:
    even, odd = x[4] - (x[2] << 2), x[3] - (x[1] << 2)
    near, far = x[4] - x[2], x[3] - x[1]
    first, last = ((x[0] - x[2]) << 2) + near, x[5] - x[3] - (far << 2)
    return [first, even + odd, even - odd, near + (far + far), near - (far + far), last]


def channel_group(target: Target) -> int:
    """How many channels are transformed at once, which is a register of int16."""
    return LANES * (2 if target.registers >= 32 else 1)


def _patches(shape: Sequence[Index]) -> tuple[Index, ...]:
    return (shape[0], ceil_div(shape[1], SIDE), ceil_div(shape[2], SIDE))


def _back(m: Sequence[Vec]) -> list[Vec]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    doubled = differences[1] + differences[1]
    return [
        m[0] + sums[0] + sums[1],
        differences[0] + doubled,
        sums[0] + (sums[1] << 2),
        differences[0] + ((doubled + m[5]) << 2),
    ]


@dataclass(frozen=True)
class Winograd(Kernel):
    """`shape` is the output's images, rows and columns, which are the source's axes and together
    the epilogue's rows. `weights` are int16 `[position][panel][pair of channels][16][2]`. A task
    multiplies one of the `blocks`, of at most `max_patches`, by `vectors` panels."""

    shape: tuple[Index, Index, Index]
    channels: Index
    columns: Index
    source: Access
    axes: tuple[WindowAxis, WindowAxis]
    zero_point: StagedPointer
    weights: StagedPointer
    epilogue: Epilogue
    vectors: int
    max_patches: int
    blocks: Index

    @staticmethod
    def supports(target: Target, axes: Sequence[WindowAxis]) -> bool:
        geometry = [(axis.kernel, axis.stride, axis.dilation) for axis in axes]
        return (
            geometry == [(3, 1, 1)] * 2 and target.has_pair_products and not target.tile_registers
        )

    @staticmethod
    def division(
        target: Target, shape: Sequence[Index], channels: int, columns: int
    ) -> tuple[int, int, Index]:
        """Return the `vectors`, `max_patches` and `blocks`."""
        vectors, max_patches = Tile.fitting(target, columns).vectors, _MAX_PATCHES
        if target.registers >= 32 and channels * columns <= _CACHED_FILTERS:
            max_patches = _HEIGHTS[-1]
        blocks = even_blocks(
            product(_patches(shape)), max_patches, ceil_div(columns, vectors * LANES)
        )
        return vectors, max_patches, always_at_run_time(blocks)

    @property
    def _width(self) -> int:
        return self.vectors * LANES

    @property
    def _patch_size(self) -> int:
        """A patch's products. The extra line spreads the patches over the cache's sets."""
        return _POSITIONS * self._width + LANES

    def tasks(self) -> Index:
        return self.blocks * ceil_div(self.columns, self._width)

    def multiply_adds(self) -> Index:
        return product(self.shape) * 9 * self.channels * self.columns

    def cycles(self) -> Index:
        return self.multiply_adds() // 60

    def regions(self) -> Regions:
        return {
            "places": (I64, 2 * self.max_patches * SIDE * SIDE),
            "padded": (self.source.dtype, _POSITIONS * round_up(self.channels, LANES)),
            "inputs": (I16, _POSITIONS * self._pitch()),
            "products": (I32, self.max_patches * self._patch_size),
            "halfway": (I32, _POSITIONS * LANES),
        }

    def _pitch(self) -> Index:
        """Transformed inputs are `[position][channel_group][patch][channel]`. The extra line keeps
        the positions from competing for the same cache sets."""
        return round_up(self.channels, 2 * LANES) * self.max_patches + 2 * LANES

    def emit(self, b: Builder, job: Job) -> None:
        scratch, epilogue = job.scratch, EpilogueEmitter(b, self.epilogue)
        grid, tiles = _patches(self.shape), ceil_div(self.columns, self._width)
        transformed, pixels = b.variable(-1), b.variable(0)
        for task in job.tasks():
            block, column = task // tiles, task % tiles * self._width
            start = block * product(grid) // self.blocks
            count = (block + 1) * product(grid) // self.blocks - start
            with b.when(transformed.value.differs(block)):
                transformed.value, pixels.value, cursor = block, 0, Odometer(b, grid, start)
                for patch in b.range(count, nonempty=True):
                    image, y, x = cursor.position
                    corner = (image, y * SIDE, x * SIDE)
                    self._transform(b, scratch, patch, *corner)
                    pixels.value = self._list_pixels(
                        b, scratch["places"], pixels.value, patch, *corner
                    )
                    cursor.advance()
            self._multiply(b, scratch, column, count)
            self._transform_back(b, scratch, count)
            for place, span in Tile(1, self.vectors).spans(b, self.columns, column, epilogue.lanes):

                def result(i: Vec) -> tuple[Index, Vec]:
                    scaled = scratch["products"] + (scratch["places"][2 * i + 1] + place)
                    return scratch["places"][2 * i], scaled.load(span.lanes) * pow(
                        9, -1, 2**32
                    ) >> 6

                epilogue.finish([0], pixels.value, span, result)
        epilogue.close()

    def _transform(
        self, b: Builder, scratch: dict[str, Pointer], patch: Index, image: Vec, y: Vec, x: Vec
    ) -> None:
        down, across = self.axes
        top, left, width = y - down.pad, x - across.pad, ceil_div(self.channels, LANES) * LANES
        zero_point = emitted(self.zero_point)[0]
        corner = b.variable(self.source.at(image, top, left).address)
        steps = [b.variable(b.index(stride)) for stride in self.source.strides[1:3]]
        inside = (top >= 0) & (top + 6 <= down.size) & (left >= 0) & (left + 6 <= across.size)
        with b.when(~inside):
            for position in b.range(_POSITIONS):
                row, column = top + position // 6, left + position % 6
                real = (row >= 0) & (row < down.size) & (column >= 0) & (column < across.size)
                copy = scratch["padded"] + position * width
                with b.branch(real) as (then, otherwise):
                    with then:
                        copy.copy_from(self.source.at(image, row, column), self.channels)
                    with otherwise:
                        copy.fill(zero_point, self.channels)
            corner.value, steps[0].value, steps[1].value = (
                scratch["padded"].address,
                6 * width,
                width,
            )
        lanes = channel_group(b.target)
        centre, (row_step, step) = zero_point.cast(I16).splat(lanes), (x.value for x in steps)
        for span in b.spans(self.channels, lanes=lanes):
            first = Pointer.at(corner.value, zero_point.dtype) + span.start
            target = scratch["inputs"] + (span.start * self.max_patches + patch * lanes)

            def load(i: Index, j: Index) -> Vec:
                return (first + i * row_step + j * step).load(lanes, span.count).cast(I16) - centre

            def store(i: Index, j: Index, value: Vec) -> None:
                (target + (i * 6 + j) * self._pitch()).store(value)

            _both_ways(b, _forward, load, scratch["halfway"].view(I16), store)

    def _transform_back(self, b: Builder, scratch: dict[str, Pointer], count: Vec) -> None:
        """Overwrite each patch's first products with its results."""
        for patch in b.range(count, nonempty=True):
            for place in b.range(0, self._width, LANES):
                first = scratch["products"] + (patch * self._patch_size + place)
                _both_ways(
                    b,
                    _back,
                    lambda i, j: (first + (i * 6 + j) * self._width).load(LANES),
                    scratch["halfway"],
                    lambda i, j, sums: (first + (i * SIDE + j) * self._width).store(sums),
                )

    def _list_pixels(
        self, b: Builder, places: Pointer, listed: Vec, patch: Index, image: Vec, y: Vec, x: Vec
    ) -> Vec:
        """Note the output row of each of a patch's real results, and where the result will lie."""
        _, height, width = self.shape
        count = b.variable(listed)
        for i in b.range(min_size(height - y, SIDE), nonempty=True):
            row = (image * height + y + i) * width + x
            for j in range(SIDE):
                places[2 * (count.value + j)] = row + j
                place = patch * self._patch_size + (i * SIDE + j) * self._width
                places[2 * (count.value + j) + 1] = b.index(place)
            count.value += min_size(width - x, SIDE)
        return count.value

    def _multiply(self, b: Builder, scratch: dict[str, Pointer], column: Vec, count: Vec) -> None:
        size, panels = ceil_div(self.channels, 2) * 2 * LANES, ceil_div(self.columns, LANES)
        numbers = [(column // LANES + i).at_most(panels - 1) for i in range(self.vectors)]
        firsts, group = [emitted(self.weights) + i * size for i in numbers], channel_group(b.target)
        # Each group of patches fetches its part of the lines of the next position's weights.
        pace, lines = (group // 2 << 8) // count, ceil_div(group // 2, 3)
        for position, top, height in self._tiles(b, count):
            weights = [first + position * (panels * size) for first in firsts]
            inputs = scratch["inputs"] + (position * self._pitch() + top * group)

            def prefetch(channel: Index) -> None:
                if self._is_one_group:
                    return
                to_next_task = self.vectors - (_POSITIONS - 1) * panels
                ahead = (b.index(position) < _POSITIONS - 1).select(panels, to_next_task) * size
                ahead += (channel + 2 * (pace * top >> 8)) * LANES
                for panel, line in itertools.product(weights, range(lines)):
                    (panel + ahead + 2 * line * LANES).prefetch()

            totals = [
                [b.variable(b.constant(0, I32, LANES)) for _ in weights] for _ in range(height)
            ]
            sizes = self.max_patches, weights, self.channels
            add_word_products(b, totals, inputs, *sizes, prefetch, group)
            first = scratch["products"] + (top * self._patch_size + position * self._width)
            for row, i in itertools.product(range(height), range(self.vectors)):
                (first + (row * self._patch_size + i * LANES)).store(totals[row][i].value)

    @property
    def _is_one_group(self) -> bool:
        return self.max_patches == _HEIGHTS[-1]

    def _tiles(self, b: Builder, count: Vec) -> Iterator[tuple[Index, Index, int]]:
        """Loop over each position's groups of patches, giving the first and their number."""
        tallest = _HEIGHTS[-1]
        for position in b.range(_POSITIONS):
            if self._is_one_group:
                yield position, 0, tallest
                continue
            for top in b.range(0, count, tallest, nonempty=True):
                for height in _HEIGHTS:
                    with b.when((count - top + 1 & -2).at_most(tallest).equals(height)):
                        yield position, top, height


def _both_ways(
    b: Builder,
    transform: Callable[[Sequence[Vec]], list[Vec]],
    load: Callable[[Index, Index], Vec],
    halfway: Pointer,
    store: Callable[[Index, Index, Vec], None],
) -> None:
    """Transform the rows of a 6x6 patch, and then the columns of that. With few registers,
    the rows wait in `halfway`."""
    if b.target.registers >= 32:
        rows = [transform([load(i, j) for j in range(6)]) for i in range(6)]
        columns: Iterable[tuple[Index, Sequence[Vec]]] = enumerate(zip(*rows, strict=True))
    else:
        for number in b.range(6):
            row = transform([load(number, j) for j in range(6)])
            for j, value in enumerate(row):
                (halfway + (j * 6 + number) * LANES).store(value)
        columns = (
            (j, [(halfway + (j * 6 + i) * LANES).load(LANES) for i in range(6)])
            for j in b.range(len(row))
        )
    for column, values in columns:
        for i, value in enumerate(transform(values)):
            store(i, column, value)
