"""Pooling of bilinear samples over the bins of boxes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from octavo.graph.dims import Index
from octavo.jit import math
from octavo.jit.builder import Builder
from octavo.jit.values import F32, I64, Vec
from octavo.kernels.access import Access, load_span
from octavo.kernels.elementwise.expressions import maximum
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job

# The pixel on each side of a sample along one axis, and its weight.
Neighbours = list[tuple[Vec, Vec]]


@dataclass(frozen=True)
class _Bins:
    """One axis of a box: where it starts, the length of a bin, and the samples in one."""

    size: Index
    start: Vec
    step: Vec
    samples: Vec
    is_adaptive: bool

    def neighbours(self, number: Index) -> Iterator[Neighbours]:
        """Loop over the samples of a bin. One outside the image has weights of 0."""
        b = self.start.b
        origin, size = self.start + b.index(number).cast(F32) * self.step, b.index(self.size)
        first, stop = b.index(0), self.samples.cast(I64)
        if self.is_adaptive:
            # These are 0.5 to 1 apart. Of those outside the image, a few stand for all.
            skipped = ((-1 - origin) * self.samples / self.step - 2).at_least(0)
            first = skipped.at_most(self.samples).cast(I64).at_most(stop - 1).at_least(0)
            stop = stop.at_most(first + 2 * size + 8)
        for i in b.range(first, stop):
            point = origin + (b.index(i).cast(F32) + 0.5) * self.step / self.samples
            inside = (point >= -1) & (point <= size.cast(F32))
            point = point.at_least(0).at_most((size - 1).cast(F32))
            low, fraction = point.cast(I64).at_most(size - 1), point - math.floor(point)
            sides = (low, 1 - fraction), ((low + 1).at_most(size - 1), fraction)
            yield [(pixel, inside.select(weight, 0)) for pixel, weight in sides]


@dataclass(frozen=True)
class RoiAlign(LineKernel):
    """`source` and `output` have their channels last, and vectors run along them.

    A `sampling_ratio` of 0 takes about one sample for each pixel.
    """

    box_count: Index
    bins: tuple[Index, Index]
    images: Index
    size: tuple[Index, Index]
    channels: Index
    averages: bool
    half_pixel: bool
    sampling_ratio: int
    scale: Access
    source: Access
    boxes: Access
    image_numbers: Access
    output: Access

    def lines(self) -> tuple[Index, ...]:
        return self.box_count, self.bins[0]

    def line_cycles(self) -> Index:
        return self.bins[1] * (self.sampling_ratio or 2) ** 2 * (self.channels + 40)

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        region, row = line
        image = self.image_numbers.at(region)[0].cast(I64)
        with b.branch((image >= 0) & (image < self.images)) as (exists, otherwise):
            with exists:
                axes = self._axis(b, region, 0), self._axis(b, region, 1)
                for column in b.range(self.bins[1]):
                    self._pool(b, image, axes, region, row, column)
            with otherwise:
                job.fail(image, self.images)

    def _axis(self, b: Builder, region: Index, axis: int) -> _Bins:
        start, end = (
            self.boxes.at(region, i - axis)[0] * self.scale.at()[0] - 0.5 * self.half_pixel
            for i in (1, 3)
        )
        length = end - start if self.half_pixel else (end - start).at_least(1)
        step = length / b.index(self.bins[axis]).cast(F32)
        samples = b.constant(self.sampling_ratio, F32)
        if not self.sampling_ratio:
            samples = math.ceil(step).at_least(0).at_most(2.0**40)
        return _Bins(self.size[axis], start, step, samples, not self.sampling_ratio)

    def _pool(
        self, b: Builder, image: Vec, axes: tuple[_Bins, _Bins], region: Index, *place: Index
    ) -> None:
        result, count = self.output.at(region, *place), axes[0].samples * axes[1].samples
        empty = b.constant(0, F32)
        result.fill(empty if self.averages else (count > 0).select(-np.inf, empty), self.channels)
        for rows in axes[0].neighbours(place[0]):
            for columns in axes[1].neighbours(place[1]):
                corners = [
                    (self.source.at(image, y, x), down * across / (count if self.averages else 1))
                    for y, down in rows
                    for x, across in columns
                ]
                for span in b.spans(self.channels):
                    total = (result + span.start).load(span.lanes, span.count)
                    terms = (
                        load_span(pixel, self.source.strides[-1], span) * weight
                        for pixel, weight in corners
                    )
                    total = reduce(add if self.averages else maximum, [*terms, total])
                    (result + span.start).store(total, span.count)
