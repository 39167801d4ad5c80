"""The left operand of a GEMM: rows of a matrix or, by im2col, windows of a channels-last image.

The whole matrix of windows never exists. A thread copies only the block of rows that it is at.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass
from functools import reduce

from octavo.graph.dims import product
from octavo.jit.builder import Builder
from octavo.jit.indices import offset, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import Index, Vec
from octavo.kernels.access import Access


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
        return (self.kernel - 1) * self.dilation + 1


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

    @property
    def m(self) -> Index:
        return product(self.shape)

    @property
    def k(self) -> Index:
        return self.channels * math.prod(axis.kernel for axis in self.axes)


class RowCursor:
    """Walks through consecutive rows without dividing."""

    def __init__(self, b: Builder, rows: Im2col, row: Index) -> None:
        self._b, self._rows = b, rows
        self._position = [b.variable(b.index(x)) for x in unravel(row, rows.shape)]

    def advance(self, condition: Vec) -> None:
        carry = self._b.index(condition)
        for position, size in zip(self._position[:0:-1], self._rows.shape[:0:-1], strict=True):
            moved = position.value + carry
            position.value = (moved < size).select(moved, 0)
            carry = self._b.index(moved >= size)
        self._position[0].value += carry

    def copy(self, row: Pointer, padding: Vec) -> None:
        """Copy the current row, with `padding` for what lies outside the image."""
        b, axes, channels = self._b, self._rows.axes, self._rows.channels
        position = [variable.value for variable in self._position]
        plain = position[: len(position) - len(axes)]
        corner = [x * s.stride - s.pad for x, s in zip(position[len(plain) :], axes, strict=True)]
        first = self._rows.source.at(*plain, *corner)
        if not axes:
            row.copy_from(first, channels)
            return
        strides = self._rows.source.strides[-len(axes) :]
        steps = tuple(stride * s.dilation for stride, s in zip(strides, axes, strict=True))
        kernel = tuple(axis.kernel for axis in axes)

        def inside(starts: list[Vec], lengths: list[int]) -> Vec:
            ends = zip(starts, lengths, axes, strict=True)
            return reduce(operator.and_, ((x >= 0) & (x + n <= s.size) for x, n, s in ends))

        with b.branch(inside(corner, [axis.reach for axis in axes])) as (whole, partly):
            with whole:
                run = kernel[-1] if self._rows.adjacent else 1
                runs = (*kernel[:-1], kernel[-1] // run)
                if math.prod(runs) <= 9:
                    for i, tap in enumerate(itertools.product(*map(range, runs))):
                        (row + channels * (i * run)).copy_from(
                            first + offset(list(tap), steps), channels * run
                        )
                else:
                    for j in b.range(math.prod(runs)):
                        (row + channels * run * j).copy_from(
                            first + offset(unravel(j, runs), steps), channels * run
                        )
            with partly:
                for j in b.range(math.prod(kernel)):
                    taps = unravel(j, kernel)
                    at = [x + t * s.dilation for x, t, s in zip(corner, taps, axes, strict=True)]
                    with b.branch(inside(at, [1] * len(at))) as (real, outside):
                        with real:
                            (row + j * channels).copy_from(first + offset(taps, steps), channels)
                        with outside:
                            (row + j * channels).fill(padding, channels)
