"""Stopping a run before an integer division by zero."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.kernels.access import Access
from octavo.runtime.frame import ZERO_DIVISOR
from octavo.runtime.kernel import Job, Kernel


@dataclass(frozen=True)
class RefuseZeroDivisors(Kernel):
    """Copies one number, and fails unless it is 0."""

    zeros: Access
    output: Access

    def tasks(self) -> int:
        return 1

    def cycles(self) -> int:
        return 1

    def emit(self, b: Builder, job: Job) -> None:
        for _ in job.tasks():
            self.output.at()[0] = zeros = self.zeros.at()[0]
            with b.when(zeros.differs(0), rarely=True):
                job.fail(0, 0, ZERO_DIVISOR)
