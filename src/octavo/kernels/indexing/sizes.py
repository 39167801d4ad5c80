"""Tensors made from a plan's own sizes, so that arithmetic on shapes needs no Python."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.values import Index
from octavo.kernels.access import StagedPointer, emitted
from octavo.runtime.kernel import Job, Kernel


@dataclass(frozen=True)
class WriteSizes(Kernel):
    sizes: tuple[Index, ...]
    output: StagedPointer

    def tasks(self) -> Index:
        return 1

    def cycles(self) -> Index:
        return 1

    def emit(self, b: Builder, job: Job) -> None:
        for _ in job.tasks():
            for i, size in enumerate(self.sizes):
                emitted(self.output)[i] = b.index(size).cast(self.output.dtype)


@dataclass(frozen=True)
class Count(Kernel):
    """Writes `length` numbers from `first`, `step` apart."""

    length: Index
    first: StagedPointer
    step: StagedPointer
    output: StagedPointer

    def tasks(self) -> Index:
        return 1

    def cycles(self) -> Index:
        return self.length

    def emit(self, b: Builder, job: Job) -> None:
        for _ in job.tasks():
            first, step = emitted(self.first)[0], emitted(self.step)[0]
            for i in b.range(self.length):
                emitted(self.output)[i] = first + step * b.index(i).cast(step.dtype)
