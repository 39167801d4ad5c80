"""The layouts of float weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from octavo.graph.dims import Index, ceil_div
from octavo.jit.indices import min_size
from octavo.jit.narrow_floats import from_bfloat16, from_float16, to_bfloat16, to_exact_float16
from octavo.jit.values import F16, F32, LANES, U16, Vec

if TYPE_CHECKING:
    from octavo.dtypes.elements import Element
    from octavo.jit.builder import Builder, Span
    from octavo.jit.memory import Pointer

# Packing takes this many rows across all the columns, which then stay in cache.
_ROWS_TOGETHER = 32


@dataclass(frozen=True)
class FloatPanels:
    """A K by N matrix as float32 `[panel][row][16]`."""

    name: ClassVar[str] = "float-panels"
    element: ClassVar[str] = "float32"
    # How kernels address an element. bfloat16 is held as its bits.
    held: ClassVar[Element] = F32

    k: Index
    n: Index

    @property
    def panel_bytes(self) -> Index:
        return self.k * self.held.itemsize * LANES

    @property
    def size(self) -> Index:
        return ceil_div(self.n, LANES) * self.panel_bytes

    def emit_packing(self, b: Builder, load: Callable[[Index, Span], Vec], packed: Pointer) -> None:
        """`load` gives a span of a row of the matrix, as `element` or as float32 that fits it."""
        for first in b.range(0, self.k, _ROWS_TOGETHER):
            for span in b.spans(self.n):
                panel = (packed + span.start // LANES * self.panel_bytes).view(self.held)
                for row in b.range(first, min_size(first + _ROWS_TOGETHER, self.k)):
                    (panel + row * LANES).store(self._narrowed(load(row, span)))

    def _narrowed(self, x: Vec) -> Vec:
        if x.dtype.itemsize > self.held.itemsize:
            x = to_exact_float16(x) if self.held == F16 else to_bfloat16(x)
        return x.view(self.held)


@dataclass(frozen=True)
class Float16Panels(FloatPanels):
    name, element, held = "float16-panels", "float16", F16


@dataclass(frozen=True)
class BFloat16Panels(FloatPanels):
    name, element, held = "bfloat16-panels", "bfloat16", U16


FLOAT_LAYOUTS = {x.name: x for x in (FloatPanels, Float16Panels, BFloat16Panels)}


def load_row(panel: Pointer, row: Index) -> Vec:
    """Return a row of a panel in float32. The pointer's dtype is the layout's `held`."""
    weights = (panel + row * LANES).load(LANES)
    if panel.dtype == F32:
        return weights
    return from_float16(weights) if panel.dtype == F16 else from_bfloat16(weights)
