"""Exact 3x3 integer convolution with a quarter of the multiplications (Winograd's F(4x4, 3x3)).

It is for targets without a byte dot product, where 16-bit products cost little more than 8-bit
ones. A 6x6 patch of inputs and each filter are transformed, multiplied position by position, summed
over the channels, and transformed back into 4x4 results. With the matrices scaled to whole numbers,
both operands fit in int16 and the result is `SCALE` times the true sum, modulo 2**32. That is 64 *
9, and 9 has an inverse there, so the true sum comes back exactly if it is below `LIMIT`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I16, I32, I64, LANES, Index, Vec
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.kernels.gemm.microkernels.avx2.widened import add_word_products
from octavo.runtime.kernel import Job, Kernel, Regions

SCALE, LIMIT = 576, 2**25
# The last row should be four times this. That would overflow, so `_back` makes up for it.
FILTER_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))

_SIDE, _POSITIONS = 4, 36
# Patches are multiplied in groups of these sizes, and transformed in blocks of at most this many.
_HEIGHTS, _BLOCK = (2, 4, 6), 18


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


@dataclass(frozen=True)
class Winograd(Kernel):
    """`shape` is the output's images, rows and columns, which are the source's axes and together
    the epilogue's rows. `weights` are int16 `[position][panel][pair of channels][16][2]`."""

    shape: tuple[Index, Index, Index]
    channels: Index
    columns: Index
    source: Access
    axes: tuple[WindowAxis, WindowAxis]
    zero_point: StagedPointer
    weights: StagedPointer
    epilogue: Epilogue

    @staticmethod
    def supports(target: Target, axes: Sequence[WindowAxis]) -> bool:
        geometry = [(axis.kernel, axis.stride, axis.dilation) for axis in axes]
        return geometry == [(3, 1, 1)] * 2 and target.has_pair_products and not target.has_dot

    def _patches(self) -> tuple[Index, ...]:
        return (self.shape[0], ceil_div(self.shape[1], _SIDE), ceil_div(self.shape[2], _SIDE))

    def _division(self) -> tuple[Index, Index]:
        """Return the number of blocks and the patches in each."""
        count = product(self._patches())
        size = max_size(1, ceil_div(count, max_size(1, ceil_div(count, _BLOCK)) * 2)) * 2
        return ceil_div(count, size), size

    def tasks(self) -> Index:
        return self._division()[0] * ceil_div(self.columns, LANES)

    def multiply_adds(self) -> Index:
        return product(self.shape) * 9 * self.channels * self.columns

    def cycles(self) -> Index:
        return self.multiply_adds() // 60

    def regions(self) -> Regions:
        return {
            "places": (I64, 2 * _BLOCK * _SIDE * _SIDE),
            "padded": (self.source.dtype, _POSITIONS * round_up(self.channels, LANES)),
            "inputs": (I16, _POSITIONS * self._pitch()),
            "products": (I32, _BLOCK * (_POSITIONS + 1) * LANES),
            "halfway": (I32, _POSITIONS * LANES),
        }

    def _pitch(self) -> Index:
        """Transformed inputs are `[position][16 channels][patch][16]`. The extra line keeps the
        positions from competing for the same cache sets."""
        return round_up(self.channels, LANES) * _BLOCK + 2 * LANES

    def emit(self, b: Builder, job: Job) -> None:
        scratch, epilogue = job.scratch, EpilogueEmitter(b, self.epilogue)
        size, panels = self._division()[1], ceil_div(self.columns, LANES)
        transformed, pixels = b.variable(-1), b.variable(0)
        for task in job.tasks():
            block, panel = task // panels, task % panels
            count = min_size(b.index(size), product(self._patches()) - block * size)
            with b.when(transformed.value.differs(block)):
                transformed.value, pixels.value = block, 0
                for patch in b.range(count, nonempty=True):
                    image, y, x = unravel(block * size + patch, self._patches())
                    corner = (b.index(image), b.index(y * _SIDE), b.index(x * _SIDE))
                    self._transform(b, scratch, patch, *corner)
                    pixels.value = self._list_pixels(
                        b, scratch["places"], pixels.value, patch, *corner
                    )
            self._multiply(b, scratch, panel, count)
            for patch in b.range(count, nonempty=True):
                first = scratch["products"] + patch * (_POSITIONS + 1) * LANES
                _both_ways(
                    b,
                    _back,
                    lambda i, j: (first + (i * 6 + j) * LANES).load(LANES),
                    scratch["halfway"],
                    lambda i, j: first + (i * _SIDE + j) * LANES,
                )

            def result(i: Vec) -> tuple[Index, Vec]:
                scaled = (scratch["products"] + scratch["places"][2 * i + 1]).load(LANES)
                return scratch["places"][2 * i], scaled * pow(9, -1, 2**32) >> 6

            stop = min_size(panel * LANES + LANES, self.columns)
            for span in b.spans(stop, panel * LANES, total=self.columns):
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
        centre = zero_point.cast(I16).splat()
        for span in b.spans(self.channels):
            first = Pointer.at(corner.value, zero_point.dtype) + span.start
            target = scratch["inputs"] + (span.start * _BLOCK + patch * LANES)
            _both_ways(
                b,
                _forward,
                lambda i, j: (
                    _channels(first + i * steps[0].value + j * steps[1].value, span) - centre
                ),
                scratch["halfway"].view(I16),
                lambda i, j: target + (i * 6 + j) * self._pitch(),
            )

    def _list_pixels(
        self, b: Builder, places: Pointer, listed: Vec, patch: Index, image: Vec, y: Vec, x: Vec
    ) -> Vec:
        """Note the output row of each of a patch's real results, and where the result will lie."""
        _, height, width = self.shape
        count = b.variable(listed)
        for i in b.range(min_size(height - y, _SIDE), nonempty=True):
            row = (image * height + y + i) * width + x
            for j in range(_SIDE):
                places[2 * (count.value + j)] = row + j
                places[2 * (count.value + j) + 1] = b.index(
                    (patch * (_POSITIONS + 1) + i * _SIDE + j) * LANES
                )
            count.value += min_size(width - x, _SIDE)
        return count.value

    def _multiply(self, b: Builder, scratch: dict[str, Pointer], panel: Vec, count: Vec) -> None:
        pairs, panels = ceil_div(self.channels, 2), ceil_div(self.columns, LANES)
        # The weights of the next position are fetched a third at a time by the groups of patches.
        for position in b.range(_POSITIONS):
            weights = emitted(self.weights) + (position * panels + panel) * pairs * 2 * LANES
            ahead = weights + panels * pairs * 2 * LANES
            for top in b.range(0, count, _HEIGHTS[-1], nonempty=True):
                inputs = scratch["inputs"] + (position * self._pitch() + top * LANES)

                def prefetch(channel: Index) -> None:
                    for line in range(3):
                        (ahead + (channel + 2 * (top // 2 + line)) * LANES).prefetch()

                for height in _HEIGHTS:
                    with b.when((count - top + 1 & -2).at_most(_HEIGHTS[-1]).equals(height)):
                        accumulators = [
                            [b.variable(b.constant(0, I32, LANES))] for _ in range(height)
                        ]
                        add_word_products(
                            b, accumulators, inputs, _BLOCK, weights, self.channels, prefetch
                        )
                        for row, (total,) in enumerate(accumulators):
                            place = ((top + row) * (_POSITIONS + 1) + position) * LANES
                            (scratch["products"] + place).store(total.value)


def _channels(first: Pointer, span: Span) -> Vec:
    return first.load(LANES, span.count).cast(I16)


def _both_ways(
    b: Builder,
    transform: Callable[[Sequence[Vec]], list[Vec]],
    load: Callable[[Index, Index], Vec],
    halfway: Pointer,
    place: Callable[[Index, Index], Pointer],
) -> None:
    """Transform the rows of a 6x6 patch, and then the columns of that."""
    for i in b.range(6):
        row = transform([load(i, j) for j in range(6)])
        for j, value in enumerate(row):
            (halfway + (j * 6 + i) * LANES).store(value)
    for column in b.range(len(row)):
        values = transform([(halfway + (column * 6 + i) * LANES).load(LANES) for i in range(6)])
        for i, value in enumerate(values):
            place(i, column).store(value)
