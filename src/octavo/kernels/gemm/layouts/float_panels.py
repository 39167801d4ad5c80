"""The layout of float32 weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from octavo.graph.dims import Index, ceil_div
from octavo.jit.indices import min_size
from octavo.jit.values import F32, LANES, Vec

if TYPE_CHECKING:
    from octavo.jit.builder import Builder, Span
    from octavo.jit.memory import Pointer

# Packing takes this many rows across all the columns, which then stay in cache.
_ROWS_TOGETHER = 32


@dataclass(frozen=True)
class FloatPanels:
    """A K by N matrix as float32 `[panel][row][16]`."""

    name: ClassVar[str] = "float-panels"

    k: Index
    n: Index

    @property
    def panel_bytes(self) -> Index:
        return self.k * 4 * LANES

    @property
    def size(self) -> Index:
        return ceil_div(self.n, LANES) * self.panel_bytes

    def emit_packing(self, b: Builder, load: Callable[[Index, Span], Vec], packed: Pointer) -> None:
        """`load` gives a span of a row of the matrix."""
        for first in b.range(0, self.k, _ROWS_TOGETHER):
            for span in b.spans(self.n):
                panel = (packed + span.start // LANES * self.panel_bytes).view(F32)
                for row in b.range(first, min_size(first + _ROWS_TOGETHER, self.k)):
                    (panel + row * LANES).store(load(row, span).cast(F32))
