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
from dataclasses import dataclass, replace

from octavo.graph.dims import ceil_div, product, round_up, typical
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
from octavo.runtime.kernel import Job, Kernel, Regions, Subroutine, unknown
from octavo.runtime.staging import always_at_run_time, at_run_time, multiple_at_run_time

SCALE, LIMIT = 576, 2**25
# The last row should be four times this. That would overflow, so `_back` makes up for it.
FILTER_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))

SIDE, _POSITIONS = 4, 36
# Patches are multiplied in groups of these sizes, and transformed in blocks of at most this many.
_HEIGHTS, _MAX_PATCHES = (2, 4, 6), 18
# This many filters stay in the second-level cache. Then a block is one group, which keeps its
# inputs and products in the first.
_CACHED_FILTERS = 64 * 64


def channel_group(target: Target) -> int:
    """How many channels are transformed at once, which is a register of int16."""
    return LANES * (2 if target.registers >= 32 else 1)


def _grid(shape: Sequence[Index]) -> tuple[Index, ...]:
    return (shape[0], ceil_div(shape[1], SIDE), ceil_div(shape[2], SIDE))


def _patch_size(width: Index) -> Index:
    """A patch's products. The extra line spreads the patches over the cache's sets."""
    return _POSITIONS * width + LANES


def _pitch(channels: Index, max_patches: Index) -> Index:
    """Transformed inputs are `[position][channel_group][patch][channel]`. The extra line keeps the
    positions from competing for the same cache sets."""
    return round_up(channels, 2 * LANES) * max_patches + 2 * LANES


@dataclass(frozen=True)
class Image:
    """`shape` is the output's images, rows and columns, which are the source's axes."""

    shape: tuple[Index, Index, Index]
    channels: Index
    source: Access
    axes: tuple[WindowAxis, WindowAxis]
    zero_point: StagedPointer


