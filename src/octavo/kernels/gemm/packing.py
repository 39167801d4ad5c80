"""Pack a batch of matrices into panels: once for weights, or on each run for an activation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from octavo.graph.dims import Index, product
from octavo.jit.indices import unravel
from octavo.kernels.access import Access, StagedPointer, emitted, load_span
from octavo.kernels.gemm.layouts.byte_panels import BytePanels
from octavo.kernels.gemm.layouts.float_panels import FLOAT_LAYOUTS, FloatPanels
from octavo.runtime.kernel import Job, Kernel

if TYPE_CHECKING:
    from octavo.jit.builder import Builder

# The layouts that a plain matrix can be packed in, by their names in files.
MatrixLayout: TypeAlias = FloatPanels | BytePanels
MATRIX_LAYOUTS: dict[str, type[MatrixLayout]] = {**FLOAT_LAYOUTS, BytePanels.name: BytePanels}


@dataclass(frozen=True)
class PackMatrices(Kernel):
    """The source's axes are `batch`, rows and columns. The packed matrices follow one another."""

    batch: tuple[Index, ...]
    source: Access
    layout: MatrixLayout
    packed: StagedPointer

    def tasks(self) -> Index:
        return product(self.batch)

    def cycles(self) -> Index:
        return product(self.batch) * self.layout.k * self.layout.n // 2

    def emit(self, b: Builder, job: Job) -> None:
        b.reduces_strength = False
        for task in job.tasks():
            matrix = self.source.within(unravel(task, self.batch))
            self.layout.emit_packing(
                b,
                lambda row, span: load_span(matrix.at(row), matrix.strides[1], span),
                emitted(self.packed) + task * self.layout.size,
            )
