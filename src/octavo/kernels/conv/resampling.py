"""A separable filter: each output row is filtered down into scratch memory, and then across."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I32, I64, LANES, U32, Index, Vec, join
from octavo.kernels.access import Access, StagedPointer, emitted
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.runtime.kernel import Job, Kernel, Regions

_TASK_ELEMENTS = 1 << 13
# Filtering down takes this many elements at once, which is a cache line of bytes.
_STRIP = 4 * LANES
# The output rows that a planar image filters across together.
_BAND = 4


@dataclass(frozen=True)
class Taps:
    """`positions` and `weights` are `[count, outputs]`, along an axis of `length` inputs."""

    positions: Access
    weights: Access
    count: Index
    outputs: Index
    length: Index


@dataclass(frozen=True)
class Resample(Kernel):
    """The source's axes are `planes`, rows, and then a contiguous row of pixels.

    An `interleaved` pixel has `channels` elements, and vectors run across those: the epilogue's
    axes are `planes`, rows, columns and channels. Otherwise a pixel is one element, and vectors run
    across columns, which are the epilogue's last axis.
    """

    planes: tuple[Index, ...]
    interleaved: bool
    channels: Index
    source: Access
    zero_point: StagedPointer | None
    down: Taps
    across: Taps
    epilogue: Epilogue

    def _band(self) -> int:
        return 1 if self.interleaved else _BAND

    def _bands(self) -> tuple[Index, ...]:
        return (*self.planes, ceil_div(self.down.outputs, self._band()))

    def _row_work(self) -> Index:
        down, across = self.down, self.across
        per_tap = 1 if self.interleaved else 8  # A planar tap is gathered lane by lane.
        filtering = across.length * down.count + across.outputs * (across.count * per_tap + 2)
        return filtering * self.channels + 1

    def _share(self) -> Index:
        return max_size(1, 4 * _TASK_ELEMENTS // (self._row_work() * self._band()))

    def _pitch(self) -> Index:
        """A staged row ends with a pixel of zeros, which taps outside the image read."""
        return round_up((self.across.length + 1) * self.channels, LANES) + LANES

    def tasks(self) -> Index:
        return ceil_div(product(self._bands()), self._share())

    def cycles(self) -> Index:
        return product(self.planes) * self.down.outputs * self._row_work() // 4

    def regions(self) -> Regions:
        return {"rows": (F32, self._band() * self._pitch())}

    def emit(self, b: Builder, job: Job) -> None:
        epilogue, staged, bands = (
            EpilogueEmitter(b, self.epilogue),
            job.scratch["rows"],
            self._bands(),
        )
        for task in job.tasks():
            first = task * self._share()
            for band in b.range(first, min_size(first + self._share(), product(bands))):
                *plane, top = unravel(band, bands)
                top *= self._band()
                height = (
                    1 if self.interleaved else min_size(b.index(self.down.outputs - top), _BAND)
                )
                for row in b.range(height):
                    self._filter_down(b, plane, top + row, staged + row * self._pitch())
                if self.interleaved:
                    self._across_pixels(b, epilogue, [*plane, top], staged)
                else:
                    self._across_plane(b, epilogue, plane, top, height, staged)
        epilogue.close()

    def _filter_down(self, b: Builder, plane: list[Index], row: Index, staged: Pointer) -> None:
        size = b.index(self.across.length * self.channels)
        whole = size - size % _STRIP
        for start in b.range(0, whole, _STRIP):
            spans = [Span(start + offset, LANES, None) for offset in range(0, _STRIP, LANES)]
            self._filter_strip(b, plane, row, spans, staged)
        for span in b.spans(size, whole):
            self._filter_strip(b, plane, row, [span], staged)
        (staged + size).fill(b.constant(0, F32), self.channels)

    def _filter_strip(
        self, b: Builder, plane: list[Index], row: Index, spans: list[Span], staged: Pointer
    ) -> None:
        working = F32 if self.source.dtype == F32 else I32
        zero_point = None
        if self.zero_point is not None:
            zero_point = emitted(self.zero_point)[0].cast(working).splat()
        accumulators = [b.variable(b.constant(0, F32, LANES)) for _ in spans]
        for tap in b.range(self.down.count):
            position = self.down.positions.at(tap, row)[0].view(U32).cast(I64)
            with b.when(position < self.down.length):
                source = self.source.at(*plane, position)
                weight = self.down.weights.at(tap, row)[0].splat()
                for span, accumulator in zip(spans, accumulators, strict=True):
                    x = (source + span.start).load(LANES, span.count).cast(working)
                    x = x if zero_point is None else x - zero_point
                    accumulator.value = fma(x.cast(F32), weight, accumulator.value)
        for span, accumulator in zip(spans, accumulators, strict=True):
            (staged + span.start).store(accumulator.value)

    def _across_pixels(
        self, b: Builder, epilogue: EpilogueEmitter, leading: list[Index], staged: Pointer
    ) -> None:
        taps = self.across

        def pixel(column: Vec) -> tuple[Index, Vec]:
            total = b.variable(b.constant(0, F32, LANES))
            for tap in _each_tap(b, taps):
                position = (
                    taps.positions.at(tap, column)[0].view(U32).cast(I64).at_most(taps.length)
                )
                x = (staged + position * self.channels + span.start).load(LANES)
                total.value = fma(x, taps.weights.at(tap, column)[0].splat(), total.value)
            return column, total.value

        for span in b.spans(self.channels):
            epilogue.finish(leading, taps.outputs, span, pixel)

    def _across_plane(
        self,
        b: Builder,
        epilogue: EpilogueEmitter,
        plane: list[Index],
        top: Index,
        height: Index,
        staged: Pointer,
    ) -> None:
        taps = self.across

        def columns(row: Vec) -> tuple[Index, Vec]:
            source, total = staged + row * self._pitch(), b.variable(b.constant(0, F32, LANES))
            for tap in _each_tap(b, taps):
                given = taps.positions.at(tap, span.start).load(LANES, span.count).view(U32)
                positions = given.at_most(b.index(taps.length).cast(U32).splat())
                x = join([source[positions[lane].cast(I64)] for lane in range(LANES)])
                weights = taps.weights.at(tap, span.start).load(LANES, span.count)
                total.value = fma(x, weights, total.value)
            return top + row, total.value

        for span in b.spans(taps.outputs):
            epilogue.finish(plane, height, span, columns)


def _each_tap(b: Builder, taps: Taps) -> Iterable[Index]:
    return (
        range(taps.count)
        if isinstance(taps.count, int) and taps.count <= 2
        else b.range(taps.count)
    )
