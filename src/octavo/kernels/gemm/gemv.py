"""Matrix products that often have only one row, as when a model generates text."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.indices import max_size, min_size
from octavo.jit.values import Index
from octavo.kernels.gemm.driver import Gemm
from octavo.runtime.kernel import Job, Kernel, Regions, Stream


@dataclass(frozen=True)
class GemmOrGemv(Kernel):
    """The same product twice: for any M, and with the microkernel's GEMV tile for M = 1."""

    m: Index
    gemm: Kernel
    gemv: Gemm

    @property
    def _has_one_row(self) -> Index:
        return min_size(1, self.m) - min_size(1, self.m // 2)

    def tasks(self) -> Index:
        return self._has_one_row * self.gemv.tasks() + (1 - self._has_one_row) * self.gemm.tasks()

    def cycles(self) -> Index:
        return self.gemm.cycles()

    def stream(self) -> Stream | None:
        return self.gemm.stream()

    def regions(self) -> Regions:
        for_one_row = self.gemv.regions()
        return {
            name: (dtype, max_size(count, for_one_row[name][1]))
            for name, (dtype, count) in self.gemm.regions().items()
        }

    def emit(self, b: Builder, job: Job) -> None:
        for has_one_row in b.either(b.index(self._has_one_row).equals(1)):
            (self.gemv if has_one_row else self.gemm).emit(b, job)
