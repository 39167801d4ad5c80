"""An elementwise kernel for short rows with an operand per column, such as a channel's gate."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product
from octavo.graph.expression import Expr, operand, with_operands
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.values import Index, Vec
from octavo.kernels.access import load_span
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS, Elementwise
from octavo.kernels.gemm.epilogue import Epilogue, EpilogueEmitter, spans_of_widths
from octavo.runtime.kernel import Job

_ROWS_TOGETHER = 8


@dataclass(frozen=True)
class Strips(Elementwise):
    """A task is a band of rows, which stays in cache while it is taken in strips of columns of each
    of the `widths`. As in an epilogue, what depends only on the column is computed once for a
    strip, and several rows make one wide vector. The `leader` is an input that has every element.
    """

    leader: int = 0
    widths: tuple[int, ...] = ()

    def _band(self) -> Index:
        return max_size(1, 2 * TASK_ELEMENTS // _ROWS_TOGETHER // self.length) * _ROWS_TOGETHER

    def _grid(self) -> tuple[Index, ...]:
        return (*self.outer[:-1], ceil_div(self.outer[-1], self._band()))

    def tasks(self) -> Index:
        return product(self._grid())

    def emit(self, b: Builder, job: Job) -> None:
        quicker, is_suited = self.without_division(b)
        for usual in b.either(is_suited):
            self._emit_bands(b, job, quicker if usual else self.expression)

    def _emit_bands(self, b: Builder, job: Job, expression: Expr) -> None:
        assert self.output
        # An epilogue's first operand is given to it, and its inputs are the rest.
        numbers = [0 if i == self.leader else i + 1 for i in range(len(self.inputs))]
        renumbered = [operand(i, x.dtype) for i, x in zip(numbers, self.inputs, strict=True)]
        (expression,) = with_operands([expression], renumbered)
        epilogue = EpilogueEmitter(
            b, Epilogue(expression, self.inputs, self.output, self.observed_range)
        )

        def loaded(row: Vec) -> tuple[Index, Vec]:
            return top + row, load_span(self.inputs[self.leader].at(*place, top + row), 1, span)

        for task in job.tasks():
            *place, band = unravel(task, self._grid())
            top = band * self._band()
            height = min_size(self.outer[-1] - top, self._band())
            for span in spans_of_widths(b, self.widths, 0, self.length, self.length):
                epilogue.finish(place, height, span, loaded)
        epilogue.close()
