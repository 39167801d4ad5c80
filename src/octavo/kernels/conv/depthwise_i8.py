"""8-bit depthwise convolution on targets that have a dot product instruction.

For a row of outputs, each four input rows are interleaved, so that a channel's lane holds a column
of the window. One instruction then does the work of four float multiply-adds, and its accumulators
go straight through the epilogue.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from octavo.jit.builder import Builder, Span
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I8, I32, LANES, U8, U16, Index, Vec, join, zip_groups
from octavo.kernels.access import emitted
from octavo.kernels.conv.depthwise import CHANNELS, Depthwise
from octavo.kernels.gemm.epilogue import EpilogueEmitter
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.kernels.gemm.microkernels.int8 import retyped
from octavo.runtime.kernel import Job, Regions


@dataclass(frozen=True)
class DotDepthwise(Depthwise):
    """The weights, less their zero points, must fit int8."""

    @staticmethod
    def supports(target: Target, axes: Sequence[WindowAxis]) -> bool:
        """Whether the instruction is a real one, and a window's columns fill most of a quad."""
        down, across = axes
        suits = 3 <= down.kernel <= 8 and across.stride <= across.kernel <= 8
        return suits and target.has_dot and target.has_fma

    @property
    def _quads(self) -> int:
        return -(-self.axes[0].kernel // 4)

    def cycles(self) -> Index:
        return self.multiply_adds() // 24

    def regions(self) -> Regions:
        lanes = self._quads * CHANNELS
        return {
            "padding": (self.source.dtype, CHANNELS),
            "taps": (I32, self.axes[1].kernel * lanes),
            "columns": (I32, self._ring_width(self._division()[1][2]) * lanes),
        }

    def emit(self, b: Builder, job: Job) -> None:
        epilogue, dtype = EpilogueEmitter(b, self.epilogue), self.source.dtype
        point = b.constant(0, dtype) if self.zero_point is None else emitted(self.zero_point)[0]
        job.scratch["padding"].store(point.splat(CHANNELS))
        padding = retyped(point, b.target.dot_input)
        for (image, top, left, channel), (_, bottom, right, stop) in self._patches(b, job):
            for span in self._spans(b, channel, stop, epilogue.lanes):
                start = self._pack_taps(b, job.scratch["taps"], span) * -padding.cast(I32)
                if self.bias is not None:
                    start += (emitted(self.bias) + span.start).load(span.lanes, span.count)
                for y in b.range(top, bottom, nonempty=True):
                    with b.when(epilogue.starts_line(span.start)):
                        for x in b.range(left, right, nonempty=True):
                            epilogue.prefetch([image, y], x, span.start, span.lanes)
                    self._interleave(b, job, (image, y, left), right - left, span, padding)
                    epilogue.finish(
                        [image, y],
                        right - left,
                        span,
                        lambda x: (left + x, self._sum(job, x, start)),
                    )
        epilogue.close()

    def _spans(self, b: Builder, first: Vec, stop: Vec, lanes: int) -> Iterator[Span]:
        whole = stop - stop % lanes
        for start in b.range(first, whole, lanes):
            yield Span(start, lanes, None)
        yield from b.spans(stop, whole, total=self.shape[3])

    def _pack_taps(self, b: Builder, taps: Pointer, span: Span) -> Vec:
        """Write a quad of weights for each column of the window, and return each channel's sum."""
        height, width = (axis.kernel for axis in self.axes)
        panels = [
            self._taps() + (span.start + i) * (height * width) for i in range(0, span.lanes, LANES)
        ]
        total = b.variable(b.constant(0, I32, span.lanes))
        for j, quad in ((j, quad) for j in b.range(width) for quad in range(self._quads)):
            packed = b.constant(0, I32, span.lanes)
            for i in range(4 * quad, min(4 * quad + 4, height)):
                tap = join([(p + (i * width + j) * LANES).load(LANES) for p in panels]).cast(I32)
                packed |= (tap & 255) << 8 * (i % 4)
                total.value += tap
            (taps + (j * self._quads + quad) * span.lanes).store(packed)
        return total.value

    def _interleave(
        self,
        b: Builder,
        job: Job,
        corner: tuple[Vec, Index, Vec],
        outputs: Vec,
        span: Span,
        padding: Vec,
    ) -> None:
        (image, y, left), (down, across) = corner, self.axes
        first, count = left * across.stride - across.pad, self._ring_width(outputs)
        start = (-first).at_least(0).at_most(count)
        stop = b.index(across.size - first).at_most(count).at_least(start)
        rows = []
        for i in range(down.kernel):
            row = b.index(y * down.stride + i * down.dilation - down.pad)
            real, source = (row >= 0) & (row < down.size), self.source.at(image, row, first)
            address = real.select((source + span.start).address, job.scratch["padding"].address)
            step = real.select(b.index(self.source.strides[2]), 0)
            rows.append((Pointer.at(address, source.dtype), step))
        columns, pitch = job.scratch["columns"].view(padding.dtype), 4 * self._quads * span.lanes
        for x in itertools.chain(b.range(start), b.range(stop, count)):
            (columns + x * pitch).store(padding.splat(pitch))
        for x in b.range(start, stop):
            loaded = ((row + x * step).load(span.lanes, span.count) for row, step in rows)
            values = [retyped(value, padding.dtype).view(U8) for value in loaded]
            quads = [_quads_of(values[i : i + 4]) for i in range(0, len(values), 4)]
            (columns + x * pitch).store(join(quads).view(padding.dtype))

    def _sum(self, job: Job, x: Vec, total: Vec) -> Vec:
        target, across, lanes = x.b.target, self.axes[1], total.lanes
        for j, quad in itertools.product(range(across.kernel), range(self._quads)):
            column = (x * across.stride + j * across.dilation) * self._quads + quad
            inputs = (job.scratch["columns"] + column * lanes).load(lanes)
            weights = (job.scratch["taps"] + (j * self._quads + quad) * lanes).load(lanes)
            total = target.dot(total, inputs.view(target.dot_input), weights.view(I8))
        return total if self.bias is None else total.cast(F32)


def _quads_of(rows: list[Vec]) -> Vec:
    """Return a word for each lane, with its byte from each row. Missing rows are zero."""
    lanes, zeros = rows[0].lanes, rows[0] & 0
    if lanes == LANES:
        return reduce(or_, (x.cast(I32) << 8 * i for i, x in enumerate(rows)))
    # Interleaving is one instruction within 128 bits, so each four lanes first go where that needs.
    order = [i // 4 + i % 4 * (lanes // 16) for i in range(lanes // 4)]
    rows = [*(x.view(I32).shuffle(order).view(U8) for x in rows), zeros, zeros, zeros]
    halves = zip(zip_groups(*rows[:2]), zip_groups(*rows[2:4]), strict=True)
    quads = [part for x, y in halves for part in zip_groups(x.view(U16), y.view(U16))]
    return join(quads).view(I32)
