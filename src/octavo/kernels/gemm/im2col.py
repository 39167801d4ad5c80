"""The left operand of a GEMM: rows of a matrix or, by im2col, windows of a channels-last image.

The whole matrix of windows never exists. A thread copies only the block of rows that it is at, or
only lists their addresses, as an indirect convolution does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size, offset, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import LANES, Index, Vec
from octavo.kernels.access import Access
from octavo.runtime.staging import always_at_run_time, at_run_time, multiple_at_run_time

_MAX_UNROLLED = 9


@dataclass(frozen=True)
class WindowAxis:
    """A convolution's geometry along one axis of an image that is `size` long."""

    size: Index
    kernel: int
    stride: int
    dilation: int
    pad: Index

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def shared(self) -> WindowAxis:
        """Return this with all but the kernel's size left to run time, for more layers to share."""
        size, stride, dilation, pad = map(
            always_at_run_time, (self.size, self.stride, self.dilation, self.pad)
        )
        return WindowAxis(size, self.kernel, stride, dilation, pad)


@dataclass(frozen=True)
class Im2col:
    """There is a row for each position in `shape`, which ends with the window's `axes`.

    A row is the `channels` of each tap in turn. The source's strides are for the GEMM's
    batch axes and then for `shape`; its channels are contiguous.
    """

    source: Access
    shape: tuple[Index, ...]
    channels: Index
    axes: tuple[WindowAxis, ...] = ()
    # Whether the taps along the last axis follow one another in memory, and so move as one.
    adjacent: bool = False
    # Whether the microkernel reads the rows where they lie, so that only padded ones are copied.
    in_place: bool = False

    @property
    def m(self) -> Index:
        return product(self.shape)

    @property
    def k(self) -> Index:
        return self.channels * math.prod(axis.kernel for axis in self.axes)

    @property
    def pieces(self) -> tuple[int, ...]:
        """A row lies in memory in contiguous pieces. This is their number along each axis."""
        kernel = tuple(axis.kernel for axis in self.axes)
        return (*kernel[:-1], 1) if self.adjacent else kernel

    @property
    def piece_length(self) -> Index:
        return self.channels * self.axes[-1].kernel if self.adjacent else self.channels

    def within(self, batch: Sequence[Index]) -> Im2col:
        """Return the rows at one position along the batch axes."""
        return replace(self, source=self.source.within(batch))

    def shared(self, in_place: bool) -> Im2col:
        """Return this with every size left to run time that costs nothing there."""
        unit = (LANES if self.axes else 1) if in_place else 32
        return replace(
            self,
            source=at_run_time(self.source),
            shape=at_run_time(self.shape),
            channels=multiple_at_run_time(self.channels, unit),
            in_place=in_place,
            axes=tuple(axis.shared() for axis in self.axes),
        )

    def whole_stop(self, b: Builder) -> Vec:
        """Return the first position along the last axis whose window ends past the image."""
        stop = b.index(self.shape[-1])
        for axis in self.axes[-1:]:
            room = b.index(axis.size + axis.pad - axis.reach + axis.stride).at_least(0)
            stop = stop.at_most(room // axis.stride)
        return stop

    @property
    def bytes_per_row(self) -> Index:
        """How far a walk through the rows advances in the source, on average."""
        step = self.source.strides[-1] * math.prod(axis.stride for axis in self.axes)
        return step * self.source.dtype.itemsize


class Windows:
    """The rows from one position on, along the last axis."""

    def __init__(self, rows: Im2col, position: Sequence[Vec]) -> None:
        self._b, self._rows, axes = position[0].b, rows, rows.axes
        plain = len(position) - len(axes)
        self._corner = [x * s.stride - s.pad for x, s in zip(position[plain:], axes, strict=True)]
        self._first = rows.source.at(*position[:plain], *self._corner)
        self._strides = rows.source.strides[len(rows.source.strides) - len(axes) :]
        self._steps = [x * s.dilation for x, s in zip(self._strides, axes, strict=True)]

    def gather(
        self,
        count: Vec,
        staging: Callable[[Index], Pointer],
        padding: Vec,
        note: Callable[[Index, Index, Pointer], None],
    ) -> Vec:
        """Take `count` whole windows, or else one that needs `padding`, and return how many.

        Each is copied to its `staging`, unless it is whole and the rows are read in place. `note`
        gets the window's number, and the number and address of each of its pieces.
        """
        b, rows, length = self._b, self._rows, self._rows.piece_length
        is_whole = self._is_whole()
        step = rows.source.strides[-1] * (rows.axes[-1].stride if rows.axes else 1)
        for whole in b.either(is_whole):
            for i in b.range(count, nonempty=True) if whole else [0]:
                row, first = staging(i), self._first + i * step
                if not whole:
                    self._copy_padded(row, padding)
                for number, piece in self._pieces(first) if whole or rows.in_place else ():
                    if rows.in_place:
                        note(i, number, piece if whole else row + length * number)
                    else:
                        (row + length * number).copy_from(piece, length)
                if not rows.in_place:
                    note(i, 0, row)
        return count if isinstance(is_whole, bool) else is_whole.select(count, 1)

    def frontier(self) -> Pointer:
        """Return about where the data begins that the following rows will be the first to read."""
        axes = self._rows.axes
        if not axes:
            return self._first
        far = self._first + offset([axis.reach - 1 for axis in axes], self._strides)
        if len(axes) == 1:
            return far
        # With a stride, several lines are new at once, so fetch those of the next line of outputs.
        skipped = axes[-2].stride - 1
        return (
            far
            + min_size(skipped, 1) * self._strides[-2]
            + self._corner[-1] * self._strides[-1] * skipped
        )

    def _pieces(self, first: Pointer) -> Iterator[tuple[Index, Pointer]]:
        pieces = self._rows.pieces
        count = math.prod(pieces)
        for number in range(count) if count <= _MAX_UNROLLED else self._b.range(count):
            yield number, first + offset(unravel(number, pieces), self._steps)

    def _is_whole(self) -> Vec | bool:
        ends = zip(self._corner, self._rows.axes, strict=True)
        inside = [(x >= 0) & (x + axis.reach <= axis.size) for x, axis in ends]
        return reduce(operator.and_, inside) if inside else True

    def _copy_padded(self, row: Pointer, padding: Vec) -> None:
        rows = self._rows
        row.fill(padding, rows.k)
        ranges = []
        for corner, axis in zip(self._corner, rows.axes, strict=True):
            edges = (self._b.index(edge - corner).at_least(0) for edge in (0, axis.size))
            ranges.append([min_size(ceil_div(x, axis.dilation), axis.kernel) for x in edges])
        self._copy_taps(row, self._first, ranges)

    def _copy_taps(self, row: Pointer, source: Pointer, ranges: list[list[Index]]) -> None:
        """Copy the taps that lie in these ranges along the last axes."""
        rows, ((first, stop), *inner) = self._rows, ranges
        step = self._steps[-len(ranges)]
        size = rows.channels * math.prod(x.kernel for x in rows.axes[len(rows.axes) - len(inner) :])
        if rows.adjacent and not inner:
            (row + first * size).copy_from(source + first * size, size * (stop - first))
            return
        for tap in self._b.range(first, stop):
            if inner:
                self._copy_taps(row + tap * size, source + tap * step, inner)
            else:
                (row + tap * size).copy_from(source + tap * step, size)
