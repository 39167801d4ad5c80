"""Depthwise convolution, channels last.

Each input row is converted and padded once, into a ring of rows in scratch memory. 8-bit depthwise
products are taken in float32, where they are exact as long as `fits_float32` holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from octavo.graph.dims import ceil_div, product, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import F32, I32, LANES, Index, Vec
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.runtime.kernel import Job, Kernel, Regions

# A task is a patch of outputs of at most this many rows, columns and channels.
_ROWS, _COLUMNS, CHANNELS = 12, 56, 64
# Neighbouring outputs are computed together, to share their loads.
_GROUP = 4


def fits_float32(taps: int, bias: int = 0) -> bool:
    return taps * 255 * 255 + bias < 2**24


class _Strip(NamedTuple):
    """Some columns of one image's outputs, and a vector of their channels."""

    image: Vec
    left: Vec
    width: Vec
    span: Span


@dataclass(frozen=True)
class Depthwise(Kernel):
    """`shape` is the output's images, rows, columns and channels, which are also the axes of the
    source and the epilogue.

    `weights` are float panels with a row for each tap.
    """

    shape: tuple[Index, Index, Index, Index]
    source: Access
    axes: tuple[WindowAxis, WindowAxis]
    epilogue: Epilogue
    weights: StagedPointer
    zero_point: StagedPointer | None = None
    # int32 that the sums start from. With it, the epilogue gets them as the floats that they are.
    bias: StagedPointer | None = None

    def _row_unit(self) -> int:
        """How many rows of outputs are best computed together."""
        return 1

    def _division(self) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
        """Return the number of patches along each axis, and their size."""
        images, rows, columns, channels = self.shape
        bands = max_size(1, ceil_div(rows, _ROWS))
        height = max_size(1, ceil_div(rows, min_size(ceil_div(bands, 2) * 2, 2 * bands - 1)))
        height = round_up(height, self._row_unit())
        # The ring of a strided window would otherwise crowd the first-level cache.
        widest = _COLUMNS // min(2, self.axes[1].stride)
        width = (
            max_size(1, ceil_div(columns, max_size(1, ceil_div(columns, widest)) * _GROUP)) * _GROUP
        )
        counts = (
            images,
            ceil_div(rows, height),
            ceil_div(columns, width),
            ceil_div(channels, CHANNELS),
        )
        return counts, (1, height, width, CHANNELS)

    def _ring_width(self, outputs: Index) -> Index:
        return (outputs - 1) * self.axes[1].stride + self.axes[1].reach

    def tasks(self) -> Index:
        return product(self._division()[0])

    def multiply_adds(self) -> Index:
        return product(self.shape) * self.axes[0].kernel * self.axes[1].kernel

    def cycles(self) -> Index:
        return self.multiply_adds() // 8

    def regions(self) -> Regions:
        ring = self.axes[0].reach * self._ring_width(self._division()[1][2])
        return {"results": (F32, _COLUMNS * LANES), "ring": (F32, ring * LANES)}

    def _patches(self, b: Builder, job: Job) -> Iterator[tuple[list[Vec], list[Vec]]]:
        """Loop over this thread's tasks, giving where each starts and ends along every axis."""
        counts, sizes = self._division()
        for task in job.tasks():
            firsts = [b.index(i * n) for i, n in zip(unravel(task, counts), sizes, strict=True)]
            axes = zip(firsts, sizes, self.shape, strict=True)
            yield firsts, [min_size(first + n, total) for first, n, total in axes]

    def emit(self, b: Builder, job: Job) -> None:
        epilogue = EpilogueEmitter(b, self.epilogue)
        for (image, top, left, channel), (_, bottom, right, stop) in self._patches(b, job):
            for span in b.spans(stop, channel, total=self.shape[3]):
                self._emit_patch(
                    b, job, epilogue, _Strip(image, left, right - left, span), top, bottom
                )
        epilogue.close()

    def _emit_patch(
        self, b: Builder, job: Job, epilogue: EpilogueEmitter, strip: _Strip, top: Vec, bottom: Vec
    ) -> None:
        (image, left, width, span), down = strip, self.axes[0]
        pitch, results = self._ring_width(self._division()[1][2]) * LANES, job.scratch["results"]

        def ring(row: Index) -> Pointer:
            return job.scratch["ring"] + row % down.reach * pitch

        staged, start = b.variable(0), b.constant(0, F32, LANES)
        if self.bias is not None:
            start = (emitted(self.bias) + span.start).load(LANES, span.count).cast(F32)
        for y in b.range(top, bottom, nonempty=True):
            first = y * down.stride
            for row in b.range(max_size(staged.value, first), first + down.reach, nonempty=True):
                self._stage(b, ring(row), strip, row - down.pad)
            staged.value = first + down.reach
            unrolled = down.kernel * self.axes[1].kernel <= 25
            rows = [ring(first + i * down.dilation) for i in range(down.kernel * unrolled)]
            for x in b.range(0, width, _GROUP, nonempty=True):
                with b.when(epilogue.starts_line(span.start)):
                    for j in range(_GROUP):
                        epilogue.prefetch([image, y], left + x + j, span.start)
                accumulators = [b.variable(start) for _ in range(_GROUP)]
                others = ((i, ring(first + i * down.dilation)) for i in b.range(down.kernel))
                for i, source in enumerate(rows) if unrolled else others:
                    self._slide(b, accumulators, source + x * self.axes[1].stride * LANES, i, span)
                for j, total in enumerate(accumulators):
                    (results + (x + j) * LANES).store(total.value)

            def result(x: Vec) -> tuple[Index, Vec]:
                total = (results + x * LANES).load(LANES)
                is_whole = self.source.dtype.kind != "f" and self.bias is None
                return left + x, total.cast(I32) if is_whole else total

            epilogue.finish([image, y], width, span, result)

    def _taps(self) -> Pointer:
        return emitted(self.weights).view(F32)

    def _stage(self, b: Builder, ring: Pointer, strip: _Strip, y: Index) -> None:
        (image, left, outputs, span), (down, across) = strip, self.axes
        first = left * across.stride - across.pad
        count = self._ring_width(ceil_div(outputs, _GROUP) * _GROUP)
        real = (b.index(y) >= 0) & (b.index(y) < down.size)
        start = (-first).at_least(0).at_most(count)
        stop = real.select(b.index(across.size - first).at_most(count).at_least(start), start)
        zero_point = (
            None if self.zero_point is None else emitted(self.zero_point)[0].cast(F32).splat()
        )
        for x in b.range(start):
            (ring + x * LANES).store(b.constant(0, F32, LANES))
        for x in b.range(start, stop):
            pixel = self.source.at(image, y, first + x) + span.start
            (pixel + self.source.strides[1] * down.stride).prefetch()
            value = pixel.load(LANES, span.count).cast(F32)
            (ring + x * LANES).store(value if zero_point is None else value - zero_point)
        for x in b.range(stop, count):
            (ring + x * LANES).store(b.constant(0, F32, LANES))

    def _slide(
        self, b: Builder, accumulators: list[Variable], row: Pointer, i: Index, span: Span
    ) -> None:
        """Take one row of the window into a group of outputs."""
        down, across = self.axes
        for j in (range if across.kernel <= 7 else b.range)(across.kernel):
            tap = span.start * down.kernel * across.kernel + (i * across.kernel + j) * LANES
            weights = (self._taps() + tap).load(LANES)
            for output, total in enumerate(accumulators):
                x = (row + (output * across.stride + j * across.dilation) * LANES).load(LANES)
                total.value = fma(x, weights, total.value)
