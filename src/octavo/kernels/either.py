"""A choice between two kernels that waits for the sizes of a run, or for its number of threads."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.indices import max_size
from octavo.jit.values import U8, Index
from octavo.runtime.kernel import Job, Kernel, Regions, Stream, scratch_bytes


@dataclass(frozen=True)
class Either(Kernel):
    """`special` does the step if `is_special` is 1, and `usual` if it is 0. Both give the same
    bits. If `special` has a stream, it is of the same weights."""

    is_special: Index
    special: Kernel
    usual: Kernel

    def _chosen(self, special: Index, usual: Index) -> Index:
        return self.is_special * special + (1 - self.is_special) * usual

    def tasks(self) -> Index:
        return self._chosen(self.special.tasks(), self.usual.tasks())

    def cycles(self) -> Index:
        return self.usual.cycles()

    def stream(self) -> Stream | None:
        if (usual := self.usual.stream()) is None:
            return None
        special = self.special.stream() or usual._replace(size=0)
        return Stream(usual.first, *map(self._chosen, special[1:], usual[1:]))

    def regions(self) -> Regions:
        return {"shared": (U8, max_size(scratch_bytes(self.special), scratch_bytes(self.usual)))}

    def emit(self, b: Builder, job: Job) -> None:
        for is_special in b.either(b.index(self.is_special).equals(1)):
            kernel = self.special if is_special else self.usual
            kernel.emit(b, job.with_regions(kernel.regions()))
