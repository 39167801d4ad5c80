"""Cumulative sums along an axis."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.graph.dims import ceil_div, product
from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size, unravel
from octavo.jit.values import Index
from octavo.kernels.access import Access
from octavo.kernels.elementwise.pointwise import TASK_ELEMENTS
from octavo.runtime.kernel import Job, Kernel


@dataclass(frozen=True)
class CumulativeSum(Kernel):
    """The axes are `outer` and then `length`. An `exclusive` sum leaves out its own element."""

    outer: tuple[Index, ...]
    length: Index
    source: Access
    output: Access
    exclusive: bool

    def _share(self) -> Index:
        return max_size(1, TASK_ELEMENTS // (self.length + 8))

    def tasks(self) -> Index:
        return ceil_div(product(self.outer), self._share())

    def cycles(self) -> Index:
        return product(self.outer) * (3 * self.length + 8)

    def emit(self, b: Builder, job: Job) -> None:
        # Only a negative zero leaves every first element as it is.
        zero = b.constant(0.0 if self.exclusive else -0.0, self.output.dtype)
        for task in job.tasks():
            first = task * self._share()
            for line in b.range(first, min_size(first + self._share(), product(self.outer))):
                outer, total = unravel(line, self.outer), b.variable(zero)
                for i in b.range(self.length):
                    before = total.value
                    total.value = before + self.source.at(*outer, i)[0]
                    self.output.at(*outer, i)[0] = before if self.exclusive else total.value
