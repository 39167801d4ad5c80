"""float32 convolution over one or two axes, by minimal filtering: 16 multiplications in place of 36
for a 3x3 filter, and 7 in place of 10 for one of five taps.

A *patch* is the inputs of up to 2x2 outputs. A block of patches is transformed, each plane of it is
an ordinary GEMM, and the planes' sums are combined into the results.

An infinite input meets itself with both signs there, and gives NaN where the plain sum would be
infinite. So any result that is not finite is computed again as the plain sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import Odometer, min_size, offset, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I64, LANES, U8, Index, Multiple, Vec
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.conv.minimal_filtering import Combination, Filtering, nested_planes
from octavo.kernels.gemm.blocking import even_blocks
from octavo.kernels.gemm.core import MultiplyPanels, list_lines
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import Im2col, WindowAxis, Windows
from octavo.kernels.gemm.microkernel import Block, Tile
from octavo.kernels.gemm.microkernels.f32 import FloatMicrokernel
from octavo.runtime.kernel import Job, Kernel, Regions, Subroutine, unknown

# Enough patches to spread the reading of weights over, and few enough to stay in the cache.
_BLOCK_PATCHES = 48
# This many weights stay in the second-level cache from one block to the next.
_CACHED_WEIGHTS = 2**17


@dataclass(frozen=True)
class Patches:
    """`shape` is the output's images, rows and columns, which are the source's axes. On a paired
    axis a patch's two outputs are one dilation apart, so that they share their inputs."""

    source: Access
    shape: tuple[Index, Index, Index]
    channels: Index
    axes: tuple[WindowAxis, WindowAxis]
    filterings: tuple[Filtering, Filtering]

    @property
    def grid(self) -> tuple[Index, ...]:
        """The images, and for each axis the groups of patches and the patches in a group."""
        grid = [self.shape[0]]
        for size, axis, filtering in zip(self.shape[1:], self.axes, self.filterings, strict=True):
            pairs = (ceil_div(size, 2 * axis.dilation), axis.dilation)
            grid += pairs if filtering.paired else (size, 1)
        return tuple(grid)

    def first_output(self, position: list[Vec]) -> list[Vec]:
        along = zip(position[1::2], position[2::2], self.axes, self.filterings, strict=True)
        return [group * (2 * x.dilation) + i if how.paired else group for group, i, x, how in along]

    @property
    def windows(self) -> Im2col:
        """The patches as if they were a convolution's windows, which serves for prefetching."""
        axes = tuple(
            replace(axis, kernel=how.inputs, stride=axis.stride * how.outputs)
            for axis, how in zip(self.axes, self.filterings, strict=True)
        )
        return Im2col(self.source, self.shape, self.channels, axes)

    @property
    def outputs(self) -> int:
        return math.prod(x.outputs for x in self.filterings)

    @property
    def depths(self) -> list[int]:
        """How many terms each plane has. Its K is that many times the channels."""
        return [len(terms) for terms in nested_planes(*self.filterings)]

    def blocks(self, tiles: Index) -> Index:
        return even_blocks(product(self.grid), _BLOCK_PATCHES, tiles)

    @property
    def pitch(self) -> Index:
        """The floats from one transformed patch to the next, an odd number of cache lines."""
        return (self.channels * sum(self.depths) // 32 * 2 + 3) * LANES


@dataclass(frozen=True)
class FloatWinograd(Kernel):
    """`weights` are `[tile of columns][plane][panel][K of the plane][16]`, and `filters` are the
    model's own. The epilogue's rows are the output's pixels."""

    patches: Patches
    columns: Index
    tile: Tile
    weights: StagedPointer
    filters: StagedPointer
    epilogue: Epilogue
    blocks: Index

    def tasks(self) -> Index:
        return self.blocks * ceil_div(self.columns, self.tile.width)

    def cycles(self) -> Index:
        patches = self.patches
        return product(patches.grid) * sum(patches.depths) * patches.channels * self.columns // 16

    def regions(self) -> Regions:
        patches, (down, across) = self.patches, self.patches.filterings
        return {
            "transformed": (F32, _BLOCK_PATCHES * patches.pitch),
            "padded": (F32, down.inputs * across.inputs * patches.channels),
            "planes": (F32, len(patches.depths) * self._plane_size),
            "pixels": (I64, 2 * patches.outputs * _BLOCK_PATCHES + 3),
            "addresses": (I64, _BLOCK_PATCHES + self.tile.height),
        }

    @property
    def _plane_size(self) -> int:
        """An extra line keeps the planes from competing for the same cache sets."""
        return _BLOCK_PATCHES * self.tile.width + LANES

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        patches, tile, scratch = self.patches, self.tile, job.scratch
        epilogue, total = EpilogueEmitter(b, self.epilogue), product(patches.grid)
        tiles, transformed = ceil_div(self.columns, tile.width), b.variable(-1)
        frontier = b.variable(0)
        sums, pixels = scratch["planes"], scratch["pixels"] + 1
        places = scratch["transformed"], scratch["padded"], scratch["pixels"]
        transform = TransformPatches(
            patches, *places, *(unknown(b, x) for x in (tile.width, self._plane_size))
        ).bind(b)
        combine = CombinePlanes(patches.filterings, sums, unknown(b, self._plane_size)).bind(b)
        for task in job.tasks():
            block, column = task // tiles, task % tiles * tile.width
            start = block * total // self.blocks
            count = (block + 1) * total // self.blocks - start
            with b.when(transformed.value.differs(block)):
                transformed.value = block
                frontier.value = transform(start, count)
            listed = scratch["pixels"][0]
            for plane in self._multiply_planes(b, scratch, column, count, frontier.value):
                first, stop = (end * listed // len(patches.depths) for end in (plane, plane + 1))
                for i in b.range(first, stop):
                    epilogue.prefetch([0], pixels[2 * i], column, tile.width)

            def sums_of(i: Index) -> Pointer:
                return sums + pixels[2 * i + 1]

            with b.when(combine(count * tile.width).differs(0), rarely=True):
                self._sum_plainly(b, pixels, listed, column, sums_of)
            # On a dilated axis the last patches can lie wholly past the output's edge.
            with b.when(listed > 0):
                for place, span in tile.spans(b, self.columns, column, epilogue.lanes):
                    epilogue.finish(
                        [0],
                        listed,
                        span,
                        lambda i: (pixels[2 * i], (sums_of(i) + place).load(span.lanes)),
                    )
        epilogue.close()

    def _multiply_planes(
        self, b: Builder, scratch: dict[str, Pointer], column: Vec, count: Vec, frontier: Vec
    ) -> Iterator[Index]:
        """Loop over the planes, giving each one's number before it is multiplied."""
        patches, tile, depths = self.patches, self.tile, self.patches.depths
        ends = b.stack(I64, len(depths) + 1)
        ends.store(b.constant([0, *itertools.accumulate(depths)], I64))
        weights = emitted(self.weights) + column * (patches.channels * sum(depths))
        no_lines, zero = list_lines(b, (), count > 0), b.index(0)
        # Few weights stay in the cache, and then the source is what to prefetch.
        is_few = b.index(patches.channels * sum(depths) * self.columns) <= _CACHED_WEIGHTS
        is_last = column + tile.width >= self.columns
        per_term = (is_few & is_last).select(
            count * patches.windows.bytes_per_row // sum(depths), 0
        )
        for plane in b.range(len(depths)):
            yield plane
            start, k = (
                ends[plane] * patches.channels,
                (ends[plane + 1] - ends[plane]) * patches.channels,
            )
            own = {
                "accumulators": scratch["planes"] + plane * self._plane_size,
                "addresses": scratch["addresses"],
                "rows": scratch["transformed"] + start,
            }
            block = Block(b, tile, k, 0, zero, count, own)
            for row in b.range(count + tile.height, nonempty=True):
                block.note_piece(row, 0, own["rows"] + min_size(count - 1, row) * patches.pitch)
            microkernel = FloatMicrokernel(Access((weights + start * tile.width).view(U8)))
            rows = Im2col(Access(own["rows"]), (count,), k)
            n = Multiple(b.index(tile.width), LANES)
            core = MultiplyPanels.of(microkernel, tile, rows, n, (zero, count), tuple(own.items()))
            core.bind(b)(
                0,
                no_lines,
                frontier + ends[plane] * per_term,
                (ends[plane + 1] - ends[plane]) * per_term,
            )

    def _sum_plainly(
        self,
        b: Builder,
        pixels: Pointer,
        listed: Vec,
        column: Vec,
        sums_of: Callable[[Index], Pointer],
    ) -> None:
        patches, stop = self.patches, min_size(column + self.tile.width, self.columns)
        down, across = (
            replace(axis, **{name: cast(int, unknown(b, x)) for name, x in vars(axis).items()})
            for axis in patches.axes
        )
        source = replace(
            patches.source, strides=tuple(unknown(b, x) for x in patches.source.strides)
        )
        plain = SumPlainly(
            source, unknown(b, patches.channels), (down, across), emitted(self.filters)
        ).bind(b)
        for i in b.range(listed):
            plain(sums_of(i).address, column, stop, *unravel(pixels[2 * i], patches.shape))


@dataclass(frozen=True)
class TransformPatches(Subroutine):
    """Write a row of terms for each patch of a block. `pixels` gets the number of real outputs, and
    for each its row in the output and where its sums will lie in the planes. Returns the address of
    what the next block will read."""

    patches: Patches
    transformed: Pointer
    padded: Pointer
    pixels: Pointer
    width: Vec
    plane_size: Vec

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (first, count), patches = arguments, self.patches
        cursor, listed = Odometer(b, patches.grid, first), b.variable(0)
        for patch in b.range(count, nonempty=True):
            image, (y, x) = cursor.position[0], patches.first_output(cursor.position)
            self._transform(self.transformed + patch * patches.pitch, *self._inputs(image, y, x))
            (_, height, width), (down, across) = patches.shape, patches.axes
            outputs = itertools.product(*(range(how.outputs) for how in patches.filterings))
            for number, (i, j) in enumerate(outputs):
                row, column = y + down.dilation * i, x + across.dilation * j
                entry = self.pixels + (1 + 2 * listed.value)
                entry[0] = (image * height + row) * width + column
                entry[1] = self.plane_size * number + patch * self.width
                listed.value += b.index((row < height) & (column < width))
            cursor.advance()
        self.pixels[0] = listed.value
        along = zip(patches.first_output(cursor.position), patches.filterings, strict=True)
        following = [cursor.position[0], *(at // how.outputs for at, how in along)]
        b.ret(Windows(patches.windows, following).frontier().address)

    def _inputs(self, image: Vec, y: Vec, x: Vec) -> tuple[Pointer, list[Vec]]:
        """Return a patch's corner and its steps: in the source, or in a copy if it has padding."""
        b, patches, channels = image.b, self.patches, self.patches.channels
        axes, sizes = patches.axes, [how.inputs for how in patches.filterings]
        corner = [at * axis.stride - axis.pad for at, axis in zip((y, x), axes, strict=True)]
        first = patches.source.at(image, *corner)
        steps = [
            s * axis.dilation for s, axis in zip(patches.source.strides[1:], axes, strict=True)
        ]

        def is_inside(taps: Sequence[Index]) -> Vec:
            top, left = (
                at + i * axis.dilation for at, i, axis in zip(corner, taps, axes, strict=True)
            )
            return (top >= 0) & (top < axes[0].size) & (left >= 0) & (left < axes[1].size)

        whole = is_inside([0, 0]) & is_inside([size - 1 for size in sizes])
        with b.when(~whole):
            for i in b.range(math.prod(sizes)):
                taps, copy = unravel(i, sizes), self.padded + i * channels
                for real in b.either(is_inside(taps)):
                    if real:
                        copy.copy_from(first + offset(taps, steps), channels)
                    else:
                        copy.fill(b.constant(0, F32), channels)
        own_steps = (channels * sizes[1], channels)
        return Pointer.at(whole.select(first.address, self.padded.address), F32), [
            whole.select(b.index(step), own) for step, own in zip(steps, own_steps, strict=True)
        ]

    def _transform(self, row: Pointer, corner: Pointer, steps: list[Vec]) -> None:
        channels = self.patches.channels
        terms = list(enumerate(itertools.chain(*nested_planes(*self.patches.filterings))))
        for span in row.b.spans(channels):

            def load(j: int, i: int) -> Vec:
                return (corner + offset((i, j), steps) + span.start).load(LANES, span.count)

            for down in itertools.chain(*self.patches.filterings[0].planes):
                columns = cache(lambda j: _combined(down.inputs, partial(load, j)))
                for number, (own, across) in terms:
                    if own == down:
                        value = _combined(across.inputs, columns)
                        (row + channels * number + span.start).store(value, span.count)


@dataclass(frozen=True)
class CombinePlanes(Subroutine):
    """Overwrite the first planes with the outputs, and return whether any is not finite."""

    filterings: tuple[Filtering, Filtering]
    sums: Pointer
    plane_size: Vec

    def emit(self, b: Builder, *arguments: Vec) -> None:
        (count,), (down, across) = arguments, self.filterings
        suspect = b.variable(b.constant(0, F32, LANES))
        for place in b.range(0, count, LANES, nonempty=True):

            def plane(number: int) -> Pointer:
                return self.sums + place + self.plane_size * number

            def load(i: int, j: int) -> Vec:
                return plane(i * len(across.planes) + j).load(LANES)

            halfway = [
                [_combined(x, partial(load, i)) for x in across.results]
                for i in range(len(down.planes))
            ]
            results = [
                _combined(y, column.__getitem__)
                for y in down.results
                for column in zip(*halfway, strict=True)
            ]
            for number, result in enumerate(results):
                plane(number).store(result)
            suspect.value += sum(results[1:], results[0]) * 0.0
        b.ret(suspect.value.differs(suspect.value).bits())


@dataclass(frozen=True)
class SumPlainly(Subroutine):
    """For one pixel, compute again the sums that are not finite. Each stops once it is NaN."""

    source: Access
    channels: Vec
    axes: tuple[WindowAxis, WindowAxis]
    filters: Pointer

    def emit(self, b: Builder, *arguments: Vec) -> None:
        address, first, stop, image, *pixel = arguments
        sums, (down, across) = Pointer.at(address, F32) + -first, self.axes
        shape = (self.channels, down.kernel, across.kernel)
        for column in b.range(first, stop):
            with b.when((sums[column] * 0.0).differs(0.0)):
                total, i = b.variable(b.constant(0, F32)), b.variable(0)
                with b.loop() as proceed_if:
                    proceed_if((i.value < product(shape)) & total.value.equals(total.value))
                    channel, *taps = unravel(i.value, shape)
                    y, x = (
                        at * axis.stride + tap * axis.dilation - axis.pad
                        for at, tap, axis in zip(pixel, taps, self.axes, strict=True)
                    )
                    with b.when((y >= 0) & (y < down.size) & (x >= 0) & (x < across.size)):
                        weight = self.filters[column * product(shape) + i.value]
                        total.value = fma(self.source.at(image, y, x)[channel], weight, total.value)
                    i.value += 1
                sums[column] = total.value


def _combined(combination: Combination, part: Callable[[int], Vec]) -> Vec:
    """The factors are 1 or -1, and the first is 1."""
    first, *others = combination
    total = part(first)
    for i in others:
        total = total + part(i) if combination[i] > 0 else total - part(i)
    return total