@dataclass(frozen=True)
class Winograd(Kernel):
    """The epilogue's rows are the output's pixels. `weights` are int16
    `[position][panel][pair of channels][16][2]`. A task multiplies one of the `blocks`, of at most
    `max_patches`, by `vectors` panels."""

    image: Image
    columns: Index
    weights: StagedPointer
    epilogue: Epilogue
    vectors: int
    max_patches: int
    blocks: Index

    @staticmethod
    def supports(target: Target, axes: Sequence[WindowAxis]) -> bool:
        is_x86 = target.has_pair_products and not target.tile_registers
        return is_x86 and [(x.kernel, x.stride, x.dilation) for x in axes] == [(3, 1, 1)] * 2

    @classmethod
    def of(
        cls, target: Target, image: Image, columns: int, weights: StagedPointer, epilogue: Epilogue
    ) -> Winograd:
        tile, max_patches = Tile.fitting(target, columns), _MAX_PATCHES
        if target.registers >= 32 and typical(image.channels) * columns <= _CACHED_FILTERS:
            max_patches = _HEIGHTS[-1]
        blocks = even_blocks(
            product(_grid(image.shape)), max_patches, ceil_div(columns, tile.width)
        )
        down, across = (replace(axis, size=at_run_time(axis.size)) for axis in image.axes)
        channels = multiple_at_run_time(image.channels, channel_group(target))
        shape, source = at_run_time((image.shape, image.source))
        image = Image(shape, channels, source, (down, across), image.zero_point)
        sizes = tile.vectors, max_patches, always_at_run_time(blocks)
        return cls(image, tile.shared_n(columns), weights, at_run_time(epilogue), *sizes)

    def patch_tiles(self) -> Index:
        """How many times a patch is multiplied by a tile of columns."""
        return product(_grid(self.image.shape)) * ceil_div(self.columns, self.vectors * LANES)

    def tasks(self) -> Index:
        return self.blocks * ceil_div(self.columns, self.vectors * LANES)

    def cycles(self) -> Index:
        return product(self.image.shape) * 9 * self.image.channels * self.columns // 60

    def regions(self) -> Regions:
        channels = self.image.channels
        return {
            "places": (I64, 2 * self.max_patches * SIDE * SIDE),
            "padded": (self.image.source.dtype, _POSITIONS * round_up(channels, LANES)),
            "inputs": (I16, _POSITIONS * _pitch(channels, self.max_patches)),
            "products": (I32, self.max_patches * _patch_size(self.vectors * LANES)),
            "halfway": (I32, _POSITIONS * LANES),
        }

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        epilogue, tile = EpilogueEmitter(b, self.epilogue), Tile(1, self.vectors)
        places, padded, inputs, products, halfway = job.scratch.values()
        sizes = unknown(b, self.max_patches), unknown(b, tile.width)
        transform = TransformInputs(self.image, *sizes, places, padded, inputs, halfway).bind(b)
        panels, operands = unknown(b, ceil_div(self.columns, LANES)), (inputs, products)
        multiply = MultiplyPositions(
            self.image.channels, panels, self.vectors, self.max_patches, self.weights, *operands
        ).bind(b)
        transform_back = TransformProducts(tile.width, products, halfway).bind(b)
        patches, tiles = product(_grid(self.image.shape)), ceil_div(self.columns, tile.width)
        transformed, pixels = b.variable(-1), b.variable(0)
        for task in job.tasks():
            block, column = task // tiles, task % tiles * tile.width
            start = block * patches // self.blocks
            count = (block + 1) * patches // self.blocks - start
            with b.when(transformed.value.differs(block)):
                transformed.value, pixels.value = block, transform(start, count)
            multiply(column // LANES, count)
            transform_back(count)
            for place, span in tile.spans(b, self.columns, column, epilogue.lanes):

                def result(i: Vec) -> tuple[Index, Vec]:
                    scaled = (products + (places[2 * i + 1] + place)).load(span.lanes)
                    return places[2 * i], scaled * pow(9, -1, 2**32) >> 6

                epilogue.finish([0], pixels.value, span, result)
        epilogue.close()


@dataclass(frozen=True)
class TransformInputs(Subroutine):
    """Transform a block of patches, and return the number of their real outputs. For each of those,
    `places` gets its row in the output and where it will lie among the products."""

    image: Image
    max_patches: Vec
    width: Vec
    places: Pointer
    padded: Pointer
    inputs: Pointer
    halfway: Pointer

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (start, count), (_, height, width) = arguments, self.image.shape
        cursor, listed = Odometer(b, _grid(self.image.shape), start), b.variable(0)
        for patch in b.range(count, nonempty=True):
            image, y, x = cursor.position
            y, x = y * SIDE, x * SIDE
            self._transform(patch, *self._corner(image, y, x))
            for i in b.range(min_size(height - y, SIDE), nonempty=True):
                row, entries = (image * height + y + i) * width + x, self.places + 2 * listed.value
                first = b.index(patch * _patch_size(self.width) + i * SIDE * self.width)
                for j in range(SIDE):
                    entries[2 * j], entries[2 * j + 1] = row + j, first + self.width * j
                listed.value += min_size(width - x, SIDE)
            cursor.advance()
        b.ret(listed.value)

    def _corner(self, image: Vec, y: Vec, x: Vec) -> tuple[Pointer, Vec, Vec]:
        """Return a patch's corner and its steps: in the source, or in a copy if it has padding."""
        b, (down, across), source = image.b, self.image.axes, self.image.source
        top, left, width = y - down.pad, x - across.pad, round_up(self.image.channels, LANES)
        inside = (top >= 0) & (top + 6 <= down.size) & (left >= 0) & (left + 6 <= across.size)
        with b.when(~inside):
            for position in b.range(_POSITIONS):
                row, column = top + position // 6, left + position % 6
                copy = self.padded + position * width
                is_real = (row >= 0) & (row < down.size) & (column >= 0) & (column < across.size)
                for real in b.either(is_real):
                    if real:
                        copy.copy_from(source.at(image, row, column), self.image.channels)
                    else:
                        copy.fill(emitted(self.image.zero_point)[0], self.image.channels)
        corner = inside.select(source.at(image, top, left).address, self.padded.address)
        row_step = inside.select(source.strides[1], 6 * width)
        return Pointer.at(corner, source.dtype), row_step, inside.select(source.strides[2], width)

    def _transform(self, patch: Index, corner: Pointer, row_step: Vec, step: Vec) -> None:
        b, channels, lanes = corner.b, self.image.channels, channel_group(corner.b.target)
        centre = emitted(self.image.zero_point)[0].cast(I16).splat(lanes)
        pitch = _pitch(channels, self.max_patches)
        for span in b.spans(channels, lanes=lanes):
            first = corner + span.start
            target = self.inputs + (span.start * self.max_patches + patch * lanes)

            def load(i: Index, j: Index) -> Vec:
                return (first + i * row_step + j * step).load(lanes, span.count).cast(I16) - centre

            def store(i: Index, j: Index, value: Vec) -> None:
                (target + (i * 6 + j) * pitch).store(value)

            _both_ways(b, _forward, load, self.halfway.view(I16), store)


@dataclass(frozen=True)
class MultiplyPositions(Subroutine):
    """Multiply a block of patches by `vectors` panels, at each position. The arguments are the
    first panel and the number of patches."""

    channels: Index
    panels: Vec
    vectors: int
    max_patches: int
    weights: StagedPointer
    inputs: Pointer
    products: Pointer

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (panel, count), panels, group = arguments, self.panels, channel_group(b.target)
        size, width = ceil_div(self.channels, 2) * 2 * LANES, self.vectors * LANES
        numbers = [(panel + i).at_most(panels - 1) for i in range(self.vectors)]
        firsts = [emitted(self.weights) + number * size for number in numbers]
        # Each group of patches fetches its part of the lines of the next position's weights.
        pace, lines = (group // 2 << 8) // count, ceil_div(group // 2, 3)
        for position, top, height in self._tiles(b, count):
            weights = [first + position * (panels * size) for first in firsts]
            inputs = self.inputs + (
                position * _pitch(self.channels, self.max_patches) + top * group
            )

            def prefetch(channel: Index) -> None:
                if self._is_one_group:
                    return
                to_next_task = self.vectors - (_POSITIONS - 1) * panels
                ahead = (b.index(position) < _POSITIONS - 1).select(panels, to_next_task) * size
                ahead += (channel + 2 * (pace * top >> 8)) * LANES
                for first, line in itertools.product(weights, range(lines)):
                    (first + ahead + 2 * line * LANES).prefetch()

            zeros = b.constant(0, I32, LANES)
            totals = [[b.variable(zeros) for _ in weights] for _ in range(height)]
            sizes = self.max_patches, weights, self.channels
            add_word_products(b, totals, inputs, *sizes, prefetch, group)
            products = self.products + (top * _patch_size(width) + position * width)
            for row, i in itertools.product(range(height), range(self.vectors)):
                (products + (row * _patch_size(width) + i * LANES)).store(totals[row][i].value)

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


@dataclass(frozen=True)
class TransformProducts(Subroutine):
    """Overwrite the first products of each of a number of patches with its results."""

    width: int
    products: Pointer
    halfway: Pointer

    def emit(self, b: Builder, *arguments: Vec) -> None:
        for patch in b.range(arguments[0], nonempty=True):
            for place in b.range(0, self.width, LANES):
                first = self.products + (patch * _patch_size(self.width) + place)
                _both_ways(
                    b,
                    _back,
                    lambda i, j: (first + (i * 6 + j) * self.width).load(LANES),
                    self.halfway,
                    lambda i, j, sums: (first + (i * SIDE + j) * self.width).store(sums),
                )


def _forward(x: Sequence[Vec]) -> list[Vec]:
    even, odd = x[4] - (x[2] << 2), x[3] - (x[1] << 2)
    near, far = x[4] - x[2], x[3] - x[1]
    first, last = ((x[0] - x[2]) << 2) + near, x[5] - x[3] - (far << 2)
    return [first, even + odd, even - odd, near + (far + far), near - (far + far), last]


def _back(m: Sequence[Vec]) -> list[Vec]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    doubled = differences[1] + differences[1]
    return [
        m[0] + sums[0] + sums[1],
        differences[0] + doubled,
        sums[0] + (sums[1] << 2),
        differences[0] + ((doubled + m[5]) << 2),
    ]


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
