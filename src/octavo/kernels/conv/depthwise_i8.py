"""8-bit depthwise convolution in integers.

Input rows are interleaved, so that a channel's lane holds a *layer* of a column of the window: four
bytes for a dot product instruction, or on AVX2 two words. One instruction multiplies a layer, and
the accumulators go straight through the epilogue. If the layers have more rows than a window, they
serve several rows of outputs, each with its weights moved down.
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
from octavo.jit.values import F32, I8, I16, I32, LANES, U8, U16, Index, Vec, join, zip_groups
from octavo.kernels.access import emitted
from octavo.kernels.conv.depthwise import CHANNELS, Depthwise
from octavo.kernels.gemm.epilogue import EpilogueEmitter, lanes_in_registers, spans_of_widths
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.kernels.gemm.microkernels.int8 import retyped
from octavo.runtime.kernel import Job, Regions


@dataclass(frozen=True)
class DotDepthwise(Depthwise):
    """`weights` are as `octavo.PackTapColumns` gives them. `depth` is from `depth_for`. `widths`
    are from `span_widths`, but words take one vector of channels at a time."""

    widths: tuple[int, ...] = ()
    depth: int = 4

    @staticmethod
    def depth_for(target: Target, axes: Sequence[WindowAxis]) -> int:
        """Return the rows in a layer, or 0 if floats are as quick: the instruction must be a real
        one, and a window's columns must fill most of their layers."""
        down, across = axes
        if not (3 <= down.kernel <= 8 and across.stride <= across.kernel <= 8 and target.has_fma):
            return 0
        if target.has_dot:
            return 4
        # Words take more instructions than floats, and AVX-512 has no more pipes for them.
        return 2 if target.has_pair_products and target.registers < 32 else 0

    @staticmethod
    def shifts(down: WindowAxis, depth: int) -> tuple[int, ...]:
        """Return where each window starts among the rows that are interleaved together.
        More than two would gain less than fetching their weights costs."""
        spare = -down.kernel % depth if down.dilation == 1 else 0
        return tuple(range(0, spare + 1, down.stride))[:2]

    @property
    def _layers(self) -> int:
        return -(-self.axes[0].kernel // self.depth)

    def _row_unit(self) -> int:
        return len(self.shifts(self.axes[0], self.depth))

    def cycles(self) -> Index:
        return self.multiply_adds() // (6 * self.depth)

    def regions(self) -> Regions:
        return {
            "padding": (self.source.dtype, CHANNELS),
            "columns": (I32, self._ring_width(self._division()[1][2]) * self._layers * CHANNELS),
        }

    def emit(self, b: Builder, job: Job) -> None:
        epilogue = EpilogueEmitter(b, self.epilogue, lanes_in_registers(b.target))
        dtype, together = self.source.dtype, self._row_unit()
        point = b.constant(0, dtype) if self.zero_point is None else emitted(self.zero_point)[0]
        job.scratch["padding"].store(point.splat(CHANNELS))
        padding = retyped(point, b.target.dot_input)
        size = self.axes[1].kernel * self._layers * CHANNELS
        for (image, top, left, channel), (_, bottom, right, stop) in self._patches(b, job):
            weights = self._taps().view(I32) + channel // CHANNELS * (together * size + CHANNELS)
            for span in spans_of_widths(b, self.widths, channel, stop, self.shape[3]):
                taps = weights + (span.start - channel)
                start = (taps + together * size).load(span.lanes) * -padding.cast(I32)
                if self.bias is not None:
                    start += (emitted(self.bias) + span.start).load(span.lanes, span.count)
                for first in b.range(top, bottom, together, nonempty=True):
                    self._interleave(b, job, (image, first, left), right - left, span, padding)
                    for y in b.range(first, bottom.at_most(first + together), nonempty=True):
                        own = taps + (y - first) * size

                        def results(group: list[Vec]) -> Iterator[tuple[Index, Vec]]:
                            sums = self._sums(job.scratch["columns"], own, group, start)
                            return zip((left + x for x in group), sums, strict=True)

                        epilogue.finish_groups([image, y], right - left, span, results)
        epilogue.close()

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
        for i in range(down.kernel + self.shifts(down, self.depth)[-1]):
            row = b.index(y * down.stride + i * down.dilation - down.pad)
            real, source = (row >= 0) & (row < down.size), self.source.at(image, row, first)
            address = real.select((source + span.start).address, job.scratch["padding"].address)
            step = real.select(b.index(self.source.strides[2]), 0)
            rows.append((Pointer.at(address, source.dtype), step))
        columns, pitch = job.scratch["columns"], self._layers * span.lanes
        outside = padding.view(U8).cast(I32) * (0x01010101 if self.depth == 4 else 0x00010001)
        for x in itertools.chain(b.range(start), b.range(stop, count)):
            (columns + x * pitch).store(outside.splat(pitch))
        for x in b.range(start, stop):
            loaded = ((row + x * step).load(span.lanes, span.count) for row, step in rows)
            values = [retyped(value, padding.dtype).view(U8) for value in loaded]
            layers = (values[i : i + self.depth] for i in range(0, len(values), self.depth))
            (columns + x * pitch).store(join([_layer_of(part, self.depth) for part in layers]))

    def _sums(self, columns: Pointer, taps: Pointer, group: list[Vec], start: Vec) -> list[Vec]:
        """Several outputs share each load of weights."""
        across, lanes = self.axes[1], start.lanes
        firsts = [columns + x * (across.stride * self._layers * lanes) for x in group]
        totals = [start.b.variable(start) for _ in group]
        # Unrolled, LLVM would take the outputs of `dot` in turn and spill what they share.
        unrolled = self.depth == 2 and across.kernel <= 3
        for j in (range if unrolled else start.b.range)(across.kernel):
            for layer in range(self._layers):
                weights = (taps + (j * self._layers + layer) * CHANNELS).load(lanes)
                place = (j * across.dilation * self._layers + layer) * lanes
                for first, total in zip(firsts, totals, strict=True):
                    total.value = self._add(total.value, (first + place).load(lanes), weights)
        return [total.value if self.bias is None else total.value.cast(F32) for total in totals]

    def _add(self, total: Vec, inputs: Vec, weights: Vec) -> Vec:
        target = total.b.target
        if self.depth == 2:
            return target.add_pair_sums(total, inputs.view(I16), weights.view(I16))
        return target.dot(total, inputs.view(target.dot_input), weights.view(I8))


def _layer_of(rows: list[Vec], depth: int) -> Vec:
    """Return 32 bits for each lane, with its value from each row. Missing rows are zero."""
    lanes, zeros = rows[0].lanes, rows[0] & 0
    if lanes == LANES:
        return reduce(or_, (x.cast(I32) << 32 // depth * i for i, x in enumerate(rows)))
    # Interleaving is one instruction within 128 bits, so each four lanes first go where that needs.
    order = [i // 4 + i % 4 * (lanes // 16) for i in range(lanes // 4)]
    rows = [*(x.view(I32).shuffle(order).view(U8) for x in rows), zeros, zeros, zeros]
    halves = zip(zip_groups(*rows[:2]), zip_groups(*rows[2:4]), strict=True)
    quads = [part for x, y in halves for part in zip_groups(x.view(U16), y.view(U16))]
    return join(quads).view(I32)
