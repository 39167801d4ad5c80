"""An elementwise kernel for inputs that are contiguous across the output's rows, not along them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.dtypes.elements import Element
from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.memory import Pointer
from octavo.jit.values import LANES, Index, Vec, transpose
from octavo.kernels.elementwise.pointwise import (
    LINE_BYTES,
    TASK_ELEMENTS,
    WIDE_LANES,
    Elementwise,
    Row,
    section,
)
from octavo.runtime.kernel import Job, Regions, Subroutine


@dataclass(frozen=True)
class Transposing(Elementwise):
    """The `turned` inputs are contiguous along the last outer axis. A task is a tile of that axis
    and the length, which uses whole cache lines of both sides. Each turned input's tile is
    transposed into scratch memory, or for a plain copy straight into the output.
    """

    turned: tuple[int, ...] = ()

    def _tile(self) -> tuple[int, int]:
        narrowest = min(self.inputs[i].dtype.itemsize for i in self.turned)
        height = max(LANES, LINE_BYTES // narrowest)
        return height, TASK_ELEMENTS // height

    def _grid(self) -> tuple[Index, ...]:
        height, width = self._tile()
        return (*self.outer[:-1], ceil_div(self.outer[-1], height), ceil_div(self.length, width))

    def tasks(self) -> Index:
        return product(self._grid())

    def regions(self) -> Regions:
        return {str(i): (self.inputs[i].dtype, TASK_ELEMENTS) for i in self.turned}

    def along(self, position: int) -> tuple[Index, ...]:
        return (1,) if position in self.turned else super().along(position)

    def emit_tasks(self, b: Builder, job: Job, row: Row) -> None:
        height, width = self._tile()
        for task in job.tasks():
            *place, down, across = unravel(task, self._grid())
            top, bottom = _at_least(LANES, *section(down, height, self.outer[-1]))
            first, end = _at_least(WIDE_LANES, *section(across, width, self.length))
            shape = (bottom - top, end - first)
            sources = {
                i: (self.inputs[i].at(*place, top, first), self.inputs[i].strides[-1])
                for i in self.turned
            }
            if self.output and self.expression.op == "operand" and self.observed_range is None:
                stored = self.output.at(*place, top, first), self.output.strides[-2]
                _turn(b, *sources[self.expression.payload], *stored, *shape)
                continue
            for i, source in sources.items():
                _turn(b, *source, job.scratch[str(i)], width, *shape)
            for line in b.range(top, bottom, nonempty=True):
                start = (line - top) * width - first
                row.emit(
                    [*place, line], first, end, {i: job.scratch[str(i)] + start for i in sources}
                )


def _at_least(size: int, start: Index, stop: Index) -> tuple[Index, Index]:
    """Lengthen a short last range backward, so that whole vectors cover it."""
    return min_size(start, max_size(0, stop - size)), stop


@dataclass(frozen=True)
class TransposeTile(Subroutine):
    """Set `target[row * pitch + column]` to `source[column * step + row]`."""

    dtype: Element

    def emit(self, b: Builder, *arguments: Vec) -> None:
        source, target = (Pointer.at(address, self.dtype) for address in arguments[:2])
        step, pitch, rows, columns = arguments[2:]
        for squares in b.either(min_size(rows, columns) >= LANES):
            side = LANES if squares else 1
            for left in b.range(0, columns, side, nonempty=True):
                column = min_size(columns - side, left)
                for top in b.range(0, rows, side, nonempty=True):
                    row = min_size(rows - side, top)
                    read, write = source + (column * step + row), target + (row * pitch + column)
                    square = [(read + step * i).load(side) for i in range(side)]
                    for i, line in enumerate(transpose(square)):
                        (write + pitch * i).store(line)


def _turn(
    b: Builder, source: Pointer, step: Index, target: Pointer, pitch: Index, *shape: Index
) -> None:
    bits = np.dtype(f"u{source.dtype.itemsize}")
    TransposeTile(bits).bind(b)(source.address, target.address, step, pitch, *shape)
