"""Kernels whose work is many independent lines, such as rows, boxes or samples."""

from __future__ import annotations

from abc import abstractmethod

from octavo.graph.dims import Index, ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.runtime.kernel import Job, Kernel

# A task takes about this long: enough to hide its claim, and little enough to balance threads.
_TASK_CYCLES = 8192


class LineKernel(Kernel):
    """Groups lines into tasks. One thread computes all of a line, whatever the thread count."""

    @abstractmethod
    def lines(self) -> tuple[Index, ...]:
        """The shape of the set of lines."""

    @abstractmethod
    def line_cycles(self) -> Index:
        """Roughly how long one line takes."""

    @abstractmethod
    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        """Emit the code for the line at these coordinates."""

    def _lines_per_task(self) -> Index:
        return max_size(1, _TASK_CYCLES // max_size(1, self.line_cycles()))

    def tasks(self) -> Index:
        return ceil_div(product(self.lines()), self._lines_per_task())

    def cycles(self) -> Index:
        return product(self.lines()) * self.line_cycles()

    def emit(self, b: Builder, job: Job) -> None:
        group, shape = self._lines_per_task(), self.lines()
        for task in job.tasks():
            for line in b.range(task * group, min_size(task * group + group, product(shape))):
                self.emit_line(b, job, *unravel(line, shape))
