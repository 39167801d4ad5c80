"""Max and average pooling, channels last. Windows are read in place, without their padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from octavo.dtypes.elements import Element
from octavo.graph.dims import ceil_div, product
from octavo.graph.primitives import extremes
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, I32, LANES, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import maximum
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.runtime.kernel import Job, Kernel

_TASK_BYTES, _MAX_UNROLLED = 1 << 16, 25

# The first tap that lies in some range of an axis, and the first beyond that.
_Taps = tuple[Vec, Vec]


def pool_lanes(dtype: Element, channels: int) -> int:
    """Return how many channels to pool at once: up to a cache line of bytes, or two of floats."""
    widths = (4, 2, 1) if dtype.itemsize == 1 else (2, 1)
    return LANES * next(width for width in widths if ceil_div(channels, LANES) % width == 0)


@dataclass(frozen=True)
class Pool(Kernel):
    """`shape` is the output's images, rows, columns and channels, which are also the axes of the
    source and the epilogue.

    A mean divides by the taps that lie in the image or in its `counted_padding`, before and after
    each axis, or by all if that is None.
    """

    shape: tuple[Index, Index, Index, Index]
    source: Access
    axes: tuple[WindowAxis, WindowAxis]
    epilogue: Epilogue
    mode: Literal["max", "sum", "mean"]
    lanes: int
    counted_padding: tuple[tuple[int, int], ...] | None = None

    @property
    def _taps(self) -> int:
        return self.axes[0].kernel * self.axes[1].kernel

    def _bytes_per_pixel(self) -> Index:
        return (self.shape[3] * self.source.dtype.itemsize + 32) * (min(self._taps, 1024) + 2)

    def _share(self) -> Index:
        """The pixels of a task."""
        return max_size(1, _TASK_BYTES // self._bytes_per_pixel())

    def tasks(self) -> Index:
        return ceil_div(product(self.shape[:3]), self._share())

    def cycles(self) -> Index:
        return product(self.shape[:3]) * self._bytes_per_pixel() // 48

    def emit(self, b: Builder, job: Job) -> None:
        epilogue = EpilogueEmitter(b, self.epilogue, self.lanes)
        down, width, share = self.axes[0], self.shape[2], self._share()
        for task in job.tasks():
            start = task * share
            stop = min_size(start + share, product(self.shape[:3]))
            for line in b.range(start // width, ceil_div(stop, width), nonempty=True):
                (image, y), passed = unravel(line, self.shape[:2]), line * width
                rows = _taps_within(down, b.index(y))
                for x in b.range(max_size(start - passed, 0), min_size(stop - passed, width)):
                    self._emit_pixel(b, epilogue, image, b.index(y), b.index(x), rows)
        epilogue.close()

    def _emit_pixel(
        self, b: Builder, epilogue: EpilogueEmitter, image: Index, y: Vec, x: Vec, rows: _Taps
    ) -> None:
        down, across = self.axes
        left = x * across.stride - across.pad
        corner = self.source.at(image, y * down.stride - down.pad, left)
        is_inside = (rows[1] - rows[0]).equals(down.kernel)
        is_inside &= (left >= 0) & (left + across.reach <= across.size)
        for unrolled in b.either(is_inside if self._taps <= _MAX_UNROLLED else False):
            window = None if unrolled else (rows, _taps_within(across, x))
            divisor = self._divisor(b, (y, x), self.counted_padding if window else None)
            for span in b.spans(self.shape[3], lanes=self.lanes):
                total = self._pooled(b, corner + span.start, window, span)
                result = total / divisor if self.mode == "mean" else total
                _finish(epilogue, [image, y], x, span, result)

    def _pooled(
        self, b: Builder, corner: Pointer, window: Sequence[_Taps] | None, span: Span
    ) -> Vec:
        """Take in the taps of a `window`, or else all."""
        (down, across), dtype = self.axes, I32 if self.mode == "sum" else self.source.dtype
        nothing = extremes(dtype)[0] if self.mode == "max" else 0
        total = b.variable(b.constant(nothing, dtype, span.lanes))
        taps: Iterable[tuple[Index, Index]]
        if window:
            taps = ((i, j) for i in b.range(*window[0]) for j in b.range(*window[1]))
        else:
            taps = itertools.product(range(down.kernel), range(across.kernel))
        _, row_stride, column_stride, _ = self.source.strides
        for i, j in taps:
            tap = corner + i * down.dilation * row_stride + j * across.dilation * column_stride
            value = tap.load(span.lanes, span.count).cast(dtype)
            total.value = maximum(value, total.value) if self.mode == "max" else total.value + value
        return total.value

    def _divisor(
        self, b: Builder, place: Sequence[Vec], counted: Sequence[tuple[int, int]] | None
    ) -> Vec:
        if counted is None:
            return b.constant(self._taps, F32)
        ranges = (
            _taps_within(axis, at, *padding)
            for axis, at, padding in zip(self.axes, place, counted, strict=True)
        )
        return b.index(product(end - first for first, end in ranges)).at_least(1).cast(F32)


def _finish(epilogue: EpilogueEmitter, row: list[Index], x: Vec, span: Span, result: Vec) -> None:
    epilogue.finish(row, 1, span, lambda _: (x, result))


def _taps_within(axis: WindowAxis, output: Vec, before: int = 0, after: int = 0) -> _Taps:
    """Return an output's taps that lie in the image, or in this much of the padding around it."""
    first = output * axis.stride - axis.pad
    low, high = (
        output.b.index(ceil_div(max_size(edge - first, 0), axis.dilation)).at_most(axis.kernel)
        for edge in (-before, axis.size + after)
    )
    return low, high
